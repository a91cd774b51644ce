"""The tasks of the `beams` suite: for each width, drift and ROUGE on an engine loaded for it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from ...core import validation as check
from ...core.errors import ConfigError
from ...core.generation import Beam, GenerationOutput, Request
from ...core.llm import LLM, EngineInfo, Oracle
from ...core.sampling import SamplingConfig
from ...core.spec import LLMSpec
from ...core.verdict import HARD_FAILURE, Finding
from ...gates import baseline_rules
from ...gates.paired import Budget
from ...gates.rules import apply, deciding_finding, fails
from ..benchmarks.summarization import Summarization, articles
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
from . import batch_rows, reference, rules
from .reference import Deviation, OracleSearch
from .rules import Search

# Short searches stay among the scored beams even in bfloat16; long ones reorder more often.
LENGTHS = (4, 8, 12)
# By default, the drift check searches on this many of the bundled articles.
_BUNDLED_SEARCHES = 24


@dataclass(frozen=True)
class BeamOutputs:
    """What an engine returned for the beam searches.

    `batches[n]` has the outputs of the batch that was rotated by n rows, put back in the order of
    the requests. `expected_texts` has the text of the oracle's best beam for each request.
    """

    batches: Sequence[Sequence[GenerationOutput]]
    expected_texts: Sequence[str]


@dataclass(eq=False)
class BeamDrift(Task):
    """Compares short beam searches with the oracle's: their beams, and those beams' logprobs.

    Each search has a fixed length, and its prompt comes from the task `articles`.
    """

    gate = "beams"

    articles: Summarization
    width: int
    name: str

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """Return the user's spec with `max_beam_width` set to this task's width."""
        return replace(spec, max_beam_width=self.width)

    def prepare(self, context: Context) -> None:
        """Build one beam search request for each article, taking the LENGTHS in turn."""
        # Engines differ on whether a total counts the end token, so none ends a beam here.
        sampling = SamplingConfig(beam_width=self.width, ignore_eos=True)
        self.requests = [
            replace(item.request, sampling=replace(sampling, max_new_tokens=length))
            for item, length in zip(self.articles.bind(context).items, cycle(LENGTHS))
        ]

    def identity(self) -> Mapping[str, Any]:
        """Return the prompts and sampling settings, a change in which makes a reference stale."""
        return oracle_paths.identity_of(self.requests)

    def record(self, oracle: Oracle) -> Recording:
        """Run the searches on the oracle, and return their beams, scores and noise floors."""
        searches = reference.record(oracle, self.requests, self.width)
        return Recording([search.to_row() for search in searches])

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        """Return a message if the engine lacks beam search, token ids or `ignore_eos`."""
        return _missing_features(info, "beam_width", "token_ids", "ignore_eos")

    def measure(self, llm: LLM, inputs: JudgeInputs) -> BeamOutputs:
        """Send all searches as one batch, and again, rotated, while a batch row is suspect."""
        oracle_searches = reference.parse(inputs.reference)
        accepted = reference.parse_baseline(inputs.baseline)
        expected_texts = [llm.decode(search.best_beam) for search in oracle_searches]
        batches: list[Sequence[GenerationOutput]] = []
        while True:
            batches.append(self._send(llm, rotation=len(batches)))
            outputs = BeamOutputs(tuple(batches), expected_texts)
            if self._malformed(outputs):
                return outputs
            measured = Measurements.of(llm, inputs, outputs)
            compared = self._compare(measured, oracle_searches, accepted)
            findings = _judge_batch(compared[0], oracle_searches, measured, inputs)
            if fails(findings) or not batch_rows.needs_rotation(compared):
                return outputs

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        """Return the findings on the first batch of searches, and on any faulty batch row."""
        if malformed := self._malformed(measured.output):
            return [malformed]
        oracle_searches = reference.parse(inputs.reference)
        accepted = reference.parse_baseline(inputs.baseline)
        compared = self._compare(measured, oracle_searches, accepted)
        findings = _judge_batch(compared[0], oracle_searches, measured, inputs)
        return findings if fails(findings) else [*batch_rows.judge(compared), *findings]

    def candidate(self, measured: Measurements, inputs: JudgeInputs) -> BaselineCandidate:
        """Return each search's error and missed beams as a baseline, with any objections to it."""
        precision = measured.info.precision
        oracle_searches = reference.parse(inputs.reference)
        accepted = reference.parse_baseline(inputs.baseline)
        searches = self._compare(measured, oracle_searches, accepted)[0]
        rows = [
            Deviation(round(search.error or 0.0, 5), search.missed).to_row() for search in searches
        ]
        floor = None
        if precision.lowest in oracle_searches[0].noise_floors:
            floor = fmean(search.error_floor for search in searches)
        if floor is not None and not precision.quantized:
            return BaselineCandidate(rows)
        errors = {search.name: search.error for search in searches if search.error is not None}
        # With no beam among the oracle's, nothing bounds the error.
        mean = fmean(errors.values()) if errors else math.inf
        drifts = baseline_rules.CandidateDrift(
            precision, measured.bits, floor, mean, errors, fmean(LENGTHS)
        )
        return BaselineCandidate(rows, objections=apply(baseline_rules.OBJECTIONS, drifts))

    def _send(self, llm: LLM, rotation: int) -> list[GenerationOutput]:
        """Send the requests as a batch rotated by so many rows; return the outputs unrotated."""
        order = batch_rows.rotated(len(self.requests), rotation)
        outputs = llm.generate([self.requests[index] for index in order])
        by_request = dict(zip(order, outputs, strict=True))
        return [by_request[index] for index in range(len(self.requests))]

    def _malformed(self, outputs: BeamOutputs) -> Finding | None:
        """Return a hard failure for the first search whose beams are malformed, if there is one."""
        for batch in outputs.batches:
            for index, request in enumerate(self.requests):
                if fault := _describe_malformed(request, batch[index].beams):
                    name = request_name(index, request.prompt)
                    return Finding(f"{name}: {fault}", kind=HARD_FAILURE, rule="malformed")
        return None

    def _compare(
        self,
        measured: Measurements,
        oracle_searches: Sequence[OracleSearch],
        accepted: Sequence[Deviation] | None,
    ) -> list[list[Search]]:
        """Compare every output with the oracle's search; return the results by batch and request.

        `accepted` is the baseline, if there is one.
        """
        outputs: BeamOutputs = measured.output
        compared: list[list[Search]] = [[] for _ in outputs.batches]
        for index, oracle_search in enumerate(oracle_searches):
            name = request_name(index, self.requests[index].prompt)
            baseline = accepted[index] if accepted else None
            floor = _noise_floor(oracle_search, measured.info.precision.lowest, baseline)
            expected_text = outputs.expected_texts[index]
            for searches, batch in zip(compared, outputs.batches, strict=True):
                output = batch[index]
                errors = _beam_errors(output, oracle_search)
                search = Search(
                    name,
                    error=fmean(errors.values()) if errors else None,
                    error_floor=floor.error,
                    missed=oracle_search.missed_fraction(output, self.width),
                    missed_floor=floor.missed,
                    example=_describe_worst_beam(output, oracle_search, floor, expected_text),
                    accepted_error=baseline.error if baseline else None,
                    accepted_missed=baseline.missed if baseline else None,
                )
                searches.append(search)
        return compared


def _judge_batch(
    searches: Sequence[Search],
    oracle_searches: Sequence[OracleSearch],
    measured: Measurements,
    inputs: JudgeInputs,
) -> list[Finding]:
    """Return the rules' findings on one batch of searches.

    If neither a baseline nor a noise floor covers the engine's precision, ask for a baseline
    instead.
    """
    precision = measured.info.precision
    yardstick = "baseline" if inputs.baseline else "floor"
    is_moe = measured.shape.is_moe
    findings = rules.judge(searches, precision.lowest, inputs.alpha, is_moe, yardstick)
    has_floor = precision.lowest in oracle_searches[0].noise_floors and not precision.quantized
    if inputs.baseline or has_floor:
        return findings
    too_few = [finding for finding in findings if finding.rule == "few-requests"]
    return [baseline_rules.no_floor(precision, deciding_finding(findings).summary), *too_few]


def _noise_floor(oracle_search: OracleSearch, dtype: str, baseline: Deviation | None) -> Deviation:
    """Return how far a healthy search may deviate: the dtype's floor, raised to the baseline's.

    A dtype with no recorded floor counts as having no deviation.
    """
    floor = oracle_search.noise_floors.get(dtype, Deviation())
    if baseline is None:
        return floor
    # One run's error can be near zero by chance, so a baseline only ever raises a floor.
    return Deviation(max(floor.error, baseline.error), max(floor.missed, baseline.missed))


def _beam_errors(output: GenerationOutput, oracle_search: OracleSearch) -> dict[Beam, float]:
    """Return the absolute error of the cumulative logprob of each beam that the oracle scored."""
    expected = oracle_search.cumulative_logprobs
    return {
        beam: abs(beam.cumulative_logprob - expected[tuple(beam.token_ids)])
        for beam in output.beams
        if beam.cumulative_logprob is not None and tuple(beam.token_ids) in expected
    }


def _describe_worst_beam(
    output: GenerationOutput, oracle_search: OracleSearch, floor: Deviation, expected_text: str
) -> str:
    """Return a phrase that shows the engine's most suspicious beam beside the oracle's best."""
    errors = _beam_errors(output, oracle_search)
    # A total that is plainly wrong says more than a beam that the oracle never scored.
    error_if_unscored = 2 * (floor.error + rules.EPSILON)
    worst = max(output.beams, key=lambda beam: errors.get(beam, error_if_unscored))
    expected_logprob = oracle_search.cumulative_logprobs.get(tuple(worst.token_ids))
    return (
        f"the beam {worst.text!r} (logprob is {_format_logprob(worst.cumulative_logprob)}, "
        f"should be {_format_logprob(expected_logprob)}); the best should be "
        f"{expected_text!r} ({oracle_search.best_logprob:.3f})"
    )


def _format_logprob(logprob: float | None) -> str:
    """Return a logprob with three decimals for a message, or "unscored" for None."""
    return "unscored" if logprob is None else f"{logprob:.3f}"


def _describe_malformed(request: Request, beams: Sequence[Beam]) -> str | None:
    """Return what is wrong if beams have the wrong length, repeat, score NaN or are out of order.

    No noise floor or baseline can excuse these faults. Return None if the beams have none of them.
    """
    length = request.sampling.max_new_tokens
    totals = [beam.cumulative_logprob for beam in beams if beam.cumulative_logprob is not None]
    if wrong_lengths := {len(beam.token_ids) for beam in beams} - {length}:
        return f"a beam has {min(wrong_lengths)} tokens, and not {length}"
    if len({tuple(beam.token_ids) for beam in beams}) < len(beams):
        return "two of its beams are the same"
    if not all(map(math.isfinite, totals)):
        return "a beam's total logprob is NaN or infinite"
    if any(later > earlier + rules.EPSILON for earlier, later in pairwise(totals)):
        listed = ", ".join(map(_format_logprob, totals))
        return f"the beams are not best first: their totals are {listed}"
    return None


def _missing_features(info: EngineInfo, *features: str) -> str | None:
    """Return a message that names those of `features` that the engine lacks, or else None."""
    missing = ", ".join(name for name in features if name not in info.features)
    return f"the engine lacks {missing}; limit this row with `backends`" if missing else None


class BeamSummarization(Summarization):
    """Summarises articles by beam search, and scores the best beam of each with ROUGE."""

    def __init__(self, rows: Rows, width: int, length_penalty: float, **settings: Any) -> None:
        super().__init__(rows, **settings)
        self.sampling = replace(self.sampling, beam_width=width, length_penalty=length_penalty)

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """Return the user's spec with `max_beam_width` set to this task's width."""
        return replace(spec, max_beam_width=self.sampling.beam_width)

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        """Return a message if the engine lacks beam search, or a length penalty that is set."""
        if self.sampling.length_penalty:
            return _missing_features(info, "beam_width", "length_penalty")
        return _missing_features(info, "beam_width")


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
    """Return the tasks of the `beams` suite: a drift check and a ROUGE check for each beam width.

    `file` has the articles, relative to the config's folder `base`, and defaults to the bundled
    ones. The ROUGE check takes the first `samples` of them, and the drift check `searches`.
    """
    if not isinstance(widths, list | tuple) or not widths:
        raise ConfigError(f"widths is {widths!r}; give a list such as [1, 2, 4]")
    for width in widths:
        check.whole("a beam width", width, 1)
    check.whole("samples", samples, 2, optional=True)
    check.whole("searches", searches, 2, optional=True)
    rows, name_suffix = articles(base, file)
    if samples and len(rows) < samples:
        raise ConfigError(f"there are {len(rows)} articles; lower samples ({samples})")
    rows = rows[:samples]
    if searches and len(rows) < searches:
        raise ConfigError(f"{len(rows)} articles are taken; lower searches ({searches})")
    if file is None and samples is None and searches is None:
        searches = _BUNDLED_SEARCHES
    settings: Any = {"template": template, "max_new_tokens": max_new_tokens, "budget": budget}
    greedy_summaries = Summarization(rows, name=f"summarization{name_suffix}", **settings)
    searched_articles = Summarization(rows[:searches], template=template)
    tasks: list[Task] = []
    for width in dict.fromkeys(widths):
        if width == 1:
            # The tasks of the drift and summarization suites, so that they share references.
            tasks += [Drift.short(), greedy_summaries]
            continue
        name = f"beams-{width}{name_suffix}"
        tasks += [
            BeamDrift(searched_articles, width, f"{name}-drift"),
            BeamSummarization(rows, width, length_penalty, name=f"{name}-rouge", **settings),
        ]
    return tasks
