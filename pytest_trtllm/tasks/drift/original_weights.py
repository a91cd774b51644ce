"""The original model's logprobs along the paths of a quantised export's own reference.

They show when an engine runs the original in place of the export. They are stored with the
reference's signatures, outside its checksum, so adding them keeps its baselines valid. They
are in the order of the reference's own top tokens and contain no token id, as ids can spell out a
logged prompt that the model repeats.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...core.deployment import Deployment
from ...core.generation import Logprobs
from ...core.llm import Oracle
from ...core.sampling import OutputConfig
from ...store.references import Reference
from ..task import Task
from . import oracle_paths

_KEY = "original"
# So many of the original's top logprobs nearly always include the export's five likeliest tokens.
_LOGPROBS = 20


def is_quantised_export(deployment: Deployment) -> bool:
    """Return whether the engine runs a quantised export, or quantises the model at load.

    That is not so where only the KV cache is quantised, or the model itself is quantised.
    """
    has_own_files = deployment.weights_dir != deployment.model_dir
    return bool(deployment.rounding or (deployment.weights.stored.recipes and has_own_files))


def are_recorded(reference: Reference) -> bool:
    """Return whether the reference contains the original model's logprobs."""
    return _KEY in reference.signatures


def are_missing(task: Task, reference: Reference, deployment: Deployment) -> bool:
    """Return whether this is an export's own drift reference, without the original's logprobs."""
    is_of_export = "covers" in reference.facts and is_quantised_export(deployment)
    is_of_drift = task.gate == "drift" and oracle_paths.has_paths(reference)
    return is_of_export and is_of_drift and not are_recorded(reference)


def record(original: Oracle, task: Task, reference: Reference) -> Reference:
    """Return the reference with the logprobs of `original`, teacher-forced along its paths."""
    output = OutputConfig(logprobs=_LOGPROBS)
    requests = [replace(request, output=output) for request in task.planned(reference)]
    paths = [[ids[0] for ids in row["ids"]] for row in reference.rows]
    # In float32 all the variants of a run agree, so any of them will do.
    run, *_ = original.force_decode(requests, paths, "float32").values()
    stored = [
        [
            [oracle_paths.pack_logprob(step[token]) if token in step else None for token in ids]
            for ids, step in zip(row["ids"], steps, strict=True)
        ]
        for row, steps in zip(reference.rows, run, strict=True)
    ]
    return replace(reference, signatures={**reference.signatures, _KEY: stored})


def logprobs(reference: Reference) -> list[list[Logprobs]] | None:
    """Return the original model's logprobs of the export's top tokens, by request and step.

    Return None if the reference does not have them.
    """
    if not are_recorded(reference):
        return None
    return [
        [_unpacked_step(ids, values) for ids, values in zip(row["ids"], steps, strict=True)]
        for row, steps in zip(reference.rows, reference.signatures[_KEY], strict=True)
    ]


def _unpacked_step(ids: Sequence[int], values: Sequence[int | None]) -> Logprobs:
    """Return one step's stored logprobs by token id, without those that were stored as None."""
    return {
        token: oracle_paths.unpack_logprob(value)
        for token, value in zip(ids, values, strict=True)
        if value is not None
    }
