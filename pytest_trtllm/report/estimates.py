"""Prepares report.html's plots of a fault's estimated size, and its charts by layer or request.

The data may come from an edited file. If a record is damaged, its drawing is left out.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.parts import GAINS
from ..core.probes import KNOWN_FAULTS, digits_to_distinguish, range_text, rounded_text
from ..core.statistics.audit import AuditStats
from ..core.statistics.drift import DriftDiagnosis, DriftStats, FaultSize, LocateStats
from ..core.statistics.record import intact_record
from ..core.verdict import PASSED, Result
from .run_status import rule_text

# The share of a plot's width that is left free at each end, for the labels.
_PADDING = 0.1
# The audit's rules whose limit is a share of the error. So is that of a pass.
_RULES_ON_SHARES = ("wrong-part", "known-fault", "systematic")
_MAX_BARS = 1000
_MAX_TITLE_LENGTH = 200


@dataclass(frozen=True)
class Mark:
    """A value or a range on a plot's axis: its `text`, and its ends from 0 (left) to 1 (right)."""

    text: str
    start: float
    end: float


@dataclass(frozen=True)
class EstimatePlot:
    """What a number of the model acts like in the engine, beside what it should be.

    `allowed` is the range in which the check passes, or None if it has no such range.
    """

    title: str
    estimate: Mark
    interval: Mark
    expected: Mark
    allowed: Mark | None


@dataclass(frozen=True)
class BarChart:
    """A value for each layer or request, and the `limit` above which one fails, if there is one.

    `culprits` has the indices of the bars that are marked as the cause of the failure.
    """

    values: Sequence[float]
    limit: float | None
    culprits: Sequence[int]


def estimate_plot(data: Mapping[str, Any]) -> EstimatePlot | None:
    """Return the plot of the fault or the part that a verdict names, or None if it names none."""
    return _plot_of_named_fault(data) or _plot_of_named_part(data)


def _plot_of_named_fault(data: Mapping[str, Any]) -> EstimatePlot | None:
    """Return the plot of a known fault, such as a wrong RoPE base, or None if there is none."""
    diagnosis = intact_record(DriftDiagnosis, data)
    if not diagnosis or diagnosis.fault not in KNOWN_FAULTS or not diagnosis.fault_size:
        return None
    probe = KNOWN_FAULTS[str(diagnosis.fault)]
    title = f"What the {probe.title} acts like"
    if probe.fault:
        title = f"The errors' fit to {probe.title}, where 1 is its whole effect"
    return _plot(title, diagnosis.fault_size)


def _plot_of_named_part(data: Mapping[str, Any]) -> EstimatePlot | None:
    """Return the plot of the scale of the head, matrix or expert that failed an audit, or None."""
    stats = intact_record(AuditStats, data)
    if not stats or data.get("rule") != "wrong-part" or not stats.audit.suspects:
        return None
    part = stats.audit.suspects[0]
    if part.kind not in GAINS:
        return None
    gain = 1 + part.size
    size = FaultSize(value=gain, low=gain - part.margin, high=gain + part.margin, expected=1.0)
    title = f"The scale of {part.place}, {' or '.join(part.names)}"
    return _plot(title[:_MAX_TITLE_LENGTH], size)


def _plot(title: str, size: FaultSize) -> EstimatePlot | None:
    """Lay a fault's size out on an axis, or return None if it lacks the model's own value."""
    expected = size.expected
    if expected is None:
        return None
    value, low, high = map(_or_infinity, (size.value, size.low, size.high))
    allowed = tuple(map(_or_infinity, size.allowed or ()))
    finite = [number for number in (expected, value, low, high, *allowed) if math.isfinite(number)]
    least, span = min(finite), max(finite) - min(finite)
    if not span:
        return None

    def place(number: float) -> float:
        """Return where a number lies on the axis. Infinity lies at its very end."""
        return min(_PADDING + (1 - 2 * _PADDING) * (number - least) / span, 1.0)

    def mark(text: str, *numbers: float) -> Mark:
        """Return the mark of one number, or of the range between two."""
        return Mark(text, place(min(numbers)), place(max(numbers)))

    digits = digits_to_distinguish(value, expected)
    allowed_text = " to ".join(rounded_text(end, digits) for end in allowed)
    return EstimatePlot(
        title=title,
        estimate=mark(rounded_text(value, digits), value),
        interval=mark(range_text(low, high, digits), low, high),
        expected=mark(rounded_text(expected, digits), expected),
        allowed=mark(allowed_text, *allowed) if allowed else None,
    )


def _or_infinity(number: float | None) -> float:
    """Return a stored number, in which None stands for infinity."""
    return math.inf if number is None else number


def request_ratios(data: Mapping[str, Any]) -> BarChart | None:
    """Return each request's drift in noise floors, or None if no request is an outlier."""
    stats = intact_record(DriftStats, data)
    if not stats or not stats.outlier_ratios or stats.ratios.outlier <= 0:
        return None
    ratios, limit = [max(ratio, 0) for ratio in stats.outlier_ratios], stats.ratios.outlier
    if len(ratios) > _MAX_BARS:
        return None
    return BarChart(ratios, limit, [index for index, ratio in enumerate(ratios) if ratio > limit])


def layer_t_values(data: Mapping[str, Any]) -> BarChart | None:
    """Return the highest t value that `locate` found in each layer, or None if it has not run."""
    stats = intact_record(LocateStats, data)
    if not stats:
        return None
    t_values = [max(value, 0) for value in stats.located.layers[:_MAX_BARS]]
    return BarChart(t_values, None, _highest(t_values))


def layer_shares(result: Result) -> BarChart | None:
    """Return, for each layer, the percentage of an audit's errors that its best part explains."""
    stats = intact_record(AuditStats, result.data)
    if not stats:
        return None
    is_share = result.status == PASSED or rule_text(result) in _RULES_ON_SHARES
    limit = result.limit if is_share else None
    percentages = [100 * min(max(share, 0), 1) for share in stats.audit.layers[:_MAX_BARS]]
    limit_percentage = 100 * limit if limit and 0 < limit <= 1 else None
    culprits = _highest(percentages) if rule_text(result) == "wrong-part" else []
    return BarChart(percentages, limit_percentage, culprits)


def _highest(values: Sequence[float]) -> list[int]:
    """Return the index of the highest value in a list, which is empty if there are no values."""
    return [values.index(max(values))] if values else []
