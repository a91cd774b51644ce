"""The drift rules. The table `RULES` at the end gives their names, kinds and order.

Each function tests one condition on a stage. It returns a finding or its summary if the condition
is met, and otherwise None. Those that doubt whether a fault could have been seen are in doubts.py.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...core.verdict import (
    HARD_FAILURE,
    INCONCLUSIVE,
    NEEDS_BASELINE,
    NEEDS_REASON,
    PASSED,
    REGRESSION,
    Finding,
)
from ...gates import baseline_rules, outliers
from ...gates.distance import EPSILON, TIE, is_finite, regret
from ...gates.outliers import OUTLIER
from ...gates.rules import Rule, with_cells
from . import doubts, naming, original
from .comparison import Ratios, StageComparison
from .explain import MODEL_OR_SAMPLER, SAMPLER, finding_at_step
from .resolution import BLIND_FLOOR, HIGH_FLOOR
from .steps import Step

# A token is wrong if the oracle's best is likelier than it by this many noise floors.
WRONG_TOKEN = 30.0
# A pass needs this many compared steps, and this many decodes that cross a KV cache block.
LEAST_STEPS = 32
CROSSINGS = 3
# In a mixture of experts, a token is wrong only beyond this many times the largest healthy step.
_MOE_WRONG_TOKEN = 4
_USE_MORE = "use more prompts or a larger max_new_tokens"


def _first_wrong_step(
    comparison: StageComparison,
    is_wrong: Callable[[Step], bool],
    summary: str,
    pattern: str | None = None,
) -> Finding | None:
    """Return a finding that quotes the first step for which `is_wrong` is true, or None."""
    for index, request in enumerate(comparison.requests):
        for step in request.steps:
            if is_wrong(step):
                return finding_at_step(comparison, index, step, summary, pattern)
    return None


def _not_finite(comparison: StageComparison) -> Finding | None:
    """Report the first step at which the engine's logprobs are NaN or infinite."""
    summary = "the logprobs are NaN or infinite"
    return _first_wrong_step(
        comparison, lambda step: not is_finite(step.actual, step.token), summary
    )


def _not_greedy(comparison: StageComparison) -> Finding | None:
    """Report the first step at which the engine did not choose its own likeliest token."""

    def has_likelier_token(step: Step) -> bool:
        """Return whether the engine gave another token a higher logprob than the one it chose."""
        return any(logprob > step.actual[step.token] + TIE for logprob in step.actual.values())

    steps = (step for request in comparison.requests for step in request.steps)
    if not any(has_likelier_token(step) for step in steps):
        return None
    # Some logprobs of llama.cpp come from a second pass, with which a broken model disagrees too.
    is_drifting = comparison.steps and comparison.ratios.typical > comparison.ratios.limit
    pattern = MODEL_OR_SAMPLER if is_drifting else SAMPLER
    summary = "greedy decoding chose a token that is not the engine's own likeliest"
    return _first_wrong_step(comparison, has_likelier_token, summary, pattern)


def _cut_short(comparison: StageComparison) -> str | None:
    """Report the first request whose output is invalid, as when it ends with no end token."""
    for request in comparison.requests:
        if request.broken:
            return f"{request.name}: {request.broken}"
    return None


def _runs_original(comparison: StageComparison) -> Finding | None:
    """Report an engine that is significantly nearer to an export's original than to the export."""
    nearness = original.nearer_to_original(comparison)
    if not nearness or not nearness.is_significant:
        return None
    return Finding(
        f"the engine is not running the export: {_describe_nearness(nearness)}",
        ["check which checkpoint the engine has loaded, or that it quantises at load"],
        measured=nearness.ratio,
        limit=original.MARGIN,
        shown=_nearness_cells(nearness),
    )


def _near_original(comparison: StageComparison) -> Finding | None:
    """Report an engine that is nearer to an export's original, significantly or not."""
    nearness = original.nearer_to_original(comparison)
    if not nearness:
        return None
    summary = (
        f"the engine may not be running the export: {_describe_nearness(nearness)}. Check which "
        "checkpoint it has loaded; for a statistically significant result, use more prompts"
    )
    return with_cells(summary, *_nearness_cells(nearness))


def _nearness_cells(nearness: original.Nearness) -> tuple[str, str]:
    """Return, for a verdict's row, how much nearer the engine is to the original, and the limit."""
    return f"{nearness.ratio:.2f}x nearer to the original", f"{original.MARGIN:.2f}x"


def _describe_nearness(nearness: original.Nearness) -> str:
    """Return a clause that gives the engine's drift from the original model and from the export."""
    return (
        f"its token probabilities are nearer to the original model's (drift "
        f"{nearness.original_drift:.2g}) than to the export's ({nearness.export_drift:.2g})"
    )


def _no_steps(comparison: StageComparison) -> str | None:
    """Report a stage in which no step could be compared with the reference."""
    return None if comparison.steps else "no token could be compared with the reference"


def _few_steps(comparison: StageComparison) -> Finding | None:
    """Report a stage in which too few steps were compared for a pass."""
    count = len(comparison.steps)
    if count >= LEAST_STEPS:
        return None
    summary = f"only {count} tokens were compared, of {LEAST_STEPS} needed; {_USE_MORE}"
    return with_cells(summary, f"{count} tokens", f"at least {LEAST_STEPS}")


def _few_crossings(comparison: StageComparison) -> Finding | str | None:
    """Report that too few decodes crossed a KV cache block, or that the block size is unknown."""
    needed = comparison.crossings_needed
    if needed and not comparison.block_size_known:
        return (
            "the engine's cache block size is unknown, so a cache fault could hide; state it as "
            "kv_cache_config.tokens_per_block in the options"
        )
    crossings = sum(request.crossings for request in comparison.counted.values())
    if crossings >= needed:
        return None
    summary = (
        f"{crossings} requests crossed a KV cache block as they decoded, of {needed} needed, "
        f"so a cache fault could hide; {_USE_MORE}"
    )
    return with_cells(summary, f"{crossings} block crossings", f"at least {needed}")


def _few_requests(comparison: StageComparison) -> Finding | None:
    """Report a mixture of experts with too few requests to separate faults from routing flips.

    It applies only where the reference does not record what a routing flip can do to each step.
    """
    count = len(comparison.counted)
    summary = outliers.describe_too_few_requests(count, comparison.is_moe)
    return with_cells(summary, f"{count} requests", f"at least {outliers.MOE_REQUESTS}")


def _no_floor(comparison: StageComparison) -> Finding | None:
    """Report a precision whose healthy drift is not known, if there is no baseline either."""
    is_floor_known = comparison.has_floor and not comparison.precision.quantized
    if comparison.has_baseline or is_floor_known:
        return None
    return baseline_rules.no_floor(comparison.precision, f"drift {comparison.drift:.2g}")


def _typical_drift(ratios: Ratios) -> Finding:
    """Return a finding that states the geometric mean ratio of drift to floor, and its limit."""
    measured, limit = ratios.typical, ratios.limit
    summary = outliers.describe_drift_ratio(
        "token probabilities drift", measured, ratios.yardstick, limit
    )
    shown = ratios.table_cells("drift", measured, limit)
    return Finding(summary, measured=measured, limit=limit, shown=shown)


def _over_margin(ratios: Ratios) -> Finding | None:
    """Report a mean drift that is significantly above the margin, in prefill or in decode."""
    return _typical_drift(ratios) if ratios.phases_over_margin() else None


def _many_over(ratios: Ratios) -> Finding | None:
    """Report that significantly too many requests are above the margin.

    A fault hits requests unevenly, and that spread widens the confidence interval of the mean.
    """
    return _typical_drift(ratios) if ratios.requests_over_margin() else None


def _wrong_token(comparison: StageComparison) -> Finding | None:
    """Report the first token that is far too unlikely, by the oracle, for rounding to explain."""
    moe_allowance = 0.0
    if comparison.is_moe:
        moe_allowance = _MOE_WRONG_TOKEN * max(step.noise for step in comparison.steps)

    for index, request in enumerate(comparison.requests):
        for step in request.steps:
            if not step.counts or step.token == step.expected_token:
                continue
            noise_allowance = WRONG_TOKEN * (max(step.noise, comparison.noise) + EPSILON)
            # A drift can lower one token's probability and raise the other's.
            allowed = max(noise_allowance, moe_allowance) + 2 * step.routing_allowance
            lost = regret(step.expected, step.token)
            if lost > allowed:
                summary = "the engine chose a token too unlikely for rounding"
                shown = (f"wrong token, {lost:.3g} less probable", f"{allowed:.3g}")
                return replace(finding_at_step(comparison, index, step, summary), shown=shown)
    return None


def _outlier(ratios: Ratios) -> Finding | None:
    """Report that a request, or enough of them in a mixture of experts, is far above its floor."""
    measured, limit = ratios.failing_outlier, ratios.outlier
    if measured <= limit:
        return None
    summary = outliers.describe_drift_ratio(
        "the worst request drifts", measured, ratios.yardstick, limit
    )
    shown = ratios.table_cells("worst request", measured, limit)
    return Finding(summary, measured=measured, limit=limit, shown=shown)


@dataclass(frozen=True)
class _OnRatios:
    """A rule's test that reads only a stage's ratios, and so works on a stored result too."""

    test: Callable[[Ratios], Finding | str | None]

    def __call__(self, comparison: StageComparison) -> Finding | str | None:
        """Return what the test finds in the comparison's ratios."""
        return self.test(comparison.ratios)


RULES: tuple[Rule[StageComparison], ...] = (
    Rule("not-finite", HARD_FAILURE, _not_finite, "A logprob is NaN or infinite"),
    Rule("not-greedy", HARD_FAILURE, _not_greedy, "A greedy token is not the engine's own best"),
    Rule("cut-short", HARD_FAILURE, _cut_short, "An output ends early with no end token"),
    Rule("runs-original", HARD_FAILURE, _runs_original, "The engine runs an export's original"),
    Rule("no-steps", INCONCLUSIVE, _no_steps, "No step was compared", final=True),
    Rule("few-steps", INCONCLUSIVE, _few_steps, f"Fewer than {LEAST_STEPS} steps were compared"),
    Rule("few-crossings", INCONCLUSIVE, _few_crossings, "Too few decodes crossed a cache block"),
    Rule("few-requests", INCONCLUSIVE, _few_requests, "A mixture of experts has under 4 requests"),
    Rule("no-floor", NEEDS_BASELINE, _no_floor, "The precision has no noise floor", final=True),
    Rule(
        "known-fault",
        REGRESSION,
        naming.named_fault,
        "The error follows the signature of one known fault",
    ),
    Rule(
        "over-margin",
        REGRESSION,
        _OnRatios(_over_margin),
        "Prefill or decode is significantly above the margin",
    ),
    Rule(
        "many-over",
        REGRESSION,
        _OnRatios(_many_over),
        "Significantly too many requests are above the margin",
    ),
    Rule(
        "wrong-token",
        REGRESSION,
        _wrong_token,
        f"The engine's token is less likely than the oracle's best by over {WRONG_TOKEN:g} floors",
    ),
    Rule(
        "outlier",
        REGRESSION,
        _OnRatios(_outlier),
        f"A request is over {OUTLIER:g} floors, and again when it is repeated",
    ),
    Rule(
        "direction",
        REGRESSION,
        naming.unnamed_bias,
        "The error has a significant direction, but no known fault explains it",
    ),
    Rule(
        "near-original", INCONCLUSIVE, _near_original, "The run is nearer to an export's original"
    ),
    Rule(
        "no-original", INCONCLUSIVE, doubts.no_original, "The original's logprobs are not recorded"
    ),
    Rule(
        "no-signatures",
        INCONCLUSIVE,
        doubts.no_signatures,
        "Signatures are needed and not recorded",
    ),
    Rule(
        "no-residuals",
        NEEDS_BASELINE,
        doubts.no_residuals,
        "The baseline did not store the signs of its errors",
    ),
    Rule(
        "some-outliers",
        NEEDS_REASON,
        _OnRatios(doubts.some_outliers),
        "A mixture of experts has outliers, but too few to fail",
    ),
    Rule(
        "gross-request",
        NEEDS_REASON,
        doubts.gross_request,
        "A request drifts 0.05 beyond its floor, and stands out from the others",
    ),
    Rule(
        "unresolved",
        NEEDS_REASON,
        _OnRatios(doubts.unresolved),
        "The drift is twice the margin, but not statistically significant",
    ),
    Rule(
        "unfailable",
        INCONCLUSIVE,
        _OnRatios(doubts.unfailable),
        "The limit is so wide that no drift could exceed it",
    ),
    Rule("blind", INCONCLUSIVE, doubts.blind, f"The noise floor is above {BLIND_FLOOR}"),
    Rule("high-floor", NEEDS_BASELINE, doubts.high_floor, f"The noise floor is above {HIGH_FLOOR}"),
    Rule(
        "unlike-baseline",
        NEEDS_BASELINE,
        doubts.unlike_baseline,
        f"The baseline drifts by over {HIGH_FLOOR}, and this run does not reproduce it",
    ),
    Rule(
        "unlike-prefill",
        INCONCLUSIVE,
        doubts.unlike_prefill,
        "Under a high noise floor, a long decode is far from its own prefill",
    ),
    # This one always gives a finding, which decides only if no rule above gave any.
    Rule("within-limit", PASSED, _OnRatios(_typical_drift), "No rule above found anything"),
)
# The rules that `--margin` and `--far-out` bear on, as they apply to a result's stored ratios.
RATIO_RULES: tuple[Rule[Ratios], ...] = tuple(
    Rule(rule.name, rule.kind, rule.test.test, rule.when)
    for rule in RULES
    if isinstance(rule.test, _OnRatios)
)
RATIO_RULE_NAMES = tuple(rule.name for rule in RATIO_RULES)
# The rules whose findings --trtllm-record cures.
CURED_BY_RECORDING = ("no-original", "no-signatures")
# The rules that test the direction of the drift, and not its size.
DIRECTION_RULES = ("known-fault", "direction")
