"""The `lm_eval` suite: lm-evaluation-harness's tasks, with its prompts, filters and metrics.

This module does not import the harness until a task is prepared. `harness_model.py` drives it.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

from ...core import validation as check
from ...core.capabilities import Capabilities
from ...core.errors import ConfigError
from ...core.generation import Request
from ...core.llm import EngineInfo
from ...core.precision import DTYPES
from ...core.spec import LLMSpec
from ...core.validation import Checked, Count
from ...gates.paired import Budget, Metric
from .. import prompted
from ..task import Context, JudgeInputs, Measurements, Task, at_least
from .corpus import CorpusTask, Total
from .records import DECIMALS, SamplesByIndex, ScoredReference, ScoredSample, ScoresToJudge
from .scored import Engine, Item

if TYPE_CHECKING:
    from .harness_model import HarnessSample

# A sample stores these metrics as the harness gives them, and any other times 100.
_STORED_UNSCALED = ("bleu", "chrf")
# The harness's own aggregations that give a score from 0 to 100, however low it is.
_PERCENT_AGGREGATIONS = ("bleu", "chrf", "chrf++")
# A metric with a value above this runs to 100, and not to 1.
_LARGEST_FRACTION = 1.001
# The best and worst values of a metric for which lower is better, such as a perplexity.
_BEST_VALUE, _WORST_VALUE = 1e-9, 1e9
# The positions that are assumed of a model whose config gives none.
_DEFAULT_POSITIONS = 2048
# The keys of a task's config that change its scores without changing its prompts.
_PROTOCOL_KEYS = ("metadata", "metric_list", "filter_list", "process_results")


@dataclass(frozen=True)
class HarnessSettings(Checked):
    """The user's settings of the `lm_eval` suite. None leaves one to the task or the model.

    Attributes:
        include_path: A folder with the user's own task files.
        samples: The most samples to take from each task.
        shots: The number of worked examples in each prompt.
        max_length: The most tokens that the model sees at once.
        think_end_token: The text that ends the model's reasoning. Only what follows is scored.
    """

    include_path: Path | None
    samples: Count | None
    shots: int | None
    apply_chat_template: bool
    max_new_tokens: Count | None
    max_length: Annotated[int, at_least(2)] | None
    think_end_token: str | None


class Harness(CorpusTask):
    """A check of one task of lm-evaluation-harness, or of all the tasks in one of its groups.

    `metric_names` are the metrics to judge. If it is empty, all that the tasks share are judged.
    """

    def __init__(
        self, task: str, metric_names: Sequence[str], budget: Budget, settings: HarnessSettings
    ) -> None:
        check.text("a task of lm_eval", task)
        super().__init__(f"lm_eval-{task}", budget)
        self.task, self.metric_names, self.settings = task, metric_names, settings

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """Return the spec on which prompts are scored cold, as reused blocks have no logits."""
        return Capabilities.of(spec).with_cold_prefill()

    def prepare(self, context: Context) -> None:
        """Load the harness's task, and learn its prompts and metrics from a run with no model."""
        from .harness_model import Evaluation

        shape = context.deployment.shape
        if shape.encoder_decoder:
            raise ConfigError("lm_eval needs a decoder-only model; leave the suite out")
        # A request also contains the token that is scored, and needs room to generate one.
        longest = (shape.max_positions or _DEFAULT_POSITIONS) - 2
        self.max_length = self.settings.max_length or longest
        tokenizer_dir = Path(context.deployment.tokenizer_dir)
        self.evaluation = Evaluation(self.task, self.settings, self.max_length, tokenizer_dir)
        samples = self.evaluation.run()
        width = self.evaluation.beam_width
        if width > context.deployment.spec.max_beam_width:
            raise ConfigError(
                f"{self.task} searches with {width} beams; add `max_beam_width: {width}` to the row"
            )
        # These requests are never sent. They put the harness's prompts into the fingerprint.
        self.items = [
            Item(name, Request(json.dumps(sample.arguments, default=str)), sample.document_hash)
            for name, sample in samples.items()
        ]
        names = self._judged_metric_names(list(samples.values()))
        definitions = [_define_metric(self._first_task, name, samples) for name in names]
        self.metrics = [metric for metric, _ in definitions]
        self.totals = [total for _, total in definitions]
        self.judged = len(names)
        task_count = len(self.evaluation.tasks)
        self.source = f"{len(samples):,} samples of {task_count} of lm-evaluation-harness's tasks"

    @property
    def _first_task(self) -> Any:
        """Return the harness's object for the first task, whose metrics stand for a group's."""
        return next(iter(self.evaluation.tasks.values()))

    def _judged_metric_names(self, samples: Sequence["HarnessSample"]) -> list[str]:
        """Return the names of the metrics that the user chose, or else of all that samples share.

        Raise ConfigError if a chosen one is not shared by all samples, or none is.
        """
        shared = [
            name for name in samples[0].values if all(name in sample.values for sample in samples)
        ]
        check.known_keys(self.metric_names, shared, f"metric of {self.task}")
        names = list(self.metric_names or shared)
        if not names:
            raise ConfigError(f"the tasks of {self.task} share no metric; name them one by one")
        return names

    def identity(self) -> Mapping[str, Any]:
        """Return what the reference depends on: the prompts, and how the harness scores them."""
        tasks = self.evaluation.tasks.values()
        configs = [[task.dump_config().get(key) for key in _PROTOCOL_KEYS] for task in tasks]
        # The harness leaves some functions as they are, and their text has a memory address.
        protocol = re.sub(r" at 0x\w+", "", str(configs))
        identity = {
            **super().identity(),
            "protocol": [protocol, self.max_length, self.settings.max_new_tokens],
        }
        generates = any(task.OUTPUT_TYPE == "generate_until" for task in tasks)
        if generates and self.evaluation.think_end_token:
            identity["think_end_token"] = self.evaluation.think_end_token
        return identity

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        """Return what the engine lacks for the task, or None if it lacks nothing.

        It must take token ids as prompts, and give prompt logprobs unless the task only generates.
        """
        features, description = {"prefix"}, "token ids as prompts"
        if any(task.OUTPUT_TYPE != "generate_until" for task in self.evaluation.tasks.values()):
            features.add("prompt_logprobs")
            description += ", and their logprobs"
        if features.issubset(info.features):
            return None
        return f"{self.task} needs {description}, which this engine lacks"

    def compares_lengths(self, info: EngineInfo, scores: ScoresToJudge) -> bool:
        """Return False, as the harness does not report how many tokens an output has."""
        return False

    def run(
        self, engine: Engine, start: int = 0, end: int | None = None, dtype: str | None = None
    ) -> SamplesByIndex:
        """Have the harness evaluate all its samples on the engine, and return their scores.

        `start` and `end` are ignored. Scores are in their stored scale, which may not be points.
        """
        samples = self.evaluation.run(engine, partial(self.outputs, engine, dtype=dtype)).values()
        values_by_metric = []
        for metric, total in zip(self.metrics, self.totals, strict=True):
            values = [sample.values[metric.name] for sample in samples]
            if total is None:
                values = [_stored_score(metric, value) for value in values]
            values_by_metric.append(values)
        return self.samples_of_parts(values_by_metric, [0] * len(samples))

    def scores_to_judge(self, measured: Measurements, inputs: JudgeInputs) -> ScoresToJudge:
        """Return the engine's, reference's and baseline's scores, rescaled to run from 0 to 100."""
        stored = super().scores_to_judge(measured, inputs)
        scales = [self._scale(stored.reference, index) for index in range(len(self.metrics))]

        def in_points(sample: ScoredSample) -> ScoredSample:
            """Return the sample with each metric's stored score converted to points."""
            pairs = zip(sample.scores, scales, strict=True)
            return replace(
                sample, scores=[round(score * scale, DECIMALS) for score, scale in pairs]
            )

        losses = dict(stored.reference.healthy_loss)
        for dtype in DTYPES:
            for index, scale in enumerate(scales):
                key = self.loss_key(dtype, index)
                if key in losses:
                    losses[key] *= scale
        reference_samples = [in_points(sample) for sample in stored.reference.samples]
        reference = replace(stored.reference, samples=reference_samples, healthy_loss=losses)
        baseline = stored.baseline
        if baseline:
            baseline = replace(baseline, samples=[in_points(sample) for sample in baseline.samples])
        engine = {index: in_points(sample) for index, sample in stored.engine.items()}
        return ScoresToJudge(engine, reference, baseline)

    def _scale(self, reference: ScoredReference, metric_index: int) -> float:
        """Return the factor that turns one metric's stored scores into points, from 0 to 100.

        A task does not declare whether its metric runs to 1 or to 100, and names such as `f1` and
        `bleu` are used for both. So a metric runs to 100 if the float32 model scores above 1.
        """
        metric = self.metrics[metric_index]
        if metric.smooth:
            return 1.0
        factor = _stored_factor(metric)
        values = [sample.scores[metric_index] / factor for sample in reference.samples]
        # The jackknife's pseudo-values may leave the metric's range, but their mean does not.
        largest = abs(fmean(values)) if any(self.totals) else max(map(abs, values))
        aggregation = self._first_task.aggregation().get(_without_filter(metric.name))
        if largest > _LARGEST_FRACTION or _gives_percent(aggregation):
            return 1 / factor
        return 100 / factor


def _gives_percent(aggregation: Any) -> bool:
    """Return whether a function is one of the harness's aggregations that run from 0 to 100."""
    from lm_eval.api.registry import get_aggregation

    return aggregation in map(get_aggregation, _PERCENT_AGGREGATIONS)


def _without_filter(metric_name: str) -> str:
    """Return a metric's name without its filter: "exact_match" for "exact_match,strict-match"."""
    return metric_name.partition(",")[0]


def _stored_factor(metric: Metric) -> int:
    """Return the factor, 1 or 100, by which the harness's value of a metric is stored."""
    return 1 if _without_filter(metric.name) in _STORED_UNSCALED else 100


def _stored_score(metric: Metric, value: float) -> float:
    """Convert the harness's value of a metric to the score that is stored, where higher is better.

    That is -100 ln(value) if lower values are better, and else the value times 1 or 100.
    """
    if metric.smooth:
        return -100 * math.log(max(value, _BEST_VALUE))
    return float(value) * _stored_factor(metric)


def _define_metric(
    task: Any, name: str, samples: Mapping[str, "HarnessSample"]
) -> tuple[Metric, Total]:
    """Return our Metric for one of a harness task's metrics, and the function that aggregates it.

    The function gives a stored score from all samples' values. It is None for a plain mean.
    """
    base_name = _without_filter(name)
    aggregation: Callable[[Any], float] = task.aggregation().get(base_name, fmean)
    if task.higher_is_better().get(base_name) is False:
        metric = Metric(name, -100 * math.log(_WORST_VALUE), smooth=True)
    elif task.OUTPUT_TYPE == "multiple_choice" and base_name.startswith("acc"):
        guessing = fmean(100 / len(sample.arguments) for sample in samples.values())
        metric = Metric(name, guessing)
    else:
        metric = Metric(name)
    if getattr(aggregation, "__name__", "") in ("mean", "fmean") and not metric.smooth:
        return metric, None
    return metric, lambda values: _stored_score(metric, aggregation(values))


def from_config(
    base: Path,
    *,
    tasks: Sequence[str] = (),
    include_path: str | None = None,
    metrics: Sequence[str] = (),
    samples: int | None = None,
    shots: int | None = None,
    apply_chat_template: bool = False,
    max_new_tokens: int | None = None,
    max_length: int | None = None,
    think_end_token: str | None = None,
    budget: Budget = None,
) -> list[Task]:
    """Return the `lm_eval` suite's checks: one for each harness task or group named in `tasks`.

    `include_path` is relative to `base`. Raise ConfigError if the harness is not installed.
    """
    if not find_spec("lm_eval"):
        raise ConfigError("lm_eval is not installed; run: pip install 'pytest-trtllm[lm-eval]'")
    if isinstance(tasks, str):
        tasks = [tasks]
    if isinstance(metrics, str):
        metrics = [metrics]
    if not tasks or not isinstance(tasks, list | tuple) or not isinstance(metrics, list | tuple):
        raise ConfigError("give tasks, and any metrics, as lists such as [arc_easy] and [acc]")
    folder = (
        None if include_path is None else prompted.setting_path(base, "include_path", include_path)
    )
    if folder and not folder.is_dir():
        raise ConfigError(f"include_path is {folder}; give the folder of the tasks' files")
    settings = HarnessSettings(
        folder, samples, shots, apply_chat_template, max_new_tokens, max_length, think_end_token
    )
    return [Harness(task, metrics, budget, settings) for task in dict.fromkeys(map(str, tasks))]
