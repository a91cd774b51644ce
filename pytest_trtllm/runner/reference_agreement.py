"""Testing whether the installed oracle reproduces the logprobs of a stored reference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from ..core.generation import Logprobs, Request
from ..core.llm import Oracle
from ..core.sampling import OutputConfig, SamplingConfig
from ..gates import distance
from ..store.references import Reference
from ..tasks.drift import oracle_paths
from ..tasks.task import Task, common_length

# The largest drift that float32 rounding on another device or release explains.
TOLERANCE = 1e-3
# A reference without logprobs, such as MMLU's, keeps those of this request in its provenance.
# Changing it would make every such reference disagree with its oracle.
_WITNESS = Request(
    "The ferry leaves at seven, and the crossing takes about",
    SamplingConfig(max_new_tokens=3, ignore_eos=True),
    OutputConfig(logprobs=distance.TOP_K),
)
Row = Mapping[str, Any]


@dataclass(frozen=True)
class Agreement:
    """How far the `installed` release of transformers drifts from a reference, in float32."""

    installed: str
    drift: float


def recorded_version(reference: Reference) -> str | None:
    """Return the release of transformers that recorded a reference, or None if an engine did."""
    if reference.provenance.get("oracle") != "transformers":
        return None
    return reference.provenance.get("versions", {}).get("transformers")


def witness(oracle: Oracle, task: Task, reference: Reference) -> dict[str, Row]:
    """Return the oracle's logprobs for a fixed prompt, to go in a new reference's provenance.

    They let the reference be tested later. The result is empty if its own rows serve for that,
    or if the model generates no text.
    """
    if task.model_kind or _comparable(task, reference):
        return {}
    return {"witness": oracle_paths.row_of(oracle.generate([_WITNESS])[0])}


def can_be_tested(task: Task, reference: Reference) -> bool:
    """Return whether a reference stores float32 logprobs that an oracle can be compared with."""
    return bool(_comparable(task, reference))


def drift_from(oracle: Oracle, task: Task, reference: Reference) -> float:
    """Return the oracle's drift from the reference, on the request where that is largest.

    A request's drift is the median over its steps, which one routing flip cannot move.
    """
    requests, rows = zip(*_comparable(task, reference), strict=True)
    paths = [[ids[0] for ids in row["ids"]] for row in rows]
    teacher_forced = next(iter(oracle.force_decode(requests, paths, "float32").values()))
    drifts = [_median_drift(row, steps) for row, steps in zip(rows, teacher_forced, strict=True)]
    worst = drifts.index(max(drifts))
    if drifts[worst] <= TOLERANCE:
        return drifts[worst]
    # Teacher forcing is only the quick way. Decide by the way in which the reference was recorded.
    [output] = oracle.generate([requests[worst]])
    shared_steps = common_length(paths[worst], output.token_ids) + 1
    return _median_drift(rows[worst], output.logprobs[:shared_steps])


def _comparable(task: Task, reference: Reference) -> list[tuple[Request, Row]]:
    """Return the requests whose float32 logprobs the reference stores, each with its row."""
    if "witness" in reference.provenance:
        return [(_WITNESS, reference.provenance["witness"])]
    if not oracle_paths.has_paths(reference):
        return []
    requests = oracle_paths.with_top_k(task.planned(reference))
    return list(zip(requests, reference.rows, strict=True)) if requests else []


def _median_drift(row: Row, steps: Sequence[Logprobs]) -> float:
    """Return the median over the steps of the drift between a stored row and new logprobs."""
    pairs = zip(oracle_paths.oracle_logprobs(row), steps, strict=False)
    return median(
        distance.drift(expected, distance.likeliest_token(actual), actual, "top-k")
        for expected, actual in pairs
    )
