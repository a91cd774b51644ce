"""The `beams` suite: for each width, drift and ROUGE on an engine loaded for that width.

The oracle is not there when an engine is judged, so the reference keeps its scores for the beams
of a wider search too. A healthy engine's beams are nearly always among them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, pairwise, product
from pathlib import Path
from statistics import fmean
from typing import Any

from ...core import validation as check
from ...core.errors import ConfigError
from ...core.generation import Beam, GenerationOutput, Request
from ...core.llm import LLM, EngineInfo, Oracle
from ...core.sampling import OutputConfig, SamplingConfig
from ...core.spec import LLMSpec
from ...core.verdict import HARD_FAILURE, Finding
from ...gates import accepting, floors
from ...gates.paired import Budget
from ...gates.rules import apply, deciding, fails
from ..benchmarks.summarization import FIRST_ARTICLES, Summarization, articles
from ..drift import oracle_paths
from ..drift.prompts import Drift
from ..task import (
    BaselineCandidate,
    Context,
    JudgeInputs,
    Measurements,
    Recording,
    Rows,
    Task,
    request_name,
)
from . import beam_rows
from . import rules as beams_gate

# Short searches stay among the scored beams even in bfloat16; long ones reorder more often.
LENGTHS = (4, 8, 12)
_Row = Mapping[str, Any]
# An output, and the text of the oracle's best beam.
_Searched = tuple[GenerationOutput, str]


def _without_beams(info: EngineInfo, *more: str) -> str | None:
    """The obstacle of an engine that lacks beam search, or one of the features in `more`."""
    lacking = ", ".join(name for name in ("beam_width", *more) if name not in info.features)
    return f"the engine lacks {lacking}; limit this row with `backends`" if lacking else None


@dataclass(eq=False)
class BeamDrift(Task):
    """Searches of a fixed length on the prompts of `articles`."""

    gate = "beams"

    articles: Summarization
    width: int
    name: str

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        return replace(spec, max_beam_width=self.width)

    def prepare(self, context: Context) -> None:
        # Engines differ on whether a total counts the end token, so none ends a beam here.
        sampling = SamplingConfig(beam_width=self.width, ignore_eos=True)
        self.requests = [
            replace(item.request, sampling=replace(sampling, max_new_tokens=length))
            for item, length in zip(self.articles.bind(context).items, cycle(LENGTHS))
        ]

    def identity(self) -> Mapping[str, Any]:
        return oracle_paths.identity_of(self.requests)

    def record(self, oracle: Oracle) -> Recording:
        wider = [_with(request, beam_width=3 * self.width) for request in self.requests]
        rows: list[dict[str, Any]] = []
        for own, wide in zip(oracle.generate(self.requests), oracle.generate(wider), strict=True):
            totals = {tuple(b.token_ids): b.cumulative_logprob for b in (*own.beams, *wide.beams)}
            rounded = [round(total or 0.0, 5) for total in totals.values()]
            rows.append({"beams": list(totals), "totals": rounded, "floors": {}})
        chosen = OutputConfig(logprobs=0)
        single = [replace(_with(one, beam_width=1), output=chosen) for one in self.requests]
        best = [row["beams"][0] for row in rows]
        for dtype in oracle.dtypes:
            variants = oracle.force_decode(single, best, dtype).values()
            if not (runs := list(filter(floors.is_healthy, variants))):
                continue
            searched = None if dtype == "float32" else oracle.generate(self.requests, dtype)
            for index, (row, path) in enumerate(zip(rows, best, strict=True)):
                sums = [sum(s[t] for s, t in zip(run[index], path, strict=True)) for run in runs]
                row["floors"][dtype] = {
                    "error": round(max(abs(total - row["totals"][0]) for total in sums), 5),
                    "missed": self._missed(row, searched[index]) if searched else 0.0,
                }
        return Recording(rows)

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        return _without_beams(info, "token_ids", "ignore_eos")

    def measure(self, llm: LLM, inputs: JudgeInputs, repeat: str) -> list[_Searched]:
        """Return the searches in their planned order. `repeat` is how far to rotate the batch."""
        order = beam_rows.rotated(len(self.requests), int(repeat or 0))
        outputs = dict(zip(order, llm.generate([self.requests[at] for at in order]), strict=True))
        best = [llm.decode(row["beams"][0]) for row in inputs.reference.rows]
        return [(outputs[at], text) for at, text in enumerate(best)]

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        for run, (index, request) in product(measured.runs.values(), enumerate(self.requests)):
            if fault := _hard_failure(request, run[index][0].beams):
                name = request_name(index, request.prompt)
                return [Finding(f"{name}: {fault}", kind=HARD_FAILURE, rule="malformed")]
        precision = measured.info.precision
        runs = [self._searches(measured, inputs, repeat) for repeat in measured.runs]
        how = inputs.alpha, measured.shape.is_moe, "baseline" if inputs.baseline else "floor"
        findings = beams_gate.judge(runs[0], precision.lowest, *how)
        if not inputs.baseline and (precision.quantized or not _has_floor(measured, inputs)):
            too_few = [finding for finding in findings if finding.rule == "few-requests"]
            findings = [accepting.no_floor(precision, deciding(findings).summary), *too_few]
        return findings if fails(findings) else [*beam_rows.judge(runs), *findings]

    def candidate(self, measured: Measurements, inputs: JudgeInputs) -> BaselineCandidate:
        precision, searches = measured.info.precision, self._searches(measured, inputs)
        rows = [{"error": round(s.error or 0.0, 5), "missed": s.missed} for s in searches]
        errors = {search.name: search.error for search in searches if search.error is not None}
        floor = fmean(s.error_floor for s in searches) if _has_floor(measured, inputs) else None
        if floor is not None and not precision.quantized:
            return BaselineCandidate(rows)
        # With no beam among the oracle's, nothing bounds the error.
        mean = fmean(errors.values() or [math.inf])
        drifts = accepting.Drifts(precision, measured.bits, floor, mean, errors, fmean(LENGTHS))
        return BaselineCandidate(rows, objections=apply(accepting.OBJECTIONS, drifts))

    def _searches(
        self, measured: Measurements, inputs: JudgeInputs, repeat: str = ""
    ) -> list[beams_gate.Search]:
        searches = []
        for at, row in enumerate(inputs.reference.rows):
            floor = row["floors"].get(measured.info.precision.lowest, {"error": 0, "missed": 0})
            if inputs.baseline:
                # One run's error can be near nil by chance, so a baseline only ever raises a floor.
                floor = {n: max(value, inputs.baseline.rows[at][n]) for n, value in floor.items()}
            name = request_name(at, self.requests[at].prompt)
            search = self._search(name, row, floor, *measured.runs[repeat][at])
            if inputs.baseline:
                accepted = inputs.baseline.rows[at]
                search = replace(
                    search, accepted_error=accepted["error"], accepted_missed=accepted["missed"]
                )
            searches.append(search)
        return searches

    def _missed(self, row: _Row, output: GenerationOutput) -> float:
        found = {tuple(beam.token_ids) for beam in output.beams}
        return round(fmean(tuple(beam) not in found for beam in row["beams"][: self.width]), 4)

    def _search(
        self, name: str, row: _Row, floor: _Row, output: GenerationOutput, best: str
    ) -> beams_gate.Search:
        totals = dict(zip(map(tuple, row["beams"]), row["totals"], strict=True))
        errors = {
            beam: abs(beam.cumulative_logprob - totals[tuple(beam.token_ids)])
            for beam in output.beams
            if beam.cumulative_logprob is not None and tuple(beam.token_ids) in totals
        }
        # A total that is plainly wrong says more than a beam that the oracle never met.
        unscored = 2 * (floor["error"] + beams_gate.EPSILON)
        odd = max(output.beams, key=lambda beam: errors.get(beam, unscored))
        example = (
            f"the beam {odd.text!r} (logprob is {_spelled(odd.cumulative_logprob)}, should be "
            f"{_spelled(totals.get(tuple(odd.token_ids)))}); the best should be "
            f"{best!r} ({row['totals'][0]:.3f})"
        )
        error = fmean(errors.values()) if errors else None
        missed = self._missed(row, output)
        return beams_gate.Search(name, error, floor["error"], missed, floor["missed"], example)


def _has_floor(measured: Measurements, inputs: JudgeInputs) -> bool:
    return measured.info.precision.lowest in inputs.reference.rows[0]["floors"]


def _with(request: Request, beam_width: int) -> Request:
    return replace(request, sampling=replace(request.sampling, beam_width=beam_width))


def _spelled(total: float | None) -> str:
    return "unscored" if total is None else f"{total:.3f}"


def _hard_failure(request: Request, beams: Sequence[Beam]) -> str | None:
    """Faults that no floor or baseline can excuse."""
    wanted = request.sampling.max_new_tokens
    totals = [beam.cumulative_logprob for beam in beams if beam.cumulative_logprob is not None]
    if lengths := {len(beam.token_ids) for beam in beams} - {wanted}:
        return f"a beam has {min(lengths)} tokens, and not {wanted}"
    if len({tuple(beam.token_ids) for beam in beams}) < len(beams):
        return "two of its beams are the same"
    if not all(map(math.isfinite, totals)):
        return "a beam's total logprob is NaN or infinite"
    if any(later > earlier + beams_gate.EPSILON for earlier, later in pairwise(totals)):
        return f"the beams are not best first: their totals are {', '.join(map(_spelled, totals))}"
    return None


class BeamSummarization(Summarization):
    """The best beam is the summary."""

    def __init__(self, rows: Rows, width: int, length_penalty: float, **settings: Any) -> None:
        super().__init__(rows, **settings)
        self.sampling = replace(self.sampling, beam_width=width, length_penalty=length_penalty)

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        return replace(spec, max_beam_width=self.sampling.beam_width)

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        more = ["length_penalty"] if self.sampling.length_penalty else []
        return _without_beams(info, *more)


def from_config(
    base: Path,
    *,
    widths: Sequence[int] = (1, 2, 4),
    file: str | None = None,
    samples: int | None = None,
    searches: int | None = None,
    template: str | None = None,
    max_new_tokens: int = 40,
    length_penalty: float = 0.0,
    budget: Budget = None,
) -> list[Task]:
    if not isinstance(widths, list | tuple) or not widths:
        raise ConfigError(f"widths is {widths!r}; give a list such as [1, 2, 4]")
    for width in widths:
        check.whole("a beam width", width, 1)
    check.whole("samples", samples, 2, optional=True)
    check.whole("searches", searches, 2, optional=True)
    rows, own = articles(base, file)
    if len(rows) < (samples or 0):
        raise ConfigError(f"there are {len(rows)} articles; lower samples ({samples})")
    rows, ours = rows[:samples], not own and not samples
    if len(rows) < (searches or 0):
        raise ConfigError(f"{len(rows)} articles are taken; lower searches ({searches})")
    settings: Any = {"template": template, "max_new_tokens": max_new_tokens, "budget": budget}
    greedy = Summarization(rows, name=f"summarization{own}", **settings)
    searches = searches or (FIRST_ARTICLES if ours else None)
    searched = Summarization(rows[:searches], template=template)
    tasks: list[Task] = []
    for width in dict.fromkeys(widths):
        if width == 1:
            # The tasks of the drift and summarization suites, so that they share references.
            tasks += [Drift.short(), greedy]
            continue
        name = f"beams-{width}{own}"
        tasks += [
            BeamDrift(searched, width, f"{name}-drift"),
            BeamSummarization(rows, width, length_penalty, name=f"{name}-rouge", **settings),
        ]
    return [t.with_earlier() if ours and isinstance(t, Summarization) else t for t in tasks]
