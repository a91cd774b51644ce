"""The metrics on which `compare` holds a stored result against an earlier one of the same check.

A result may have several: a speculation check has both a drift and an acceptance rate. So a metric
is recognised by the figures in the result's data, and not by the gate that decided the verdict.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import Any

from ...core.verdict import Result
from ...gates import checklist, paired
from ...gates.distance import EPSILON
from ...gates.intervals import least_centre, reach
from ...tasks.beams import rules as beams

# Two healthy engines round differently, so one may drift this many times as much as the other.
# The same holds for two sound exports of one model.
MARGIN = 1.25
# The points that a smooth score may lose, which is 0.1% of a perplexity.
_SMOOTH_LOSS = 0.1
# The share of the accepted draft tokens that may be lost, as in the suite's default tolerance.
_DRAFT_LOSS = 0.1
_SIMILARITY_LOSS = 0.02
# In nats a token. A few passages give a noisy perplexity, and an 8-bit export has almost no KL.
_PERPLEXITY_SLACK, _KL_SLACK = 0.02, 1e-3


@dataclass(frozen=True)
class Difference:
    """How the later of two results differs. `worse` is None if they cannot be compared."""

    worse: bool | None
    text: str


@dataclass(frozen=True)
class Figure:
    """One number for a check's history. It does not depend on any baseline."""

    name: str
    value: float


@dataclass(frozen=True)
class RunMetric:
    """A result has this metric if its data has one of `keys`.

    `compare` takes the earlier result, the later one and the false-alarm rate.
    """

    keys: Sequence[str]
    figure: Callable[[Result], Figure]
    compare: Callable[[Result, Result, float], Difference]

    def is_in(self, result: Result) -> bool:
        return any(key in result.data for key in self.keys)


@dataclass(frozen=True)
class _Stage:
    """The logarithms of each request's drift, and of its ratio to the noise floor."""

    drifts: Sequence[float]
    ratios: Sequence[float]


def _stages(data: Mapping[str, Any]) -> dict[str, _Stage]:
    if not data.get("stages"):
        drifts = [math.log(drift + EPSILON) for drift, _ in data["requests"]]
        floors = [math.log(floor + EPSILON) for _, floor in data["requests"]]
        return {"": _Stage(drifts, _changes(floors, drifts))}
    stages = {}
    for name, stage in data["stages"].items():
        # Named stages store only their ratios.
        ratios, floor = stage["ratios"]["whole"], math.log(stage["floor"] + EPSILON)
        stages[name] = _Stage([ratio + floor for ratio in ratios], ratios)
    return stages


def _changes(before: Sequence[float], after: Sequence[float]) -> list[float]:
    return [new - old for old, new in zip(before, after, strict=True)]


def _least_rise(before: Sequence[float], after: Sequence[float], alpha: float) -> float:
    """Return a lower confidence bound of how much the mean rose, paired where that is possible."""
    rise = fmean(after) - fmean(before)
    if len(before) == len(after):
        return rise - reach(_changes(before, after), alpha)
    return rise - math.hypot(reach(before, alpha), reach(after, alpha))


def _same_requests(old: Result, new: Result, epsilon: float) -> bool:
    """Return whether the two have one reference, or for want of its checksum a like noise floor."""
    references = old.provenance.get("reference"), new.provenance.get("reference")
    if all(references):
        return bool(references[0] == references[1])
    return math.isclose(old.data["floor"], new.data["floor"], rel_tol=0.1, abs_tol=epsilon)


def _drift_figure(result: Result) -> Figure:
    drifts = [math.exp(log) for stage in _stages(result.data).values() for log in stage.drifts]
    return Figure("drift", fmean(drifts) - EPSILON)


def _compare_drift(old: Result, new: Result, alpha: float) -> Difference:
    """Compare the worst stage. Other weights or prompts are compared in units of their floors."""
    if old.data["evidence"] != new.data["evidence"]:
        levels = f"{old.data['evidence']} -> {new.data['evidence']}"
        return Difference(None, f"the drift rests on other evidence ({levels})")
    before, after, same = _stages(old.data), _stages(new.data), _same_requests(old, new, EPSILON)
    names = [
        name for name in after if name in before and before[name].ratios and after[name].ratios
    ]
    if not names:
        return Difference(None, "the drift has no stage in common")
    rises = []
    for name in names:
        logs = [side[name].drifts if same else side[name].ratios for side in (before, after)]
        least = _least_rise(logs[0], logs[1], alpha / len(names))
        rises.append((least, fmean(logs[1]) - fmean(logs[0]), len(logs[1])))
    least, typical, count = max(rises)
    unit = "" if same else " relative to its noise floor"
    text = f"{math.exp(typical):.2f} times the drift{unit}, on {count} requests"
    return Difference(least > math.log(MARGIN), text)


def _score_figure(result: Result) -> Figure:
    metric = paired.Metric(**result.data["metric"])
    return Figure(str(metric.title), float(metric.value(result.data["means"][metric.name])))


def _compare_scores(old: Result, new: Result, alpha: float) -> Difference:
    before, after = (
        {data["metric"]["name"]: data for data in (result.data, *result.data.get("others", ()))}
        for result in (old, new)
    )
    names = [name for name in after if name in before]
    each = [_compare_metric(before[name], after[name], alpha / len(names)) for name in names]
    compared = [difference for difference in each if difference.worse is not None]
    unrelated = Difference(None, "their samples or metrics differ")
    return max(compared, key=lambda difference: bool(difference.worse), default=unrelated)


def _compare_metric(old: Mapping[str, Any], new: Mapping[str, Any], alpha: float) -> Difference:
    """Compare on the samples that both reached, as a run that fails stops early."""
    before, after = _paired(old["names"], old["after"], new["names"], new["after"])
    if not before or (old["metric"], old["samples"]) != (new["metric"], new["samples"]):
        return Difference(None, "their samples differ")
    least = paired.least_drop(before, after, alpha, binary=paired.is_binary(before, after))
    metric = paired.Metric(**new["metric"])
    change = " -> ".join(metric.spelled(fmean(side)) for side in (before, after))
    allowed = _SMOOTH_LOSS if metric.smooth else 0
    return Difference(least > allowed, f"{metric.title} {change}, on {len(after):,} samples")


def _paired(
    old_names: Sequence[str], old: Sequence[float], new_names: Sequence[str], new: Sequence[float]
) -> tuple[list[float], list[float]]:
    """Return the earlier and the later values of the names that both have."""
    earlier = dict(zip(old_names, old, strict=True))
    shared = [(name, value) for name, value in zip(new_names, new, strict=True) if name in earlier]
    return [earlier[name] for name, _ in shared], [value for _, value in shared]


def _rates(result: Result) -> list[float]:
    return [rate or 1.0 for rate in result.data["tokens_per_step"]]


def _speculation_figure(result: Result) -> Figure:
    return Figure("tokens a step", geometric_mean(_rates(result)))


def _compare_speculation(old: Result, new: Result, alpha: float) -> Difference:
    before, after = _rates(old), _rates(new)
    # A step gives one token with no draft at all, so only the rest can be lost.
    allowed = [math.log(rate - _DRAFT_LOSS * (rate - 1)) for rate in before]
    least_loss = _least_rise(list(map(math.log, after)), allowed, alpha)
    change = f"{geometric_mean(before):.2f} -> {geometric_mean(after):.2f}"
    return Difference(least_loss > 0, f"{change} tokens a step, on {len(after)} requests")


def _similarity_figure(result: Result) -> Figure:
    return Figure("similarity", fmean(result.data["ratios"]))


def _compare_similarity(old: Result, new: Result, alpha: float) -> Difference:
    columns = (result.data[key] for result in (old, new) for key in ("names", "ratios"))
    before, after = _paired(*columns)
    if not before:
        return Difference(None, "their prompts differ")
    least_loss = least_centre(_changes(after, before), alpha)
    text = f"similarity {fmean(before):.2f} -> {fmean(after):.2f}, on {len(after)} texts"
    return Difference(least_loss > _SIMILARITY_LOSS, text)


def _beams_figure(result: Result) -> Figure:
    return Figure("beams missed, in %", 100 * result.data["missed"])


def _compare_beams(old: Result, new: Result, alpha: float) -> Difference:
    """Compare the share of the oracle's beams that were missed, and the errors of the totals."""
    searches = old.data["searches"], new.data["searches"]
    before, after = ([missed for *_, missed in side] for side in searches)
    allowed = [MARGIN * missed + beams.SPARE_MISSES for missed in before]
    worse = _least_rise(allowed, after, alpha / 2) > 0
    text = f"{fmean(before):.0%} -> {fmean(after):.0%} of the beams missed"
    same = _same_requests(old, new, beams.EPSILON)
    before, after = (
        [
            math.log((error + beams.EPSILON) / (1 if same else floor + beams.EPSILON))
            for error, floor, _ in side
            if error is not None
        ]
        for side in searches
    )
    if before and after:
        worse = worse or _least_rise(before, after, alpha / 2) > math.log(MARGIN)
        text += f", and {math.exp(fmean(after) - fmean(before)):.2f} times the logprob error"
    return Difference(worse, f"{text}, on {len(searches[1])} requests")


def _cost_figure(result: Result) -> Figure:
    return Figure("perplexity", float(result.data["after"]))


def _compare_cost(old: Result, new: Result, _: float) -> Difference:
    """Compare what each export costs beside its own original. This has no sampling noise."""
    if old.data["tokens"] != new.data["tokens"]:
        return Difference(None, "the costs were measured on different texts")
    before, after = (math.log(run.data["after"] / run.data["before"]) for run in (old, new))
    worse = (
        after > MARGIN * max(before, 0) + _PERPLEXITY_SLACK
        or new.data["kl"] > MARGIN * old.data["kl"] + _KL_SLACK
    )
    text = (
        f"quantisation's cost in perplexity {math.expm1(before):+.1%} -> {math.expm1(after):+.1%}, "
        f"KL {old.data['kl']:.3g} -> {new.data['kl']:.3g} nats"
    )
    return Difference(worse, text)


def _aggregate_figure(result: Result) -> Figure:
    return Figure("score", _score(result))


def _score(result: Result) -> float:
    if result.measured is None:
        raise ValueError("the result has no score")
    return result.measured


def _compare_aggregate(old: Result, new: Result, _: float) -> Difference:
    """Apply TensorRT-LLM's threshold to the earlier score, as no single sample is stored."""
    if old.data["num_samples"] != new.data["num_samples"] or new.limit is None:
        return Difference(None, "their samples differ")
    loss = (_score(old) - _score(new)) * (1 if new.data["higher_is_better"] else -1)
    allowed = abs(new.data["reference"] - new.limit)
    return Difference(loss > allowed, f"score {_score(old):.2f} -> {_score(new):.2f}")


def _held(result: Result) -> list[str]:
    return [name for name, status in result.data["parts"].items() if status == checklist.HELD]


def _parts_figure(result: Result) -> Figure:
    return Figure("parts that held", len(_held(result)))


def _compare_parts(old: Result, new: Result, _: float) -> Difference:
    parts = new.data["parts"]
    lost = {name: parts.get(name, "left out") for name in _held(old) if name not in _held(new)}
    text = f"{len(_held(old))} -> {len(_held(new))} parts held"
    text += "".join(f"; {name} is now {status}" for name, status in lost.items())
    return Difference(checklist.BROKEN in lost.values(), text)


# A check's history shows the first of these that its result has.
METRICS = (
    RunMetric(("tokens_per_step",), _speculation_figure, _compare_speculation),
    RunMetric(("requests", "stages"), _drift_figure, _compare_drift),
    RunMetric(("metric",), _score_figure, _compare_scores),
    RunMetric(("measures",), _similarity_figure, _compare_similarity),
    RunMetric(("searches",), _beams_figure, _compare_beams),
    RunMetric(("kl",), _cost_figure, _compare_cost),
    RunMetric(("theta",), _aggregate_figure, _compare_aggregate),
    RunMetric(("parts",), _parts_figure, _compare_parts),
)
