"""The drift gate's rules. The table is at the end."""

from __future__ import annotations

from collections.abc import Callable

from ...core.verdict import (
    HARD_FAILURE,
    INCONCLUSIVE,
    NEEDS_BASELINE,
    NEEDS_REASON,
    PASSED,
    REGRESSION,
    Finding,
)
from ...gates import accepting, outliers
from ...gates.distance import EPSILON, is_finite, regret
from ...gates.outliers import OUTLIER
from ...gates.rules import Rule
from . import naming, original, resolution
from .comparison import Comparison
from .explanation import SAMPLER, at_step
from .resolution import BLIND_FLOOR, GROSS_DRIFT, HIGH_FLOOR
from .steps import Step, mean

WRONG_TOKEN = 30.0
LEAST_STEPS = 32
CROSSINGS = 3
# In a mixture of experts, a token is wrong only beyond this many times the largest healthy step.
_MOE_TOKEN = 4
_TIE = 1e-4
_ACCEPT = "run a version that you trust once with --trtllm-accept"
_RECORD = "run once with --trtllm-record, which adds them and keeps the baselines"
_MORE = "use more prompts or a larger max_new_tokens"


def _first_step(
    run: Comparison, is_wrong: Callable[[Step], bool], summary: str, **data: str
) -> Finding | None:
    wrong = ((i, s) for i, one in enumerate(run.requests) for s in one.steps if is_wrong(s))
    return next((at_step(run, index, step, summary, **data) for index, step in wrong), None)


def _not_finite(run: Comparison) -> Finding | None:
    summary = "the logprobs are NaN or infinite"
    return _first_step(run, lambda step: not is_finite(step.actual, step.token), summary)


def _not_greedy(run: Comparison) -> Finding | None:
    def is_beaten(step: Step) -> bool:
        return any(value > step.actual[step.token] + _TIE for value in step.actual.values())

    summary = "greedy decoding chose a token that is not the engine's own likeliest"
    return _first_step(run, is_beaten, summary, pattern=SAMPLER)


def _cut_short(run: Comparison) -> str | None:
    return next((f"{one.name}: {one.broken}" for one in run.requests if one.broken), None)


def _runs_original(run: Comparison) -> Finding | None:
    nearness = original.nearer_to_original(run)
    if not nearness or not nearness.is_significant:
        return None
    summary = f"the engine is not running the export: {_nearness(nearness)}"
    cause = "check which checkpoint the engine or server has loaded"
    shown = f"{nearness.ratio:.2f}x nearer to the original", f"{original.MARGIN:.2f}x"
    return Finding(summary, [cause], measured=nearness.ratio, limit=original.MARGIN, shown=shown)


def _near_original(run: Comparison) -> str | None:
    nearness = original.nearer_to_original(run)
    if not nearness:
        return None
    return (
        f"the engine may not be running the export: {_nearness(nearness)}. Check which "
        "checkpoint it has loaded; for a statistically significant result, use more prompts"
    )


def _nearness(nearness: original.Nearness) -> str:
    return (
        f"its token probabilities are nearer to the original model's (drift "
        f"{nearness.original_drift:.2g}) than to the export's ({nearness.export_drift:.2g})"
    )


def _no_steps(run: Comparison) -> str | None:
    return None if run.steps else "no token could be compared with the reference"


def _few_steps(run: Comparison) -> str | None:
    few = f"only {len(run.steps)} tokens were compared, of {LEAST_STEPS} needed; {_MORE}"
    return few if len(run.steps) < LEAST_STEPS else None


def _few_crossings(run: Comparison) -> str | None:
    if run.crossings and not run.block_size_known:
        return (
            "the engine's cache block size is unknown, so a cache fault could hide; state it as "
            "kv_cache_config.tokens_per_block in the options"
        )
    if (found := sum(request.crossings for request in run.counted.values())) >= run.crossings:
        return None
    return (
        f"{found} requests crossed a KV cache block as they decoded, of {run.crossings} needed, "
        f"so a cache fault could hide; {_MORE}"
    )


def _few_requests(run: Comparison) -> str | None:
    return outliers.too_few(len(run.counted), run.is_moe)


def _no_floor(run: Comparison) -> Finding | None:
    if run.has_baseline or (run.has_floor and not run.precision.quantized):
        return None
    return accepting.no_floor(run.precision, f"drift {run.drift:.2g}")


def _typical(run: Comparison) -> Finding:
    ratios, times, limit = run.ratios, run.ratios.typical, run.ratios.limit
    said = outliers.drifted("token probabilities drift", times, ratios.yardstick, limit)
    return Finding(said, **ratios.shown("drift", times, limit))


def _over_margin(run: Comparison) -> Finding | None:
    return _typical(run) if run.ratios.phases_over_margin() else None


def _many_over(run: Comparison) -> Finding | None:
    """A fault hits requests unevenly, and that spread widens the mean's own interval."""
    return _typical(run) if run.ratios.requests_over_margin() else None


def _wrong_token(run: Comparison) -> Finding | None:
    rerouting = _MOE_TOKEN * max(step.noise for step in run.steps) * run.is_moe

    def is_wrong(step: Step) -> bool:
        allowed = max(WRONG_TOKEN * (max(step.noise, run.noise) + EPSILON), rerouting)
        parted = step.counts and step.token != step.wanted
        return parted and regret(step.expected, step.token) > allowed + 2 * step.rerouted

    return _first_step(run, is_wrong, "the engine chose a token too unlikely for rounding")


def _outlier(run: Comparison) -> Finding | None:
    ratios = run.ratios
    if (furthest := max(ratios.furthest, ratios.typical)) <= ratios.outlier:
        return None
    said = outliers.drifted("the worst request drifts", furthest, ratios.yardstick, ratios.outlier)
    return Finding(said, **ratios.shown("worst request", furthest, ratios.outlier))


def _some_outliers(run: Comparison) -> str | None:
    return None if _outlier(run) else outliers.unsettled(run.ratios.worst, run.ratios.outlier)


def _gross_request(run: Comparison) -> str | None:
    ratios, request = run.ratios, resolution.far_request(run)
    if not request or ratios.worst > ratios.outlier or ratios.typical > ratios.limit:
        return None
    drift = mean([step.drift for step in request.steps])
    floor = mean([step.floor for step in request.steps])
    return (
        f"{request.name} drifts by {drift:.2g} where a healthy run drifts by {floor:.2g}, as a "
        "bad batch row would. If a version that you trust does the same, run that once with "
        '--trtllm-accept --trtllm-accept-reason "this request rounds badly"'
    )


def _unresolved(run: Comparison) -> str | None:
    return outliers.unresolved(run.ratios.typical, run.ratios.margin, run.ratios.limit)


def _blind(run: Comparison) -> str | None:
    high = f"rounding alone drifts so far ({run.noise:.2g}) that a skipped layer could pass"
    return f"{high}; use float16 or more bits" if run.noise > BLIND_FLOOR else None


def _unfailable(run: Comparison) -> str | None:
    high = f"a healthy run drifts too far ({run.ratios.floor:.2g}) for anything to fail"
    return f"{high}; use more bits" if run.ratios.limit * run.ratios.floor >= 1 else None


def _high_floor(run: Comparison) -> str | None:
    if run.has_baseline or run.against_own_prefill:
        return None
    # A wide limit, as with few requests, lets a gross drift pass over a lower floor too.
    is_gross = run.drift > GROSS_DRIFT and run.ratios.typical <= run.ratios.limit
    if run.noise <= HIGH_FLOOR and not is_gross:
        return None
    return (
        f"the noise floor is so high ({run.noise:.2g}, with a drift of {run.drift:.2g}) that gross "
        f"faults could pass; use a finer precision, or {_ACCEPT}"
    )


def _unlike_baseline(run: Comparison) -> str | None:
    if not run.has_baseline or run.against_own_prefill:
        return None
    accepted = resolution.baseline_drift(run)
    is_coarse = accepted > HIGH_FLOOR or run.drift > GROSS_DRIFT
    if not is_coarse or resolution.reproduces_baseline(run):
        return None
    return (
        f"the baseline drifts so far ({accepted:.2g}) that gross faults could hide in it, and this "
        "run does not reproduce it in every request (a step's drift changed by "
        f"{resolution.change_from_baseline(run):.2g} on average). Either the engine has a fault or "
        f"it now rounds differently; check it with a scored task, and then {_ACCEPT}"
    )


def _unlike_prefill(run: Comparison) -> str | None:
    is_coarse = run.noise > HIGH_FLOOR or run.drift > GROSS_DRIFT
    if not run.against_own_prefill or not is_coarse or resolution.is_near_own_prefill(run):
        return None
    return (
        f"decode and prefill differ by {run.drift:.2g} on average, and the noise floor is so high "
        f"({run.noise:.2g}) that this may be rounding or a gross fault; use a finer precision"
    )


def _no_original(run: Comparison) -> str | None:
    if not run.gaps.original:
        return None
    return (
        "the export's reference lacks the original model's logprobs, so an engine that runs the "
        f"original would pass too; {_RECORD}"
    )


def _no_signatures(run: Comparison) -> str | None:
    has_outlier = run.ratios.worst > run.ratios.outlier
    if run.gaps.near_ties and has_outlier:
        return (
            f"a request drifts {run.ratios.worst:.1f}x as far as a healthy one, and the reference "
            f"lacks the router near-ties that tell a fault from rounding; {_RECORD}"
        )
    if run.gaps.signatures and run.noise > resolution.DIRECTION_FLOOR:
        return f"the reference lacks the fault signatures, {_hidden(run)}; {_RECORD}"
    return None


def _no_residuals(run: Comparison) -> str | None:
    if not run.gaps.baseline_residuals or run.noise <= resolution.DIRECTION_FLOOR:
        return None
    return f"the baseline lacks the direction of its drift, {_hidden(run)}; {_ACCEPT}"


def _hidden(run: Comparison) -> str:
    return (
        f"without which a lost attention head or a wrong position could hide in a noise floor of "
        f"{run.noise:.2g}"
    )


RULES: tuple[Rule[Comparison], ...] = (
    Rule("not-finite", HARD_FAILURE, _not_finite, "A logprob is NaN or infinite"),
    Rule("not-greedy", HARD_FAILURE, _not_greedy, "A greedy token is not the engine's own best"),
    Rule("cut-short", HARD_FAILURE, _cut_short, "An output ends early with no end token"),
    Rule("runs-original", HARD_FAILURE, _runs_original, "The engine runs an export's original"),
    Rule("no-steps", INCONCLUSIVE, _no_steps, "No step was compared", final=True),
    Rule("few-steps", INCONCLUSIVE, _few_steps, f"Fewer than {LEAST_STEPS} steps were compared"),
    Rule("few-crossings", INCONCLUSIVE, _few_crossings, "Too few runs crossed a cache block"),
    Rule("few-requests", INCONCLUSIVE, _few_requests, "A mixture of experts has under 4 requests"),
    Rule("no-floor", NEEDS_BASELINE, _no_floor, "The precision has no floor", final=True),
    Rule("known-fault", REGRESSION, naming.named, "The drift surely follows a probe, and fits it"),
    Rule("over-margin", REGRESSION, _over_margin, "Prefill or decode is surely above the margin"),
    Rule("many-over", REGRESSION, _many_over, "Surely too many requests are above the margin"),
    Rule("wrong-token", REGRESSION, _wrong_token, f"One token loses over {WRONG_TOKEN:g} floors"),
    Rule("outlier", REGRESSION, _outlier, f"One request is over {OUTLIER:g} floors, twice"),
    Rule("direction", REGRESSION, naming.unnamed, "It surely follows a probe, but fits none"),
    Rule("near-original", INCONCLUSIVE, _near_original, "It is nearer to an export's original"),
    Rule("no-original", INCONCLUSIVE, _no_original, "The original's logprobs are not recorded"),
    Rule("no-signatures", INCONCLUSIVE, _no_signatures, "Signatures are needed and not recorded"),
    Rule("no-residuals", NEEDS_BASELINE, _no_residuals, "The baseline lacks a direction it needs"),
    Rule("some-outliers", NEEDS_REASON, _some_outliers, "A mixture has too few outliers to fail"),
    Rule("gross-request", NEEDS_REASON, _gross_request, "One request is 2.8 floors off, by 0.05"),
    Rule("unresolved", NEEDS_REASON, _unresolved, "Twice the margin, but not significantly"),
    Rule("unfailable", INCONCLUSIVE, _unfailable, "No drift at all could reach the limit"),
    Rule("blind", INCONCLUSIVE, _blind, f"The floor is above {BLIND_FLOOR}"),
    Rule("high-floor", NEEDS_BASELINE, _high_floor, f"The floor is above {HIGH_FLOOR}"),
    Rule("unlike-baseline", NEEDS_BASELINE, _unlike_baseline, "A noisy baseline is not reproduced"),
    Rule("unlike-prefill", INCONCLUSIVE, _unlike_prefill, "A noisy decode is far from its prefill"),
    Rule("within-limit", PASSED, _typical, "No rule above found anything"),
)
# Those that `--margin` and `--far-out` bear on. They read only `ratios`, which a result keeps.
LIMITED = (
    "over-margin", "many-over", "outlier", "some-outliers", "unresolved", "unfailable",
    "within-limit",
)  # fmt: skip
# The rules whose findings --trtllm-record cures.
CURED_BY_RECORDING = ("no-original", "no-signatures")
OF_THE_DIRECTION = ("known-fault", "direction")
