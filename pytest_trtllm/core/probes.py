"""Probes: small known changes to the oracle, of the kinds that go wrong in real engines.

This module describes them. backends/oracle/probes.py applies them to a model, and the `drift` check
compares an engine's drift with the effect of each.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

# This keeps a power of a probe's factor from overflowing.
_MAX_EXPONENT = 300
# The confidence of the interval that is given with a fault's size.
CONFIDENCE = 0.95
# A fault that just reaches a check's limit on average fails only half of the time, and robust
# weights understate it. This many times that size fails nearly always.
POWER_MARGIN = 1.5


@dataclass(frozen=True)
class Probe:
    """One kind of fault. It multiplies a number of the model by `factor`, or is a discrete change.

    The *size* of an engine's fault is its effect as a multiple of the probe's.

    Attributes:
        title: For messages, the number that the probe changes, or the discrete change itself.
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

    def size_of(self, ratio: float) -> float:
        """Return the size of a fault that multiplies the model's number by a positive `ratio`."""
        if not self.power:
            return math.log(ratio, self.factor)
        return float((ratio**self.power - 1) / (self.factor**self.power - 1))

    def interval(self, original: float, size: float, margin: float) -> tuple[float, float]:
        """Return the lowest and highest implied value for sizes within `margin` of `size`."""
        ends = [self.implied_value(original, size + change) for change in (-margin, margin)]
        return min(ends), max(ends)

    @property
    def mistake(self) -> str:
        """A few words for an engine's fault of this kind, such as "a wrong RoPE base"."""
        return self.title if self.fault else f"a wrong {self.title}"

    @property
    def counts_tokens(self) -> bool:
        """Whether this is a discrete fault whose size is a number of tokens, with a sign."""
        return "{}" in self.fault

    def sentence(self, original: float, size: float, margin: float) -> str | None:
        """Return the sentence that reports a fault of this kind and `size`, for a failed check.

        `original` is the model's value of the probed number, and `margin` is half the width of the
        size's confidence interval. None means that this is a discrete fault, which cannot have
        that size.
        """
        interval = f"{CONFIDENCE:.0%} interval"
        if not self.fault:
            implied = self.implied_value(original, size)
            digits = digits_to_distinguish(implied, original)
            actual, expected = rounded_text(implied, digits), rounded_text(original, digits)
            low, high = self.interval(original, size, margin)
            ends = range_text(low, high, digits)
            return f"the {self.title} acts like {actual}, not {expected} ({interval} {ends})"
        if not self.counts_tokens:
            return self.fault if 0 < size < 2 else None
        if not round(size):
            return None
        sentence = self.fault.format(f"{round(size):+d}")
        fewest, most = round(size - margin), round(size + margin)
        return sentence if fewest == most else f"{sentence} ({interval} {fewest:+d} to {most:+d})"

    def seen(self, limit: float) -> str | None:
        """Return words for the smallest such fault that a passed check would have detected.

        `limit` is the fitted size above which it fails, and an example is "RoPE base 2% off".
        None means that even a whole discrete fault, or a hundredfold error, might go unnoticed.
        """
        size = POWER_MARGIN * limit
        if self.fault:
            if size > 1 or self.partial:
                return None
            return f"{self.title} by one token" if self.counts_tokens else self.title
        error = abs(self.implied_value(1.0, size) - 1)
        return f"{self.title} {rounded_text(100 * error, 2)}% off" if error < 100 else None


def digits_to_distinguish(value: float, original: float) -> int:
    """Return the significant digits with which to print a value beside the model's own."""
    return 4 if math.isclose(value, original, rel_tol=0.05) else 3


def range_text(low: float, high: float, digits: int) -> str:
    """Return a range as "9,340 to 10,800", with its ends rounded outwards to so many digits."""
    return f"{rounded_text(low, digits, math.floor)} to {rounded_text(high, digits, math.ceil)}"


def rounded_text(value: float, digits: int, rounding: Callable[[float], int] = round) -> str:
    """Return a number rounded to so many significant digits, with commas between thousands."""
    if 0 < abs(value) < math.inf:
        last_digit = 10.0 ** (math.floor(math.log10(abs(value))) + 1 - digits)
        # The inner rounding keeps a float's last bit from moving an exact value by a whole digit.
        value = rounding(round(value / last_digit, 6)) * last_digit
    return f"{value:,.12g}"


PROBES = {
    "attention-scale": Probe("attention scale", 0.125, 1.02),
    "attention-cap": Probe("attention soft-cap", 0.1, 2, -2),
    "logit-cap": Probe("logit soft-cap", 0.1, 2, -2),
    "rope-base": Probe("RoPE base", 0.2, 1.1),
    "rope-factor": Probe("RoPE scaling factor", 0.1, 0.5, -1),
    "norm-epsilon": Probe("norm epsilon", 0.15, 4, 1),
    # Behind a norm, larger embeddings and smaller outputs of the layers are the same thing, so
    # a wrong scale of the residual branches is reported under this name too.
    "embedding-scale": Probe("embedding scale", 0.25, 1.02),
    "lora-scale": Probe("LoRA scale", 0.2, 1.05),
    "position": Probe(
        "a shift of the decode positions", 0.25, fault="decode positions are off by {}", decode=True
    ),
    "window": Probe("a shift of the sliding window", 0.25, fault="the sliding window is off by {}"),
    "activation": Probe(
        "a wrong activation function", 0.25, fault="the activation function acts like another one"
    ),
    "fp8-kv": Probe(
        "an FP8 KV cache", 0.1, fault="the KV cache acts as if rounded to FP8", partial=True
    ),
    "int8-kv": Probe(
        "an INT8 KV cache", 0.1, fault="the KV cache acts as if rounded to INT8", partial=True
    ),
    "router-bias": Probe("a lost router bias", 0.25, fault="the router acts as if it had no bias"),
    "router-norm": Probe(
        "a flipped norm_topk_prob", 0.25, fault="norm_topk_prob acts as if it were flipped"
    ),
}
# These have no signature in a reference. Only the search after a failure tries them.
_SEARCHED_ONLY = {
    "fp8-weights": Probe(
        "FP8 weights", 0.1, fault="the weights act as if rounded to FP8", partial=True
    ),
    "rope-unscaled": Probe("no RoPE scaling", 0.25, fault="RoPE acts as if it had no scaling"),
    "rope-layers": Probe(
        "one RoPE for all layers", 0.25, fault="all layers act as if they had the same RoPE"
    ),
    "rope-pairs": Probe("other RoPE pairs", 0.25, fault="RoPE rotates the wrong pairs of channels"),
    "no-window": Probe("no window", 0.25, fault="the sliding window acts as if it were ignored"),
}
# Every fault that a verdict can name.
KNOWN_FAULTS = PROBES | _SEARCHED_ONLY
# By dtype, the gap between two experts' logits within which rounding can cause a routing flip, in
# standard deviations of the router's logits.
NEAR_TIES = {"float32": 1e-4, "float16": 0.008, "bfloat16": 0.05}
