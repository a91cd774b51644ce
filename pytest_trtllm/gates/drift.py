"""The drift gate: is the engine further from the oracle than a healthy run would be?"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..core.verdict import INCONCLUSIVE, PASSED, REGRESSION, Verdict
from . import patterns
from .distance import EPSILON, chance, is_finite, regret
from .ratios import Ratios
from .tracks import PHASES, Step, Track, mean

# In float32 the floor is nil, so the margin is in effect one EPSILON of drift.
MARGINS = {"float32": 2.0, "float16": 1.25, "bfloat16": 1.5}
FAR_OUT = 4.0
WRONG_TOKEN = 30.0
LEAST_STEPS = 32
CROSSINGS = 3
# The share of a healthy engine's requests that may lie above the margin: against a floor that is
# the worst of several runs, and against any other, which is as likely to be lucky as the engine.
STRAYS_OF_ENVELOPE = 0.2
STRAYS = 0.5
# A request is shrunk towards the average by this many steps, so that a short one is not far out
# by chance.
_PRIOR_STEPS = 4
# In a mixture of experts, a quarter of the requests and at least this many must be far out.
_MOE_REQUESTS = 4
# There, a token is wrong only beyond this many times the largest healthy step.
_MOE_TOKEN = 4
_TIE = 1e-4
_TEXTS_OF_A_FAILURE = 4
# The part of a verdict's data that judge_again needs of each stage.
LIMITED = ("ratios", "margin", "fixed", "floor")


@dataclass(frozen=True)
class Rules:
    """`spell` gives a token's text, for messages.

    A task that does not need crossings has conditions of its own for a pass. With `is_moe`,
    a mixture of experts, rounding alone moves a few steps far.
    """

    dtype: str
    level: str
    alpha: float
    spell: Callable[[int], str] = str
    needs_crossings: bool = True
    strays: float = STRAYS
    is_moe: bool = False


def malfunction(tracks: Sequence[Track], rules: Rules) -> Verdict | None:
    """Faults that no floor or baseline can excuse."""
    for index, track in enumerate(tracks):
        for step in track.steps:
            if not is_finite(step.actual, step.token):
                return _failure("the logprobs are NaN or infinite", index, track, step, rules)
            if step.actual and max(step.actual.values()) > step.actual[step.token] + _TIE:
                reason = "a greedy token is not the engine's own best"
                return pointing(_failure(reason, index, track, step, rules), patterns.SAMPLER)
        if track.broken:
            return Verdict(REGRESSION, "drift", f"{track.name}: {track.broken}")
    return None


def judge(
    tracks: Sequence[Track], rules: Rules, again: Callable[[], Sequence[Track]] | None = None
) -> Verdict:
    """`again` runs the same batch once more, to see whether a lone outlier stays."""
    if broken := malfunction(tracks, rules):
        return broken
    if not any(step.counts for track in tracks for step in track.steps):
        return Verdict(INCONCLUSIVE, "drift", "no step could be compared")
    figures = _Figures(tracks, rules)
    ratios, wrong_token, shortfall = figures.ratios, figures.wrong_token(), figures.shortfall()
    verdict = figures.general_excess() or wrong_token
    notes = []
    if not verdict and (outlier := figures.outlier()):
        second = judge(again(), rules) if again else outlier
        if second.status == REGRESSION:
            verdict = outlier
        else:
            notes.append(f"Not so when tried again: {outlier.summary}")
            ratios = replace(ratios, furthest=second.data.get("ratios", {}).get("furthest", 1.0))
    verdict = verdict or shortfall or figures.all_clear()
    # What no margin changes.
    fixed = wrong_token or shortfall
    data = figures.data(_TEXTS_OF_A_FAILURE if verdict.status == REGRESSION else 1) | {
        "ratios": asdict(ratios),
        "margin": figures.margin,
        "fixed": fixed and [fixed.status, fixed.summary],
        "conditions": not rules.needs_crossings,
    }
    verdict = replace(
        verdict,
        measured=ratios.typical,
        limit=figures.limit,
        details=(*verdict.details, *notes, figures.breakdown()),
        data={**data, **verdict.data},
    )
    return pointing(verdict, figures.pattern()) if verdict.status == REGRESSION else verdict


def judge_again(
    verdict: Verdict, *, margin: float | None = None, far_out: float | None = None
) -> Verdict | None:
    """A stored verdict under other limits. None if it does not rest on them, or lacks figures."""
    stages = verdict.data.get("stages") or {"": verdict.data}
    try:
        found = [_again(data, margin, far_out or FAR_OUT) for data in stages.values()]
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError):
        return None
    worst = min(found, key=lambda one: (REGRESSION, INCONCLUSIVE, PASSED).index(one.status))
    if worst.status == PASSED != verdict.status and verdict.data.get("conditions", True):
        if verdict.status == INCONCLUSIVE:
            return None
        reason = "within these limits, but only a run can show that it meets its other conditions"
        worst = replace(worst, status=INCONCLUSIVE, summary=reason)
    details = verdict.details if worst.status == verdict.status else ()
    return replace(worst, details=details, data=verdict.data)


def _again(data: Mapping[str, Any], margin: float | None, far_out: float) -> Verdict:
    ratios, margin = Ratios(**data["ratios"]), margin or data["margin"]
    limit = ratios.limit(margin, far_out)
    status, summary = data["fixed"] or (PASSED, f"would have failed at {limit:.2f}x")
    if excess := ratios.excess(margin):
        status, summary = REGRESSION, excess
    elif ratios.furthest > far_out:
        status, summary = REGRESSION, f"a request at {ratios.furthest:.1f}x (limit {far_out:g}x)"
    elif status == PASSED and limit * data["floor"] >= 1:
        status, summary = INCONCLUSIVE, "nothing could fail at these limits"
    summary = f"{ratios.typical:.2f}x the floor; {summary}"
    return Verdict(status, "drift", summary, ratios.typical, limit)


class _Figures:
    def __init__(self, tracks: Sequence[Track], rules: Rules) -> None:
        counted = (replace(t, steps=[step for step in t.steps if step.counts]) for t in tracks)
        self.numbered = {index: track for index, track in enumerate(counted) if track.steps}
        self.tracks = list(self.numbered.values())
        self.rules = rules
        self.steps = [step for track in self.tracks for step in track.steps]
        self.drift = mean([step.drift for step in self.steps])
        self.floor = mean([step.floor for step in self.steps])
        self.noise = mean([step.noise for step in self.steps])
        self.margin = MARGINS[rules.dtype]
        self.how_far = {index: self._how_far(track) for index, track in self.numbered.items()}
        by_phase = {
            phase: [[step for step in track.steps if step.phase == phase] for track in self.tracks]
            for phase in PHASES
        }
        self.ratios = Ratios(
            [self._log_ratio(track.steps) for track in self.tracks],
            {
                phase: [self._log_ratio(steps) for steps in groups if steps]
                for phase, groups in by_phase.items()
                if any(groups)
            },
            [round(mean([step.log_ratio for step in t.steps]), 5) for t in self.tracks],
            self._furthest(),
            rules.alpha,
            rules.strays,
        )
        self.limit = self.ratios.limit(self.margin, FAR_OUT)

    def _log_ratio(self, steps: Sequence[Step]) -> float:
        floor = mean([step.floor for step in steps])
        if self.rules.level == "tokens":
            # Tokens differ rarely, so one request's own floor is mostly luck.
            floor = max(floor, self.floor)
        return round(math.log((mean([s.drift for s in steps]) + EPSILON) / (floor + EPSILON)), 5)

    def _furthest(self) -> float:
        needed = max(_MOE_REQUESTS, math.ceil(len(self.tracks) / 4)) if self.rules.is_moe else 1
        return next(iter(sorted(self.how_far.values(), reverse=True)[needed - 1 :]), 1.0)

    def _how_far(self, track: Track) -> float:
        """Each unbroken run counts on its own too.

        A bad row of the batch parts from the oracle at once, and is then re-anchored in another
        row, where the healthy rest of the request would hide it.
        """
        return max(map(self._shrunk_ratio, (track.steps, *track.runs())))

    def _shrunk_ratio(self, steps: Sequence[Step]) -> float:
        tokens_only = self.rules.level == "tokens"
        prior = _PRIOR_STEPS * (self.noise if tokens_only else self.floor)
        prior += EPSILON * (_PRIOR_STEPS + len(steps))
        floor = sum(step.noise if tokens_only else step.floor for step in steps)
        return (sum(step.drift for step in steps) + prior) / (floor + prior)

    def _worst_first(self) -> list[int]:
        return sorted(self.numbered, key=lambda index: -self.how_far[index])

    def _far(self) -> list[Track]:
        return [self.numbered[i] for i in self._worst_first() if self.how_far[i] > FAR_OUT]

    def _blame(self, reason: str, phases: Sequence[str] = PHASES) -> Verdict:
        steps = {i: [s for s in t.steps if s.phase in phases] for i, t in self.numbered.items()}
        index = next(index for index in self._worst_first() if steps[index])
        step = max(steps[index], key=lambda s: s.drift - s.floor)
        return _failure(reason, index, self.numbered[index], step, self.rules)

    def general_excess(self) -> Verdict | None:
        if not (excess := self.ratios.excess(self.margin)):
            return None
        return self._blame(
            f"{self.ratios.typical:.2f}x the floor of {self.floor:.2g}, and {excess}",
            self.ratios.phases_above(self.margin) or PHASES,
        )

    def wrong_token(self) -> Verdict | None:
        rerouting = _MOE_TOKEN * max(step.noise for step in self.steps) * self.rules.is_moe
        for index, track in self.numbered.items():
            for step in track.steps:
                allowed = max(WRONG_TOKEN * (max(step.noise, self.noise) + EPSILON), rerouting)
                if step.token != step.wanted and regret(step.expected, step.token) > allowed:
                    reason = "a token that rounding cannot explain"
                    return _failure(reason, index, track, step, self.rules)
        return None

    def outlier(self) -> Verdict | None:
        if self.ratios.furthest <= FAR_OUT:
            return None
        return self._blame(
            f"{len(self._far())} of {len(self.tracks)} requests far out, at up to "
            f"{max(self.how_far.values()):.1f}x the floor (limit {FAR_OUT:g}x)"
        )

    def shortfall(self) -> Verdict | None:
        crossings = sum(track.crossings for track in self.tracks)
        needed = min(CROSSINGS, max(1, len(self.tracks) // 4)) if self.rules.needs_crossings else 0
        more = "use more prompts or a larger max_new_tokens"
        if len(self.steps) < LEAST_STEPS:
            reason = f"only {len(self.steps)} steps were compared, of {LEAST_STEPS} needed; {more}"
        elif crossings < needed:
            reason = (
                f"{crossings} unbroken decode runs crossed a cache block, of {needed} needed, "
                f"so a cache fault could hide; {more}"
            )
        elif self.limit * self.floor >= 1:
            reason = f"the floor of {self.floor:.2g} is too high for anything to fail"
        else:
            return None
        return Verdict(INCONCLUSIVE, "drift", reason)

    def all_clear(self) -> Verdict:
        return Verdict(
            PASSED,
            "drift",
            f"{self.ratios.typical:.2f}x the floor; would have failed at {self.limit:.2f}x a "
            f"floor of {self.floor + EPSILON:.2g}",
        )

    def pattern(self) -> str:
        return patterns.pattern(self.tracks, self._far(), self.margin)

    def _phases(self) -> dict[str, float]:
        return {phase: math.exp(mean(logs)) for phase, logs in self.ratios.phases.items()}

    def breakdown(self) -> str:
        phases = ", ".join(f"{phase} {ratio:.2f}x" for phase, ratio in self._phases().items())
        return (
            f"{phases}; drift {self.drift:.2g} over {len(self.steps)} steps of "
            f"{len(self.tracks)} requests, on {self.rules.level} evidence"
        )

    def data(self, texts: int) -> dict[str, object]:
        """`texts` is for how many requests, the worst first, to keep each token."""
        positions: dict[int, list[Step]] = {}
        for step in self.steps:
            positions.setdefault(step.position, []).append(step)
        spell = functools.cache(self.rules.spell)
        return {
            "evidence": self.rules.level,
            "drift": self.drift,
            "floor": self.floor,
            "steps": len(self.steps),
            "phases": self._phases(),
            "requests": [_means(track.steps) for track in self.tracks],
            "positions": [[at, *_means(steps)] for at, steps in sorted(positions.items())],
            "texts": [
                {
                    "name": track.name,
                    "steps": [
                        [s.position, s.phase, spell(s.wanted), spell(s.token), *_means([s])]
                        for s in track.steps
                    ],
                }
                for track in (self.numbered[index] for index in self._worst_first()[:texts])
            ],
        }


def _means(steps: Sequence[Step]) -> list[float]:
    return [round(mean([s.drift for s in steps]), 6), round(mean([s.floor for s in steps]), 6)]


def pointing(verdict: Verdict, pattern: str) -> Verdict:
    """The verdict with this pattern, in place of any other."""
    kept = [line for line in verdict.details if not line.startswith("pattern: ")]
    details = (*kept, f"pattern: {pattern}")
    return replace(verdict, details=details, data={**verdict.data, "pattern": pattern})


def _gap(step: Step, token: int) -> float:
    wanted = chance(step.expected, token)
    return abs(wanted - chance(step.actual, token, wanted))


def _failure(reason: str, index: int, track: Track, step: Step, rules: Rules) -> Verdict:
    def described(token: int) -> str:
        sides = (("oracle", step.expected), ("engine", step.actual))
        chances = [
            f"{side} {'' if token in known else '<= '}{chance(known, token):.3f}"
            for side, known in sides
            if known
        ]
        return f"{rules.spell(token)!r} ({', '.join(chances)})"

    where = f"{track.name}, position {step.position}, {step.phase}"
    tokens = f"expected {described(step.wanted)}, got {described(step.token)}"
    if step.token == step.wanted and step.actual:
        moved = max(step.expected, key=lambda token: _gap(step, token))
        tokens = f"the expected token {described(step.token)}"
        tokens += f", but {described(moved)}" if moved != step.token else ""
    details = (f"at {where}:", f"  {tokens}")
    worst = {"request": index, "position": step.position, "phase": step.phase}
    return Verdict(REGRESSION, "drift", reason, details=details, data={"worst": worst})
