"""The drift gate's rules. The table is at the end."""

from __future__ import annotations

from collections.abc import Callable

from ...core.verdict import (
    HARD_FAILURE,
    INCONCLUSIVE,
    NEEDS_BASELINE,
    NOTICE,
    PASSED,
    REGRESSION,
    Finding,
)
from .. import accepting, outliers
from ..distance import EPSILON, is_finite, regret
from ..outliers import OUTLIER
from ..rules import Rule
from . import naming
from .comparison import Comparison
from .explanation import SAMPLER, at_step
from .steps import Step

WRONG_TOKEN = 30.0
LEAST_STEPS = 32
CROSSINGS = 3
# Of planted faults, int4 weights drift by about 0.15 and a skipped layer by about 0.35. The first
# hides above a floor of HIGH_FLOOR, and the second above BLIND_FLOOR.
HIGH_FLOOR, BLIND_FLOOR = 0.1, 0.3
# In a mixture of experts, a token is wrong only beyond this many times the largest healthy step.
_MOE_TOKEN = 4
_TIE = 1e-4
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
    return None if _outlier(run) else outliers.unsettled(run.ratios.quarter, run.ratios.outlier)


def _blind(run: Comparison) -> str | None:
    high = f"rounding alone drifts so far ({run.noise:.2g}) that a skipped layer could pass"
    return f"{high}; use float16 or more bits" if run.noise > BLIND_FLOOR else None


def _unfailable(run: Comparison) -> str | None:
    high = f"a healthy run drifts too far ({run.ratios.floor:.2g}) for anything to fail"
    return f"{high}; use more bits" if run.ratios.limit * run.ratios.floor >= 1 else None


def _high_floor(run: Comparison) -> str | None:
    if run.has_baseline or run.simulated or run.noise <= HIGH_FLOOR:
        return None
    return (
        f"{run.precision.lowest} rounding alone drifts so far ({run.noise:.2g}) that gross faults "
        "could pass; use float16, or run a version that you trust once with --trtllm-accept"
    )


def _coarse(run: Comparison) -> str | None:
    high = f"quantised activations alone drift by {run.noise:.2g}, so only gross faults show"
    return high if run.simulated and run.noise > HIGH_FLOOR else None


RULES: tuple[Rule[Comparison], ...] = (
    Rule("not-finite", HARD_FAILURE, _not_finite, "A logprob is NaN or infinite"),
    Rule("not-greedy", HARD_FAILURE, _not_greedy, "A greedy token is not the engine's own best"),
    Rule("cut-short", HARD_FAILURE, _cut_short, "An output ends early with no end token"),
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
    Rule("some-outliers", INCONCLUSIVE, _some_outliers, "A mixture has outliers, but under 4"),
    Rule("unfailable", INCONCLUSIVE, _unfailable, "No drift at all could reach the limit"),
    Rule("blind", INCONCLUSIVE, _blind, f"The floor is above {BLIND_FLOOR}"),
    Rule("high-floor", NEEDS_BASELINE, _high_floor, f"The floor is above {HIGH_FLOOR}"),
    Rule("coarse", NOTICE, _coarse, "So is a simulated one, which no baseline would lower"),
    Rule("within-limit", PASSED, _typical, "No rule above found anything"),
)
# Those that `--margin` and `--far-out` bear on. They read only `ratios`, which a result keeps.
LIMITED = ("over-margin", "many-over", "outlier", "some-outliers", "unfailable", "within-limit")
OF_THE_DIRECTION = ("known-fault", "direction")
