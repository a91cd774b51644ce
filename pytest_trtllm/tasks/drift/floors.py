"""A reference has the floors of the dtypes that were asked for, and gains others later."""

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


def lacking(reference: Reference, dtypes: Iterable[str]) -> list[str]:
    """One that does not list its floors has tried all, or has no use for any."""
    tried = reference.provenance.get("floors", DTYPES)
    return [dtype for dtype in DTYPES if dtype in dtypes and dtype not in tried]


def added(oracle: Oracle, task: Task, reference: Reference) -> Reference:
    """With those of the oracle's dtypes. Nothing that it has changes, so its baselines hold."""
    if oracle_paths.has_paths(reference):
        new = oracle_paths.floors_of(oracle, task.planned(reference), reference.rows)
    else:
        new = task.record_floors(oracle, reference)
    rows = [_merged(*pair) for pair in zip(reference.rows, new.rows, strict=True)]
    made = {**reference.provenance, "earlier checksums": reference.checksums}
    facts = _merged(reference.facts, new.facts)
    return replace(reference, rows=thaw(rows), facts=thaw(facts), provenance=made)


def _merged(old: Any, new: Any) -> Any:
    if not isinstance(old, Mapping) or not isinstance(new, Mapping):
        return old
    return {**new, **{key: _merged(value, new.get(key)) for key, value in old.items()}}
