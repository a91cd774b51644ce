"""Faults in what a token may attend to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ....core.errors import Unsupported
from ..engine import Engine

_TILE = 128
_RING = 48


def attention_scale(engine: Engine) -> None:
    """Attention scores are 5% too large."""
    scaled = [m for m in engine.model.modules() if isinstance(vars(m).get("scaling"), float)]
    if not scaled:
        raise Unsupported("this fault needs a model that scales its attention scores")
    for module in scaled:
        module.scaling *= 1.05


def window_off_by_one(engine: Engine) -> None:
    """The sliding window is one token too wide."""
    modules = list(engine.model.modules())
    owners = {id(owner): owner for m in modules for owner in (m, getattr(m, "config", m))}
    windowed = [owner for owner in owners.values() if vars(owner).get("sliding_window")]
    if not windowed:
        raise Unsupported("this fault needs a model with a sliding window")
    for owner in windowed:
        owner.sliding_window += 1


def padding_leak(engine: Engine) -> None:
    """Only a tile's worth of each row's padding is masked, so rows of like length are right."""

    class Leaking(engine.batch_class):  # type: ignore[name-defined]
        def inputs(self, ids: Any) -> dict[str, Any]:
            found = super().inputs(ids)
            mask = found["attention_mask"]
            return found | {"attention_mask": mask | ((1 - mask).cumsum(1) > _TILE)}

    engine.batch_class = Leaking


def decode_forgets(engine: Engine) -> None:
    """What decoding wrote is lost after a while, as in a ring buffer. A new prefill heals it."""
    if engine.model.config.is_encoder_decoder:
        raise Unsupported("this fault needs a decoder-only model")

    class Forgetful(engine.batch_class):  # type: ignore[name-defined]
        steps = 0

        def step(self, tokens: Sequence[int]) -> Any:
            self.steps += 1
            return super().step(tokens)

        def inputs(self, ids: Any) -> dict[str, Any]:
            found = super().inputs(ids)
            if self.steps > _RING:
                found["attention_mask"] = self.mask.clone()
                found["attention_mask"][:, -self.steps : -_RING] = 0
            return found

    engine.batch_class = Forgetful


FAULTS: dict[str, Callable[[Engine], None]] = {
    "attention-scale": attention_scale,
    "window-off-by-one": window_off_by_one,
    "padding-leak": padding_leak,
    "decode-forgets": decode_forgets,
}
