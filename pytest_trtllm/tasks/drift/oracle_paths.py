"""The oracle's greedy path through a request, and how it is recorded as a row of a reference.

A row has each step's likeliest token `ids` with the chosen one first, their `logprobs`, the noise
`floors`, and the `prompt` as token ids if the request gave it as text.
"""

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
_LOWEST_LOGPROB = -99.0


@dataclass(frozen=True)
class OraclePath:
    """The oracle's greedy continuation of one prompt.

    `prompt` and `tokens` are token ids. `expected` has the oracle's top logprobs at each step.
    `floors` has the noise floor in millionths by dtype, then level of evidence, then step.
    """

    prompt: Sequence[int]
    tokens: Sequence[int]
    expected: Sequence[Logprobs]
    floors: Mapping[str, Mapping[str, Sequence[int | None]]]

    @classmethod
    def from_row(cls, row: Mapping[str, Any], request: Request) -> OraclePath:
        """Parse a reference's row. The request gives the prompt's ids if the row has none."""
        request_prompt: Any = request.prompt[: request.max_prompt_tokens]
        prompt = row.get("prompt", request_prompt)
        tokens = [ids[0] for ids in row["ids"]]
        return cls(prompt, tokens, oracle_logprobs(row), row.get("floors", {}))

    def floor(self, dtype: str, level: str) -> list[float | None]:
        """Return the noise floor at each step, for this dtype and level of evidence."""
        return unpack_drift(self.floors[dtype][level])

    def after(self, steps: int) -> OraclePath:
        """Return the rest of the path, without floors, once `steps` tokens join the prompt."""
        prompt = (*self.prompt, *self.tokens[:steps])
        return OraclePath(prompt, self.tokens[steps:], self.expected[steps:], {})


def paths_of(rows: Rows, requests: Sequence[Request]) -> list[OraclePath]:
    """Parse each row of a reference, with the request that it was recorded for, into its path."""
    return [OraclePath.from_row(row, request) for row, request in zip(rows, requests, strict=True)]


def oracle_logprobs(row: Mapping[str, Any]) -> list[Logprobs]:
    """Return the oracle's top logprobs by token id, for each step of a reference's row."""
    return [
        {token: unpack_logprob(value) for token, value in zip(ids, values, strict=True)}
        for ids, values in zip(row["ids"], row["logprobs"], strict=True)
    ]


def with_supported_ignore_eos(info: EngineInfo, requests: Iterable[Request]) -> list[Request]:
    """Return the requests with `ignore_eos` on if the engine supports it, and otherwise off."""
    ignore_eos = "ignore_eos" in info.features
    return [
        replace(request, sampling=replace(request.sampling, ignore_eos=ignore_eos))
        for request in requests
    ]


def with_top_k(requests: Iterable[Request]) -> list[Request]:
    """Return the requests, changed to ask for the top five logprobs at each step."""
    return [replace(request, output=OutputConfig(logprobs=TOP_K)) for request in requests]


def pack_logprob(value: float) -> int:
    """Return a logprob as the whole number that a reference stores."""
    return round(max(value, _LOWEST_LOGPROB) / _LOGPROB_UNIT)


def unpack_logprob(value: int) -> float:
    """Return the logprob, in nats, that a reference stores as this whole number."""
    return value * _LOGPROB_UNIT


def pack_drift(values: Sequence[float | None]) -> list[int | None]:
    """Return drifts as the whole millionths that are stored. None, for unknown, stays None."""
    return [None if value is None else round(value / _DRIFT_UNIT) for value in values]


def unpack_drift(values: Sequence[int | None]) -> list[float | None]:
    """Return the drifts that were stored as whole millionths. None, for unknown, stays None."""
    return [None if value is None else value * _DRIFT_UNIT for value in values]


def identity_of(requests: Sequence[Request]) -> dict[str, Any]:
    """Return the requests' prompts, files' hashes and sampling settings, for a fingerprint."""
    return {
        "prompts": [
            [
                request.prompt,
                request.prefix,
                request.max_prompt_tokens,
                # As text, since a template prints a schema's keys in the order that they come in.
                *map(json.dumps, request.template_arguments.items()),
                *(file.digest for file in request.media),
            ]
            for request in requests
        ],
        "sampling": [changed_fields(request.sampling) for request in requests],
    }


def row_of(output: GenerationOutput) -> dict[str, Any]:
    """Return an output as a reference's row: each step's top token ids and their logprobs.

    The chosen token comes first at each step.
    """
    ids, logprobs = [], []
    for chosen, step in zip(output.token_ids, output.logprobs, strict=True):
        others = sorted(set(step) - {chosen}, key=step.__getitem__, reverse=True)
        top_tokens = [chosen, *others[: TOP_K - 1]]
        ids.append(top_tokens)
        logprobs.append([pack_logprob(step.get(token, 0.0)) for token in top_tokens])
    return {"ids": ids, "logprobs": logprobs}


def record(
    oracle: Oracle, requests: Sequence[Request], levels: Sequence[str] = LEVELS
) -> Recording:
    """Decode the requests with the oracle, and return a row for each with its noise floors.

    Floors are recorded at these levels of evidence. Raise Unsupported if the oracle does not give
    the top five logprobs.
    """
    if oracle.info.best_logprobs(TOP_K) != TOP_K:
        raise Unsupported(
            f"this engine does not give the top {TOP_K} logprobs, so a reference cannot be "
            "recorded from it; switch them on, or leave out `oracle: engine`"
        )
    requests = with_top_k(requests)
    rows = []
    for request, output in zip(requests, oracle.generate(requests), strict=True):
        prompt = {} if is_token_ids(request.prompt) else {"prompt": list(output.prompt_token_ids)}
        rows.append({**prompt, **row_of(output)})
    return with_new_floors(oracle, requests, rows, levels)


def has_paths(reference: Reference) -> bool:
    """Return whether the reference's rows are oracle paths, along which more can be recorded."""
    return "variants" in reference.facts and all("ids" in row for row in reference.rows)


def with_new_floors(
    oracle: Oracle, requests: Sequence[Request], rows: Rows, levels: Sequence[str] = LEVELS
) -> Recording:
    """Return the rows with new noise floors for the oracle's dtypes, in place of any they had.

    Several healthy variants of the model are teacher-forced along each row's path. A variant that
    gives NaN or infinity is left out, and a dtype with no variant left gets no floor. The fact
    "variants" names those that were used.
    """
    requests = with_top_k(requests)
    paths = paths_of(rows, requests)
    new_rows: list[dict[str, Any]] = [{**row, "floors": {}} for row in rows]
    variants = {}
    for dtype in oracle.dtypes:
        runs = oracle.force_decode(requests, [path.tokens for path in paths], dtype)
        healthy_runs = {name: run for name, run in runs.items() if floors.is_healthy(run)}
        if not healthy_runs:
            continue
        variants[dtype] = list(healthy_runs)
        for index, (row, path) in enumerate(zip(new_rows, paths, strict=True)):
            steps = [run[index] for run in healthy_runs.values()]
            row["floors"][dtype] = {
                level: pack_drift(floors.envelope(path.expected, steps, level)) for level in levels
            }
    return Recording(new_rows, {"variants": variants})
