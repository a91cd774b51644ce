"""Faults in the decode loop, with the weights intact."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..engine import Engine
from ..sampler import Sampler


def bad_row(engine: Engine) -> None:
    """The sixth row of a batch cannot see the first half of its prompt while decoding."""

    class Blinded(engine.batch_class):  # type: ignore[name-defined]
        def prefill(self, keep: int = 1) -> Any:
            logits = super().prefill(keep)
            if len(self.rows) > 5:
                self.mask[5, : -len(self.rows[5].tokens) // 2] = 0
            return logits

    engine.batch_class = Blinded


def wrong_token(engine: Engine) -> None:
    """The tenth token is the runner-up, while every logprob is right."""

    class RunnerUp(Sampler):
        def choose(self, logits: Any, generated: Sequence[int], best: int | None = None) -> int:
            if len(generated) == 9:
                return int(logits.topk(2).indices[1])
            return super().choose(logits, generated, best)

    engine.sampler_class = RunnerUp


FAULTS: dict[str, Callable[[Engine], None]] = {
    "bad-row": bad_row,
    "wrong-token": wrong_token,
}
