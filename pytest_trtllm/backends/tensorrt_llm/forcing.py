"""Teacher forcing in the PyTorch flow, by a logits processor that the library pickles to its ranks.

The library computes logprobs after the processor, and the processor's state never comes back to
us. So the original logprobs must be recoverable from the changed ones. The processor adds a large
boost to the forced token's logprob, and sets the least likely token, the marker, to half that
boost. Every other token's logprob is then known from its distance to the marker.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

# This is beyond any real gap between logprobs, and small enough to cost a float32 only 1e-5.
_BOOST = 256.0
# The forced token and the marker take up this many of the top-k logprobs.
RESERVED_LOGPROBS = 2


class ForcingProcessor:
    """A logits processor that makes each decoding step choose the next of `tokens`.

    It finds the step from the sequence's length less `prompt_length`. Under the overlap scheduler
    that length lags behind, so `prompt_length` is None there and the processor counts its calls.
    """

    def __init__(self, tokens: Sequence[int], prompt_length: int | None) -> None:
        self.tokens = tokens
        self.prompt_length = prompt_length
        self.calls = 0

    def __call__(self, request: int, logits: Any, token_ids: Any, stream: Any, client: Any) -> None:
        """Boost this step's forced token in `logits`, in place, unless it leads on its own."""
        step = self.calls if self.prompt_length is None else len(token_ids[0]) - self.prompt_length
        self.calls += 1
        if not 0 <= step < len(self.tokens):
            return
        row, token = logits[0, 0], self.tokens[step]
        boosted = row.log_softmax(-1)
        boosted[token] = boosted[token].clamp(min=-_BOOST / 4) + _BOOST
        boosted.scatter_(0, boosted.argmin()[None], _BOOST / 2)
        # A token that already leads is left for the sampler to find. `where` avoids a GPU sync.
        already_leads = (row >= row[token]).sum() == 1
        row.copy_(row.where(already_leads, boosted))


def first_misplaced_step(
    steps: Sequence[Mapping[int, float]], tokens: Sequence[int], forced: Sequence[int]
) -> int | None:
    """Return the first step at which the processor forced another step's token, or None.

    A request that is paused and recomputed gets no call for that step, so a processor that counts
    its calls is one token late from then on. `steps` are the logprobs as the engine returned them.
    A wrong token that the processor did not cause ends the search, so that it reaches the check.
    """
    for position, (step, token) in enumerate(zip(steps, tokens, strict=False)):
        if position < len(forced) and token == forced[position]:
            continue
        if position > 0 and _was_boosted(step) and token == max(step, key=step.__getitem__):
            return position
        if position < len(forced):
            return None
    return None


def _was_boosted(step: Mapping[int, float]) -> bool:
    """Return whether the forcing processor changed this step's top logprobs.

    If it did, the best token after the forced one and the marker trails by about the boost.
    """
    values = sorted(step.values(), reverse=True)
    if len(values) <= RESERVED_LOGPROBS:
        return False
    return -2 * _BOOST < values[RESERVED_LOGPROBS] < -0.7 * _BOOST


def original_logprobs(step: Mapping[int, float]) -> Mapping[int, float]:
    """Return a step's top logprobs as they were before the forcing processor changed them."""
    if not _was_boosted(step):
        return step
    ranked = sorted(step.items(), key=lambda pair: -pair[1])
    (forced_token, _), (_, marker_logprob), *others = ranked
    forced_logprob = min(-_BOOST / 2 - marker_logprob, 0.0)
    restored = {token: value + forced_logprob + _BOOST for token, value in others}
    return {forced_token: forced_logprob, **restored}
