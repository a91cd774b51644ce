"""The `json_schema` suite: writing JSON that fits a schema and has the right values.

An engine uses guided decoding for it if it can. The oracle never does.
"""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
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
from ...formats.text import prefix_errors
from ...gates.paired import GROSS_LOSS, Budget, Metric
from ...gates.rules import deciding_finding
from ...store.datasets import Datasets, checked_rows, shuffled_indices
from ..task import BaselineCandidate, Context, JudgeInputs, Measurements
from .records import SamplesByIndex, ScoredBaseline, ScoresToJudge
from .scored import Item, ScoredTask

_HUB = "NousResearch/json-mode-eval"
_USUAL_ROWS = 100
_MAX_PROMPT_TOKENS = 1024
_MARKDOWN_BLOCK = re.compile(r"\s*```(?:json)?(.*?)```.*", re.DOTALL)


@dataclass(eq=False)
class JsonSchema(ScoredTask, Checked):
    """The task of writing given values as JSON that fits a schema.

    The metric `correct` is judged, as guided decoding makes even a broken model's output `valid`.
    `not JSON` counts outputs that ended and cannot be parsed, which guided decoding must prevent.
    The items' requests have no schema, as the oracle cannot use one. An engine's get theirs added.
    """

    name = "json_schema"
    metrics = (Metric("correct"), Metric("valid"), Metric("not JSON"))

    samples: Count | None = None
    max_new_tokens: Count = 512
    budget: Budget = None

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """Return the engine's spec with guided decoding switched on, if its backend needs that."""
        return Capabilities.of(spec).with_guided_decoding()

    def prepare(self, context: Context) -> None:
        """Load the prompts, schemas and answers. Note if the data is not json-mode-eval's."""
        origin, rows = _load_rows(context.datasets)
        if len(rows) < (self.samples or 0):
            raise ConfigError(f"{origin} has {len(rows)} rows; lower samples ({self.samples})")
        sampling = SamplingConfig(max_new_tokens=self.max_new_tokens)
        items = []
        for index in shuffled_indices(len(rows))[: self.samples]:
            with prefix_errors(f"{origin}, row {index}"):
                prompt, schema, answer = _parse_row(rows[index])
                request = Request(prompt, sampling, max_prompt_tokens=_MAX_PROMPT_TOKENS)
            items.append(Item(str(index), request, {"schema": schema, "answer": answer}))
        self.items = items
        self.source = f"{len(items)} of {len(rows)} schemas"
        if any("prompt" not in row for row in rows):
            self.caveat = "prompts made from the answers, not json-mode-eval's"
        elif len(rows) != _USUAL_ROWS:
            self.caveat = f"{len(rows)} rows, not json-mode-eval's {_USUAL_ROWS}"

    def guided(self) -> JsonSchema:
        """Return a copy of the task in which each request asks for decoding by its schema."""
        task = copy.copy(self)
        task.items = [item.with_sampling(json_schema=item.target["schema"]) for item in self.items]
        return task

    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        """Return 100 or 0 for each of: it is correct, it fits the schema, it ended as no JSON."""
        text = output.text
        # Without guided decoding, chat models put their JSON in a Markdown block.
        if item.request.sampling.json_schema is None and (block := _MARKDOWN_BLOCK.fullmatch(text)):
            text = block[1]
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            return [0, 0, 100 if output.finish_reason == "stop" else 0]
        if not fits_schema(value, item.target["schema"]):
            return [0, 0, 0]
        return [100 if value == item.target["answer"] else 0, 100, 0]

    def compares_lengths(self, info: EngineInfo, scores: ScoresToJudge) -> bool:
        """Return whether output lengths are judged: only if both runs were guided, or neither."""
        same_decoding = _can_guide(info) == _was_guided(scores.baseline)
        return same_decoding and super().compares_lengths(info, scores)

    def remark(self, info: EngineInfo) -> str:
        """Return the end of each summary: any caveat, and whether decoding was guided."""
        how = "guided" if _can_guide(info) else "not guided, as this engine has no guided decoding"
        return f"{super().remark(info)}; decoding was {how}"

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        """Return a message if the baseline used guided decoding and this engine has none."""
        if _can_guide(info) or not inputs.baseline:
            return None
        if not ScoredBaseline.parse(inputs.baseline).guided:
            return None
        return (
            "the baseline's decoding was guided, and this engine's is not; switch guided "
            "decoding on, or run with --trtllm-accept"
        )

    def measure(self, llm: LLM, inputs: JudgeInputs) -> SamplesByIndex:
        """Score the items on the engine, with guided decoding if it has that."""
        task = self.guided() if _can_guide(llm.info) else self
        return ScoredTask.measure(task, llm, inputs)

    def can_stop_early(self, measured: Measurements, inputs: JudgeInputs) -> bool:
        """Return whether the scores so far, or a guided output that is not JSON, already fail."""
        if self._guide_failure(measured.output, measured.info):
            return True
        return super().can_stop_early(measured, inputs)

    def judge_scores(
        self, scores: ScoresToJudge, info: EngineInfo, inputs: JudgeInputs
    ) -> list[Finding]:
        """Return the paired gate's findings, and those that concern guided decoding.

        A guided output that is not JSON is a hard failure. A guided run that is compared with an
        unguided one may need a baseline.
        """
        findings = super().judge_scores(scores, info, inputs)
        if _can_guide(info) and not _was_guided(scores.baseline):
            findings += self._need_for_guided_baseline(deciding_finding(findings), scores)
        if failure := self._guide_failure(scores.engine, info):
            findings.insert(0, failure)
        return findings

    def _guide_failure(self, samples: SamplesByIndex, info: EngineInfo) -> Finding | None:
        """Return a hard failure if decoding was guided, yet a finished output is not JSON."""
        percent = self.means(samples.values())["not JSON"]
        if not percent or not _can_guide(info):
            return None
        summary = f"decoding was guided, yet {percent:.3g}% of outputs ended and are not JSON"
        return Finding(
            summary, kind=HARD_FAILURE, rule="guide", gate="guide", measured=percent, limit=0
        )

    def _need_for_guided_baseline(self, outcome: Finding, scores: ScoresToJudge) -> list[Finding]:
        """Return a request for a baseline if a guided engine could lose half its score and pass.

        Guided decoding can turn each invalid output of the unguided run into a correct one, so a
        healthy engine may score far above that run. `outcome` is the finding that decides so far,
        and the list is empty unless that is a pass.
        """
        if outcome.kind != PASSED or outcome.limit is None:
            return []
        unguided = self.means(scores.expected)
        best = unguided["correct"] + 100 - unguided["valid"]
        lowest_pass = unguided["correct"] - outcome.limit
        if lowest_pass >= (1 - GROSS_LOSS) * best:
            return []
        summary = (
            f"with its guide a healthy engine may score up to {best:.1f}%, yet {lowest_pass:.1f}% "
            "would pass beside unguided outputs; run a version that you trust with --trtllm-accept"
        )
        return [Finding(summary, kind=NEEDS_BASELINE, rule="unguided-reference")]

    def candidate(self, measured: Measurements, inputs: JudgeInputs) -> BaselineCandidate:
        """Return the engine's samples as a baseline that says whether decoding was guided."""
        samples = list(measured.output.values())
        return ScoredBaseline(samples, guided=_can_guide(measured.info)).to_candidate()


def _can_guide(info: EngineInfo) -> bool:
    """Return whether an engine supports decoding that is guided by a JSON schema."""
    return "json_schema" in info.features


def _was_guided(baseline: ScoredBaseline | None) -> bool:
    """Return whether there is a baseline, and it was measured with guided decoding."""
    return bool(baseline and baseline.guided)


def fits_schema(value: Any, schema: Mapping[str, Any]) -> bool:
    """Return whether a JSON value is valid under a schema.

    A reference to an outside schema is never fetched, and makes the value invalid.
    """
    # The default registry would fetch any address that a schema refers to.
    validator = jsonschema.validators.validator_for(schema)(schema, registry=Registry())
    try:
        return validator.is_valid(value)
    except Unresolvable:
        return False


def _load_rows(datasets: Datasets) -> tuple[str, Sequence[Mapping[str, Any]]]:
    """Return where the task's data is from, for messages, and its rows.

    A local `schemas.jsonl` in JSONSchemaBench's layout is preferred to json-mode-eval.
    """
    folder = datasets.folder("json_mode", _HUB)
    if folder and (path := folder / "schemas.jsonl").exists():
        return str(path), checked_rows(path, ("schema", "tests"))
    columns = ("prompt", "schema", "completion")
    return str(folder or _HUB), list(datasets.rows("json_mode", "train", columns, hub=_HUB))


def _parse_row(row: Mapping[str, Any]) -> tuple[Prompt, Any, Any]:
    """Return the prompt, schema and right answer in a row of json-mode-eval or JSONSchemaBench.

    JSONSchemaBench has no prompts, so one is made that lists the values of its first valid test.
    """
    try:
        schema = _json_value(row["schema"])
        jsonschema.validators.validator_for(schema).check_schema(schema)
        if "prompt" in row:
            return row["prompt"], schema, _json_value(row["completion"])
        valid_values = [test["data"] for test in row["tests"] if test["valid"]]
        answer = valid_values[0]
    except (ValueError, LookupError, TypeError, jsonschema.SchemaError) as error:
        raise ConfigError(
            f"{error!r:.120}; give a JSON schema, and a completion in JSON or a valid test"
        ) from None
    schema_text = json.dumps(schema, ensure_ascii=False)
    statements = "\n".join(_statements(answer, ""))
    text = f"Schema: {schema_text}\n{statements}\nWrite these values as JSON that fits the schema."
    return [{"role": "user", "content": text}], schema, answer


def _json_value(cell: Any) -> Any:
    """Return a table's cell parsed as JSON if it is a string, and otherwise unchanged."""
    return json.loads(cell) if isinstance(cell, str) else cell


def _statements(value: Any, path: str) -> Iterator[str]:
    """Yield a line such as `box.sizes[0] is 3` for each leaf of a JSON value that is at `path`."""
    if value and isinstance(value, dict):
        for key, item in value.items():
            yield from _statements(item, f"{path}.{key}" if path else key)
    elif value and isinstance(value, list):
        for index, item in enumerate(value):
            yield from _statements(item, f"{path}[{index}]")
    else:
        yield f"{path or 'value'} is {json.dumps(value, ensure_ascii=False)}"
