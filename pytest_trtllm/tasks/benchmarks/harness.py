"""The `lm_eval` suite: lm-evaluation-harness's tasks, with its prompts, filters and metrics."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from ...core import validation as check
from ...core.capabilities import Capabilities
from ...core.errors import ConfigError
from ...core.generation import Request
from ...core.llm import EngineInfo
from ...core.precision import DTYPES
from ...core.spec import LLMSpec
from ...core.validation import Checked, Count
from ...core.verdict import Finding
from ...gates.paired import Budget, Metric
from ...store.references import Reference
from .. import prompted
from ..task import Context, JudgeInputs, Measurements, Task, at_least
from .corpus import CorpusTask, Total
from .scored import Item

# A row stores these metrics as the harness gives them, and any other times 100.
_STORED_AS_GIVEN = ("bleu", "chrf")
# The harness's own aggregations that give a score from 0 to 100, however low it is.
_PERCENT_AGGREGATIONS = ("bleu", "chrf", "chrf++")
# Of a metric for which lower is better, such as a perplexity.
_BEST, _WORST = 1e-9, 1e9
_USUAL_LENGTH = 2048


@dataclass(frozen=True)
class Settings(Checked):
    include_path: Path | None
    samples: Count | None
    shots: int | None
    apply_chat_template: bool
    max_new_tokens: Count | None
    max_length: Annotated[int, at_least(2)] | None
    think_end_token: str | None


class Harness(CorpusTask):
    """One of its tasks, or all of a group's together."""

    def __init__(
        self, task: str, wanted: Sequence[str], budget: Budget, settings: Settings
    ) -> None:
        check.text("a task of lm_eval", task)
        super().__init__(f"lm_eval-{task}", budget)
        self.task, self.wanted, self.settings = task, wanted, settings

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """TensorRT-LLM has no logits for the tokens of a reused block."""
        return Capabilities.of(spec).without_prefix_reuse()

    def prepare(self, context: Context) -> None:
        """A run without a model shows the prompts and the metrics."""
        from .harness_model import Evaluation

        shape = context.deployment.shape
        if shape.encoder_decoder:
            raise ConfigError("lm_eval needs a decoder-only model; leave the suite out")
        # A request holds the token that is scored, and has room for one more.
        self.length = self.settings.max_length or (shape.max_positions or _USUAL_LENGTH) - 2
        folder = Path(context.deployment.tokenizer_dir)
        self.evaluation = Evaluation(self.task, self.settings, self.length, folder)
        samples, tasks = self.evaluation.run(), self.evaluation.tasks.values()
        if (width := self.evaluation.beam_width) > context.deployment.spec.max_beam_width:
            raise ConfigError(
                f"{self.task} searches with {width} beams; add `max_beam_width: {width}` to the row"
            )
        self.items = [
            Item(name, Request(json.dumps(one["arguments"], default=str)), one["doc_hash"])
            for name, one in samples.items()
        ]
        shared = [n for n in next(iter(samples.values()))["values"] if _in_all(n, samples)]
        check.known_keys(self.wanted, shared, f"metric of {self.task}")
        if not (names := list(self.wanted or shared)):
            raise ConfigError(f"the tasks of {self.task} share no metric; name them one by one")
        first = next(iter(tasks))
        found = [_metric(first, name, samples) for name in names]
        self.metrics, self.totals = zip(*found, strict=True)
        self.judged = len(names)
        self.source = f"{len(samples):,} samples of {len(tasks)} of lm-evaluation-harness's tasks"

    def identity(self) -> Mapping[str, Any]:
        keys = ("metadata", "metric_list", "filter_list", "process_results")
        configs = [
            [task.dump_config().get(key) for key in keys] for task in self.evaluation.tasks.values()
        ]
        # The harness leaves some functions as they are, and their text has an address.
        protocol = re.sub(r" at 0x\w+", "", str(configs))
        identity = {
            **super().identity(),
            "protocol": [protocol, self.length, self.settings.max_new_tokens],
        }
        generates = any(t.OUTPUT_TYPE == "generate_until" for t in self.evaluation.tasks.values())
        if generates and self.evaluation.think_end_token:
            identity["think_end_token"] = self.evaluation.think_end_token
        return identity

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        scores = any(t.OUTPUT_TYPE != "generate_until" for t in self.evaluation.tasks.values())
        needed = {"prefix", *["prompt_logprobs"] * scores} - {*info.features}
        lacking = f"{self.task} needs token ids as prompts{', and their logprobs' * scores}"
        return f"{lacking}, which this engine lacks" if needed else None

    def compares_lengths(self, info: EngineInfo, inputs: JudgeInputs) -> bool:
        return False

    def run(self, engine: Any, start: int = 0, end: int | None = None, **how: Any) -> Any:
        samples = self.evaluation.run(engine, partial(self.outputs, engine, **how)).values()
        values = [[one["values"][metric.name] for one in samples] for metric in self.metrics]
        for at, (metric, total) in enumerate(zip(self.metrics, self.totals, strict=True)):
            values[at] = values[at] if total else [_points(metric, value) for value in values[at]]
        return self.pooled(values, [0] * len(samples))

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        """Judge the scores in points, on a scale of 0 to 100."""
        scales = [self._scale(inputs.reference, column) for column in range(len(self.metrics))]

        def row_in_points(row: Mapping[str, Any]) -> dict[str, Any]:
            scores = zip(row["scores"], scales, strict=True)
            return {**row, "scores": [round(score * scale, 4) for score, scale in scores]}

        def in_points(stored: Reference) -> Reference:
            return replace(stored, rows=[row_in_points(row) for row in stored.rows])

        losses = dict(inputs.reference.facts["healthy_loss"])
        for dtype, (column, scale) in product(DTYPES, enumerate(scales)):
            if (key := self._loss_key(dtype, column)) in losses:
                losses[key] *= scale
        facts = {**inputs.reference.facts, "healthy_loss": losses}
        inputs = replace(
            inputs,
            reference=replace(in_points(inputs.reference), facts=facts),
            baseline=inputs.baseline and in_points(inputs.baseline),
        )
        rows = {index: row_in_points(row) for index, row in measured.output.items()}
        return self.judge_rows(rows, measured, inputs)

    def _scale(self, reference: Reference, column: int) -> float:
        """Return the factor that turns a metric's stored scores into points.

        A task does not declare whether its metric runs to 1 or to 100, and names such as `f1` and
        `bleu` are used for both. So a metric runs to 100 if the float32 model scores above 1.
        """
        metric = self.metrics[column]
        if metric.smooth:
            return 1.0
        scores = [row["scores"][column] / _stored_factor(metric) for row in reference.rows]
        # The jackknife's rows may leave the metric's range, but their mean does not.
        largest = abs(fmean(scores)) if any(self.totals) else max(map(abs, scores))
        task = next(iter(self.evaluation.tasks.values()))
        aggregation = task.aggregation().get(metric.name.partition(",")[0])
        in_percent = largest > 1.001 or aggregation in map(_aggregation, _PERCENT_AGGREGATIONS)
        return (1 if in_percent else 100) / _stored_factor(metric)


def _aggregation(name: str) -> Any:
    from lm_eval.api.registry import get_aggregation

    return get_aggregation(name)


def _stored_factor(metric: Metric) -> int:
    return 1 if metric.name.partition(",")[0] in _STORED_AS_GIVEN else 100


def _in_all(name: str, samples: Mapping[str, Any]) -> bool:
    return all(name in one["values"] for one in samples.values())


def _metric(task: Any, name: str, samples: Mapping[str, Any]) -> tuple[Metric, Total]:
    own = name.partition(",")[0]
    aggregation: Callable[[Any], float] = task.aggregation().get(own, fmean)
    if task.higher_is_better().get(own) is False:
        metric = Metric(name, -100 * math.log(_WORST), smooth=True)
    else:
        guessed = task.OUTPUT_TYPE == "multiple_choice" and own.startswith("acc")
        metric = Metric(name, guessed * fmean(100 / len(s["arguments"]) for s in samples.values()))
    if getattr(aggregation, "__name__", "") in ("mean", "fmean") and not metric.smooth:
        return metric, None
    return metric, lambda values: _points(metric, aggregation(values))


def _points(metric: Metric, value: float) -> float:
    if metric.smooth:
        return -100 * math.log(max(value, _BEST))
    return float(value) * _stored_factor(metric)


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
    if not find_spec("lm_eval"):
        raise ConfigError("lm_eval is not installed; run: pip install 'pytest-trtllm[lm-eval]'")
    tasks, metrics = ([one] if isinstance(one, str) else one for one in (tasks, metrics))
    if not tasks or not isinstance(tasks, list | tuple) or not isinstance(metrics, list | tuple):
        raise ConfigError("give tasks, and any metrics, as lists such as [arc_easy] and [acc]")
    own = None if include_path is None else prompted.anchored(base, "include_path", include_path)
    if own and not own.is_dir():
        raise ConfigError(f"include_path is {own}; give the folder that holds the tasks' files")
    settings = Settings(
        own, samples, shots, apply_chat_template, max_new_tokens, max_length, think_end_token
    )
    return [Harness(task, metrics, budget, settings) for task in dict.fromkeys(map(str, tasks))]
