"""How much of their context a check's requests share, and so how much of their rounding error.

An engine rounds a shared prefix, such as a system prompt, in the same way in every request. That
error does not average out over requests as the rest does, so it can look like a small fault. The
same is true where the answers to templated questions use the same words.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

# Outputs are alike if the average step's bigram occurs in this many requests, its own included.
_ALIKE = 2


def shared_context(prompts: Sequence[Sequence[int]], steps: Sequence[int]) -> float:
    """Return the share of a decode step's context that two requests have in common, on average.

    `steps` has the number of tokens that each request decodes. A first token that all prompts
    have, such as a BOS, does not count: the limits were measured with that.
    """
    count = len(prompts)
    if count < 2:
        return 0.0
    contexts = [len(prompt) + decoded / 2 for prompt, decoded in zip(prompts, steps, strict=True)]
    # Each group contains the requests whose prompts are the same up to `depth`.
    groups, depth, total = [list(range(count))], 0, 0.0
    while groups:
        by_token: dict[tuple[int, int], list[int]] = defaultdict(list)
        for number, group in enumerate(groups):
            for index in group:
                if depth < len(prompts[index]):
                    by_token[number, prompts[index][depth]].append(index)
        groups = [group for group in by_token.values() if len(group) > 1]
        if depth:
            total += sum((len(group) - 1) / contexts[index] for group in groups for index in group)
        depth += 1
    return total / (count * (count - 1))


def phrase_labels(texts: Sequence[Sequence[int]]) -> list[int] | None:
    """Label each token but the first of these texts, so that equal bigrams have equal labels.

    Return None if the texts have little in common, as each request is then independent evidence.
    """
    bigrams = [list(pairwise(text)) for text in texts]
    requests_with = Counter(bigram for of_request in bigrams for bigram in set(of_request))
    steps = [bigram for of_request in bigrams for bigram in of_request]
    if not steps or fmean(requests_with[bigram] for bigram in steps) < _ALIKE:
        return None
    labels = {bigram: label for label, bigram in enumerate(requests_with)}
    return [labels[bigram] for bigram in steps]
