"""The audit's rules. The table `RULES` near the end gives their names, kinds and order."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, median

from ...core.parts import MATRIX
from ...core.statistics.audit import AuditFigures, AuditStats
from ...core.validation import listed
from ...core.verdict import HARD_FAILURE, INCONCLUSIVE, PASSED, REGRESSION, Finding
from ...gates import outliers
from ...gates.distance import EPSILON, TIE
from ...gates.intervals import confidence_half_width, proportion_lower_bound
from ...gates.rules import TRY_BISECT, Rule, apply, fails, note, with_cells
from ..drift.resolution import BLIND_FLOOR, FAR_EXCESS, FAR_RATIO
from . import sensitivity, wording
from .evidence import AuditRun, ScoredRequest
from .sensitivity import percent
from .suspects import LEAST_SHARE, SearchResult, Suspect

# How many times the noise floor a healthy engine may drift. It is wider than in `drift`, because
# this floor is one run of the oracle and not the worst of three.
MARGIN = 1.5
# In float32 the floor is nil, so the margin is in effect one EPSILON of drift.
FLOAT32_MARGIN = 2.0
# A pass needs this many requests and generated tokens.
LEAST_REQUESTS, LEAST_TOKENS = 12, 384
# A pass must have been able to see an error of this size in the scale of the median matrix.
GROSS_SCALE_ERROR = 0.5
# For each of these least likely shares of the oracle's probability mass, the share of its tokens
# that an engine may draw from there. One shows rare garbage, and the other a flat distribution.
_ALLOWED_IN_TAIL = {0.001: 0.003, 0.1: 0.2}
# The shares of a check's alpha for the search, and for each of the tests of size and of tokens.
SEARCH_ALPHA, _OTHER_ALPHA = 0.5, 0.25
# A request's ratio of drift to floor is shrunk towards 1 by this many steps of the mean floor.
_PRIOR_STEPS = 16
# In a mixture of experts, a routing flip alone can add this much to a request's mean drift.
_ROUTING_FLIP_DRIFT = 0.005
_USE_MORE = "use more requests or a larger max_new_tokens"


@dataclass(frozen=True)
class Audited:
    """An audit's measurements with all else that its rules look at.

    `dtype` is the least precise float type that the engine uses, and `alpha` the check's allowed
    false-alarm probability.
    """

    run: AuditRun
    dtype: str
    is_moe: bool
    alpha: float

    @property
    def tokens(self) -> int:
        """The number of generated tokens."""
        return sum(len(request.tokens) for request in self.run.requests)

    @cached_property
    def drift(self) -> float:
        """The mean drift of all steps."""
        return fmean(drift for request in self.run.requests for drift in request.drifts)

    @cached_property
    def floor(self) -> float:
        """The mean noise floor of all steps."""
        return fmean(floor for request in self.run.requests for floor in request.floors)

    @cached_property
    def log_ratios(self) -> list[float]:
        """The logarithm of each request's mean drift divided by its mean noise floor."""
        return [
            math.log((fmean(request.drifts) + EPSILON) / (fmean(request.floors) + EPSILON))
            for request in self.run.requests
        ]

    @property
    def ratio(self) -> float:
        """The geometric mean over the requests of drift divided by noise floor."""
        return math.exp(fmean(self.log_ratios))

    @property
    def margin(self) -> float:
        """How many times the noise floor a healthy engine of this precision may drift."""
        return FLOAT32_MARGIN if self.dtype == "float32" else MARGIN

    @property
    def ratio_limit(self) -> float:
        """The ratio above which the drift significantly exceeds the margin."""
        width = confidence_half_width(self.log_ratios, _OTHER_ALPHA * self.alpha)
        return min(self.margin * math.exp(min(width, 9.0)), outliers.OUTLIER)

    def excess(self, request: ScoredRequest) -> float:
        """Return a request's drift divided by the drift from which it is an outlier."""
        prior, steps = _PRIOR_STEPS * self.floor, _PRIOR_STEPS + len(request.tokens)
        drift = (sum(request.drifts) + prior) / steps
        floor = (sum(request.floors) + prior) / steps + EPSILON
        # Over a high floor, even a bad row of the batch is only about three floors off.
        limit = min(outliers.OUTLIER * floor, max(FAR_RATIO * floor, floor + FAR_EXCESS))
        return drift / (limit + _ROUTING_FLIP_DRIFT if self.is_moe else limit)

    @property
    def fault(self) -> Suspect | None:
        """The suspect that is a fault and explains the most, or None if there is none."""
        return self.run.search.fault if self.run.search else None

    @property
    def cause(self) -> Suspect | None:
        """The suspect that can be named as the cause of the errors, or None if there is none."""
        return self.run.search.cause if self.run.search else None

    @property
    def rounding_share(self) -> float:
        """About what share of the variance of the engine's errors a healthy run has too."""
        return min(1.0, self.ratio**-2)


def _share_finding(summary: str, share: float, limit: float, *details: str) -> Finding:
    """Return a finding whose measurement is the share of the error that one suspect explains."""
    shown = f"{percent(share)} of the error is from one part", percent(limit)
    return Finding(summary, details, measured=share, limit=limit, shown=shown)


def _not_greedy(audited: Audited) -> str | None:
    """Report the first step at which greedy decoding missed the engine's own likeliest token."""
    if not audited.run.is_greedy:
        return None
    for request in audited.run.requests:
        for position, (token, step) in enumerate(zip(request.tokens, request.actual, strict=True)):
            if max(step.values()) > step[token] + TIE:
                return (
                    "greedy decoding chose a token that is not the engine's own likeliest, at step "
                    f"{position} of {request.name}"
                )
    return None


def _no_tokens(audited: Audited) -> str | None:
    """Report that the engine generated nothing that could be scored."""
    return None if audited.tokens else "the engine generated no token with a logprob"


def _known_fault(audited: Audited) -> Finding | None:
    """Report a known fault of the whole model that explains the errors, such as a RoPE base."""
    cause, searched = audited.cause, audited.run.known_fault
    fit = cause.probe if cause else None
    # That search is not linear in the fault's size, so its size is the better one.
    if searched and searched.explains(audited.rounding_share):
        fit = searched
    if not fit:
        return None
    finding = _share_finding(str(fit.sentence()), fit.share or 0.0, LEAST_SHARE)
    return replace(finding, data=fit.diagnosis().to_data())


def _wrong_part(audited: Audited) -> Finding | None:
    """Report one head, matrix or expert, or one rounding of inputs, that explains the errors."""
    cause = audited.cause
    if not cause or cause.probe:
        return None
    return _share_finding(wording.describe(cause), cause.share, cause.least_share)


def _over_margin(audited: Audited) -> Finding | None:
    """Report a drift that is significantly above the margin."""
    ratio, limit = audited.ratio, audited.ratio_limit
    if ratio <= limit:
        return None
    summary = outliers.describe_drift_ratio("token probabilities drift", ratio, "floor", limit)
    shown = f"drift {ratio:.2f}x floor", f"{limit:.2f}x"
    return Finding(summary, measured=ratio, limit=limit, shown=shown)


def _outlier(audited: Audited) -> Finding | None:
    """Report the request that drifts furthest, if it is far above its noise floor."""
    worst = max(audited.run.requests, key=audited.excess)
    if audited.excess(worst) <= 1:
        return None
    drift, floor = fmean(worst.drifts), fmean(worst.floors)
    limit = drift / audited.excess(worst)
    return Finding(
        f"{worst.name} drifts by {drift:.2g} where rounding explains {floor:.2g}",
        measured=drift,
        limit=limit,
        shown=(f"worst request {drift:.2g}", f"{limit:.2g}"),
    )


def _systematic(audited: Audited) -> Finding | None:
    """Report errors that follow some suspect significantly, where none of them is the cause."""
    suspect = audited.fault
    if not suspect:
        return None
    return _share_finding(
        "the errors are systematic, and no single part explains them, as when all weights are "
        "rounded or several parts are wrong",
        suspect.share,
        suspect.least_share,
    )


def _unlikely_tokens(audited: Audited) -> Finding | None:
    """Report that the engine chose significantly too many tokens that the model finds unlikely."""
    masses = [mass for request in audited.run.requests for mass in request.tail_masses()]
    alpha = _OTHER_ALPHA * audited.alpha / len(_ALLOWED_IN_TAIL)
    for tail, allowed in _ALLOWED_IN_TAIL.items():
        count = sum(mass < tail for mass in masses)
        if proportion_lower_bound(count, len(masses), alpha) > allowed:
            rate = count / len(masses)
            return Finding(
                f"{percent(rate)} of the tokens are from the least likely {percent(tail)} of the "
                "model's distribution, so the engine does not sample from it",
                measured=rate,
                limit=allowed,
                shown=(f"{percent(rate)} unlikely tokens", percent(allowed)),
            )
    return None


def _few_tokens(audited: Audited) -> Finding | None:
    """Report too few requests or tokens for a pass."""
    requests = len(audited.run.requests)
    if requests >= LEAST_REQUESTS and audited.tokens >= LEAST_TOKENS:
        return None
    summary = (
        f"{requests} requests gave {audited.tokens} tokens, and a pass needs {LEAST_REQUESTS} and "
        f"{LEAST_TOKENS}; {_USE_MORE}"
    )
    if requests < LEAST_REQUESTS:
        return with_cells(summary, f"{requests} requests", f"at least {LEAST_REQUESTS}")
    return with_cells(summary, f"{audited.tokens} tokens", f"at least {LEAST_TOKENS}")


def _unresolved(audited: Audited) -> Finding | None:
    """Report a drift of over twice the margin that is not statistically significant."""
    ratio, margin = audited.ratio, audited.margin
    summary = outliers.describe_insignificant_drift(ratio, margin, audited.ratio_limit)
    limit = outliers.UNRESOLVED_MARGINS * margin
    return with_cells(summary, f"drift {ratio:.2f}x floor", f"{limit:.2f}x")


def _blind(audited: Audited) -> str | None:
    """Report so much rounding noise that a grossly wrong matrix could have passed."""
    search = audited.run.search
    matrices = sensitivity.visible_by_kind(search).get(MATRIX) if search else None
    if matrices and median(matrices) <= GROSS_SCALE_ERROR and audited.floor <= BLIND_FLOOR:
        return None
    return (
        f"under a noise floor of {audited.floor:.2g}, a matrix whose scale is "
        f"{percent(GROSS_SCALE_ERROR)} off could have passed; {_USE_MORE} or more varied prompts, "
        "or a finer precision"
    )


def _nothing_found(audited: Audited) -> Finding | None:
    """Report the most that any significant suspect explains, and what would have been seen."""
    search = audited.run.search
    if not search:
        return None
    significant = [suspect for suspect in search.suspects if suspect.is_significant]
    nearest = max(significant, key=lambda suspect: suspect.share, default=None)
    summary = (
        f"no faulty head, matrix or expert was found on {audited.tokens:,} tokens, and the engine "
        f"drifts {audited.ratio:.2f}x as far as rounding explains"
    )
    seen = sensitivity.describe(search)
    if nearest:
        return _share_finding(summary, nearest.share, nearest.least_share, *seen)
    shown = "no faulty part found", "-"
    return Finding(summary, seen, measured=0.0, limit=LEAST_SHARE, shown=shown)


RULES: tuple[Rule[Audited], ...] = (
    Rule("not-greedy", HARD_FAILURE, _not_greedy, "Greedy decoding chose another token"),
    Rule("no-tokens", INCONCLUSIVE, _no_tokens, "Nothing could be scored", final=True),
    Rule("known-fault", REGRESSION, _known_fault, "A known fault explains the error", final=True),
    Rule("wrong-part", REGRESSION, _wrong_part, "One part explains the error", final=True),
    Rule(
        "over-margin", REGRESSION, _over_margin, f"The drift is significantly over {MARGIN} floors"
    ),
    Rule("outlier", REGRESSION, _outlier, f"A request is over {outliers.OUTLIER:g} floors"),
    Rule("systematic", REGRESSION, _systematic, "The error has a direction, but no single cause"),
    Rule("unlikely-tokens", REGRESSION, _unlikely_tokens, "Too many tokens are very unlikely"),
    Rule("few-tokens", INCONCLUSIVE, _few_tokens, "There are too few requests or tokens"),
    Rule(
        "unresolved",
        INCONCLUSIVE,
        _unresolved,
        f"The drift is over {outliers.UNRESOLVED_MARGINS * MARGIN:g} floors, but uncertain",
    ),
    Rule("blind", INCONCLUSIVE, _blind, "A grossly wrong matrix could have passed"),
    Rule("nothing-found", PASSED, _nothing_found, "No rule above found anything"),
)


def judge(audited: Audited) -> list[Finding]:
    """Return what the rules find in an audit, with its statistics and any further leads."""
    run = audited.run
    if run.invalid:
        return [run.invalid]
    findings = apply(RULES, audited)
    if not audited.tokens:
        return findings
    lines = []
    if run.not_rounded:
        lines.append(
            f"the engine evidently does not round its {listed(run.not_rounded, 'or')} as declared, "
            "so the noise floor leaves that out"
        )
    if fails(findings):
        lines += _leads(audited, findings[0].summary)
        findings.append(TRY_BISECT)
    return [*findings, note(*lines, **AuditStats(audit=_figures(audited)).to_data())]


def _leads(audited: Audited, summary: str) -> list[str]:
    """Return a failed audit's drift, and lines on the best suspects that its summary leaves out."""
    lines = [f"the drift is {audited.drift:.2g}, where rounding explains {audited.floor:.2g}"]
    suspects = audited.run.search.suspects if audited.run.search else ()
    texts = [wording.describe(suspect) for suspect in suspects if suspect.is_fault]
    lead = "or instead, though less likely" if summary in texts else "possible cause"
    return lines + [f"{lead}: {text}" for text in texts if text != summary][:2]


def _shares_by_layer(search: SearchResult) -> list[float]:
    """Return each layer's highest share of the error, as the report's map shows it.

    Shares are estimates, but a fault's has been measured, and is the one that the verdict quotes.
    """
    shares = search.by_layer()
    for suspect in search.suspects:
        for part in suspect.parts if suspect.is_fault else ():
            if part.layer is not None:
                shares[part.layer] = max(shares[part.layer], suspect.share)
    return shares


def _figures(audited: Audited) -> AuditFigures:
    """Return the figures that an audit's verdict stores."""
    run, search = audited.run, audited.run.search
    visible = sensitivity.visible_by_kind(search) if search else {}
    return AuditFigures(
        level=run.requests[0].level,
        requests=len(run.requests),
        tokens=audited.tokens,
        drift=round(audited.drift, 6),
        floor=round(audited.floor, 6),
        suspects=[wording.to_record(suspect) for suspect in search.suspects] if search else [],
        layers=[round(share, 5) for share in _shares_by_layer(search)] if search else [],
        visible={kind: round(median(errors), 5) for kind, errors in visible.items()},
    )
