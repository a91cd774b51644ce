"""Narrowing the tests that -m and -k left: by a list, then to a shard, then by name."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Sequence

import pytest

from ..core.capabilities import DEFAULT_BACKEND
from ..core.errors import ConfigError
from ..core.validation import nearest
from ..report.files import read_durations
from ..runner import sharding as jobs
from ..runner.servers import ServerDeclarations
from . import options
from .lists import WAIVER, listed
from .state import PLANNED, Planned, State

_SERVERS = pytest.StashKey[ServerDeclarations]()


class _EmptyShard(pytest.Item):
    """A skip, since a run of no tests exits with 5 and, under xdist, reports no plan."""

    def runtest(self) -> None:
        pytest.skip(self.name)


def check_flags_are_used(config: pytest.Config, items: Sequence[pytest.Item]) -> None:
    """Against all that was collected, as -m, -k and a job's share leave tests out on purpose."""
    state = State.of(config)
    ours = state.ours(items)
    suites, url = [p.case for p in ours if p.case and p.case.suite], state.option("url")
    if url and len({case.spec.model for case in suites if case.spec.url == url}) > 1:
        raise pytest.UsageError("--trtllm-url is one server, but the config has several models")
    served = any(not p.case or p.case.spec.url == url for p in ours)
    no_suite = "test paths leave out the suites, so drop them, or use `pytest-trtllm run`"
    needs = {
        ("config", "suites", "prompts"): (bool(suites), no_suite),
        ("model",): (any(p.flagged for p in ours), f"none runs that model, and {no_suite}"),
        ("url",): (served, "a test or row with its own url or server keeps it"),
        ("only", "shard", "test_list"): (bool(ours), "check the paths, or give --trtllm-config"),
    }
    for names, (used, advice) in needs.items():
        for name in names:
            if not used and options.on_command_line(config, name):
                raise pytest.UsageError(f"no collected test uses {options.flag(name)}; {advice}")
    if options.on_command_line(config, "model"):
        if not suites:
            state.notes.append("The suites did not run, as test paths were given.")
        if others := sum(not planned.flagged for planned in ours):
            state.notes.append(f"{others} tests name another model, so the flags do not apply.")


def select(state: State, items: list[pytest.Item]) -> None:
    kept = listed(state, items)
    state.planned = [planned.name for planned in state.ours(kept)]
    shard, only = state.option("shard"), state.option("only")
    # Before sharding, or else each shard would sign off its own configuration of the same server.
    _declare_servers(state, _named(state, kept, only, "the selection") if only else kept)
    # The shard comes first, so that a failure's rerun command finds its test in it again.
    if shard:
        kept = _shard(state, kept, shard)
    if only:
        kept = _named(state, kept, only, f"shard {shard}" if shard else "the selection")
    if len(kept) < len(items):
        staying = set(kept)
        state.config.hook.pytest_deselected(items=[item for item in items if item not in staying])
    if shard and state.planned and not kept:
        name = f"shard {shard} is empty, so nothing was tested here"
        nodeid = name.replace("/", " of ")
        kept = [_EmptyShard.from_parent(items[0].session, name=name, nodeid=nodeid)]
        kept[0].stash[PLANNED] = Planned("")
    items[:] = kept


def declared_servers(config: pytest.Config) -> ServerDeclarations:
    """Return what the run's tests have declared of their servers so far."""
    return config.stash.setdefault(_SERVERS, ServerDeclarations())


def _declare_servers(state: State, items: Iterable[pytest.Item]) -> None:
    for item in items:
        planned = item.stash.get(PLANNED, None)
        # A test that only calls llm_factory declares its engines as it runs.
        if planned and planned.case and "llm" in getattr(item, "fixturenames", ()):
            declared_servers(state.config).add(planned.case.spec, planned.name)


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


def work_of(state: State, items: Iterable[pytest.Item], auto: Callable[[], str]) -> list[jobs.Work]:
    """`auto` gives the backend that "auto" stands for."""
    return [_work(state, item, auto) for item in items if PLANNED in item.stash]


def _work(state: State, item: pytest.Item, auto: Callable[[], str]) -> jobs.Work:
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
    return jobs.Work(
        name=planned.name,
        group=state.unit(planned),
        backend=backend,
        gpus=gpus,
        runs=runs,
        compares=runs and checks and not waiver and "xfail" not in marks,
    )


def _named(state: State, items: Sequence[pytest.Item], only: str, where: str) -> list[pytest.Item]:
    ours = {item: item.stash[PLANNED] for item in items if PLANNED in item.stash}
    names = {item: {p.name, p.group, state.unit(p)} for item, p in ours.items()}
    known = set[str]().union(*names.values())
    wanted = _names(only, known)
    for name in wanted:
        if name not in known:
            near = nearest(name, known)
            hint = f"Did you mean {near!r}?" if near else "--collect-only lists the tests."
            raise ConfigError(f"--trtllm-only: {name!r} is no test or group of {where}. {hint}")
    return [item for item in ours if wanted.keys() & names[item]]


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
