"""The page's drawings, as inline SVG that its style sheet colours."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean

from .markup import Content, Markup, tag

# Less drift than this is noise to the gate too.
NOISE = 1e-4
_WIDTH, _HEIGHT = 960, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 944, 10, 174
_MOST_POINTS = 120

Point = tuple[float, float, float]


def drift_by_position(points: Sequence[Point]) -> Markup:
    """Each point is a position, its drift and its floor. The scale is logarithmic."""
    ordered = sorted(points)
    first, last = ordered[0][0], ordered[-1][0]
    size = math.ceil(len(ordered) / _MOST_POINTS)
    groups = [ordered[at : at + size] for at in range(0, len(ordered), size)]
    means = [[fmean(column) for column in zip(*group, strict=True)] for group in groups]

    def x(position: float) -> float:
        return _between(_LEFT, _RIGHT, (position - first) / (last - first or 1))

    def y(value: float) -> float:
        # The same for every check, so that their drawings can be compared: from noise to 1.
        return _between(_TOP, _BOTTOM, math.log(min(max(value, NOISE), 1), NOISE))

    drift, floor = (" ".join(f"{x(row[0])},{y(row[side])}" for row in means) for side in (1, 2))
    if len(means) == 1:
        drift, floor = (f"{line} {_RIGHT},{line.partition(',')[2]}" for line in (drift, floor))
    positions = {round(first + (last - first) * step / 5) for step in range(6)}
    return _frame(
        "Mean drift at each position, against the floor",
        "position in the output",
        [(x(position), f"{position:,}") for position in sorted(positions)],
        [(y(NOISE), f"≤{NOISE:g}"), *((y(value), f"{value:g}") for value in (1e-3, 0.01, 0.1, 1))],
        # The floor's area covers the drift's, and leaves what is in excess.
        [_area(drift, "over"), _area(floor, "under")],
        [
            tag("polyline", points=floor, class_="floor"),
            tag("polyline", points=drift, class_="drift"),
        ],
    )


def score_changes(changes: Sequence[float]) -> Markup:
    """A bar a sample, from the worst change to the best. Of very many, evenly spaced ones."""
    ordered = sorted(changes)
    count = min(len(ordered), _MOST_POINTS)
    shown = [ordered[round(at * (len(ordered) - 1) / (count - 1 or 1))] for at in range(count)]
    most = max(-shown[0], shown[-1]) or 1.0
    step = (_RIGHT - _LEFT) / count

    def y(change: float) -> float:
        return _between(_TOP, _BOTTOM, (1 - change / most) / 2)

    def bars(sign: int) -> str:
        return "".join(
            f"M{_LEFT + (at + 0.1) * step:.1f} {y(0)}V{y(change)}h{0.8 * step:.1f}V{y(0)}z"
            for at, change in enumerate(shown)
            if sign * change > 0
        )

    return _frame(
        "The change in each sample's score",
        f"{len(ordered):,} samples, from the worst change to the best",
        [],
        [(y(value), f"{value:+.3g}" if value else "0") for value in (-most, 0, most)],
        None,
        [tag("path", d=bars(-1), class_="worse"), tag("path", d=bars(1), class_="better")],
    )


def _between(start: float, end: float, share: float) -> float:
    return round(start + (end - start) * share, 1)


def _area(line: str, kind: str) -> Markup:
    return tag("polygon", points=f"{_LEFT},{_BOTTOM} {line} {_RIGHT},{_BOTTOM}", class_=kind)


def _frame(
    label: str,
    axis: str,
    across: Sequence[tuple[float, str]],
    up: Sequence[tuple[float, str]],
    behind: Content,
    marks: Content,
) -> Markup:
    return tag(
        "svg",
        behind,
        tag("path", d="".join(f"M{_LEFT} {y}H{_RIGHT}" for y, _ in up), class_="rule"),
        (tag("text", text, x=_LEFT - 7, y=round(y + 4), class_="up") for y, text in up),
        (tag("text", text, x=x, y=_BOTTOM + 16) for x, text in across),
        tag("text", axis, x=(_LEFT + _RIGHT) // 2, y=_HEIGHT - 4),
        marks,
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label=label,
    )
