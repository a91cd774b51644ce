"""Probes: small known changes to the oracle, of the kinds that go wrong in real engines."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Probe:
    """It multiplies one of the model's numbers by `factor`, or else makes the change in `fault`.

    A *size* is a multiple of that change, and one under `least` does not matter. The effect is
    linear in the number to this `power`, or in its logarithm. With `decode`, a new prefill ends it.
    A real fault follows a `partial` one only in part, as other rounding changes what it rounds.
    """

    title: str
    least: float
    factor: float = 1.0
    power: float = 0.0
    fault: str = ""
    decode: bool = False
    partial: bool = False

    def number(self, own: float, size: float) -> float:
        if not self.power:
            return own * self.factor ** min(size, 300)
        moved = 1 + size * (self.factor**self.power - 1)
        return own * moved ** (1 / self.power) if moved > 0 else math.inf if self.power < 0 else 0.0

    def sentence(self, own: float, size: float) -> str | None:
        """None if no such fault has this size."""
        if not self.fault:
            acts = self.number(own, size)
            digits = 4 if math.isclose(acts, own, rel_tol=0.05) else 3
            return f"the {self.title} acts like {_figure(acts, digits)}, not {_figure(own, digits)}"
        if "{}" in self.fault:
            return self.fault.format(f"{round(size):+d}") if round(size) else None
        return self.fault if 0 < size < 2 else None

    def seen(self, size: float) -> str | None:
        """For a pass in which `size` would have failed. None if a whole fault might not."""
        if self.fault:
            return self.title if size <= 1 and not self.partial else None
        error = abs(self.number(1.0, size) - 1)
        return f"{self.title} {_figure(100 * error, 2)}%" if error < 100 else None


def _figure(value: float, digits: int) -> str:
    return f"{float(f'{value:.{digits}g}'):,.12g}"


PROBES = {
    "attention-scale": Probe("attention scale", 0.125, 1.02),
    "attention-cap": Probe("attention soft-cap", 0.1, 2, -2),
    "logit-cap": Probe("logit soft-cap", 0.1, 2, -2),
    "rope-base": Probe("RoPE base", 0.2, 1.1),
    "rope-factor": Probe("RoPE scaling factor", 0.1, 0.5, -1),
    "norm-epsilon": Probe("norm epsilon", 0.15, 4, 1),
    # Behind a norm, larger embeddings and smaller outputs of the layers are the same thing.
    "embedding-scale": Probe("embedding scale over the residual scale", 0.25, 1.02),
    "lora-scale": Probe("LoRA scale", 0.2, 1.05),
    "position": Probe("a position", 0.25, fault="decode positions are off by {}", decode=True),
    "window": Probe("a token of the window", 0.25, fault="the sliding window is off by {}"),
    "activation": Probe("another activation", 0.25, fault="the activation acts like another one"),
    "fp8-kv": Probe(
        "an FP8 KV cache", 0.1, fault="the KV cache acts as if rounded to FP8", partial=True
    ),
    "int8-kv": Probe(
        "an INT8 KV cache", 0.1, fault="the KV cache acts as if rounded to INT8", partial=True
    ),
    "router-bias": Probe("a lost router bias", 0.25, fault="the router acts as if it had no bias"),
    "router-norm": Probe(
        "the router's normalisation", 0.25, fault="norm_topk_prob acts as if it were flipped"
    ),
}
# By dtype, the gap between two experts' scores that rounding can tip, in their standard deviations.
NEAR_TIES = {"float32": 1e-4, "float16": 0.008, "bfloat16": 0.05}
# `locate` tries a matrix at this gain, and a head at none.
MATRIX_GAIN = 1.25
