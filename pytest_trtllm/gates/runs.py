"""Is one stored result surely worse than another of the same check, request by request?"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ..core.verdict import REGRESSION, Result
from . import paired
from .distance import EPSILON
from .intervals import reach

# Two healthy engines round differently, and one may drift this many times as much as the other.
MARGIN = 1.25
# And it may lose this many points of a smooth score, which is 0.1% of a perplexity.
_SMOOTH = 0.1
# What a damaged results.json raises.
_DAMAGE = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


@dataclass(frozen=True)
class Difference:
    """`worse` is None where the two have nothing to be compared on."""

    worse: bool | None
    text: str


def figure(result: Result) -> tuple[str, float] | None:
    """What a check's history shows: a name, and a value that no baseline bears on."""
    data = result.data
    with suppress(*_DAMAGE):
        if result.gate == "drift":
            return "drift", fmean(math.exp(log) for s in _stages(data) for log in s) - EPSILON
        if "means" in data:
            metric = paired.Metric(**data["metric"])
            return str(metric.title), float(metric.value(data["means"][metric.name]))
        if "kl" in data:
            return "perplexity", float(data["after"])
    return None


def difference(old: Result, new: Result, alpha: float) -> Difference:
    if not (old.judged and new.judged):
        return Difference(None, f"{old.status}, then {new.status}")
    found = Difference(None, "their requests differ")
    with suppress(*_DAMAGE):
        if old.gate == new.gate == "drift":
            found = _drift(old, new, alpha) or found
        elif old.gate == new.gate == "paired":
            sides = ([one.data, *one.data.get("others", ())] for one in (old, new))
            pairs = list(zip(*sides, strict=False))
            each = filter(None, (_scores(then, now, alpha / len(pairs)) for then, now in pairs))
            found = max(each, key=lambda one: bool(one.worse), default=found)
        else:
            found = Difference(False, f"{old.status}, then {new.status}")
    # A fault that the direction shows leaves the size of the drift as it was.
    if new.status == REGRESSION != old.status and not found.worse:
        return Difference(True, f"now a regression: {new.summary}")
    return found


def _stages(data: Mapping[str, Any]) -> list[list[float]]:
    """By stage, the logarithm of each request's drift. Named stages keep only their ratios."""
    if stages := data.get("stages"):
        floors = [math.log(stage["floor"] + EPSILON) for stage in stages.values()]
        pairs = zip(stages.values(), floors, strict=True)
        return [[log + floor for log in stage["ratios"]["whole"]] for stage, floor in pairs]
    return [[math.log(drift + EPSILON) for drift, _ in data["requests"]]]


def _drift(old: Result, new: Result, alpha: float) -> Difference | None:
    """By the worst stage. The same reference, or a like floor, shows the same requests."""
    reference, floors = old.provenance.get("reference"), (old.data["floor"], new.data["floor"])
    same = reference and reference == new.provenance.get("reference")
    same = same or math.isclose(*floors, rel_tol=0.1, abs_tol=EPSILON)
    if not same or old.data["evidence"] != new.data["evidence"]:
        return None
    stages, found = list(zip(_stages(old.data), _stages(new.data), strict=True)), []
    for stage in stages:
        logs = [after - before for before, after in zip(*stage, strict=True)]
        found.append((fmean(logs) - reach(logs, alpha / len(stages)), fmean(logs), len(logs)))
    least, typical, count = max(found)
    text = f"{math.exp(typical):.2f} times the drift, on {count} requests"
    return Difference(least > math.log(MARGIN), text)


def _scores(old: Mapping[str, Any], new: Mapping[str, Any], alpha: float) -> Difference | None:
    """On the samples that both reached, as a run that fails stops early."""
    scores = dict(zip(old["names"], old["after"], strict=True))
    both = [(scores[n], s) for n, s in zip(new["names"], new["after"], strict=True) if n in scores]
    if not both or (old["metric"], old["samples"]) != (new["metric"], new["samples"]):
        return None
    before, after = zip(*both, strict=True)
    least = paired.least_drop(before, after, alpha, binary=paired.is_binary(before, after))
    metric = paired.Metric(**new["metric"])
    change = " -> ".join(metric.spelled(fmean(side)) for side in (before, after))
    text = f"{metric.title} {change}, on {len(both):,} samples"
    return Difference(least > _SMOOTH * metric.smooth, text)
