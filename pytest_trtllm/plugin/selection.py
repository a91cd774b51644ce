"""Narrowing the tests that -m and -k left: by a list, then to a shard, then by name."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Sequence

import pytest

from ..core.errors import ConfigError
from ..report.files import read_durations
from ..runner import jobs
from .lists import listed
from .state import PLANNED, Planned, State
from .work import work_of


class _EmptyShard(pytest.Item):
    """A skip, since a run of no tests exits with 5 and, under xdist, reports no plan."""

    def runtest(self) -> None:
        pytest.skip(self.name)


def select(state: State, items: list[pytest.Item]) -> None:
    kept = listed(state, items)
    state.planned = [item.stash[PLANNED].name for item in kept if PLANNED in item.stash]
    shard, only = state.option("shard"), state.option("only")
    # The shard comes first, so that a failure's rerun command finds its test in it again.
    if shard:
        kept = _shard(state, kept, shard)
    if only:
        kept = _named(kept, only, f"shard {shard}" if shard else "the selection")
    if len(kept) < len(items):
        staying = set(kept)
        state.config.hook.pytest_deselected(items=[item for item in items if item not in staying])
    if shard and state.planned and not kept:
        name = f"shard {shard} is empty, so nothing was tested here"
        kept = [
            _EmptyShard.from_parent(items[0].session, name=name, nodeid=name.replace("/", " of "))
        ]
        kept[0].stash[PLANNED] = Planned("", None, {})
    items[:] = kept


def _shard(state: State, items: Sequence[pytest.Item], shard: str) -> list[pytest.Item]:
    """Tests that are not ours go to the first shard."""
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", shard)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise ConfigError(f"--trtllm-shard is {shard!r}; give I/N with I from 1 to N, as in 1/4")
    work = work_of(state, items, lambda: state.session.pool.backend("auto"))
    divided = jobs.shards(work, read_durations(state.option("durations")), int(found[2]))
    homes = {test.name: number for number, job in enumerate(divided, 1) for test in job.tests}
    return [
        item
        for item in items
        if (homes[item.stash[PLANNED].name] if PLANNED in item.stash else 1) == int(found[1])
    ]


def _named(items: Sequence[pytest.Item], only: str, where: str) -> list[pytest.Item]:
    ours = {item: item.stash[PLANNED] for item in items if PLANNED in item.stash}
    known = {name for planned in ours.values() for name in (planned.name, planned.group)}
    wanted = _names(only, known)
    for name in wanted:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else "--collect-only lists the tests."
            raise ConfigError(f"--trtllm-only: {name!r} is no test or group of {where}. {hint}")
    return [item for item, planned in ours.items() if wanted.keys() & {planned.name, planned.group}]


def _names(text: str, known: Collection[str]) -> dict[str, None]:
    """Split at commas, except at those that belong to a test's own name."""
    parts, names = text.split(","), dict[str, None]()
    longest = 1 + max((name.count(",") for name in known), default=0)
    while parts:
        sizes = range(min(longest, len(parts)), 0, -1)
        size = next((n for n in sizes if ",".join(parts[:n]).strip() in known), 1)
        names[",".join(parts[:size]).strip()] = None
        del parts[:size]
    return names
