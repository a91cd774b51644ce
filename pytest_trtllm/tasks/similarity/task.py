"""The similarity task: text in, text out, as a user would see it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from ...core import validation as check
from ...core.errors import ConfigError
from ...core.generation import Adapter, GenerationOutput, Prompt, Request
from ...core.llm import LLM, Oracle
from ...core.sampling import OutputConfig, SamplingConfig
from ...core.verdict import HARD_FAILURE, Finding
from ...formats.prompts import PromptRow, read_prompts
from ...gates import accepting, distance
from ...gates.outliers import REROUTED
from ...gates.rules import apply
from .. import prompted
from ..drift import oracle_paths, signatures
from ..drift.oracle_paths import OraclePath
from ..task import BaselineCandidate, JudgeInputs, Measurements, Recording, common_length
from . import near_ties as near_tie_gate
from . import rules as similarity

TOKENS = 20


@dataclass(frozen=True)
class _Written:
    """`starts` spells its first tokens, by the number that it shares with a stored path."""

    output: GenerationOutput
    starts: Mapping[int, str]


class Similarity(prompted.Prompted):
    """Holds each greedy text against the oracle's, or against `expected` if that is given.

    A text under `threshold` still passes if it has all of its prompt's `keywords`.
    """

    gate = "similarity"
    unused = ("response_format",)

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
        rows = prompted.prompt_rows(prompts)
        for field, values in (("expected", expected), ("keywords", keywords)):
            if values is not None:
                if isinstance(values, str) or len(values) != len(rows):
                    raise ConfigError(f"{field} needs one entry for each of {len(rows)} prompts")
                changes: list[dict[str, Any]] = [{field: value} for value in values]
                rows = [replace(row, **change) for row, change in zip(rows, changes, strict=True)]
        if adapter and any(row.lora_request for row in rows):
            raise ConfigError(f"the prompts for {adapter.path} have a lora_request; remove that")
        super().__init__(rows, name, SamplingConfig(max_new_tokens=max_new_tokens))
        self.requests = [replace(one, adapter=adapter or one.adapter) for one in self.requests]
        self.threshold = threshold

    def identity(self) -> Mapping[str, Any] | None:
        if all(row.expected is not None for row in self.rows):
            return None
        contents = self.contents[0] if len({*self.contents}) == 1 else self.contents
        return oracle_paths.identity_of(self.requests) | ({"adapter": contents} if contents else {})

    def record(self, oracle: Oracle) -> Recording:
        recording = oracle_paths.record(oracle, self.requests, ["top-k"])
        rows = []
        for row, request in zip(recording.rows, self.requests, strict=True):
            tokens = OraclePath.from_row(row, request).tokens
            ended = tokens[-1] in oracle.info.end_ids
            rows.append({**row, "text": oracle.decode(tokens[:-1] if ended else tokens)})
        return Recording(rows, recording.facts)

    def measure(self, llm: LLM, inputs: JudgeInputs, repeat: str) -> list[_Written]:
        top = inputs.accepting and llm.info.best_logprobs(distance.TOP_K) == distance.TOP_K
        wanted = OutputConfig(logprobs=distance.TOP_K if top else None)
        outputs = llm.generate([replace(request, output=wanted) for request in self.requests])
        stored = [s for s in (inputs.reference, inputs.baseline, inputs.replaced) if s and s.rows]
        written = []
        for index, out in enumerate(outputs):
            paths = [[ids[0] for ids in one.rows[index].get("ids", ())] for one in stored]
            shared = {common_length(out.token_ids, path) for path in paths}
            written.append(_Written(out, {at: llm.decode(out.token_ids[:at]) for at in shared}))
        return written

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        precision, samples = measured.info.precision, self._samples(measured, inputs)
        if not precision.quantized or inputs.baseline or self.identity() is None:
            noise_floor = _noise_floor(inputs, precision.lowest)
            unexcused = near_tie_gate.judge(samples, self.threshold, noise_floor)
            return [*similarity.judge(samples, self.threshold), *unexcused]
        stated = [s for s, row in zip(samples, self.rows, strict=True) if row.expected is not None]
        findings = similarity.judge(stated, self.threshold) if stated else []
        return [*findings, accepting.no_floor(precision)]

    def candidate(self, measured: Measurements, inputs: JudgeInputs) -> BaselineCandidate:
        outputs = [written.output for written in measured.first]
        steps = [pair for out in outputs for pair in zip(out.logprobs, out.token_ids, strict=False)]
        if not all(distance.is_finite(*pair) for pair in steps):
            broken = Finding("the logprobs are NaN or infinite", (), HARD_FAILURE, "not-finite")
            return BaselineCandidate((), objections=[broken])
        rows = [{"text": o.text, **(oracle_paths.row_of(o) if o.logprobs else {})} for o in outputs]
        objections = apply(similarity.OBJECTIONS, self._samples(measured, inputs))
        return BaselineCandidate(rows, objections=objections)

    def _samples(self, measured: Measurements, inputs: JudgeInputs) -> list[similarity.Sample]:
        samples = []
        for index, (row, written) in enumerate(zip(self.rows, measured.first, strict=True)):
            sample_of = partial(
                similarity.Sample,
                prompted.name_of(index, self.requests[index]),
                actual=written.output.text,
                keywords=row.keywords,
                logged=row.logged is not None,
            )
            if row.expected is not None:
                samples.append(sample_of(row.expected))
                continue
            sample, ties = None, near_ties(inputs, index, measured.info.precision.lowest)
            # Agreeing with the oracle is never worse than agreeing with the baseline.
            for stored in (s.rows[index] for s in (inputs.reference, inputs.baseline) if s):
                start = _before_tie(stored, self.requests[index], written, ties)
                sample = sample_of(stored["text"], before_tie=start, otherwise=sample)
            assert sample
            samples.append(sample)
        return samples


def _noise_floor(inputs: JudgeInputs, dtype: str) -> float:
    """Return the mean drift of a healthy run over all steps, or zero if none is recorded."""
    floors = (row["floors"][dtype] for row in inputs.reference.rows if dtype in row["floors"])
    drifts = [value or 0.0 for row in floors for value in oracle_paths.unpack_drift(row["top-k"])]
    return fmean(drifts) if drifts else 0.0


def near_ties(inputs: JudgeInputs, index: int, dtype: str) -> Callable[[int], float]:
    """By position, the probability that a request may lose by a token that rounding tipped."""
    floor = inputs.reference.rows[index]["floors"].get(dtype, {"top-k": [0]})["top-k"]
    noise = [value or 0.0 for value in oracle_paths.unpack_drift(floor)]
    usual = fmean(noise)
    tipped = signatures.rerouted(inputs.reference, index, dtype) or []
    return lambda at: (
        similarity.NEAR_TIE * (max([usual, *noise[at : at + 1]]) + distance.EPSILON)
        + 2 * REROUTED * sum(tipped[at : at + 1])
    )


def _before_tie(
    row: Mapping[str, Any], request: Request, written: _Written, ties: Callable[[int], float]
) -> str | None:
    if "ids" not in row:
        return None
    path, tokens = OraclePath.from_row(row, request), written.output.token_ids
    at = common_length(tokens, path.tokens)
    if at == min(len(tokens), len(path.tokens)) or tokens[at] not in path.expected[at]:
        return None
    near = distance.regret(path.expected[at], tokens[at]) <= ties(at)
    return written.starts[at].rstrip("\N{REPLACEMENT CHARACTER}") if near else None


def from_config(
    base: Path,
    *,
    prompts: str | None = None,
    threshold: float = 0.8,
    max_new_tokens: int = TOKENS,
    samples: prompted.Samples = None,
) -> Similarity:
    settings: dict[str, Any] = {"threshold": threshold, "max_new_tokens": max_new_tokens}
    path = prompted.chosen(base, prompts, samples, "similarity.jsonl")
    if prompts is None:
        return Similarity(read_prompts(path), **settings)
    return Similarity.from_file(path, samples, **settings)
