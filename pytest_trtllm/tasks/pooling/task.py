"""The tasks of the `embedding` and `rerank` suites."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from ...core import validation as check
from ...core.errors import ConfigError
from ...core.llm import LLM, EngineInfo, Oracle
from ...core.pooling import EMBEDDING, RERANK, TRUNCATION, PoolingBatch, PoolingOracle, Vector
from ...core.statistics.pooling import PoolingStats, StageError
from ...core.verdict import CAUSE, HARD_FAILURE, NEEDS_BASELINE, NOTICE, REGRESSION, Finding
from ...formats.pooling_rows import PoolingInput, read_inputs
from ...gates.rules import apply, note, of_kind
from ...store.references import Reference
from ..filler import filler_text
from ..prompted import Samples, prompts_path
from ..task import BaselineCandidate, Context, JudgeInputs, Measurements, Recording, Task
from . import reference as stored
from .comparison import ALONE, BATCHED, OVERLONG, Compared, Stage, known_fault
from .inputs import own_batch, own_groups, planned_batches
from .reference import Expected
from .rules import RULES

# The engine's vectors by stage, in the order of the reference's texts.
PoolingRun = Mapping[str, Sequence[Vector]]
# Raise this whenever the same settings would give other batches.
_PLAN_VERSION = 1
# Longer inputs take the oracle minutes, so they are tested only if `max_tokens` asks for it.
_DEFAULT_MAX_TOKENS = 2048
_LEAST_MAX_TOKENS = 32
# With fewer texts, the highest of their noise floors is too often low by chance.
_LEAST_TEXTS = 8
# No noise floor is lower than this, which covers float32 kernels that sum in another order.
_LEAST_FLOOR = 1e-4
# The gap between neighbouring numbers of each dtype, relative to their size.
_RESOLUTION = {"float32": 2**-23, "float16": 2**-10, "bfloat16": 2**-7}
_NOT_CUT = Finding(
    "inputs over the length limit were not tested, as this engine cannot be asked to cut them",
    kind=NOTICE,
)


class PoolingTask(Task):
    """Compares a model's output for each text with the oracle's, alone and in ragged batches.

    `max_tokens` is the length of the longest inputs, to which still longer ones are cut. By default
    it is the model's limit, or 2,048 if that is less. `prompts` is a file of texts to send in place
    of the bundled ones, relative to the folder `base`, and `samples` says how many of them.
    """

    against_original = True
    model_kind: str
    # The user's texts, if there are any. A reference names them only by their lines.
    own_inputs: Sequence[PoolingInput] = ()

    def __init__(
        self,
        base: Path = Path(),
        *,
        max_tokens: int | None = None,
        prompts: str | None = None,
        samples: Samples = None,
    ) -> None:
        check.whole("max_tokens", max_tokens, _LEAST_MAX_TOKENS, optional=True)
        self.max_tokens = max_tokens
        path = prompts_path(base, prompts, samples, "")
        if prompts is not None:
            file = read_inputs(path, self.model_kind, samples)
            if len(file.inputs) < _LEAST_TEXTS:
                raise ConfigError(
                    f"{path} gives {len(file.inputs)} texts, too few for a noise floor; give at "
                    f"least {_LEAST_TEXTS}"
                )
            self.own_inputs, self.notices = file.inputs, file.notices
            self.name, self.request_log = f"{self.gate}-{path.stem}", path

    def prepare(self, context: Context) -> None:
        """Fit the inputs' length to the model and the engine's declared limit."""
        deployment = context.deployment
        assert deployment.pooling
        self.pooling = deployment.pooling
        available = min(filter(None, (self.pooling.max_tokens, deployment.spec.max_seq_len)))
        if self.max_tokens and self.max_tokens > available:
            raise ConfigError(
                f"max_tokens is {self.max_tokens}, but {deployment.spec.name} takes at most "
                f"{available} tokens here; lower it, or leave it out"
            )
        self.limit = self.max_tokens or min(available, _DEFAULT_MAX_TOKENS)
        if self.limit < available and not self.max_tokens:
            self.notices = [
                *self.notices,
                f"inputs have up to {self.limit} tokens; set the suite's max_tokens to "
                f"{available} to test the model's whole length",
            ]

    def identity(self) -> Mapping[str, Any]:
        """Return the texts, the inputs' length, and how the model's files say to pool."""
        own_texts = [[entry.text, entry.query, entry.prompt_name] for entry in self.own_inputs]
        texts = [_PLAN_VERSION, own_texts or filler_text()]
        return {"prompts": texts, "length": self.limit, "pooling": vars(self.pooling)}

    def record(self, oracle: Oracle) -> Recording:
        """Fit the batches to this model's tokens, and return the oracle's outputs for them."""
        pooling_oracle = cast(PoolingOracle, oracle)
        if not self.own_inputs:
            batches = planned_batches(pooling_oracle, self.pooling, self.limit)
            return stored.record(pooling_oracle, self.pooling, batches)
        groups = own_groups(pooling_oracle, self.pooling, self.own_inputs, self.limit)
        batches = [own_batch(self.own_inputs, indices, limit) for indices, limit in groups]
        rows = stored.record(pooling_oracle, self.pooling, batches).rows
        # References get committed, so they have each text's place in its file and not the text.
        unquoted_rows = []
        for row, (indices, limit) in zip(rows, groups, strict=True):
            lines = [str(self.own_inputs[index].line) for index in indices]
            batch = {"texts": lines, "max_tokens": limit}
            unquoted_rows.append({**row, "batch": batch, "inputs": indices})
        return Recording(unquoted_rows)

    def record_floors(self, oracle: Oracle, reference: Reference) -> Recording:
        """Return a recording of the reference's own batches, for its further noise floors."""
        return stored.record(cast(PoolingOracle, oracle), self.pooling, self._batches(reference))

    def _batches(self, reference: Reference) -> list[PoolingBatch]:
        """Return the batches that a reference was recorded from."""
        return [
            own_batch(self.own_inputs, row["inputs"], row["batch"]["max_tokens"])
            if self.own_inputs
            else PoolingBatch(**row["batch"])
            for row in reference.rows
        ]

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        """Return why the engine cannot be judged: too short a limit, or a dtype without a floor."""
        if info.max_seq_len and info.max_seq_len < self.limit:
            return (
                f"the engine takes {info.max_seq_len} tokens, and the longest input has "
                f"{self.limit}; set max_seq_len: {info.max_seq_len} in its row, and record again"
            )
        dtype = info.precision.lowest
        if not all(dtype in row["floors"] for row in inputs.reference.rows):
            return f"the model overflows in {dtype}, so it has no noise floor; use another dtype"
        return None

    def measure(self, llm: LLM, inputs: JudgeInputs) -> PoolingRun:
        """Send each text alone, then each batch, and then the overlong texts if it can cut them."""
        all_batches = self._batches(inputs.reference)
        batches = [batch for batch in all_batches if not batch.max_tokens]
        overlong = [batch for batch in all_batches if batch.max_tokens]
        singles = [replace(batch, texts=[text]) for batch in batches for text in batch.texts]
        stages = {ALONE: singles, BATCHED: batches}
        if overlong and TRUNCATION in llm.info.features:
            stages[OVERLONG] = overlong
        return {
            name: [vector for batch in calls for vector in llm.pool(batch)]
            for name, calls in stages.items()
        }

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        """Apply the rules to each stage, and name the known fault that explains a failure."""
        if malformed := _malformed(measured.output, inputs.reference):
            return [malformed]
        stages = self._stages(measured, inputs)
        findings = [
            replace(finding, part=name)
            for name, stage in stages.items()
            for finding in apply(RULES, stage)
        ]
        failed = [finding.part for finding in of_kind(findings, REGRESSION)]
        fault = known_fault(stages, failed) if failed else None
        if fault:
            findings.append(Finding(fault, kind=CAUSE))
        elif failed and measured.info.precision.quantized and not inputs.baseline:
            findings = [_needing_baseline(finding, measured.info) for finding in findings]
        errors = {
            name: StageError(inputs=len(stage.outputs), error=stage.error, floor=stage.floor)
            for name, stage in stages.items()
        }
        summaries = (f"{stage.shown(stage.error)} {name}" for name, stage in stages.items())
        statistics = PoolingStats(stage_errors=errors, fault=fault)
        findings.append(note(f"The mean error is {', '.join(summaries)}.", **statistics.to_data()))
        if OVERLONG not in stages and _expectations(inputs.reference, OVERLONG):
            findings.append(_NOT_CUT)
        return findings

    def candidate(self, measured: Measurements, inputs: JudgeInputs) -> BaselineCandidate:
        """Return each stage's errors, which take the place of lower noise floors in later runs."""
        rows = [
            {"stage": name, "errors": [output.error for output in stage.outputs]}
            for name, stage in self._stages(measured, inputs).items()
        ]
        return BaselineCandidate(rows)

    def _stages(self, measured: Measurements, inputs: JudgeInputs) -> dict[str, Stage]:
        """Return each stage's outputs, with their errors and their noise floors or baselines."""
        dtype = measured.info.precision.lowest
        baseline_rows = inputs.baseline.rows if inputs.baseline else ()
        accepted = {row["stage"]: row["errors"] for row in baseline_rows}
        compared: dict[str, list[Compared]] = {}
        for name, vectors in measured.output.items():
            expectations = _expectations(inputs.reference, name)
            accepted_errors = accepted.get(name, [0.0] * len(vectors))
            compared[name] = [
                Compared(
                    expected,
                    vector,
                    error=stored.error(self.pooling, expected.vector, vector, _RESOLUTION[dtype]),
                    floor=max(expected.floors[dtype], accepted_error, _LEAST_FLOOR),
                )
                for expected, vector, accepted_error in zip(
                    expectations, vectors, accepted_errors, strict=True
                )
            ]
        # An accepted error in one stage must not raise the limit of the others.
        alone_floor = max(output.floor for output in compared[ALONE])
        return {
            name: Stage(
                self.pooling,
                outputs,
                highest_floor=max(alone_floor, *(output.floor for output in outputs)),
                alpha=inputs.alpha / len(compared),
            )
            for name, outputs in compared.items()
        }


class Embedding(PoolingTask):
    """The check of an embedding model's vectors."""

    name = gate = model_kind = EMBEDDING


class Rerank(PoolingTask):
    """The check of a reranker's scores."""

    name = gate = model_kind = RERANK


def _expectations(reference: Reference, stage: str) -> list[Expected]:
    """Return what the reference stores for each text of a stage."""
    is_overlong = stage == OVERLONG
    rows = [row for row in reference.rows if bool(row["batch"]["max_tokens"]) == is_overlong]
    return [expected for row in rows for expected in stored.expectations(row)]


def _malformed(run: PoolingRun, reference: Reference) -> Finding | None:
    """Return a hard failure for the first output that has the wrong size or is not finite."""
    size = len(stored.expectations(reference.rows[0])[0].vector)
    for name, vectors in run.items():
        for index, vector in enumerate(vectors):
            if len(vector) != size:
                summary = f"output {index} has {len(vector)} dimensions, and the model has {size}"
                return Finding(summary, kind=HARD_FAILURE, rule="wrong-size", part=name)
            if not math.isfinite(sum(vector)):
                summary = f"output {index} has NaN or infinity in it"
                return Finding(summary, kind=HARD_FAILURE, rule="not-finite", part=name)
    return None


def _needing_baseline(finding: Finding, info: EngineInfo) -> Finding:
    """Return a regression as inconclusive, as the floor leaves this engine's quantisation out."""
    if finding.kind != REGRESSION:
        return finding
    advice = (
        f"{info.precision} has no noise floor of its own. If this error is acceptable, store it "
        "as the baseline with --trtllm-accept."
    )
    return replace(finding, kind=NEEDS_BASELINE, rule="no-floor", details=[advice])
