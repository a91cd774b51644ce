"""The drift gate: is the engine further from the oracle than a healthy run would be?"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean

from ..core.generation import Logprobs
from ..core.verdict import INCONCLUSIVE, PASSED, REGRESSION, Verdict
from .distance import EPSILON, chance, is_finite, regret
from .intervals import reach

# In float32 the floor is nil, so the margin is in effect one EPSILON of drift.
MARGINS = {"float32": 2.0, "float16": 1.25, "bfloat16": 1.5}
FAR_OUT = 4.0
WRONG_TOKEN = 30.0
LEAST_STEPS = 32
PHASES = ("prefill", "decode")
# A request is shrunk towards the average by this many steps, so that a short one is not far out
# by chance.
_PRIOR_STEPS = 4
_TIE = 1e-4


@dataclass(frozen=True)
class Step:
    """One comparable step. `noise` is the floor at the strongest level of evidence.

    It does not `count` as evidence if it lacks logprobs or the baseline never reached it.
    """

    position: int
    phase: str
    wanted: int
    token: int
    expected: Logprobs
    actual: Logprobs
    drift: float
    floor: float
    noise: float
    counts: bool = True


@dataclass(frozen=True)
class Track:
    """One request. `crossings` counts its unbroken decode runs that crossed a cache block."""

    name: str
    steps: Sequence[Step]
    crossings: int = 0
    broken: str | None = None


@dataclass(frozen=True)
class Rules:
    """`spell` gives a token's text, for messages."""

    dtype: str
    level: str
    alpha: float
    spell: Callable[[int], str] = str
    needs_crossings: bool = True


def malfunction(tracks: Sequence[Track], rules: Rules) -> Verdict | None:
    """Faults that no floor or baseline can excuse."""
    for track in tracks:
        for step in track.steps:
            if not is_finite(step.actual, step.token):
                return _failure("the logprobs are NaN or infinite", track, step, rules)
            if step.actual and max(step.actual.values()) > step.actual[step.token] + _TIE:
                return _failure("a greedy token is not the engine's own best", track, step, rules)
        if track.broken:
            return Verdict(REGRESSION, "drift", f"{track.name}: {track.broken}")
    return None


def judge(
    tracks: Sequence[Track], rules: Rules, again: Callable[[], Sequence[Track]] | None = None
) -> Verdict:
    """`again` runs the same batch once more, to see whether a lone outlier stays."""
    if broken := malfunction(tracks, rules):
        return broken
    tracks = [replace(t, steps=[step for step in t.steps if step.counts]) for t in tracks]
    tracks = [track for track in tracks if track.steps]
    if not tracks:
        return Verdict(INCONCLUSIVE, "drift", "no step could be compared")
    figures = _Figures(tracks, rules)
    verdict = figures.general_excess() or figures.wrong_token()
    notes = []
    if not verdict and (outlier := figures.outlier()):
        second = judge(again(), rules) if again else outlier
        if second.status == REGRESSION:
            verdict = outlier
        else:
            notes.append(f"Not so when tried again: {outlier.summary}")
    verdict = verdict or figures.shortfall() or figures.all_clear()
    return replace(
        verdict,
        measured=figures.ratio,
        limit=figures.limit,
        details=(*verdict.details, *notes, figures.breakdown()),
        data=figures.data(),
    )


class _Figures:
    def __init__(self, tracks: Sequence[Track], rules: Rules) -> None:
        self.tracks = tracks
        self.rules = rules
        self.steps = [step for track in tracks for step in track.steps]
        self.drift = fmean(step.drift for step in self.steps)
        self.floor = fmean(step.floor for step in self.steps)
        self.noise = fmean(step.noise for step in self.steps)
        self.margin = MARGINS[rules.dtype]
        self.ratio = math.exp(fmean(self._log_ratio(track.steps) for track in tracks))
        by_phase = {
            phase: [[step for step in track.steps if step.phase == phase] for track in tracks]
            for phase in PHASES
        }
        self.logs = {
            phase: [self._log_ratio(steps) for steps in groups if steps]
            for phase, groups in by_phase.items()
            if any(groups)
        }
        self.reach = {p: reach(logs, rules.alpha / len(PHASES)) for p, logs in self.logs.items()}
        self.limit = min(self.margin * math.exp(min(*self.reach.values(), 9.0)), FAR_OUT)

    def _log_ratio(self, steps: Sequence[Step]) -> float:
        floor = fmean(step.floor for step in steps)
        if self.rules.level == "tokens":
            # Tokens differ rarely, so one request's own floor is mostly luck.
            floor = max(floor, self.floor)
        return math.log((fmean(step.drift for step in steps) + EPSILON) / (floor + EPSILON))

    def _how_far(self, track: Track) -> float:
        """Each unbroken run counts on its own too.

        A bad row of the batch parts from the oracle at once, and is then re-anchored in another
        row, where the healthy rest of the request would hide it.
        """
        starts = [at for at, step in enumerate(track.steps) if at == 0 or step.phase == "prefill"]
        runs = [track.steps[start:end] for start, end in pairwise([*starts, None])]
        return max(map(self._shrunk_ratio, (track.steps, *runs)))

    def _shrunk_ratio(self, steps: Sequence[Step]) -> float:
        tokens_only = self.rules.level == "tokens"
        prior = _PRIOR_STEPS * (self.noise if tokens_only else self.floor)
        prior += EPSILON * (_PRIOR_STEPS + len(steps))
        floor = sum(step.noise if tokens_only else step.floor for step in steps)
        return (sum(step.drift for step in steps) + prior) / (floor + prior)

    def _blame(self, reason: str, phases: Sequence[str] = PHASES) -> Verdict:
        having = [t for t in self.tracks if any(step.phase in phases for step in t.steps)]
        track = max(having, key=self._how_far)
        steps = [step for step in track.steps if step.phase in phases]
        return _failure(reason, track, max(steps, key=lambda s: s.drift - s.floor), self.rules)

    def general_excess(self) -> Verdict | None:
        bounds = {p: math.exp(fmean(logs) - self.reach[p]) for p, logs in self.logs.items()}
        failing = [phase for phase, bound in bounds.items() if bound > self.margin]
        if not failing:
            return None
        return self._blame(
            f"{self.ratio:.2f}x the floor of {self.floor:.2g}, and in {' and '.join(failing)} "
            f"surely above the margin of {self.margin}x",
            failing,
        )

    def wrong_token(self) -> Verdict | None:
        for track in self.tracks:
            for step in track.steps:
                allowed = WRONG_TOKEN * (max(step.noise, self.noise) + EPSILON)
                if regret(step.expected, step.token) > allowed:
                    return _failure("a token that rounding cannot explain", track, step, self.rules)
        return None

    def outlier(self) -> Verdict | None:
        far = [value for value in map(self._how_far, self.tracks) if value > FAR_OUT]
        if not far:
            return None
        return self._blame(
            f"{len(far)} of {len(self.tracks)} requests far out, at up to {max(far):.1f}x the "
            f"floor (limit {FAR_OUT:g}x)"
        )

    def shortfall(self) -> Verdict | None:
        crossings = sum(track.crossings for track in self.tracks)
        needed = min(3, max(1, len(self.tracks) // 4)) if self.rules.needs_crossings else 0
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
            f"{self.ratio:.2f}x the floor; would have failed at {self.limit:.2f}x a floor of "
            f"{self.floor + EPSILON:.2g}",
        )

    def breakdown(self) -> str:
        phases = ", ".join(f"{p} {math.exp(fmean(logs)):.2f}x" for p, logs in self.logs.items())
        return (
            f"{phases}; drift {self.drift:.2g} over {len(self.steps)} steps of "
            f"{len(self.tracks)} requests, on {self.rules.level} evidence"
        )

    def data(self) -> dict[str, object]:
        positions: dict[int, list[Step]] = {}
        for step in self.steps:
            positions.setdefault(step.position, []).append(step)
        return {
            "evidence": self.rules.level,
            "drift": self.drift,
            "floor": self.floor,
            "steps": len(self.steps),
            "phases": {phase: math.exp(fmean(logs)) for phase, logs in self.logs.items()},
            "requests": [_means(track.steps) for track in self.tracks],
            "positions": [[at, *_means(steps)] for at, steps in sorted(positions.items())],
        }


def _means(steps: Sequence[Step]) -> list[float]:
    return [round(fmean(s.drift for s in steps), 6), round(fmean(s.floor for s in steps), 6)]


def _gap(step: Step, token: int) -> float:
    wanted = chance(step.expected, token)
    return abs(wanted - chance(step.actual, token, wanted))


def _failure(reason: str, track: Track, step: Step, rules: Rules) -> Verdict:
    def described(token: int) -> str:
        sides = (("oracle", step.expected), ("engine", step.actual))
        chances = [
            f"{side} {'' if token in known else '<= '}{chance(known, token):.3f}"
            for side, known in sides
            if known
        ]
        return f"{rules.spell(token)} ({', '.join(chances)})"

    where = f"{track.name}, position {step.position}, {step.phase}"
    tokens = f"expected {described(step.wanted)}, got {described(step.token)}"
    if step.token == step.wanted and step.actual:
        moved = max(step.expected, key=lambda token: _gap(step, token))
        tokens = f"the expected token {described(step.token)}"
        tokens += f", but {described(moved)}" if moved != step.token else ""
    return Verdict(REGRESSION, "drift", reason, details=(f"at {where}:", f"  {tokens}"))
