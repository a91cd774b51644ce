"""Adding noise floors to a reference, which at first has only those of the dtypes in use."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ...core.frozen import thaw
from ...core.llm import Oracle
from ...core.precision import DTYPES
from ...store.references import Reference
from ..task import Task
from . import oracle_paths


def missing_dtypes(reference: Reference, dtypes: Iterable[str]) -> list[str]:
    """Return those of the dtypes for which no noise floor has been attempted in the reference.

    A reference that does not list its attempts has tried all dtypes, or has no use for floors.
    """
    attempted = reference.provenance.get("floors", DTYPES)
    return [dtype for dtype in DTYPES if dtype in dtypes and dtype not in attempted]


def with_added_floors(oracle: Oracle, task: Task, reference: Reference) -> Reference:
    """Return the reference with noise floors added for the oracle's dtypes.

    Nothing that it already has changes, so its baselines stay valid.
    """
    if oracle_paths.has_paths(reference):
        recording = oracle_paths.with_new_floors(oracle, task.planned(reference), reference.rows)
    else:
        recording = task.record_floors(oracle, reference)
    rows = [_merged(old, new) for old, new in zip(reference.rows, recording.rows, strict=True)]
    facts = _merged(reference.facts, recording.facts)
    provenance = {**reference.provenance, "earlier checksums": reference.checksums}
    return replace(reference, rows=thaw(rows), facts=thaw(facts), provenance=provenance)


def _merged(old: Any, new: Any) -> Any:
    """Merge nested mappings, adding the keys that only `new` has and keeping `old`'s values."""
    if not isinstance(old, Mapping) or not isinstance(new, Mapping):
        return old
    return {**new, **{key: _merged(value, new.get(key)) for key, value in old.items()}}
