"""A known fault that was fitted to an engine's logprobs, with its size and confidence interval."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .probes import KNOWN_FAULTS, Probe, digits_to_distinguish, rounded_text
from .statistics.drift import DriftDiagnosis, FaultSize, ValueRange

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
        limit: The size, of either sign, above which the check fails, if it has such a limit.
    """

    name: str
    original: float
    size: float
    margin: float
    share: float | None = None
    variant: str = ""
    limit: float | None = None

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
        return self._values_within(self.size, self.margin)

    @property
    def allowed(self) -> tuple[float, float] | None:
        """The lowest and the highest `value` that pass the check, or None without a `limit`."""
        return None if self.limit is None else self._values_within(0.0, self.limit)

    def _values_within(self, size: float, margin: float) -> tuple[float, float]:
        """Return the lowest and the highest `value` of the sizes within `margin` of `size`."""
        if self.probe.fault:
            return size - margin, size + margin
        return self.probe.interval(self.original, size, margin)

    def table_cells(self) -> tuple[str, str] | None:
        """Return the estimate and its allowed range for a verdict's row, or None without one."""
        if self.allowed is None:
            return None
        if self.probe.fault:
            return (
                f"fit to {self.probe.title} {self.size:+.2f}",
                f"-{self.limit:.2f} to {self.limit:.2f}",
            )
        digits = digits_to_distinguish(self.value, self.original)
        low, high = (rounded_text(end, digits) for end in self.allowed)
        return f"{self.probe.title} {rounded_text(self.value, digits)}", f"{low} to {high}"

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
        low, high = map(_finite, self.interval)
        size = FaultSize(
            value=_finite(self.value),
            low=low,
            high=high,
            share=self.share,
            expected=0.0 if self.probe.fault else self.original,
            allowed=ValueRange(*map(_finite, self.allowed)) if self.allowed else None,
        )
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


def _finite(number: float) -> float | None:
    """Return the number, or None in place of infinity, which JSON cannot store."""
    return number if math.isfinite(number) else None
