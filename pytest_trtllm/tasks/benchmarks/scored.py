"""The base class of the tasks that give each sample a score, which the paired gate judges.

Recording stores the oracle's score on each sample. A check runs the same samples on the engine, in
batches of growing size, and stops early if the scores are already significantly lower.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, TypeVar

from ...core import validation as check
from ...core.errors import EngineError
from ...core.frozen import digest
from ...core.generation import GenerationOutput, Request
from ...core.llm import LLM, EngineInfo, Oracle
from ...core.precision import Precision
from ...core.spec import LLMSpec
from ...core.statistics.record import DamagedStatistics
from ...core.statistics.scores import MetricDefinition, MetricScores, PairedStats, PlannedLook
from ...core.verdict import INCONCLUSIVE, NEEDS_REASON, NOTICE, REGRESSION, Finding
from ...gates import baseline_rules, paired
from ...gates.paired import Budget, Metric
from ...gates.rules import deciding_finding, note, of_kind
from ...store.progress import progress_bar
from ...store.references import Reference
from ..drift import oracle_paths
from ..task import BaselineCandidate, Context, JudgeInputs, Measurements, Recording, Task
from .records import (
    DECIMALS,
    SamplesByIndex,
    ScoredBaseline,
    ScoredReference,
    ScoredSample,
    ScoresToJudge,
    scores_of,
)
from .sequential import judge_in_turn, run_order

# The requests in one call of the engine.
_CHUNK = 128
# A smooth metric's default budget is this many times the oracle's own shift in that dtype, and at
# least so many points.
_SMOOTH_MARGIN, _SMOOTH_MIN_BUDGET = 2, 0.1
_HASH_LENGTH = 8
# An LLM or an oracle. Only an oracle takes a dtype.
Engine = Any
_Self = TypeVar("_Self", bound="ScoredTask")


@dataclass(frozen=True)
class Item:
    """One sample of a benchmark: its name, the request to send, and what a right answer is.

    `target` is whatever the task needs to score the output, in plain JSON values.
    """

    id: str
    request: Request
    target: Any

    def with_sampling(self, **changes: Any) -> Item:
        """Return a copy of the item whose request has the given sampling settings changed."""
        sampling = replace(self.request.sampling, **changes)
        return replace(self, request=replace(self.request, sampling=sampling))


class ScoredTask(Task):
    """A task that scores each output, and fails if the mean drops by more than a budget.

    A subclass sets `items` in `prepare`, and implements `score`.

    Attributes:
        metrics: The ways in which each output is scored. All are reported.
        judged: How many of the metrics, from the first, can fail the check.
        budget: How far the score may drop. None allows what a healthy model loses in that dtype.
        source: What the items are, in words.
        caveat: How the items differ from those behind published scores, if they do.
    """

    gate = "paired"
    metrics: Sequence[Metric]
    items: Sequence[Item] = ()
    source = ""
    caveat = ""
    judged = 1
    # The spec of the row that the task is bound to, if its checkpoint is derived.
    _derived: LLMSpec | None = None

    def __init__(self, name: str, budget: Budget) -> None:
        check.text("name", name)
        paired.check_budget("budget", budget)
        self.name, self.budget = name, budget

    def bind(self: _Self, context: Context) -> _Self:
        """Return a copy of the task that is prepared for one model, and knows if it is derived."""
        bound, spec = super().bind(context), context.deployment.spec
        bound._derived = spec if spec.derived else None
        return bound

    @property
    def against_original(self) -> bool:  # type: ignore[override]
        """Return whether a checkpoint is compared with the original model, and not its own oracle.

        It is if the user gave a budget, as that limits what quantisation may cost. So is a derived
        checkpoint, whose own oracle would score as badly as it does.
        """
        return self.budget is not None or self._derived is not None

    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        """Return the score in points of one item's output, for each of the task's metrics."""
        raise NotImplementedError

    def identity(self) -> Mapping[str, Any]:
        """Return what the reference depends on: the requests, the answers and the metrics."""
        return {
            **oracle_paths.identity_of([item.request for item in self.items]),
            "targets": [item.target for item in self.items],
            "metrics": [metric.name for metric in self.metrics],
        }

    def means(self, samples: Collection[ScoredSample]) -> dict[str, float]:
        """Return the samples' mean score for each of the task's metrics, by the metric's name."""
        return {
            metric.name: fmean(scores_of(samples, index))
            for index, metric in enumerate(self.metrics)
        }

    def outputs(
        self, engine: Engine, requests: Sequence[Request], done: int = 0, dtype: str | None = None
    ) -> Iterator[GenerationOutput]:
        """Send the requests to an engine in chunks, show progress, and yield each output in order.

        The progress bar starts at `done` items. `dtype` is for the oracle, to run in that dtype.
        """
        options = {"dtype": dtype} if dtype else {}
        total = max(len(self.items), len(requests))
        with progress_bar(self.progress, self.name, total, done) as bar:
            for start in range(0, len(requests), _CHUNK):
                chunk = engine.generate(list(requests[start : start + _CHUNK]), **options)
                yield from chunk
                bar.update(len(chunk))

    def run(
        self, engine: Engine, start: int = 0, end: int | None = None, dtype: str | None = None
    ) -> SamplesByIndex:
        """Generate and score items, by default all, and return the samples by their item's index.

        `start` and `end` slice the task's fixed random order. `dtype` is for the oracle.
        """
        indices = run_order(len(self.items))[start:end]
        requests = [self.items[index].request for index in indices]
        outputs = self.outputs(engine, requests, start, dtype)
        samples = {}
        for index, output in zip(indices, outputs, strict=True):
            item = self.items[index]
            scores = self.score(item, output)
            samples[index] = ScoredSample.rounded(item.id, scores, len(output.token_ids))
        return dict(sorted(samples.items()))

    def record(self, oracle: Oracle) -> Recording:
        """Return a new reference: the oracle's scores in float32, and its loss in other dtypes."""
        samples = self.run(oracle)
        if not self._are_finite(samples.values()):
            raise EngineError(
                f"the float32 model's scores in {self.name} are NaN or infinite, so they cannot be "
                "a reference; check the model's weights"
            )
        hashed = []
        for index, sample in samples.items():
            item = self.items[index]
            item_hash = digest([item.request.prompt, item.target], _HASH_LENGTH)
            hashed.append(replace(sample, hash=item_hash))
        return self._with_healthy_loss(oracle, hashed).to_recording()

    def record_floors(self, oracle: Oracle, reference: Reference) -> Recording:
        """Return a reference's samples with the score that the oracle loses in each of its dtypes.

        The float32 scores are taken from `reference`, and are not computed again.
        """
        samples = ScoredReference.parse(reference).samples
        return self._with_healthy_loss(oracle, samples).to_recording()

    def _with_healthy_loss(
        self, oracle: Oracle, float32: Sequence[ScoredSample]
    ) -> ScoredReference:
        """Run the task in each of the oracle's dtypes, and return a reference with the losses.

        A loss is the drop of a judged metric's mean from the `float32` samples. A dtype that gives
        NaN or infinite scores gets none.
        """
        losses = {}
        for dtype in oracle.dtypes:
            samples = float32
            if dtype != "float32":
                samples = list(self.run(oracle, dtype=dtype).values())
            if not self._are_finite(samples):
                continue
            for index in range(self.judged):
                loss = fmean(scores_of(float32, index)) - fmean(scores_of(samples, index))
                losses[self.loss_key(dtype, index)] = round(loss, DECIMALS)
        return ScoredReference(float32, losses, self.source)

    def loss_key(self, dtype: str, metric_index: int) -> str:
        """Return the key under which a reference stores a healthy model's loss on one metric."""
        if metric_index == 0:
            return dtype
        return f"{dtype} {self.metrics[metric_index].name}"

    def _are_finite(self, samples: Iterable[ScoredSample]) -> bool:
        """Return whether no sample has a NaN or infinite score for any of the judged metrics."""
        scores = (score for sample in samples for score in sample.scores[: self.judged])
        return all(map(math.isfinite, scores))

    def looks(self, inputs: JudgeInputs) -> list[PlannedLook]:
        """Return the points at which the samples so far are judged. The last has them all.

        A run that is accepted as a baseline needs every sample, so it has no early looks.
        """
        return paired.plan_looks(len(self.items), inputs.alpha, early=not inputs.accepting)

    def measure(self, llm: LLM, inputs: JudgeInputs) -> SamplesByIndex:
        """Score the items on the engine, and stop at an early look if the check has failed.

        Return the samples that ran, by their item's index.
        """
        samples: dict[int, ScoredSample] = {}
        for look in self.looks(inputs):
            samples.update(self.run(llm, len(samples), look.samples))
            samples = dict(sorted(samples.items()))
            is_early = look.samples < len(self.items)
            if is_early and self.can_stop_early(Measurements.of(llm, inputs, samples), inputs):
                break
        return samples

    def can_stop_early(self, measured: Measurements, inputs: JudgeInputs) -> bool:
        """Return whether the samples so far already fail the check, so the rest need not run."""
        scores = self.scores_to_judge(measured, inputs)
        return judge_in_turn(self._statistics(scores, measured.info, inputs)) is not None

    def scores_to_judge(self, measured: Measurements, inputs: JudgeInputs) -> ScoresToJudge:
        """Return the engine's samples together with the parsed reference and baseline."""
        baseline = ScoredBaseline.parse(inputs.baseline) if inputs.baseline else None
        return ScoresToJudge(measured.output, ScoredReference.parse(inputs.reference), baseline)

    def compares_lengths(self, info: EngineInfo, scores: ScoresToJudge) -> bool:
        """Return whether output lengths are judged too, which takes an engine with token ids."""
        return "token_ids" in info.features

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        """Return the findings on the engine's scores, against the baseline's or the reference's."""
        return self.judge_scores(self.scores_to_judge(measured, inputs), measured.info, inputs)

    def judge_scores(
        self, scores: ScoresToJudge, info: EngineInfo, inputs: JudgeInputs
    ) -> list[Finding]:
        """Return the paired gate's findings on parsed scores, and a note with the statistics.

        A quantised engine with neither a baseline nor a budget cannot pass, as nothing says how
        much it may lose.
        """
        stats = self._statistics(scores, info, inputs)
        findings = judge_in_turn(stats)
        if findings is None:
            summary = f"only {len(stats.after)} of {stats.samples} samples have run"
            return [Finding(summary, kind=INCONCLUSIVE)]
        if not self._are_finite(scores.engine.values()):
            return findings
        if info.precision.quantized and not scores.baseline and self.budget is None:
            findings = _asking_for_baseline(findings, info.precision)
        named_baseline = self._derived.baseline if self._derived else None
        if named_baseline and not scores.baseline and not inputs.accepting:
            findings.append(baseline_rules.not_accepted(named_baseline, info.precision))
        remark = self.remark(info)
        findings = [replace(finding, summary=finding.summary + remark) for finding in findings]
        if self._derived and scores.baseline:
            # Each week's loss may be within the budget, and only this shows them add up.
            findings.append(Finding(self._original_score(scores), kind=NOTICE))
        return [*findings, note(*self._details(scores, stats), **stats.to_data())]

    def _original_score(self, scores: ScoresToJudge) -> str:
        """Return a phrase with the original model's score in float32, by the first metric."""
        metric, mean = self.metrics[0], fmean(scores_of(scores.reference.samples, 0))
        return f"the original model has {metric.title} {metric.spelled(mean)}"

    def _statistics(
        self, scores: ScoresToJudge, info: EngineInfo, inputs: JudgeInputs
    ) -> PairedStats:
        """Return all that the paired gate needs. A result stores it, so it can be judged again."""
        first, *others = (
            self._metric_scores(scores, info, inputs, index) for index in range(self.judged)
        )
        return PairedStats(**vars(first), means=self.means(scores.engine.values()), others=others)

    def _metric_scores(
        self, scores: ScoresToJudge, info: EngineInfo, inputs: JudgeInputs, metric_index: int
    ) -> MetricScores:
        """Return one metric's paired scores on the samples that ran, with its budget and looks.

        Output lengths go with the first metric only. The judged metrics share the false-alarm
        probability equally.
        """
        metric = self.metrics[metric_index]
        before = [scores.expected[index] for index in scores.engine]
        after = list(scores.engine.values())
        expected_mean = fmean(scores_of(scores.expected, metric_index))
        if self.budget is None:
            budget = self._default_budget(scores.reference, info.precision.lowest, metric_index)
        else:
            budget = metric.allowed(self.budget, expected_mean)
        with_lengths = metric_index == 0 and self.compares_lengths(info, scores)
        return MetricScores(
            names=[sample.id for sample in after],
            before=scores_of(before, metric_index),
            after=scores_of(after, metric_index),
            tokens_before=[sample.tokens for sample in before] if with_lengths else None,
            tokens_after=[sample.tokens for sample in after] if with_lengths else None,
            samples=len(scores.expected),
            score=expected_mean,
            budget=budget,
            is_users_budget=self.budget is not None,
            compared_with="baseline" if scores.baseline else "original",
            looks=[PlannedLook(size, alpha / self.judged) for size, alpha in self.looks(inputs)],
            metric=MetricDefinition(name=metric.name, worst=metric.worst, smooth=metric.smooth),
        )

    def _default_budget(self, reference: ScoredReference, dtype: str, metric_index: int) -> float:
        """Return the points that a metric may drop when the user gave no budget.

        That is what the oracle itself loses in `dtype`. A smooth metric gets twice the size of
        that, and at least 0.1: rounding shifts all its samples alike, and each engine differently.
        """
        loss = reference.healthy_loss.get(self.loss_key(dtype, metric_index), 0.0)
        if self.metrics[metric_index].smooth:
            return max(_SMOOTH_MARGIN * abs(loss), _SMOOTH_MIN_BUDGET)
        return max(loss, 0.0)

    def _details(self, scores: ScoresToJudge, stats: PairedStats) -> list[str]:
        """Return a verdict's detail lines: the further metrics, and what was compared with what."""
        first, *further = self.metrics
        lines = []
        if len(stats.after) < stats.samples:
            lines.append(f"stopped early, after {len(stats.after)} of {stats.samples} samples")
        further_means = [
            f"{metric.name} {metric.spelled(stats.means[metric.name])}"
            for metric in further
            if metric.name != first.title
        ]
        if further_means:
            lines.append(", ".join(further_means))
        if scores.baseline:
            lines.append(f"compared with the accepted baseline; {self._original_score(scores)}")
        else:
            lines.append("compared with the original model in float32")
        if stats.tokens_after is None:
            lines.append("output lengths were not compared")
        return [*lines, self.source]

    def remark(self, info: EngineInfo) -> str:
        """Return the text that ends each of the task's summaries: its caveat, if it has one."""
        return self.caveat_in_brackets

    @property
    def caveat_in_brackets(self) -> str:
        """Return " (CAVEAT)" if the data is not the benchmark's usual set, and else ""."""
        return f" ({self.caveat})" if self.caveat else ""

    def candidate(self, measured: Measurements, inputs: JudgeInputs) -> BaselineCandidate:
        """Return the engine's scored samples as the baseline that accepting this run stores."""
        return ScoredBaseline(list(measured.output.values())).to_candidate()


def _asking_for_baseline(findings: Sequence[Finding], precision: Precision) -> list[Finding]:
    """Return a quantised engine's findings with a pass or regression turned into a baseline's need.

    Without a budget, a loss is simply what quantisation costs. So it is no regression, but
    accepting it takes a reason. Inconclusive findings stay.
    """
    needs_baseline = baseline_rules.no_floor(precision, deciding_finding(findings).summary)
    losses = [replace(finding, kind=NEEDS_REASON) for finding in of_kind(findings, REGRESSION)]
    return [needs_baseline, *losses, *of_kind(findings, INCONCLUSIVE)]


def judge_again(data: Mapping[str, Any], budget: Budget = None) -> list[Finding] | None:
    """Judge the statistics in a stored paired verdict again, and return the findings.

    A `budget` replaces the stored ones. Return None if the run stopped early, and this budget needs
    more samples. Raise DamagedStatistics if the data is not what a run could have stored.
    """
    stats = PairedStats.from_data(data)
    try:
        return judge_in_turn(stats, budget)
    except (OverflowError, ZeroDivisionError) as error:
        raise DamagedStatistics(f"a stored score is out of range: {error}") from error
