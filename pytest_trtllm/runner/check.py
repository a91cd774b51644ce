"""The record of one check that is ready to be measured."""

from __future__ import annotations

from dataclasses import dataclass

from ..pool.handles import PooledLLM
from ..store.references import Key, Reference
from ..tasks.task import Task


@dataclass(frozen=True)
class Check:
    """A loaded engine, a task that is fitted to it, and the reference to compare the two by.

    For a task that needs no reference, `key` is None and `reference` is empty.
    """

    llm: PooledLLM
    task: Task
    key: Key | None
    reference: Reference
