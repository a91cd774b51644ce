"""What the page shows of a verdict's data. It is a user's file: what does not fit is left out."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from statistics import fmean
from typing import Any

from . import charts
from .markup import Content, Markup, tag

_NUMBER = float
_STEP = (_NUMBER, str, str, str, _NUMBER, _NUMBER)
# A token is coloured by how many of these multiples of its floor the drift is above.
_HEAT = (2, 4, 10)
_MOST_TEXTS = 8
_MOST_STEPS = 400
_MOST_CHARACTERS = 2000
_MOST_ROWS = 10


def drawings(data: Mapping[str, Any]) -> Iterator[Markup]:
    if points := _rows(data.get("positions"), (_NUMBER,) * 3):
        key = (tag("span", "engine", class_="key drift"), tag("span", "floor", class_="key floor"))
        yield _part("Drift by position", key, charts.drift_by_position(points))
    if scores := _scores(data):
        yield _score_changes(scores)


def texts(data: Mapping[str, Any]) -> Iterator[Markup]:
    requests = [(one, _rows(one.get("steps"), _STEP)) for one in _objects(data.get("texts"))]
    if shown := [_tokens(str(one.get("name", "")), steps) for one, steps in requests if steps]:
        key = [tag("span", f"over {n}x", class_=f"h{at}") for at, n in enumerate(_HEAT, 1)]
        legend = ("drift ", key, "the floor", tag("span", "a different token", class_="other"))
        note = "After a different token, the engine was put back on the expected text."
        yield _part("The worst requests, by token", legend, shown, tag("p", note, class_="aside"))
    if samples := [one for one in _objects(data.get("samples")) if "expected" in one]:
        differing = [one for one in samples if one["expected"] != one.get("actual")]
        key = [tag("span", "differs", class_="h2")]
        yield _part("The least similar texts", key, map(_contrast, differing or samples[:1]))


def _fits(value: Any, kind: type) -> bool:
    # NaN is not less than anything.
    return (
        isinstance(value, str) if kind is str else type(value) in (int, float) and abs(value) < 1e15
    )


def _list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else ()


def _rows(value: Any, kinds: Sequence[type]) -> list[Any]:
    rows = (tuple(_list(row)[: len(kinds)]) for row in _list(value))
    return [row for row in rows if len(row) == len(kinds) and all(map(_fits, row, kinds))]


def _objects(value: Any) -> list[Mapping[str, Any]]:
    return [one for one in _list(value) if isinstance(one, Mapping)][:_MOST_TEXTS]


def _part(title: str, legend: Content, *content: Content) -> Markup:
    return tag("section", tag("h3", title, tag("span", legend, class_="legend")), content)


def _sides(name: Content, expected: Content, actual: Content) -> Markup:
    sides = (
        tag("div", tag("b", label), tag("p", text, dir="auto", class_=f"text {label}"))
        for label, text in (("expected", expected), ("actual", actual))
    )
    return tag("div", tag("h4", name), sides, class_="pair")


def _tokens(name: str, steps: Sequence[Any]) -> Markup:
    # One step's own floor is mostly luck.
    usual = fmean(step[5] for step in steps)
    times = [max(step[4], 0) / (max(step[5], usual, 0) + charts.NOISE) for step in steps]
    start = 0
    if len(steps) > _MOST_STEPS:
        start = min(max(times.index(max(times)) - _MOST_STEPS // 2, 0), len(steps) - _MOST_STEPS)
        name += f", {_MOST_STEPS} of its {len(steps):,} steps, around the worst"
    expected, actual = [], []
    for step, ratio in list(zip(steps, times, strict=True))[start : start + _MOST_STEPS]:
        position, phase, wanted, token, drift, floor = step
        other = " other" * (wanted != token)
        heat = sum(ratio > limit for limit in _HEAT)
        about = f"position {position:g}, {phase:.20}: drift {drift:.2g}, floor {floor:.2g}"
        expected.append(tag("span", _token(wanted), class_=f"h{heat}{other}"))
        actual.append(tag("span", _token(token), class_=f"h{heat}{other}", title=about))
    return _sides(name[:300], expected, actual)


def _token(text: str) -> str:
    """On one line, so that both sides wrap alike."""
    return text[:100].replace("\n", "↵") or "∅"


def _contrast(sample: Mapping[str, Any]) -> Markup:
    name, *both = (
        str(sample.get(k, ""))[:_MOST_CHARACTERS] for k in ("name", "expected", "actual")
    )
    # Words, and single characters in the scripts that have no spaces.
    words = [re.findall(r"[^\W\u2e80-\ud7ff]+|.", text, re.S) for text in both]
    sides: list[list[Content]] = [[], []]
    for kind, *bounds in SequenceMatcher(None, words[0], words[1]).get_opcodes():
        for side, (start, end) in enumerate((bounds[:2], bounds[2:])):
            if text := "".join(words[side][start:end]):
                sides[side].append(text if kind == "equal" else tag("span", text, class_="h2"))
    if _fits(sample.get("similarity"), _NUMBER):
        name += f": similarity {sample['similarity']:.2f}"
    return _sides(name, *(side or tag("i", "nothing") for side in sides))


def _scores(data: Mapping[str, Any]) -> list[tuple[float, float, str]]:
    before, after, names = (_list(data.get(key)) for key in ("before", "after", "names"))
    labels = map(str, names if len(names) == len(after) else range(len(after)))
    return _rows(list(zip(before, after, labels, strict=False)), (_NUMBER, _NUMBER, str))


def _score_changes(scores: Sequence[tuple[float, float, str]]) -> Markup:
    changes = [new - old for old, new, _ in scores]
    fell = sorted((row for row in scores if row[1] < row[0]), key=lambda row: row[1] - row[0])
    rose = sum(change > 0 for change in changes)
    legend = (
        tag("span", f"{len(fell):,} worse", class_="key worse"),
        tag("span", f"{rose:,} better", class_="key better"),
        f"{len(scores) - len(fell) - rose:,} the same",
    )
    headings = ("The largest drops", "before", "after", "change")
    rows = [
        tag(
            "tr",
            (tag("td", c) for c in (name[:100], f"{old:.4g}", f"{new:.4g}", f"{new - old:+.4g}")),
        )
        for old, new, name in fell[:_MOST_ROWS]
    ]
    table = tag("table", tag("tr", (tag("th", text) for text in headings)), rows, class_="scores")
    drawing = charts.score_changes(changes) if any(changes) else None
    return _part("Change in score by sample", legend, drawing, table if rows else None)
