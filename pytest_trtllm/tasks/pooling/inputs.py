"""The batches of the `embedding` and `rerank` suites, from the bundled text or the user's."""

from __future__ import annotations

import random
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from ...core import validation as check
from ...core.errors import ConfigError
from ...core.pooling import RERANK, Pooling, PoolingBatch, PoolingOracle
from ...formats.pooling_rows import PoolingInput
from ..filler import filler_text

# The lengths of a batch's texts in words. Neighbours differ widely, so that padding matters.
_WORD_COUNTS = (9, 60, 3, 25, 1, 90, 14, 2, 40, 6, 18)
_BATCHES = 4
_OWN_BATCH_SIZE = 12
_QUERY_WORDS = 6
# A query's related documents begin within this many words before it.
_NEARBY_WORDS = 20
_UNUSUAL_TEXT = "Café Zürich, 東京: IT'S 3.5% (n=42)!"
# No tokenizer has more characters than this to a token, on average over English text.
_CHARACTERS_PER_TOKEN = 8


def planned_batches(oracle: PoolingOracle, pooling: Pooling, limit: int) -> list[PoolingBatch]:
    """Return ragged batches with inputs of up to `limit` tokens, and last one with longer inputs.

    The batches take turns with the model's prompts. A reranker's each have their own query.
    """
    words = filler_text().split()
    # Of all its methods, Python promises to keep only `random` the same.
    draw = random.Random("pooling").random
    prompt_names = [None, *sorted(name for name, prefix in pooling.prefixes.items() if prefix)]
    batches = []
    for number in range(_BATCHES):
        topic = _NEARBY_WORDS + int(draw() * (len(words) - 2 * max(_WORD_COUNTS)))
        texts = []
        for index, count in enumerate(_WORD_COUNTS):
            # Half of the texts are on the query's topic, so that scores span their range.
            start = int(draw() * (len(words) - count))
            if index % 2:
                start = topic - start % min(count, _NEARBY_WORDS)
            texts.append(" ".join(words[start : start + count]))
        query = " ".join(words[topic : topic + _QUERY_WORDS]) if pooling.kind == RERANK else None
        batch = PoolingBatch(texts, query, prompt_names[number % len(prompt_names)])
        endless = _endless(words, topic, limit)
        texts.append((endless, _UNUSUAL_TEXT)[number % 2])
        batches.append(replace(batch, texts=[_cut(oracle, batch, text, limit) for text in texts]))
    first = batches[0]
    overlong = [
        _cut(oracle, first, _endless(words, 100 * index, length), length)
        for index, length in enumerate((2 * limit, limit + limit // 4, limit + 1))
    ]
    return [*batches, replace(first, texts=overlong, max_tokens=limit)]


def own_groups(
    oracle: PoolingOracle, pooling: Pooling, inputs: Sequence[PoolingInput], limit: int
) -> list[tuple[list[int], int | None]]:
    """Divide a user's inputs into batches, and return each one's indices and `max_tokens`.

    A batch has one query or prefix. Inputs of over `limit` tokens are in batches that are cut.
    """
    by_key: dict[tuple[str | None, str | None, int | None], list[int]] = {}
    for index, entry in enumerate(inputs):
        if entry.prompt_name is not None:
            check.one_of(f"{entry.line}: prompt_name", entry.prompt_name, pooling.prefixes)
        [length] = oracle.input_lengths(own_batch(inputs, [index], None))
        key = entry.query, entry.prompt_name, limit if length > limit else None
        by_key.setdefault(key, []).append(index)
    if all(max_tokens for _, _, max_tokens in by_key):
        raise ConfigError(f"every text has over {limit} tokens; add some that are shorter")
    return [
        (indices[start : start + _OWN_BATCH_SIZE], max_tokens)
        for (_, _, max_tokens), indices in by_key.items()
        for start in range(0, len(indices), _OWN_BATCH_SIZE)
    ]


def own_batch(
    inputs: Sequence[PoolingInput], indices: Sequence[int], max_tokens: int | None
) -> PoolingBatch:
    """Return the batch of the user's inputs at these indices, which share a query or a prefix."""
    first = inputs[indices[0]]
    texts = [inputs[index].text for index in indices]
    return PoolingBatch(texts, first.query, first.prompt_name, max_tokens)


def _endless(words: list[str], start: int, tokens: int) -> str:
    """Return text from the word at `start` on that has more than so many tokens."""
    text = " ".join(words[start:] + words[:start]) + " "
    characters = _CHARACTERS_PER_TOKEN * tokens
    return (text * (1 + characters // len(text)))[:characters]


def _cut(oracle: PoolingOracle, batch: PoolingBatch, text: str, tokens: int) -> str:
    """Return the start of the text that makes an input of at most `tokens` tokens in this batch."""

    def length(end: int) -> int:
        """Return the input's length in tokens if the text ends at this character."""
        return oracle.input_lengths(replace(batch, texts=[text[:end].strip()]))[0]

    if length(len(text)) <= tokens:
        return text.strip()
    end = bisect_right(range(1, len(text)), tokens, key=length)
    if not end:
        raise ConfigError(
            f"a limit of {tokens} tokens leaves no room for a text after its query or prefix; "
            "raise max_tokens or max_seq_len"
        )
    return text[:end].strip()
