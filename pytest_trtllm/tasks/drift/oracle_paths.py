"""The oracle's greedy path through a request, with its logprobs and floors at each step."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...core.errors import Unsupported
from ...core.frozen import changed_fields
from ...core.generation import GenerationOutput, Logprobs, Request, is_token_ids
from ...core.llm import EngineInfo, Oracle
from ...core.sampling import OutputConfig
from ...gates import floors
from ...gates.distance import LEVELS, TOP_K
from ...store.references import Reference
from ..task import Recording, Rows

# Stored as whole numbers, which are shorter: logprobs in -1e-5 nats, and drift in millionths.
_LOGPROB_UNIT = -1e-5
_DRIFT_UNIT = 1e-6


@dataclass(frozen=True)
class OraclePath:
    """`floors` is by dtype, then level of evidence, then step."""

    prompt: Sequence[int]
    tokens: Sequence[int]
    expected: Sequence[Logprobs]
    floors: Mapping[str, Mapping[str, Sequence[int]]]

    @classmethod
    def from_row(cls, row: Mapping[str, Any], request: Request) -> OraclePath:
        given: Any = request.prompt[: request.max_prompt_tokens]
        tokens = [ids[0] for ids in row["ids"]]
        return cls(row.get("prompt", given), tokens, expected_of(row), row.get("floors", {}))

    def floor(self, dtype: str, level: str) -> list[float | None]:
        return unpack_drift(self.floors[dtype][level])

    def after(self, given: int) -> OraclePath:
        """With its first tokens as part of the prompt, and no floors."""
        prompt = (*self.prompt, *self.tokens[:given])
        return OraclePath(prompt, self.tokens[given:], self.expected[given:], {})


def expected_of(row: Mapping[str, Any]) -> list[Logprobs]:
    return [
        {token: unpack_logprob(value) for token, value in zip(ids, values, strict=True)}
        for ids, values in zip(row["ids"], row["logprobs"], strict=True)
    ]


def within_features(info: EngineInfo, requests: Iterable[Request]) -> list[Request]:
    """Where an engine cannot go on past the end token, requests may end at it."""
    going_on = "ignore_eos" in info.features
    return [replace(r, sampling=replace(r.sampling, ignore_eos=going_on)) for r in requests]


def with_top_k(requests: Iterable[Request]) -> list[Request]:
    return [replace(request, output=OutputConfig(logprobs=TOP_K)) for request in requests]


def pack_logprob(value: float) -> int:
    """Return a logprob as the whole number that a reference stores."""
    return round(max(value, -99.0) / _LOGPROB_UNIT)


def unpack_logprob(value: int) -> float:
    """Return the logprob that `pack_logprob` stored."""
    return value * _LOGPROB_UNIT


def pack_drift(values: Sequence[float | None]) -> list[int | None]:
    return [None if value is None else round(value / _DRIFT_UNIT) for value in values]


def unpack_drift(values: Sequence[int | None]) -> list[float | None]:
    return [None if value is None else value * _DRIFT_UNIT for value in values]


def identity_of(requests: Sequence[Request]) -> dict[str, Any]:
    return {
        "prompts": [
            # As text, since a template prints a schema's keys in the order that they come in.
            [
                r.prompt,
                r.prefix,
                r.max_prompt_tokens,
                *map(json.dumps, r.template_arguments.items()),
            ]
            for r in requests
        ],
        "sampling": [changed_fields(request.sampling) for request in requests],
    }


def row_of(output: GenerationOutput) -> dict[str, Any]:
    """Each step's likeliest tokens, the chosen one first."""
    ids = [
        [token, *sorted(set(step) - {token}, key=lambda other: -step[other])[: TOP_K - 1]]
        for token, step in zip(output.token_ids, output.logprobs, strict=True)
    ]
    logprobs = [
        [pack_logprob(step.get(token, 0.0)) for token in top]
        for top, step in zip(ids, output.logprobs, strict=True)
    ]
    return {"ids": ids, "logprobs": logprobs}


def record(
    oracle: Oracle, requests: Sequence[Request], levels: Sequence[str] = LEVELS
) -> Recording:
    if oracle.info.best_logprobs(TOP_K) != TOP_K:
        raise Unsupported(
            f"this engine does not give the top {TOP_K} logprobs, so a reference cannot be "
            "recorded from it; switch them on, or leave out `oracle: engine`"
        )
    requests = with_top_k(requests)
    outputs = oracle.generate(requests)
    rows = []
    for request, output in zip(requests, outputs, strict=True):
        prompt = {} if is_token_ids(request.prompt) else {"prompt": list(output.prompt_token_ids)}
        rows.append({**prompt, **row_of(output)})
    return floors_of(oracle, requests, rows, levels)


def has_paths(reference: Reference) -> bool:
    return "variants" in reference.facts and all("ids" in row for row in reference.rows)


def floors_of(
    oracle: Oracle, requests: Sequence[Request], given: Rows, levels: Sequence[str] = LEVELS
) -> Recording:
    """The rows with the floors of the oracle's dtypes, and no others."""
    requests = with_top_k(requests)
    paths = [OraclePath.from_row(*pair) for pair in zip(given, requests, strict=True)]
    rows: list[dict[str, Any]] = [{**row, "floors": {}} for row in given]
    variants = {}
    for dtype in oracle.dtypes:
        runs = oracle.force_decode(requests, [path.tokens for path in paths], dtype)
        healthy = {name: run for name, run in runs.items() if floors.is_healthy(run)}
        if not healthy:
            continue
        variants[dtype] = list(healthy)
        for index, (row, path) in enumerate(zip(rows, paths, strict=True)):
            steps = [run[index] for run in healthy.values()]
            row["floors"][dtype] = {
                level: pack_drift(floors.envelope(path.expected, steps, level)) for level in levels
            }
    return Recording(rows, {"variants": variants})
