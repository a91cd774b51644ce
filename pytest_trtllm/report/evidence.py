"""Prepares the charts and the side-by-side texts that report.html draws from a verdict's data.

The data may come from an edited file. If a record is damaged, its drawings are left out.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import cycle
from statistics import fmean
from typing import Any, NamedTuple

from ..core.probes import PROBES
from ..core.statistics.drift import DriftStats, ProbeStats, RequestTokens, TokenDrift
from ..core.statistics.record import intact_record
from ..core.statistics.scores import PairedStats
from ..core.statistics.similarity import SimilarityStats, TextPair

# The bottom of the drift chart. The drift gate also treats less than this as noise.
_NEGLIGIBLE_DRIFT = 1e-4
_MAX_POINTS = 120
_MAX_TEXTS = 8
_MAX_STEPS = 400
_MAX_TEXT_LENGTH = 2000
_MAX_NAME_LENGTH = 300
# A word, or a single character, which is the unit in the scripts that have no spaces.
_WORD_OR_CHARACTER = re.compile(r"[^\W\u2e80-\ud7ff]+|.", re.S)


@dataclass(frozen=True)
class DriftChart:
    """The drift and the noise floor by output position, in a square of side 1.

    `engine` and `floor` are the points of SVG polylines, on a logarithmic scale with a drift of 1
    at the top. `ticks` has the x coordinate and the label of each mark on the position axis.
    """

    engine: str
    floor: str
    ticks: Sequence[tuple[float, str]]


class BiasBar(NamedTuple):
    """How far an engine's errors follow one known fault, as multiples of the size that fails.

    `low` and `high` are two standard errors from the `estimate`. The allowed range is -1 to 1.
    """

    title: str
    estimate: float
    low: float
    high: float


class ScoreChange(NamedTuple):
    """One sample's score before and on the engine, and the difference, in points."""

    name: str
    before: float
    after: float
    change: float


@dataclass(frozen=True)
class ScoreChart:
    """How the scores of `count` samples changed.

    Attributes:
        worse: The samples whose score dropped, the largest drop first.
        better: How many scores rose.
        bars: The changes from the worst to the best, or an evenly spaced subset of very many.
    """

    count: int
    worse: Sequence[ScoreChange]
    better: int
    bars: Sequence[float]


@dataclass(frozen=True)
class TokenView:
    """The steps of one request, each with its drift as a multiple of its noise floor."""

    title: str
    steps: Sequence[tuple[TokenDrift, float]]


@dataclass(frozen=True)
class TextDiff:
    """An expected and a generated text, as aligned (expected, actual) pieces."""

    title: str
    pieces: Sequence[tuple[str, str]]


def drift_chart(data: Mapping[str, Any]) -> DriftChart | None:
    """Return the chart of drift by output position, or None if the verdict has no such figures."""
    stats = intact_record(DriftStats, data)
    if not stats or not stats.positions:
        return None
    points = sorted(stats.positions)
    first_position = points[0].position
    span = points[-1].position - first_position
    group_size = math.ceil(len(points) / _MAX_POINTS)
    groups = [points[start : start + group_size] for start in range(0, len(points), group_size)]
    positions = [fmean(point.position for point in group) for group in groups]
    # A single position is drawn as a line across the whole chart.
    x_values = [(position - first_position) / span for position in positions] if span else [0, 1]
    tick_positions = sorted({round(first_position + span * step / 5) for step in range(6)})
    return DriftChart(
        engine=_polyline(x_values, [fmean(point.drift for point in group) for group in groups]),
        floor=_polyline(x_values, [fmean(point.floor for point in group) for group in groups]),
        ticks=[((tick - first_position) / (span or 1), f"{tick:,}") for tick in tick_positions],
    )


def _polyline(x_values: Sequence[float], drifts: Sequence[float]) -> str:
    """Return the points of an SVG polyline that plots drifts on the chart's logarithmic scale."""
    clipped = [min(max(drift, _NEGLIGIBLE_DRIFT), 1) for drift in drifts]
    y_values = [math.log(drift, _NEGLIGIBLE_DRIFT) for drift in clipped]
    return " ".join(f"{x:.3f},{y:.3f}" for x, y in zip(x_values, cycle(y_values)))


def bias_bars(data: Mapping[str, Any]) -> list[BiasBar]:
    """Return the fit of each known fault, the largest first, or [] if all are within their limits.

    Such a failure may lie under the noise floor, where the chart of drift does not show it.
    """
    stats = intact_record(ProbeStats, data)
    bars = []
    for name, fit in stats.probes.items() if stats else ():
        if name not in PROBES or fit.limit <= 0:
            continue
        ends = (fit.size, fit.size - 2 * fit.error, fit.size + 2 * fit.error)
        bar = BiasBar(PROBES[name].title, *(end / fit.limit for end in ends))
        if all(map(math.isfinite, bar[1:])):
            bars.append(bar)
    bars.sort(key=lambda bar: -abs(bar.estimate))
    return bars if bars and abs(bars[0].estimate) > 1 else []


def score_chart(data: Mapping[str, Any]) -> ScoreChart | None:
    """Return the chart of each sample's change in score, or None if the verdict has no scores."""
    stats = intact_record(PairedStats, data)
    if not stats or not stats.after:
        return None
    changes = [
        ScoreChange(name, before, after, after - before)
        for name, before, after in zip(stats.names, stats.before, stats.after, strict=True)
    ]
    changes.sort(key=lambda sample: sample.change)
    bar_count = min(len(changes), _MAX_POINTS)
    drawn = [round(bar * (len(changes) - 1) / (bar_count - 1 or 1)) for bar in range(bar_count)]
    return ScoreChart(
        count=len(changes),
        worse=[sample for sample in changes if sample.change < 0],
        better=sum(sample.change > 0 for sample in changes),
        bars=[changes[index].change for index in drawn],
    )


def token_views(data: Mapping[str, Any]) -> list[TokenView]:
    """Return the token-by-token view of each of the worst requests that a drift verdict kept."""
    stats = intact_record(DriftStats, data)
    requests = stats.texts[:_MAX_TEXTS] if stats else ()
    return [_token_view(request) for request in requests if request.steps]


def _token_view(request: RequestTokens) -> TokenView:
    """Return a request's steps with their ratios to the floor; of many, those around the worst."""
    steps = request.steps
    # One step's own floor is mostly luck, so it counts as at least the request's mean.
    mean_floor = fmean(step.floor for step in steps)
    ratios = [
        max(step.drift, 0) / (max(step.floor, mean_floor, 0) + _NEGLIGIBLE_DRIFT) for step in steps
    ]
    worst_index = ratios.index(max(ratios))
    start = max(min(worst_index - _MAX_STEPS // 2, len(steps) - _MAX_STEPS), 0)
    title = request.name[:_MAX_NAME_LENGTH]
    if request.loops:
        title += ", on which the model repeats itself in float32 too"
    if len(steps) > _MAX_STEPS:
        title += f", {_MAX_STEPS} of its {len(steps):,} steps, around the worst"
    return TokenView(title, list(zip(steps, ratios, strict=True))[start : start + _MAX_STEPS])


def text_diffs(data: Mapping[str, Any]) -> list[TextDiff]:
    """Return a diff of each pair of texts that a similarity verdict kept and that differ.

    If none differs, the first pair is returned as an example.
    """
    stats = intact_record(SimilarityStats, data)
    pairs = stats.samples[:_MAX_TEXTS] if stats else ()
    differing = [pair for pair in pairs if pair.expected != pair.actual]
    return [_text_diff(pair) for pair in differing or pairs[:1]]


def _text_diff(pair: TextPair) -> TextDiff:
    """Align the starts of an expected and a generated text word by word."""
    expected = _WORD_OR_CHARACTER.findall(pair.expected[:_MAX_TEXT_LENGTH])
    actual = _WORD_OR_CHARACTER.findall(pair.actual[:_MAX_TEXT_LENGTH])
    edits = SequenceMatcher(None, expected, actual).get_opcodes()
    pieces = [
        ("".join(expected[expected_start:expected_end]), "".join(actual[actual_start:actual_end]))
        for _, expected_start, expected_end, actual_start, actual_end in edits
    ]
    title = pair.name[:_MAX_NAME_LENGTH]
    if pair.similarity is not None:
        title += f": similarity {pair.similarity:.2f}"
    return TextDiff(title, pieces)
