"""A known fault that was fitted to an engine's logprobs, with its size and confidence interval."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .probes import KNOWN_FAULTS, Probe
from .statistics.drift import DriftDiagnosis, FaultSize

# A fault is named if it explains this share of the error that rounding does not.
_NAMING_SHARE = 0.85
# Rounding to 8 bits cannot be reproduced exactly, as any other error changes what is rounded. But
# its errors are like a fingerprint, with which no other fault correlates, so less is enough.
_PARTIAL_NAMING_SHARE = 0.15


@dataclass(frozen=True)
class FaultFit:
    """One known fault, at the size that best explains an engine's error.

    Attributes:
        name: Its key in `KNOWN_FAULTS`.
        original: The model's own value of the number that the fault changes.
        size: Its size as a multiple of its probe. `value` has that in the number's own unit.
        margin: Half the width of the size's confidence interval.
        share: The share of the error's variance that it explains, or None if that is unknown.
        variant: For a discrete fault that takes several forms, a phrase on the one that fits.
    """

    name: str
    original: float
    size: float
    margin: float
    share: float | None = None
    variant: str = ""

    @property
    def probe(self) -> Probe:
        """The description of this kind of fault."""
        return KNOWN_FAULTS[self.name]

    @property
    def value(self) -> float:
        """What the model's number acts like in the engine. For a discrete fault it is `size`."""
        return self.size if self.probe.fault else self.probe.implied_value(self.original, self.size)

    @property
    def interval(self) -> tuple[float, float]:
        """The ends of the confidence interval of `value`. The upper one may be infinite."""
        if self.probe.fault:
            return self.size - self.margin, self.size + self.margin
        return self.probe.interval(self.original, self.size, self.margin)

    def sentence(self) -> str | None:
        """Return the sentence that reports the fault, or None if no such fault has this size."""
        sentence = self.probe.sentence(self.original, self.size, self.margin)
        if sentence and self.variant:
            sentence += f" ({self.variant})"
        if sentence and self.share is not None:
            # Rounded down, as no fault explains all of an error that includes rounding.
            sentence += f", which explains {int(100 * self.share)}% of the error"
        return sentence

    def diagnosis(self) -> DriftDiagnosis:
        """Return the record in which a verdict stores the fault's name and size."""
        value, low, high = (
            number if math.isfinite(number) else None for number in (self.value, *self.interval)
        )
        size = FaultSize(value=value, low=low, high=high, share=self.share)
        return DriftDiagnosis(fault=self.name, fault_size=size)

    def explains(self, rounding_share: float = 0.0) -> bool:
        """Return whether the fault explains enough of the error to be named as its cause.

        `rounding_share` is the share of the error's variance that a healthy engine would have too.
        Another large fault can resemble a wrong number in part, so most of the rest is required.
        """
        needed = _PARTIAL_NAMING_SHARE
        if not self.probe.partial:
            needed = max(needed, _NAMING_SHARE * (1 - rounding_share))
        return self.share is not None and self.share >= needed and self.sentence() is not None
