"""What the page draws of a verdict's data. It is a user's file: what does not fit is left out."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from functools import cache
from itertools import cycle
from statistics import fmean
from typing import Annotated, Any

from pydantic import BaseModel, Field, OnErrorOmit, TypeAdapter

# Less drift than this is noise to the gate too.
NOISE = 1e-4
_MOST_POINTS = 120
_MOST_TEXTS = 8
_MOST_STEPS = 400
_MOST_CHARACTERS = 2000

_Number = Annotated[float, Field(gt=-1e15, lt=1e15, allow_inf_nan=False)]
_Data = Mapping[str, Any]


class _Request(BaseModel):
    name: str = ""
    # Position, phase, the expected token, the actual one, drift and floor.
    steps: list[OnErrorOmit[tuple[_Number, str, str, str, _Number, _Number]]]


class _Sample(BaseModel):
    name: str = ""
    expected: str
    actual: str = ""
    similarity: _Number | None = None


@cache
def _reader(row: Any) -> TypeAdapter[Any]:
    return TypeAdapter(list[OnErrorOmit[row]])


def _rows(value: Any, row: Any) -> list[Any]:
    return _reader(row).validate_python(value) if isinstance(value, list | tuple) else []


def drift(data: _Data) -> dict[str, Any] | None:
    """The lines are in a square of side 1, on one logarithmic scale from 1 down to NOISE."""
    points = sorted(_rows(data.get("positions"), tuple[_Number, _Number, _Number]))
    if not points:
        return None
    first, span = points[0][0], points[-1][0] - points[0][0]
    size = math.ceil(len(points) / _MOST_POINTS)
    groups = (points[at : at + size] for at in range(0, len(points), size))
    means = [[fmean(column) for column in zip(*group, strict=True)] for group in groups]

    def line(side: int) -> str:
        across = [(row[0] - first) / span for row in means] if span else [0, 1]
        down = [math.log(min(max(row[side], NOISE), 1), NOISE) for row in means]
        return " ".join(f"{x:.3f},{y:.3f}" for x, y in zip(across, cycle(down)))

    positions = sorted({round(first + span * step / 5) for step in range(6)})
    ticks = [((at - first) / (span or 1), f"{at:,}") for at in positions]
    return {"engine": line(1), "floor": line(2), "ticks": ticks}


def layers(data: _Data) -> list[float]:
    """From `locate`: how surely a part of each layer follows the drift."""
    found = data.get("located")
    values = _rows(found.get("layers"), _Number) if isinstance(found, Mapping) else []
    return [max(value, 0) for value in values[:1000]]


def scores(data: _Data) -> dict[str, Any] | None:
    """`bars` are the changes, from the worst to the best. Of very many, evenly spaced ones."""
    before, after, names = (_rows(data.get(key), Any) for key in ("before", "after", "names"))
    labels = map(str, names if len(names) == len(after) else range(len(after)))
    pairs = _rows(list(zip(labels, before, after, strict=False)), tuple[str, _Number, _Number])
    if not pairs:
        return None
    rows = sorted(((name, old, new, new - old) for name, old, new in pairs), key=lambda r: r[3])
    count = min(len(rows), _MOST_POINTS)
    bars = [rows[round(at * (len(rows) - 1) / (count - 1 or 1))][3] for at in range(count)]
    worse, better = [row for row in rows if row[3] < 0], sum(row[3] > 0 for row in rows)
    return {"count": len(rows), "worse": worse, "better": better, "bars": bars}


def requests(data: _Data) -> list[tuple[str, Sequence[Any]]]:
    """Each one's name and steps. A step ends with how many times its floor the drift is."""
    return [_around_worst(r) for r in _rows(data.get("texts"), _Request)[:_MOST_TEXTS] if r.steps]


def _around_worst(request: _Request) -> tuple[str, Sequence[Any]]:
    name, steps = request.name[:300], request.steps
    # One step's own floor is mostly luck.
    usual = fmean(floor for *_, floor in steps)
    times = [max(drift, 0) / (max(floor, usual, 0) + NOISE) for *_, drift, floor in steps]
    start = max(min(times.index(max(times)) - _MOST_STEPS // 2, len(steps) - _MOST_STEPS), 0)
    if len(steps) > _MOST_STEPS:
        name += f", {_MOST_STEPS} of its {len(steps):,} steps, around the worst"
    return name, [(*step, n) for step, n in zip(steps, times, strict=True)][start:][:_MOST_STEPS]


def samples(data: _Data) -> list[tuple[str, Sequence[Any]]]:
    """Those that differ, or else one: its name, and its pieces as (expected, actual)."""
    found = _rows(data.get("samples"), _Sample)[:_MOST_TEXTS]
    return list(map(_contrast, [one for one in found if one.expected != one.actual] or found[:1]))


def _contrast(sample: _Sample) -> tuple[str, Sequence[Any]]:
    # Words, and single characters in the scripts that have no spaces.
    old, new = (
        re.findall(r"[^\W\u2e80-\ud7ff]+|.", text[:_MOST_CHARACTERS], re.S)
        for text in (sample.expected, sample.actual)
    )
    edits = SequenceMatcher(None, old, new).get_opcodes()
    score = "" if sample.similarity is None else f": similarity {sample.similarity:.2f}"
    pieces = [("".join(old[a:b]), "".join(new[c:d])) for _, a, b, c, d in edits]
    return sample.name[:300] + score, pieces
