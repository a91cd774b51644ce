"""A benchmark's one score against TensorRT-LLM's reference file. It needs no reference of ours."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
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
from ...store.datasets import Datasets, shuffled
from .. import prompted
from ..task import Context, JudgeInputs, Measurements, Rows, Task
from . import aggregate_rules as aggregate
from .aggregate_rules import HYPOTHESES
from .gsm8k import Gsm8k
from .json_schema import JsonSchema
from .mmlu import Mmlu
from .passkey import Passkey
from .perplexity import Perplexity
from .scored import ScoredTask
from .summarization import CnnDailyMail

_ALGORITHMS = {"int8": "w8a16", "int4": "w4a16"}
_SPECULATIONS: dict[Any, str] = {"AUTO": "NGram", "DraftTarget": "Draft_Target"}
# The parts of an `extra_acc_spec` that are about requests. The others describe the engine.
_SAMPLING = {"beam_width": int, "temperature": float, "top_p": float, "top_k": int}
_LEAST_TOKENS = 10_000


class _SlimPajama(Perplexity):
    """The documents of over 10,000 tokens, which only the engine's tokenizer can tell."""

    def passages(self, datasets: Datasets) -> tuple[str, list[tuple[int, str]]]:
        rows = datasets.rows("SlimPajama-6B", "test", ["text"], hub="DKYoon/SlimPajama-6B")
        texts = [(i, rows[i]["text"].strip().replace(" n't", "n't")) for i in shuffled(len(rows))]
        long = [(index, text) for index, text in texts if len(text.encode()) >= _LEAST_TOKENS]
        return f"documents of SlimPajama-6B with over {_LEAST_TOKENS} tokens", long

    def long_enough(self, llm: LLM) -> _SlimPajama:
        task = copy.copy(self)
        long = (item for item in self.items if len(llm.encode(item.request.prompt)) > _LEAST_TOKENS)
        task.items = list(islice(long, self.samples))
        return task


def _passkey(lines: int, step: int, samples: int) -> Passkey:
    task = Passkey(samples, lines)
    task.step = step
    return task


# The task for a number of samples, and the metrics whose mean is the score.
_PROTOCOLS: dict[str, tuple[Callable[[int], ScoredTask], tuple[str, ...]]] = {
    "cnn_dailymail": (CnnDailyMail, ("rouge1",)),
    "gsm8k": (Gsm8k, ("flexible-extract", "strict-match")),
    "json_mode_eval": (JsonSchema, ("correct",)),
    "mmlu": (Mmlu, ("accuracy",)),
    "passkey_retrieval_64k": (partial(_passkey, 2610, 45), ("accuracy",)),
    "passkey_retrieval_128k": (partial(_passkey, 5220, 90), ("accuracy",)),
    "SlimPajama-6B": (lambda n: _SlimPajama(Path(), None, n, 16384), ("perplexity",)),
}


@dataclass(eq=False)
class Aggregate(Task, Checked):
    gate = "aggregate"

    base: Path
    file: str | None = None
    task: str | None = None
    model: str | None = None
    select: Mapping[str, Any] | None = None
    own_data: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        path = prompted.anchored(self.base, "file", self.file)
        dataset, select = self.task or path.stem, self.select or {}
        if dataset in HYPOTHESES and dataset not in _PROTOCOLS:
            raise ConfigError(f"{dataset} cannot be run; these can: {', '.join(_PROTOCOLS)}")
        check.one_of("task", dataset, _PROTOCOLS)
        check.known_keys(select, SELECTORS, "selector")
        self.name = f"aggregate-{dataset}"
        self.references = read_accuracy_references(path)
        self.hypothesis, (self.make, self.metrics) = HYPOTHESES[dataset], _PROTOCOLS[dataset]
        self.sampling = _sampling_of(select.get("extra_acc_spec"))

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        spec = replace(spec, max_beam_width=self.sampling.get("beam_width", spec.max_beam_width))
        return self.make(self.hypothesis.num_samples).spec_for(spec)

    def prepare(self, context: Context) -> None:
        spec = context.deployment.spec
        wanted = {**selectors(spec), **(self.select or {})}
        self.entry = self.references.pick(self.model or spec.model, wanted)
        self.hypothesis = replace(self.hypothesis, **self.entry.overrides)
        self.scored = self.make(self.hypothesis.num_samples).bind(context)
        # TensorRT-LLM's tokenizer keeps the tail of a long prompt, so its scores are of that.
        items = (item.with_sampling(**self.sampling) for item in self.scored.items)
        self.scored.items = [
            replace(item, request=replace(item.request, truncate_left=True)) for item in items
        ]

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        reason = self._incomparable(info)
        return reason and f"{self.entry.place}: {reason}"

    def _incomparable(self, info: EngineInfo) -> str | None:
        if vacuous := aggregate.unfailable(self.entry.score, self.hypothesis):
            return vacuous
        if self.scored.caveat and not self.own_data:
            return (
                f"the data is not TensorRT-LLM's ({self.scored.caveat}); give the whole dataset, "
                "or set own_data if the file's scores were measured on this one"
            )
        if isinstance(self.scored, JsonSchema) and "json_schema" not in info.features:
            return "the reference is for guided decoding, which this engine lacks"
        return None

    def measure(self, llm: LLM, inputs: JudgeInputs) -> tuple[int, Rows]:  # type: ignore[override]
        """How many samples the data has, and their rows if that is enough."""
        task = self.scored.guided() if isinstance(self.scored, JsonSchema) else self.scored
        task = task.long_enough(llm) if isinstance(task, _SlimPajama) else task
        enough = len(task.items) >= self.hypothesis.num_samples
        return len(task.items), [*task.run(llm).values()] if enough else []

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        (count, rows), metrics = measured.output, self.metrics
        sources = note(f"reference: {self.entry.place}", self.scored.source)
        if not rows:
            few = (
                f"the threshold is for {self.hypothesis.num_samples} samples, and the data has "
                f"{count}; give more, or set num_samples in the entry"
            )
            return [Finding(few, kind=INCONCLUSIVE, rule="few-samples"), sources]
        value = fmean(map(self.scored.means(rows).__getitem__, metrics))
        score = aggregate.Score(" and ".join(metrics), value, self.entry.score, self.hypothesis)
        findings = apply(aggregate.RULES, score)
        remark = ScoredTask.remark(self.scored, measured.info)
        return [*(replace(f, summary=f.summary + remark) for f in findings), sources]


def selectors(spec: LLMSpec) -> dict[str, Any]:
    """The configuration in TensorRT-LLM's words."""
    weights, cache = spec.quantization, spec.kv_cache_dtype
    speculation = (spec.options.get("speculative_config") or {}).get("decoding_type")
    return {
        "dtype": spec.dtype,
        "quant_algo": weights and _ALGORITHMS.get(weights, weights).upper(),
        "kv_cache_quant_algo": cache.upper() if cache and cache not in ("auto", *DTYPES) else None,
        "spec_dec_algo": _SPECULATIONS.get(speculation, speculation),
    }


def _sampling_of(extra: Any) -> dict[str, Any]:
    check.text("extra_acc_spec", extra, optional=True)
    parts = dict(part.partition("=")[::2] for part in (extra or "").replace(";", ",").split(","))
    if "beam_width_array" in parts:
        raise ConfigError(f"{extra!r} varies the beam width, which requests cannot; select another")
    try:
        return {key: kind(parts[key]) for key, kind in _SAMPLING.items() if key in parts}
    except ValueError as error:
        raise ConfigError(f"extra_acc_spec is {extra!r}: {error}; give a number") from None
