"""The `aggregate` suite: a benchmark's mean score against TensorRT-LLM's accuracy reference file.

It needs no recorded reference of ours. `aggregate_rules.py` has the test.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from ...core import validation as check
from ...core.errors import ConfigError
from ...core.llm import LLM, EngineInfo
from ...core.precision import DTYPES
from ...core.spec import LLMSpec
from ...core.validation import Checked
from ...core.verdict import INCONCLUSIVE, Finding
from ...formats.accuracy_references import SELECTORS, read_accuracy_references
from ...gates.rules import apply, note
from ...store.datasets import Datasets, shuffled_indices
from .. import prompted
from ..task import Context, JudgeInputs, Measurements, Task
from .aggregate_rules import HYPOTHESES, RULES, AggregateScore, unfailable
from .gsm8k import Gsm8k
from .json_schema import JsonSchema
from .mmlu import Mmlu
from .passkey import Passkey
from .perplexity import Perplexity
from .records import ScoredSample
from .scored import ScoredTask
from .summarization import CnnDailyMail

# The names in TensorRT-LLM's reference files, where they differ from those in a spec.
_QUANT_ALGORITHMS = {"int8": "w8a16", "int4": "w4a16"}
_SPECULATION_ALGORITHMS: dict[Any, str] = {"AUTO": "NGram", "DraftTarget": "Draft_Target"}
# The settings in an `extra_acc_spec` that are about requests. The others describe the engine.
_SAMPLING_TYPES = {"beam_width": int, "temperature": float, "top_p": float, "top_k": int}
# A document of SlimPajama counts only if it has more tokens than this.
_MIN_TOKENS = 10_000


class _SlimPajama(Perplexity):
    """Perplexity on SlimPajama's documents of over 10,000 tokens, as TensorRT-LLM measures it.

    Only the engine's tokenizer shows which documents those are, so they are chosen in two steps.
    """

    def passages(self, datasets: Datasets) -> tuple[str, list[tuple[int, str]]]:
        """Return a description, and each document with enough bytes to be long, by row number."""
        rows = datasets.rows("SlimPajama-6B", "test", ["text"], hub="DKYoon/SlimPajama-6B")
        documents = []
        for index in shuffled_indices(len(rows)):
            text = rows[index]["text"].strip().replace(" n't", "n't")
            if len(text.encode()) >= _MIN_TOKENS:
                documents.append((index, text))
        return f"documents of SlimPajama-6B with over {_MIN_TOKENS} tokens", documents

    def long_enough(self, llm: LLM) -> _SlimPajama:
        """Return a copy of the task with its first `samples` documents of over 10,000 tokens."""
        task = copy.copy(self)
        long = (item for item in self.items if len(llm.encode(item.request.prompt)) > _MIN_TOKENS)
        task.items = list(islice(long, self.samples))
        return task


def _passkey(lines: int, step: int, samples: int) -> Passkey:
    """Return a passkey task with TensorRT-LLM's layout: five keys at every `step` filler lines."""
    task = Passkey(samples, lines)
    task.step = step
    return task


@dataclass(frozen=True)
class _Protocol:
    """How TensorRT-LLM runs one benchmark.

    `make_task` gives the task for a number of samples. The score is the mean of its `metrics`.
    """

    make_task: Callable[[int], ScoredTask]
    metrics: Sequence[str]


# By the name of the reference file.
_PROTOCOLS = {
    "cnn_dailymail": _Protocol(CnnDailyMail, ["rouge1"]),
    "gsm8k": _Protocol(Gsm8k, ["flexible-extract", "strict-match"]),
    "json_mode_eval": _Protocol(JsonSchema, ["correct"]),
    "mmlu": _Protocol(Mmlu, ["accuracy"]),
    "passkey_retrieval_64k": _Protocol(partial(_passkey, 2610, 45), ["accuracy"]),
    "passkey_retrieval_128k": _Protocol(partial(_passkey, 5220, 90), ["accuracy"]),
    "SlimPajama-6B": _Protocol(
        lambda samples: _SlimPajama(Path(), samples=samples, max_prompt_tokens=16384),
        ["perplexity"],
    ),
}


@dataclass(frozen=True)
class AggregateRun:
    """What an aggregate check measured.

    `available` is how many samples the data has. `samples` is empty if the threshold needs more.
    """

    available: int
    samples: Sequence[ScoredSample]


@dataclass(eq=False)
class Aggregate(Task, Checked):
    """The task that runs a benchmark and applies TensorRT-LLM's own threshold to its mean score.

    Attributes:
        base: The config's folder.
        file: The path of TensorRT-LLM's accuracy reference file.
        task: The benchmark, if it is not the file's name.
        model: The model's name in the file, if it is not the name of the model under test.
        select: Selectors of the file's entry, in place of those derived from the engine's spec.
        own_data: Whether the file's scores were measured on the local data, however unusual it is.
    """

    gate = "aggregate"

    base: Path
    file: str | None = None
    task: str | None = None
    model: str | None = None
    select: Mapping[str, Any] | None = None
    own_data: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        path = prompted.setting_path(self.base, "file", self.file)
        dataset = self.task or path.stem
        select = self.select or {}
        if dataset in HYPOTHESES and dataset not in _PROTOCOLS:
            raise ConfigError(f"{dataset} cannot be run; these can: {', '.join(_PROTOCOLS)}")
        check.one_of("task", dataset, _PROTOCOLS)
        check.known_keys(select, SELECTORS, "selector")
        self.name = f"aggregate-{dataset}"
        self.references = read_accuracy_references(path)
        self.hypothesis = HYPOTHESES[dataset]
        self.protocol = _PROTOCOLS[dataset]
        self.sampling = _sampling_settings(select.get("extra_acc_spec"))

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """Return the engine's spec with the selected beam width, and what the benchmark needs."""
        spec = replace(spec, max_beam_width=self.sampling.get("beam_width", spec.max_beam_width))
        return self.protocol.make_task(self.hypothesis.num_samples).spec_for(spec)

    def prepare(self, context: Context) -> None:
        """Pick the reference file's entry for this engine, and load the benchmark's samples."""
        spec = context.deployment.spec
        wanted = {**selectors(spec), **(self.select or {})}
        self.entry = self.references.pick(self.model or spec.model, wanted)
        self.hypothesis = replace(self.hypothesis, **self.entry.overrides)
        self.scored = self.protocol.make_task(self.hypothesis.num_samples).bind(context)
        items = (item.with_sampling(**self.sampling) for item in self.scored.items)
        # TensorRT-LLM's tokenizer keeps the end of a long prompt, so its scores are for that.
        self.scored.items = [
            replace(item, request=replace(item.request, truncate_left=True)) for item in items
        ]

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        """Return the file's entry and why its score cannot judge this engine, or None if it can."""
        reason = self._why_incomparable(info)
        return f"{self.entry.place}: {reason}" if reason else None

    def _why_incomparable(self, info: EngineInfo) -> str | None:
        """Return why comparing with the file's score would mean nothing, or None if it would not.

        The threshold may be impossible to miss, the data may differ, or guided decoding be missing.
        """
        if reason := unfailable(self.entry.score, self.hypothesis):
            return reason
        if self.scored.caveat and not self.own_data:
            return (
                f"the data is not TensorRT-LLM's ({self.scored.caveat}); give the whole dataset, "
                "or set own_data if the file's scores were measured on this one"
            )
        if isinstance(self.scored, JsonSchema) and "json_schema" not in info.features:
            return "the reference is for guided decoding, which this engine lacks"
        return None

    def measure(self, llm: LLM, inputs: JudgeInputs) -> AggregateRun:
        """Score the whole benchmark on the engine, unless it has too few samples for the test."""
        task = self.scored
        if isinstance(task, JsonSchema):
            task = task.guided()
        elif isinstance(task, _SlimPajama):
            task = task.long_enough(llm)
        if len(task.items) < self.hypothesis.num_samples:
            return AggregateRun(len(task.items), [])
        return AggregateRun(len(task.items), list(task.run(llm).values()))

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        """Return the findings on the engine's mean score against the file's threshold."""
        run: AggregateRun = measured.output
        sources = note(f"reference: {self.entry.place}", self.scored.source)
        if not run.samples:
            summary = (
                f"the threshold is for {self.hypothesis.num_samples} samples, and the data has "
                f"{run.available}; give more, or set num_samples in the entry"
            )
            return [Finding(summary, kind=INCONCLUSIVE, rule="few-samples"), sources]
        means, metrics = self.scored.means(run.samples), self.protocol.metrics
        value = fmean(means[metric] for metric in metrics)
        score = AggregateScore(" and ".join(metrics), value, self.entry.score, self.hypothesis)
        findings = [
            replace(finding, summary=finding.summary + self.scored.caveat_in_brackets)
            for finding in apply(RULES, score)
        ]
        return [*findings, sources]


def selectors(spec: LLMSpec) -> dict[str, Any]:
    """Return an engine's dtype, quantisation and speculation as TensorRT-LLM's files name them.

    These values select the engine's entry in an accuracy reference file.
    """
    weights, cache = spec.quantization, spec.kv_cache_dtype
    speculation = (spec.options.get("speculative_config") or {}).get("decoding_type")
    return {
        "dtype": spec.dtype,
        "quant_algo": _QUANT_ALGORITHMS.get(weights, weights).upper() if weights else None,
        "kv_cache_quant_algo": cache.upper() if cache and cache not in ("auto", *DTYPES) else None,
        "spec_dec_algo": _SPECULATION_ALGORITHMS.get(speculation, speculation),
    }


def _sampling_settings(extra_acc_spec: Any) -> dict[str, Any]:
    """Return the sampling settings in an entry's `extra_acc_spec`, such as "beam_width=2".

    Other settings in it are ignored, and None gives none. Raise ConfigError for an unusable one.
    """
    check.text("extra_acc_spec", extra_acc_spec, optional=True)
    settings = {}
    for assignment in (extra_acc_spec or "").replace(";", ",").split(","):
        name, _, value = assignment.partition("=")
        settings[name] = value
    if "beam_width_array" in settings:
        raise ConfigError(
            f"{extra_acc_spec!r} varies the beam width, which requests cannot; select another"
        )
    try:
        return {
            name: parse(settings[name])
            for name, parse in _SAMPLING_TYPES.items()
            if name in settings
        }
    except ValueError as error:
        raise ConfigError(f"extra_acc_spec is {extra_acc_spec!r}: {error}; give a number") from None
