"""The similarity task: text in, text out, as a user would see it."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.generation import Adapter, GenerationOutput, Prompt, Request
from ..core.llm import LLM, Oracle
from ..core.sampling import OutputConfig, SamplingConfig
from ..core.verdict import REGRESSION
from ..formats.prompts import PromptRow, read_prompts
from ..gates import distance
from ..gates import similarity as gate
from . import prompted, traces
from .task import (
    DATA,
    Context,
    JudgeInputs,
    Judgement,
    Recording,
    Task,
    needs_baseline,
    request_name,
)
from .traces import OraclePath

TOKENS = 20


class Similarity(Task):
    """Holds each greedy text against the oracle's, or against `expected` if that is given.

    A text under `threshold` still passes if it has all of its prompt's `keywords`.
    """

    def __init__(
        self,
        prompts: Sequence[Prompt | PromptRow],
        *,
        threshold: float = 0.8,
        expected: Sequence[str] | None = None,
        keywords: Sequence[Sequence[str]] | None = None,
        max_new_tokens: int = TOKENS,
        adapter: Adapter | None = None,
        name: str = "similarity",
    ) -> None:
        check.number("threshold", threshold, 0, 1, above=True)
        check.text("name", name)
        rows = prompted.prompt_rows(prompts)
        for field, values in (("expected", expected), ("keywords", keywords)):
            if values is not None:
                if isinstance(values, str) or len(values) != len(rows):
                    raise ConfigError(f"{field} needs one entry for each of {len(rows)} prompts")
                changes: list[dict[str, Any]] = [{field: value} for value in values]
                rows = [replace(row, **change) for row, change in zip(rows, changes, strict=True)]
        self.name = name
        self.threshold = threshold
        self.rows = rows
        self.notices = prompted.notices(rows)
        self.adapter_content: dict[str, str] = {}
        self.requests = [
            Request(
                row.prompt,
                SamplingConfig(max_new_tokens=row.max_new_tokens or max_new_tokens),
                adapter=adapter,
                **row.template,
            )
            for row in rows
        ]

    @staticmethod
    def from_file(path: prompted.PathLike, **settings: Any) -> Similarity:
        rows, name = prompted.from_file(path, "similarity")
        return Similarity(rows, **{"name": name, **settings})

    def bind(self, context: Context) -> Similarity:
        bound = copy.copy(self)
        if adapter := self.requests[0].adapter:
            bound.adapter_content = {"adapter": context.fingerprints.adapter(Path(adapter.path))}
        return bound

    def identity(self) -> Mapping[str, Any] | None:
        if all(row.expected is not None for row in self.rows):
            return None
        return traces.identity_of(self.requests) | self.adapter_content

    def record(self, oracle: Oracle) -> Recording:
        recording = traces.record(oracle, self.requests, ["top-k"])
        rows = []
        for row, request in zip(recording.rows, self.requests, strict=True):
            tokens = OraclePath.from_row(row, request).tokens
            ended = tokens[-1] in oracle.info.end_ids
            rows.append({**row, "text": oracle.decode(tokens[:-1] if ended else tokens)})
        return Recording(rows, recording.facts)

    def run_and_judge(self, llm: LLM, inputs: JudgeInputs) -> Judgement:
        top = llm.info.best_logprobs(distance.TOP_K) == distance.TOP_K and inputs.accepting
        wanted = OutputConfig(logprobs=distance.TOP_K if top else None)
        outputs = llm.generate([replace(request, output=wanted) for request in self.requests])
        samples = [self._sample(llm, inputs, *pair) for pair in enumerate(outputs)]
        verdict = gate.judge(samples, self.threshold)
        if self.identity() is None:
            return Judgement(verdict)
        precision = llm.info.precision
        unexplained = verdict.status == REGRESSION and not precision.quantized
        excess = verdict.summary if unexplained else None
        if precision.quantized and not inputs.baseline:
            verdict = needs_baseline("similarity", precision)
        steps = [pair for out in outputs for pair in zip(out.logprobs, out.token_ids, strict=False)]
        if not all(distance.is_finite(*pair) for pair in steps) or not any(o.text for o in outputs):
            return Judgement(gate.judge(samples, self.threshold))
        rows = [{"text": out.text, **(traces.row_of(out) if top else {})} for out in outputs]
        return Judgement(verdict, Recording(rows), excess)

    def _sample(
        self, llm: LLM, inputs: JudgeInputs, index: int, out: GenerationOutput
    ) -> gate.Sample:
        row, request = self.rows[index], self.requests[index]
        name = request_name(index, row.prompt)
        if row.expected is not None:
            return gate.Sample(name, row.expected, out.text, row.keywords)
        recorded = inputs.reference.rows[index]
        floor = OraclePath.from_row(recorded, request).floors.get(llm.info.precision.lowest)
        noise = [value or 0.0 for value in traces.unpack_drift(floor["top-k"] if floor else [0])]
        sources = [inputs.baseline.rows[index], recorded] if inputs.baseline else [recorded]
        samples = [
            gate.Sample(
                name,
                source["text"],
                out.text,
                row.keywords,
                _before_tie(llm, source, request, out, noise),
            )
            for source in sources
        ]
        # Agreeing with the oracle is never worse than agreeing with the baseline.
        return replace(samples[0], otherwise=samples[1] if inputs.baseline else None)


def _before_tie(
    llm: LLM, row: Mapping[str, Any], request: Request, out: GenerationOutput, noise: list[float]
) -> str | None:
    if "ids" not in row:
        return None
    trace = OraclePath.from_row(row, request)
    pairs = enumerate(zip(out.token_ids, trace.tokens, strict=False))
    at = next((at for at, (token, wanted) in pairs if token != wanted), None)
    if at is None or out.token_ids[at] not in trace.expected[at]:
        return None
    allowed = gate.NEAR_TIE * (max([fmean(noise), *noise[at : at + 1]]) + distance.EPSILON)
    if distance.regret(trace.expected[at], out.token_ids[at]) > allowed:
        return None
    return llm.decode(trace.tokens[:at]).rstrip("\N{REPLACEMENT CHARACTER}")


def from_config(
    base: Path, *, prompts: str | None = None, threshold: float = 0.8, max_new_tokens: int = TOKENS
) -> Similarity:
    settings: dict[str, Any] = {"threshold": threshold, "max_new_tokens": max_new_tokens}
    if prompts is None:
        return Similarity(read_prompts(DATA / "similarity.jsonl"), **settings)
    return Similarity.from_file(prompted.anchored(base, "prompts", prompts), **settings)
