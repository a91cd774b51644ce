"""From an engine's walks along the oracle's paths to a drift verdict."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from ..core.llm import LLM
from ..core.verdict import INCONCLUSIVE, REGRESSION, Verdict
from ..gates import distance, floors
from ..gates import drift as gate
from ..gates.tracks import Step, Track
from . import traces
from .anchoring import Seen, Walk
from .task import JudgeInputs, Judgement, Recording, needs_baseline
from .traces import OraclePath


class Comparison:
    """Joins an engine's walks with the oracle's traces and the floor that applies."""

    def __init__(
        self,
        llm: LLM,
        inputs: JudgeInputs,
        paths: Sequence[OraclePath],
        names: Sequence[str],
        needs_crossings: bool = True,
        groups: Sequence[str] = (),
    ) -> None:
        encoder_decoder = llm.deployment.shape.encoder_decoder
        self.inputs = inputs
        self.paths = paths
        self.names = names
        self.groups = groups or [""] * len(paths)
        self.offsets = [0 if encoder_decoder else len(path.prompt) for path in paths]
        self.info = llm.info
        self.dtype = self.info.precision.lowest
        self.has_floor = all(self.dtype in path.floors for path in paths)
        self.evidence = distance.level_of(self.info.best_logprobs(distance.TOP_K))
        level = inputs.baseline.facts["evidence"] if inputs.baseline else self.evidence
        self.rules = gate.Rules(
            self.dtype,
            level,
            inputs.alpha,
            speller(llm),
            needs_crossings,
            gate.STRAYS if inputs.baseline or level == "tokens" else gate.STRAYS_OF_ENVELOPE,
            llm.deployment.shape.is_moe,
        )

    def judge(self, walk: Callable[[], Sequence[Walk]]) -> Judgement:
        if self.rules.level not in distance.levels_within(self.evidence):
            reason = (
                f"the engine gives {self.evidence} evidence, and its baseline had "
                f"{self.rules.level}; restore that, or accept a new baseline"
            )
            return Judgement(Verdict(INCONCLUSIVE, "drift", reason, details=self.info.notes))
        walks = walk()
        tracks = self._tracks(walks, self.inputs.baseline is not None)
        if broken := gate.malfunction(tracks, self.rules):
            return Judgement(broken)
        precision = self.info.precision
        drift = _mean_drift(tracks)
        if self.inputs.baseline:
            verdict = gate.judge(tracks, self.rules, lambda: self._tracks(walk(), True))
            verdict = replace(verdict, details=(*verdict.details, self._total(walks)))
        elif precision.quantized or not self.has_floor:
            verdict = replace(needs_baseline("drift", precision), details=[f"drift {drift:.2g}"])
        else:
            verdict = gate.judge(tracks, self.rules, lambda: self._tracks(walk(), False))
        if self.evidence != "top-k":
            verdict = replace(verdict, details=(*verdict.details, *self.info.notes))
        floor = fmean([step.floor for track in tracks for step in track.steps] or [0.0])
        explained = floors.explained(precision, floor)
        excess = verdict.summary if verdict.status == REGRESSION else None
        if drift > explained and (self.has_floor or precision.quantized):
            excess = (
                f"a drift of {drift:.2g} is far more than {precision} explains ({explained:.2g})"
            )
        return Judgement(verdict, self._baseline(walks), excess)

    def _tracks(self, walks: Sequence[Walk], on_baseline: bool) -> list[Track]:
        return [self._track(index, walk, on_baseline) for index, walk in enumerate(walks)]

    def _track(self, index: int, walk: Walk, on_baseline: bool) -> Track:
        path, level = self.paths[index], self.rules.level
        floor: Sequence[float | None] = [0.0] * len(path.tokens)
        noise = floor
        if self.has_floor:
            floor, noise = path.floor(self.dtype, level), path.floor(self.dtype, "top-k")
        if on_baseline and self.inputs.baseline:
            floor = traces.unpack_drift(self.inputs.baseline.rows[index]["drift"][level])
        steps = []
        for seen in walk.seen:
            at, drift = seen.position, _drift(path, seen, level)
            steps.append(
                Step(
                    position=at,
                    phase=seen.phase,
                    wanted=path.tokens[at],
                    token=seen.token,
                    expected=path.expected[at],
                    actual=seen.logprobs,
                    drift=drift or 0.0,
                    floor=floor[at] or 0.0,
                    noise=max(noise[at] or 0.0, floor[at] or 0.0),
                    counts=floor[at] is not None and drift is not None,
                )
            )
        return Track(
            self.names[index],
            steps,
            walk.crossings,
            walk.broken,
            self.offsets[index],
            self.groups[index],
        )

    def _total(self, walks: Sequence[Walk]) -> str:
        """The oracle never moves, so small accepted steps stay visible as a sum."""
        steps = [step for track in self._tracks(walks, False) for step in track.steps]
        floor = fmean([step.floor for step in steps] or [0.0]) + distance.EPSILON
        total = (fmean([step.drift for step in steps] or [0.0]) + distance.EPSILON) / floor
        against = f"; in all, {total:.2f}x the {self.dtype} floor" if self.has_floor else ""
        return f"the floor is the accepted baseline{against}"

    def _baseline(self, walks: Sequence[Walk]) -> Recording:
        rows = []
        for path, walk in zip(self.paths, walks, strict=True):
            unreached = [None] * (len(path.tokens) - len(walk.seen))
            drifts = {
                level: traces.pack_drift([*(_drift(path, s, level) for s in walk.seen), *unreached])
                for level in distance.levels_within(self.evidence)
            }
            rows.append({"drift": drifts})
        return Recording(rows, {"evidence": self.evidence})


def speller(llm: LLM) -> Callable[[int], str]:
    return lambda token: llm.decode([token], special=True) or f"#{token}"


def _drift(path: OraclePath, seen: Seen, level: str) -> float | None:
    if level != "tokens" and not (seen.logprobs and distance.is_finite(seen.logprobs, seen.token)):
        return None
    return distance.drift(path.expected[seen.position], seen.token, seen.logprobs, level)


def _mean_drift(tracks: Sequence[Track]) -> float:
    return fmean([step.drift for track in tracks for step in track.steps] or [0.0])
