"""JSON that must fit a schema and hold the right values, guided where the engine can guide."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jsonschema
from referencing import Registry
from referencing.exceptions import Unresolvable

from ...core.capabilities import Capabilities
from ...core.errors import ConfigError
from ...core.generation import GenerationOutput, Prompt, Request
from ...core.llm import LLM, EngineInfo
from ...core.sampling import SamplingConfig
from ...core.spec import LLMSpec
from ...core.validation import Checked, Count
from ...core.verdict import HARD_FAILURE, NEEDS_BASELINE, PASSED, Finding
from ...formats.text import naming
from ...gates.paired import GROSS, Budget, Metric
from ...gates.rules import deciding
from ...store.datasets import Datasets, checked_rows, shuffled
from ..task import BaselineCandidate, Context, JudgeInputs, Measurements
from .scored import Item, ScoredTask

_HUB = "NousResearch/json-mode-eval"
_ROWS = 100
_FENCED = re.compile(r"\s*```(?:json)?(.*?)```.*", re.DOTALL)


@dataclass(eq=False)
class JsonSchema(ScoredTask, Checked):
    """`correct` is judged, as a guide makes even a broken model's output `valid`.

    The oracle has no guide, so its requests have no schema, and an engine's get theirs if it can.
    """

    name = "json_schema"
    metrics = (Metric("correct"), Metric("valid"), Metric("not JSON"))

    samples: Count | None = None
    max_new_tokens: Count = 512
    budget: Budget = None

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        return Capabilities.of(spec).with_guided_decoding()

    def prepare(self, context: Context) -> None:
        source, rows = _rows(context.datasets)
        if len(rows) < (self.samples or 0):
            raise ConfigError(f"{source} has {len(rows)} rows; lower samples ({self.samples})")
        sampling = SamplingConfig(max_new_tokens=self.max_new_tokens)
        self.items = items = []
        for index in shuffled(len(rows))[: self.samples]:
            with naming(f"{source}, row {index}"):
                prompt, schema, answer = _case(rows[index])
                request = Request(prompt, sampling, max_prompt_tokens=1024)
            items.append(Item(str(index), request, {"schema": schema, "answer": answer}))
        self.source = f"{len(items)} of {len(rows)} schemas"
        if any("prompt" not in row for row in rows):
            self.caveat = "prompts made from the answers, not json-mode-eval's"
        elif len(rows) != _ROWS:
            self.caveat = f"{len(rows)} rows, not json-mode-eval's {_ROWS}"

    def guided(self) -> JsonSchema:
        """The task with each request held to its schema."""
        task = copy.copy(self)
        task.items = [item.with_sampling(json_schema=item.target["schema"]) for item in self.items]
        return task

    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        # With no guide to stop them, chat models put their JSON in a Markdown block.
        fenced = item.request.sampling.json_schema is None and _FENCED.fullmatch(output.text)
        try:
            value = json.loads(fenced[1] if fenced else output.text)
        except (ValueError, RecursionError):
            return [0, 0, 100 * (output.finish_reason == "stop")]
        valid = fits(value, item.target["schema"])
        return [100 * (valid and value == item.target["answer"]), 100 * valid, 0]

    def compares_lengths(self, info: EngineInfo, inputs: JudgeInputs) -> bool:
        return _guides(info) == _was_guided(inputs) and super().compares_lengths(info, inputs)

    def remark(self, info: EngineInfo) -> str:
        how = "guided" if _guides(info) else "not guided, as this engine has no guided decoding"
        return f"{super().remark(info)}; decoding was {how}"

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        if _guides(info) or not _was_guided(inputs):
            return None
        return (
            "the baseline's decoding was guided, and this engine's is not; switch guided "
            "decoding on, or run with --trtllm-accept"
        )

    def measure(self, llm: LLM, inputs: JudgeInputs) -> dict[int, dict[str, Any]]:  # type: ignore[override]
        return ScoredTask.measure(self.guided() if _guides(llm.info) else self, llm, inputs)

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        findings = super().judge(measured, inputs)
        if _guides(measured.info) and not _was_guided(inputs):
            findings += self._unguided_yardstick(deciding(findings), inputs)
        escaped = self.means(list(self.rows_of(measured).values()))["not JSON"]
        if not escaped or not _guides(measured.info):
            return findings
        summary = f"decoding was guided, yet {escaped:.3g}% of outputs ended and are not JSON"
        broken = Finding(summary, kind=HARD_FAILURE, rule="guide", measured=escaped, limit=0)
        return [replace(broken, gate="guide"), *findings]

    def _unguided_yardstick(self, decided: Finding, inputs: JudgeInputs) -> list[Finding]:
        """Ask for a baseline where a guided engine could lose half its score and still pass.

        A guide can turn each of the stored run's invalid outputs into a correct one, so a healthy
        engine may score far above the run that it is held against.
        """
        if decided.kind != PASSED or decided.limit is None:
            return []
        stored = self.means((inputs.baseline or inputs.reference).rows)
        best, lowest_pass = (
            stored["correct"] + 100 - stored["valid"],
            stored["correct"] - decided.limit,
        )
        if lowest_pass >= (1 - GROSS) * best:
            return []
        summary = (
            f"with its guide a healthy engine may score up to {best:.1f}%, yet {lowest_pass:.1f}% "
            "would pass beside unguided outputs; run a version that you trust with --trtllm-accept"
        )
        return [Finding(summary, kind=NEEDS_BASELINE, rule="unguided-reference")]

    def candidate(self, measured: Measurements, inputs: JudgeInputs) -> BaselineCandidate:
        rows = super().candidate(measured, inputs).rows
        return BaselineCandidate(rows, {"guided": _guides(measured.info)})


def _guides(info: EngineInfo) -> bool:
    return "json_schema" in info.features


def _was_guided(inputs: JudgeInputs) -> bool:
    return bool(inputs.baseline and inputs.baseline.facts["guided"])


def fits(value: Any, schema: Mapping[str, Any]) -> bool:
    # The default registry would fetch any address that a schema refers to.
    validator = jsonschema.validators.validator_for(schema)(schema, registry=Registry())
    try:
        return validator.is_valid(value)
    except Unresolvable:
        return False


def _rows(datasets: Datasets) -> tuple[object, Sequence[Mapping[str, Any]]]:
    folder = datasets.folder("json_mode", _HUB)
    if folder and (path := folder / "schemas.jsonl").exists():
        return path, checked_rows(path, ("schema", "tests"))
    columns = ("prompt", "schema", "completion")
    return folder or _HUB, list(datasets.rows("json_mode", "train", columns, hub=_HUB))


def _case(row: Mapping[str, Any]) -> tuple[Prompt, Any, Any]:
    """The prompt, schema and answer of json-mode-eval's row, or of JSONSchemaBench's."""
    try:
        schema = _parsed(row["schema"])
        jsonschema.validators.validator_for(schema).check_schema(schema)
        if "prompt" in row:
            return row["prompt"], schema, _parsed(row["completion"])
        answer = [test["data"] for test in row["tests"] if test["valid"]][0]  # noqa: RUF015
    except (ValueError, LookupError, TypeError, jsonschema.SchemaError) as error:
        raise ConfigError(
            f"{error!r:.120}; give a JSON schema, and a completion in JSON or a valid test"
        ) from None
    shown, facts = json.dumps(schema, ensure_ascii=False), "\n".join(_facts(answer, ""))
    text = f"Schema: {shown}\n{facts}\nWrite these values as JSON that fits the schema."
    return [{"role": "user", "content": text}], schema, answer


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _facts(value: Any, path: str) -> Iterator[str]:
    if value and isinstance(value, dict):
        for key, item in value.items():
            yield from _facts(item, f"{path}.{key}" if path else key)
    elif value and isinstance(value, list):
        for index, item in enumerate(value):
            yield from _facts(item, f"{path}[{index}]")
    else:
        yield f"{path or 'value'} is {json.dumps(value, ensure_ascii=False)}"
