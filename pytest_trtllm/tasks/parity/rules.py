"""The rules that judge the difference between two engines, one stage at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, median

from ...core.deployment import ModelShape
from ...core.precision import Precision
from ...core.verdict import HARD_FAILURE, INCONCLUSIVE, PASSED, REGRESSION, Finding
from ...gates.distance import TIE, is_finite
from ...gates.intervals import confidence_half_width
from ...gates.rules import Rule, apply
from .comparison import Comparison, Step
from .measure import Choice, EngineRun, Trace
from .twins import COPYING, COPYING_PAIRS, Twins

# The share of healthy engines' difference that may recur in a twin, in a model with many layers.
_ROUNDING_SHARE = 0.25
# What is added to that in a model of one layer. It falls in proportion to the number of layers.
_FIRST_LAYER_SHARE = 0.5
# A systematic difference of fewer nats than this changes a probability by under half a percent.
_NEGLIGIBLE_BIAS = 0.005
# The most drift under which a fault would still show, and the most that any rounding explains.
_HIGH_DRIFT, _GROSS_DRIFT = 0.1, 0.5
# Between two float32 engines, both of those are this much smaller.
_FLOAT32_FACTOR = 0.01
_OUTLIER_FACTOR = 8
_WRONG_TOKEN_DRIFT, _WRONG_TOKEN_FACTOR = 0.5, 30
# A limit on the systematic share above this could not be reached by a real fault.
_HIGHEST_LIMIT = 0.95
_LEAST_PAIRS = COPYING_PAIRS * 3 // 4


@dataclass(frozen=True)
class Stage:
    """One stage's comparison with its limits. `alpha` is its allowed false-alarm probability."""

    comparison: Comparison
    shape: ModelShape
    alpha: float

    @property
    def precisions(self) -> list[Precision]:
        """The number formats of the two engines."""
        return [run.info.precision for run in self.comparison.runs]

    @property
    def is_quantised_alike(self) -> bool:
        """Whether the engines quantise their weights and KV caches to the same formats, if any."""
        first, second = self.precisions
        return (first.quantization, first.quantized) == (second.quantization, second.quantized)

    def scaled(self, drift: float) -> float:
        """Return a limit on the drift as it is, or much tighter if both engines run in float32."""
        is_float32 = all(p.lowest == "float32" and not p.quantized for p in self.precisions)
        return drift * _FLOAT32_FACTOR if is_float32 else drift

    @property
    def limit(self) -> float:
        """The systematic share above which the difference is neither rounding nor negligible."""
        return max(self.rounding_limit, self.negligible_share)

    @property
    def negligible_share(self) -> float:
        """The systematic share up to which the logprobs move too little to matter."""
        return self.comparison.share_with_bias(_NEGLIGIBLE_BIAS)

    @cached_property
    def rounding_limit(self) -> float:
        """The systematic share above which the difference is significantly more than rounding.

        Rounding has no direction. So if one engine is significantly surer of the tokens than the
        other, chance is ruled out already, and the share needs no allowance for its uncertainty.
        """
        # The first layer reads the same embeddings in both twins, and so rounds them alike.
        allowed = _ROUNDING_SHARE + _FIRST_LAYER_SHARE / self.shape.layers
        if len({_weights_dtype(self.shape, precision) for precision in self.precisions}) > 1:
            # Rounded weights are systematic, and cause up to as much error as rounded activations.
            allowed = (1 + allowed) / 2
        # Half of alpha is for the share, and a quarter for each direction of the shift.
        shifts = self.comparison.shifts
        if shifts and abs(fmean(shifts)) > confidence_half_width(shifts, self.alpha / 4):
            return allowed
        return allowed + confidence_half_width(self.comparison.shares, self.alpha / 2)

    @property
    def is_systematic(self) -> bool:
        """Whether the engines differ systematically, by an amount that is not negligible."""
        return self.comparison.share > self.limit

    @property
    def names(self) -> str:
        """The two engines' names, as the subject of a sentence."""
        return " and ".join(run.name for run in self.comparison.runs)

    def figures(self, summary: str) -> Finding:
        """Return a finding that has the systematic share as its measured value."""
        share, limit = self.comparison.share, min(self.limit, 1.0)
        apart = f"{self.comparison.stage}: {percent(self.comparison.drift)} apart"
        measured = f"{apart}, {share:.0%} of it systematic"
        shown = measured, f"up to {limit:.0%}"
        return Finding(summary, measured=share, limit=limit, shown=shown)


def _weights_dtype(shape: ModelShape, precision: Precision) -> str:
    """Return the dtype to which an engine's weights are rounded, which may be the checkpoint's."""
    stored = shape.dtype or "float32"
    # float16 has every bit of a bfloat16 weight, unless that is tiny.
    return stored if precision.dtype == "float32" or stored == "bfloat16" else precision.dtype


def percent(drift: float) -> str:
    """Return a drift as a percentage with two significant digits, such as "0.0012%"."""
    return f"{float(f'{drift:.2g}') * 100:.10f}".rstrip("0").rstrip(".") + "%"


def _first_trace(stage: Stage, is_wrong: Callable[[Trace], bool]) -> tuple[EngineRun, Twins] | None:
    """Return the engine and the pair of the stage's first wrong trace, or None if there is none."""
    comparison = stage.comparison
    for run in comparison.runs:
        for index in comparison.indices:
            if any(map(is_wrong, run.traces[index])):
                return run, comparison.pairs[index]
    return None


def _invalid(is_wrong: Callable[[Trace], bool], words: str) -> Callable[[Stage], str | None]:
    """Return a test that reports, in `words`, the first engine with a wrong trace."""

    def test(stage: Stage) -> str | None:
        """Name the engine and the request of the first wrong trace, if there is one."""
        wrong = _first_trace(stage, is_wrong)
        return f"{wrong[0].name} {words}, in {wrong[1].name}" if wrong else None

    return test


def _has_nan(trace: Trace) -> bool:
    """Return whether one of a trace's logprobs is NaN or infinite."""
    return not all(is_finite(choice.logprobs, choice.token) for choice in trace.choices)


def _is_not_greedy(trace: Trace) -> bool:
    """Return whether the engine ever gave another token a higher logprob than the one it chose."""

    def passed_over(choice: Choice) -> bool:
        """Return whether the choice's logprobs have a likelier token than the chosen one."""
        chosen = choice.logprobs.get(choice.token)
        return chosen is not None and max(choice.logprobs.values()) > chosen + TIE

    return any(map(passed_over, trace.choices))


def _far_apart(stage: Stage) -> Finding | None:
    """Report a mean drift that no rounding explains."""
    drift, limit = stage.comparison.drift, stage.scaled(_GROSS_DRIFT)
    if drift <= limit:
        return None
    summary = f"{stage.names} are {percent(drift)} apart, which is more than rounding explains"
    shown = f"{percent(drift)} apart", percent(limit)
    return Finding(summary, measured=drift, limit=limit, shown=shown)


def _systematic(stage: Stage) -> Finding | None:
    """Report a difference that recurs in the twins, between engines that should compute alike."""
    if not stage.is_systematic or not stage.is_quantised_alike:
        return None
    comparison = stage.comparison
    return stage.figures(
        f"{stage.names} differ systematically: they are {percent(comparison.drift)} apart, and "
        f"{comparison.share:.0%} of that stays the same when the prompts change slightly"
    )


def _outlier(stage: Stage) -> str | None:
    """Report a request on which the engines are far further apart than on the others."""

    def drift_of(steps: Sequence[Step]) -> float:
        """Return a request's mean drift, or its median where routing flips move single steps."""
        return (median if stage.shape.is_moe else fmean)([step.drift for step in steps])

    requests = stage.comparison.requests
    if not requests:
        return None
    worst, usual = max(requests, key=drift_of), median(map(drift_of, requests))
    if drift_of(worst) <= max(stage.scaled(_HIGH_DRIFT), _OUTLIER_FACTOR * usual):
        return None
    return (
        f"{stage.names} are {percent(drift_of(worst))} apart on {worst[0].pair.name}, and "
        f"{percent(usual)} on a typical request"
    )


def _wrong_token(stage: Stage) -> str | None:
    """Report one step of a dense model at which engines that agree elsewhere are far apart."""
    comparison = stage.comparison
    limit = max(_WRONG_TOKEN_DRIFT, _WRONG_TOKEN_FACTOR * comparison.drift)
    wrong = [step for step in comparison.steps if step.drift > limit]
    if not wrong or stage.shape.is_moe:
        return None
    return f"{stage.names} are {percent(wrong[0].drift)} apart at {wrong[0].place}"


def _other_precision(stage: Stage) -> Finding | None:
    """Report a systematic difference that the engines' quantisation may explain."""
    if not stage.is_systematic or stage.is_quantised_alike:
        return None
    first, second = stage.precisions
    return stage.figures(
        f"{stage.names} are {percent(stage.comparison.drift)} apart, systematically, as a healthy "
        f"{first} engine may be from a {second} one. Compare engines that are quantised alike, or "
        "use the `drift` suite"
    )


def _few_steps(stage: Stage) -> str | None:
    """Report a stage in which too little could be compared to see a fault."""
    comparison = stage.comparison
    if not comparison.steps:
        return f"{stage.names} gave logprobs for no common step"
    if comparison.stage == COPYING and len(comparison.shares) < _LEAST_PAIRS:
        return (
            f"{stage.names} could be compared on only {len(comparison.shares)} pairs of requests, "
            f"and a pass needs {_LEAST_PAIRS}"
        )
    return None


def _high_drift(stage: Stage) -> str | None:
    """Report a drift that is not systematic, but is large enough to hide a fault."""
    drift, limit = stage.comparison.drift, stage.scaled(_HIGH_DRIFT)
    if drift <= limit:
        return None
    return (
        f"{stage.names} are {percent(drift)} apart, and over {percent(limit)} could hide a fault. "
        "Check each row's dtype and KV cache, or compare them in a more precise dtype"
    )


def _unfailable(stage: Stage) -> str | None:
    """Report engines that differ, where no systematic share could have reached the limit."""
    comparison = stage.comparison
    is_blind = stage.rounding_limit > _HIGHEST_LIMIT and comparison.share > stage.negligible_share
    if comparison.stage != COPYING or not is_blind:
        return None
    return (
        f"{stage.names} are {percent(comparison.drift)} apart, and with {stage.shape.layers} "
        "layers rounding cannot be told from a fault. Compare them in float32, or with more layers"
    )


def _within_rounding(stage: Stage) -> Finding:
    """Return the finding of a stage that passes unless another rule found something."""
    return stage.figures("within rounding")


RULES: tuple[Rule[Stage], ...] = (
    Rule(
        "not-finite",
        HARD_FAILURE,
        _invalid(_has_nan, "gave a logprob that is NaN or infinite"),
        "A logprob is NaN or infinite",
    ),
    Rule(
        "not-greedy",
        HARD_FAILURE,
        _invalid(_is_not_greedy, "chose a token that is not its own likeliest"),
        "A greedy token is not the engine's own best",
    ),
    Rule(
        "cut-short",
        HARD_FAILURE,
        _invalid(lambda trace: trace.ends_early, "ended an output early with no end token"),
        "An output ends early with no end token",
    ),
    Rule("far-apart", REGRESSION, _far_apart, "The drift is above 50%, or 0.5% in float32", True),
    Rule("systematic", REGRESSION, _systematic, "The systematic share is over its limit", True),
    Rule(
        "outlier",
        REGRESSION,
        _outlier,
        "One request drifts over 10%, and 8 times as far as the median request",
        True,
    ),
    Rule(
        "wrong-token",
        REGRESSION,
        _wrong_token,
        "One step drifts over 50%, and 30 times as far as the mean step",
    ),
    Rule(
        "other-precision",
        INCONCLUSIVE,
        _other_precision,
        "The difference is systematic, but the engines are quantised differently",
        True,
    ),
    Rule("few-steps", INCONCLUSIVE, _few_steps, "Too little could be compared", True),
    Rule("high-drift", INCONCLUSIVE, _high_drift, "The drift is above 10%, or 0.1% in float32"),
    Rule("unfailable", INCONCLUSIVE, _unfailable, "The run is too uncertain to show any fault"),
    Rule("within-rounding", PASSED, _within_rounding, "No rule above found anything"),
)


def judge(stage: Stage) -> list[Finding]:
    """Return what the rules find in one stage, with the stage's name in each finding."""
    return [replace(finding, part=stage.comparison.stage) for finding in apply(RULES, stage)]
