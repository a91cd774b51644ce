"""What each of our tests needs and promises, for dividing them among jobs."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import pytest

from ..core.capabilities import DEFAULT_BACKEND
from ..runner.jobs import Work
from .state import PLANNED, State
from .waivers import WAIVER


def work_of(state: State, items: Iterable[pytest.Item], auto: Callable[[], str]) -> list[Work]:
    """`auto` gives the backend that "auto" stands for."""
    return [_work(state, item, auto) for item in items if PLANNED in item.stash]


def _work(state: State, item: pytest.Item, auto: Callable[[], str]) -> Work:
    planned = item.stash[PLANNED]
    if case := planned.case:
        backend = case.spec.backend
        gpus = 0 if case.spec.url or case.spec.device == "cpu" else case.spec.world_size
    else:
        backend = state.planner.backend or DEFAULT_BACKEND
        gpus = planned.marked.get("tp", 1) * planned.marked.get("pp", 1)
    backend = auto() if backend == "auto" else backend
    waiver = item.stash.get(WAIVER, None)
    if waiver and waiver.platform and not state.option("platform"):
        # It depends on this machine's GPUs, and every machine must divide alike.
        waiver = None
    marks = {mark.name for mark in item.iter_markers()}
    elsewhere = case and case.backends and backend not in case.backends
    runs = not (elsewhere or "skip" in marks or (waiver and waiver.marker == "SKIP"))
    checks = "llm_reference" in getattr(item, "fixturenames", ())
    return Work(
        name=planned.name,
        group=state.unit(planned),
        backend=backend,
        gpus=gpus,
        runs=runs,
        compares=runs and checks and not waiver and "xfail" not in marks,
    )
