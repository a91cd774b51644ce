"""Forced decoding in the PyTorch flow, by a logits processor that the library pickles to its ranks.

Logprobs are taken after it, and its state never comes back. So it raises a forced token far above
the rest, and the least likely token halfway. The rest are then known by their distance from that.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

# Beyond any real gap, and small enough to cost a float32 only 1e-5.
_RAISE = 256.0
# The forced token and the mark take two places among the logprobs.
PLACES = 2


class Forcing:
    """Under the overlap scheduler `token_ids` lags. Then `prompt` is None, and calls count."""

    def __init__(self, tokens: Sequence[int], prompt: int | None) -> None:
        self.tokens, self.prompt, self.calls = tokens, prompt, 0

    def __call__(self, request: int, logits: Any, token_ids: Any, stream: Any, client: Any) -> None:
        at = self.calls if self.prompt is None else len(token_ids[0]) - self.prompt
        self.calls += 1
        if not 0 <= at < len(self.tokens):
            return
        row, token = logits[0, 0], self.tokens[at]
        raised = row.log_softmax(-1)
        raised[token] = raised[token].clamp(min=-_RAISE / 4) + _RAISE
        raised.scatter_(0, raised.argmin()[None], _RAISE / 2)
        # Without waiting for the GPU. The likeliest token is left for the sampler to find.
        row.copy_(row.where((row >= row[token]).sum() == 1, raised))


def first_misplaced_step(
    steps: Sequence[Mapping[int, float]], tokens: Sequence[int], forced: Sequence[int]
) -> int | None:
    """Return the first step at which the processor forced a token that belongs to another step.

    A request that is paused and recomputed gets no call for that step, so a processor that counts
    its calls is one token late from then on. `steps` are the logprobs as the engine returned them.
    A wrong token that the processor did not cause ends the search, so that it reaches the check.
    """
    for position, (step, token) in enumerate(zip(steps, tokens, strict=False)):
        if position < len(forced) and token == forced[position]:
            continue
        if position > 0 and _is_raised(step) and token == max(step, key=step.__getitem__):
            return position
        if position < len(forced):
            return None
    return None


def _is_raised(step: Mapping[int, float]) -> bool:
    values = sorted(step.values(), reverse=True)
    return len(values) > PLACES and -2 * _RAISE < values[PLACES] < -0.7 * _RAISE


def restored(step: Mapping[int, float]) -> Mapping[int, float]:
    """The logprobs of a step as they were before any forcing."""
    if not _is_raised(step):
        return step
    ranked = sorted(step.items(), key=lambda pair: -pair[1])
    (forced, _), (_, mark), *rest = ranked
    own = min(-_RAISE / 2 - mark, 0.0)
    return {forced: own, **{token: value + own + _RAISE for token, value in rest}}
