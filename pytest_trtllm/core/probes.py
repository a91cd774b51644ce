"""Probes: small known changes to the oracle, of the kinds that go wrong in real engines.

This module describes them. backends/oracle/probes.py applies them to a model, and the `drift` check
compares an engine's drift with the effect of each.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

# This keeps a power of a probe's factor from overflowing.
_MAX_EXPONENT = 300


@dataclass(frozen=True)
class Probe:
    """One kind of fault. It multiplies a number of the model by `factor`, or is a discrete change.

    The *size* of an engine's fault is its effect as a multiple of the probe's.

    Attributes:
        title: What the probe changes, for messages.
        least: The smallest size that matters.
        factor: What the model's number is multiplied by.
        power: The effect is linear in the number to this power, or in its logarithm if this is 0.
        fault: For a discrete change, the sentence that reports it. Any "{}" takes the rounded size.
        decode: Whether it affects only decoded tokens, so that a new prefill ends its effect.
        partial: Whether a real fault of this kind correlates only partly with the probe. That is
            so for quantisation, where the engine's other rounding errors change what is rounded.
    """

    title: str
    least: float
    factor: float = 1.0
    power: float = 0.0
    fault: str = ""
    decode: bool = False
    partial: bool = False

    def implied_value(self, original: float, size: float) -> float:
        """Return the value that the model's number, `original`, acts like under a fault of `size`.

        A size of 0 gives `original`, and 1 gives it times `factor`. A size that no positive value
        can explain gives 0 or infinity.
        """
        if not self.power:
            return original * self.factor ** min(size, _MAX_EXPONENT)
        powered_ratio = 1 + size * (self.factor**self.power - 1)
        if powered_ratio > 0:
            return original * powered_ratio ** (1 / self.power)
        return math.inf if self.power < 0 else 0.0

    def sentence(self, original: float, size: float) -> str | None:
        """Return the sentence that reports a fault of this kind and `size`, for a failed check.

        `original` is the model's value of the probed number. None means that this is a discrete
        fault, which cannot have that size.
        """
        if not self.fault:
            implied = self.implied_value(original, size)
            digits = 4 if math.isclose(implied, original, rel_tol=0.05) else 3
            actual, expected = _format(implied, digits), _format(original, digits)
            return f"the {self.title} acts like {actual}, not {expected}"
        if "{}" in self.fault:
            return self.fault.format(f"{round(size):+d}") if round(size) else None
        return self.fault if 0 < size < 2 else None

    def seen(self, size: float) -> str | None:
        """Return words for the smallest such fault that a passed check would have detected.

        `size` is the size at which it would have failed, and an example is "RoPE base 2%". None
        means that even a whole discrete fault, or a hundredfold error, might have gone unnoticed.
        """
        if self.fault:
            return self.title if size <= 1 and not self.partial else None
        error = abs(self.implied_value(1.0, size) - 1)
        return f"{self.title} {_format(100 * error, 2)}%" if error < 100 else None


def _format(value: float, digits: int) -> str:
    """Return a number rounded to so many significant digits, with commas between thousands."""
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.12g}"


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
# By dtype, the gap between two experts' logits within which rounding can cause a routing flip, in
# standard deviations of the router's logits.
NEAR_TIES = {"float32": 1e-4, "float16": 0.008, "bfloat16": 0.05}
# `locate` tests a suspect matrix by scaling it by this, and a suspect head by zeroing it.
MATRIX_GAIN = 1.25
