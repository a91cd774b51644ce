"""The noise floors of an export's reference for an engine that rounds less than is declared.

An export's usual floor simulates its quantised activations and KV cache. An engine may leave
either in 16 bits, as Hopper does with NVFP4 activations. So the reference also has a *finer floor*
for each such omission. These are stored with its signatures, outside its checksum, so adding them
keeps its baselines valid.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from ...core.deployment import Deployment
from ...core.frozen import thaw
from ...core.generation import Logprobs, Request
from ...core.llm import Oracle
from ...gates.floors import omissions
from ...store.references import Reference
from ..task import Task
from . import oracle_paths, signatures

_KEY = "finer floors"
# The parts of a request's signatures that depend on how healthy runs round. Each is by dtype.
_OF_ROUNDING = ("noise", "rerouted")


@dataclass(frozen=True)
class _OracleWithout:
    """The oracle, with healthy runs in `dtypes` that leave out the `omitted` roundings."""

    oracle: Oracle
    omitted: Sequence[str]
    dtypes: Sequence[str]

    def force_decode(
        self, requests: Sequence[Request], paths: Sequence[Sequence[int]], dtype: str
    ) -> Mapping[str, Sequence[Sequence[Logprobs]]]:
        """Return the oracle's teacher-forced runs in `dtype`, without the omitted roundings."""
        return self.oracle.force_decode(requests, paths, dtype, self.omitted)

    def __getattr__(self, name: str) -> Any:
        """Return any other attribute of the oracle itself."""
        return getattr(self.oracle, name)


def _unrecorded_dtypes(reference: Reference) -> list[str]:
    """Return the dtypes that have a simulated floor along stored paths, and no finer floors."""
    if not reference.facts.get("simulated") or not oracle_paths.has_paths(reference):
        return []
    recorded = reference.signatures.get(_KEY, {})
    # Nothing is simulated in float32.
    return [dtype for dtype in reference.facts["variants"] if dtype not in ("float32", *recorded)]


def are_missing(task: Task, reference: Reference) -> bool:
    """Return whether recording again would add finer floors that this task can use."""
    return task.gate == "drift" and bool(_unrecorded_dtypes(reference))


def record(oracle: Oracle, task: Task, reference: Reference, deployment: Deployment) -> Reference:
    """Return the reference with the finer floors that it lacks, which the oracle computes."""
    stored = thaw(reference.signatures.get(_KEY, {}))
    for dtype in _unrecorded_dtypes(reference):
        stored[dtype] = []
        for omitted in omissions(deployment.run_time_roundings):
            finer_oracle = cast(Oracle, _OracleWithout(oracle, omitted, [dtype]))
            finer = _recorded_on(finer_oracle, task, reference, deployment, omitted)
            # Without quantisation's clipping, a model may overflow in float16.
            if dtype in finer.facts["variants"]:
                stored[dtype].append({"omitted": list(omitted), **_floor_of(finer, dtype)})
    return replace(reference, signatures={**reference.signatures, _KEY: stored})


def _recorded_on(
    oracle: Oracle, task: Task, reference: Reference, deployment: Deployment, omitted: Sequence[str]
) -> Reference:
    """Return the reference as an oracle that leaves out these roundings would have recorded it.

    The paths and the probes' signatures are float32's, and so are kept.
    """
    recording = oracle_paths.with_new_floors(oracle, task.planned(reference), reference.rows)
    is_simulated = len(omitted) < len(deployment.run_time_roundings)
    finer = replace(
        reference,
        rows=recording.rows,
        facts={**reference.facts, **recording.facts, "simulated": is_simulated},
        signatures={**reference.signatures, "dtypes": []},
    )
    if signatures.are_missing(task, finer, deployment.shape):
        return signatures.record(oracle, task, finer, deployment.shape)
    return finer


def _floor_of(reference: Reference, dtype: str) -> dict[str, Any]:
    """Return all that a reference stores about healthy runs in a dtype, as a finer floor."""
    rows = [{"floors": row["floors"][dtype]} for row in reference.rows]
    for row, signed in zip(rows, reference.signatures.get("rows", ()), strict=False):
        row.update({part: signed[part][dtype] for part in _OF_ROUNDING if dtype in signed[part]})
    dropped = reference.signatures.get("dropped", {}).get(dtype, [])
    return dict(thaw({"dropped": dropped, "rows": rows}))


def variants_of(reference: Reference, dtype: str) -> dict[tuple[str, ...], Reference]:
    """Return the reference with each of its finer floors in place of the dtype's usual one.

    The keys are the roundings that each floor leaves out. It is empty if none are recorded.
    """
    floors = reference.signatures.get(_KEY, {}).get(dtype, ())
    return {tuple(floor["omitted"]): _with_floor(reference, floor, dtype) for floor in floors}


def _with_floor(reference: Reference, floor: Mapping[str, Any], dtype: str) -> Reference:
    """Return the reference with a stored finer floor as all that it knows of healthy runs."""
    rows = [
        {**row, "floors": {dtype: finer["floors"]}}
        for row, finer in zip(reference.rows, floor["rows"], strict=True)
    ]
    signed = dict(reference.signatures)
    if "rows" in signed:
        signed["rows"] = [
            {**row, **{part: {dtype: finer[part]} for part in _OF_ROUNDING if part in finer}}
            for row, finer in zip(signed["rows"], floor["rows"], strict=True)
        ]
    if dtype in signed.get("dropped", {}):
        signed["dropped"] = {dtype: floor["dropped"]}
    return replace(reference, rows=rows, signatures=signed)
