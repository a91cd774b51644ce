"""Narrowing the tests that -m and -k left."""

from __future__ import annotations

import pytest

from ..core.errors import ConfigError
from .state import PLANNED, State


def select(state: State, items: list[pytest.Item]) -> None:
    state.planned = [item.stash[PLANNED].name for item in items if PLANNED in item.stash]
    only = state.option("only")
    if not only:
        return
    wanted = {only, *only.split(",")}
    kept: list[pytest.Item] = []
    dropped: list[pytest.Item] = []
    for item in items:
        planned = item.stash.get(PLANNED, None)
        (kept if planned and {planned.name, planned.group} & wanted else dropped).append(item)
    if not kept:
        raise ConfigError(f"--trtllm-only {only!r} names no selected test or group")
    state.config.hook.pytest_deselected(items=dropped)
    items[:] = kept
