"""Narrowing the tests that -m and -k left: by a list, then to a shard, then by name."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Sequence

import pytest

from ..core.capabilities import DEFAULT_BACKEND
from ..core.errors import ConfigError
from ..core.validation import nearest
from ..report.files import read_durations
from ..runner import sharding
from ..runner.servers import ServerDeclarations
from . import options
from .fixtures import calls_llm
from .lists import WAIVER, apply_lists
from .state import PLANNED, PlannedTest, State

_SERVERS = pytest.StashKey[ServerDeclarations]()


class _EmptyShard(pytest.Item):
    """A test that only skips, which stands in for the tests of a shard that has none.

    A run of no tests would exit with status 5 and, under xdist, report no plan.
    """

    def runtest(self) -> None:
        """Skip, with the item's name as the reason."""
        pytest.skip(self.name)


def check_flags_are_used(config: pytest.Config, items: Sequence[pytest.Item]) -> None:
    """Raise UsageError if a flag on the command line applies to none of the collected tests.

    `items` must be all that were collected, as -m, -k and sharding leave tests out on purpose.
    """
    state = State.of(config)
    tests = state.ours(items)
    suite_cases = [test.case for test in tests if test.case and test.case.suite]
    url = state.option("url")
    if url and len({case.spec.model for case in suite_cases if case.spec.url == url}) > 1:
        raise pytest.UsageError("--trtllm-url is one server, but the config has several models")

    def refuse(names: Sequence[str], advice: str) -> None:
        """Raise UsageError with `advice` if any of the named flags is on the command line."""
        for name in names:
            if options.on_command_line(config, name):
                raise pytest.UsageError(f"no collected test uses {options.flag(name)}; {advice}")

    no_suite = "test paths leave out the suites, so drop them, or use `pytest-trtllm run`"
    if not suite_cases:
        refuse(["config", "suites", "prompts"], no_suite)
    if not any(test.flagged for test in tests):
        refuse(["model"], f"none runs that model, and {no_suite}")
    if not any(not test.case or test.case.spec.url == url for test in tests):
        refuse(["url"], "a test or row with its own url or server keeps it")
    specs = [spec for test in tests if test.case for spec in test.case.specs]
    against = state.option("against")
    if not any(spec.url == against for case in suite_cases for spec in case.specs[1:]):
        refuse(["against"], "add --trtllm-model, or a parity suite without `against` to the config")
    if all(test.case for test in tests) and specs and all(spec.launcher for spec in specs):
        refuse(["launcher"], "a test or row with its own launcher keeps it")
    if not tests:
        refuse(["only", "shard", "test_list"], "check the paths, or give --trtllm-config")
    if options.on_command_line(config, "model"):
        if not suite_cases:
            state.notes.append("The suites did not run, as test paths were given.")
        if others := sum(not test.flagged for test in tests):
            state.notes.append(f"{others} tests name another model, so the flags do not apply.")


def select(state: State, items: list[pytest.Item]) -> None:
    """Narrow `items` in place by the test list, then to the shard, then by --trtllm-only."""
    kept = apply_lists(state, items)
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
        name = f"shard {shard} is empty, so nothing was tested here; the others have all the tests"
        nodeid = "empty-shard"
        kept = [_EmptyShard.from_parent(items[0].session, name=name, nodeid=nodeid)]
        kept[0].stash[PLANNED] = PlannedTest("")
    items[:] = kept


def declared_servers(config: pytest.Config) -> ServerDeclarations:
    """Return what the run's tests have declared of their servers so far."""
    return config.stash.setdefault(_SERVERS, ServerDeclarations())


def _declare_servers(state: State, items: Iterable[pytest.Item]) -> None:
    """Note what each test says of its server, and raise ConfigError if two tests disagree."""
    for item in items:
        planned = item.stash.get(PLANNED, None)
        # A test that only calls llm_factory declares its engines as it runs.
        if planned and planned.case and "llm" in getattr(item, "fixturenames", ()):
            for spec in planned.case.specs:
                declared_servers(state.config).add(spec, planned.name)


def _shard(state: State, items: Sequence[pytest.Item], shard: str) -> list[pytest.Item]:
    """Return the tests of the shard written as "I/N". Tests that are not ours go to the first."""
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ConfigError(f"--trtllm-shard is {shard!r}; give I/N with I from 1 to N, as in 1/4")
    wanted, count = int(match[1]), int(match[2])
    work = work_of(state, items, lambda: state.session.pool.backend("auto"))
    shards = sharding.shards(work, read_durations(state.option("durations")), count)
    shard_of = {test.name: number for number, job in enumerate(shards, 1) for test in job.tests}
    kept = []
    for item in items:
        number = shard_of[item.stash[PLANNED].name] if PLANNED in item.stash else 1
        if number == wanted:
            kept.append(item)
    return kept


def work_of(
    state: State, items: Iterable[pytest.Item], auto: Callable[[], str]
) -> list[sharding.ScheduledTest]:
    """Return what scheduling needs to know of each of our tests among `items`.

    `auto` returns the backend that "auto" stands for.
    """
    return [_work(state, item, auto) for item in items if PLANNED in item.stash]


def _work(state: State, item: pytest.Item, auto: Callable[[], str]) -> sharding.ScheduledTest:
    """Return a test's backend and GPU count, and whether it will run and give a verdict."""
    planned = item.stash[PLANNED]
    if case := planned.case:
        backend = case.spec.backend
        # The engines of one test can take turns on the same GPUs.
        on_gpus = [spec for spec in case.specs if not spec.url and spec.device != "cpu"]
        gpus = max((spec.world_size for spec in on_gpus), default=0)
    else:
        backend = state.planner.backend or DEFAULT_BACKEND
        gpus = planned.marked.get("tp", 1) * planned.marked.get("pp", 1)
    backend = auto() if backend == "auto" else backend
    waiver = item.stash.get(WAIVER, None)
    if waiver and waiver.platform and not state.option("platform"):
        # It depends on this machine's GPUs, and every machine must divide alike.
        waiver = None
    marks = {mark.name for mark in item.iter_markers()}
    needs_other_backend = case and case.backends and backend not in case.backends
    is_waived_skip = waiver and waiver.marker == "SKIP"
    runs = not (needs_other_backend or "skip" in marks or is_waived_skip)
    makes_checks = "llm_reference" in getattr(item, "fixturenames", ()) or calls_llm(item)
    return sharding.ScheduledTest(
        name=planned.name,
        group=state.unit(planned),
        backend=backend,
        gpus=gpus,
        runs=runs,
        compares=runs and makes_checks and not waiver and "xfail" not in marks,
    )


def _named(state: State, items: Sequence[pytest.Item], only: str, where: str) -> list[pytest.Item]:
    """Return the tests that the comma-separated `only` names, singly or by their group.

    An unknown name is a ConfigError, whose message calls the `items` by the words in `where`.
    """
    tests = {item: item.stash[PLANNED] for item in items if PLANNED in item.stash}
    names = {item: {test.name, test.group, state.unit(test)} for item, test in tests.items()}
    known = set[str]().union(*names.values())
    wanted = _split_names(only, known)
    for name in wanted:
        if name not in known:
            suggestion = nearest(name, known)
            hint = "--collect-only lists the tests."
            if suggestion:
                hint = f"Did you mean {suggestion!r}?"
            raise ConfigError(f"--trtllm-only: {name!r} is no test or group of {where}. {hint}")
    wanted_set = set(wanted)
    return [item for item in tests if names[item] & wanted_set]


def _split_names(text: str, known: Collection[str]) -> list[str]:
    """Split a list of names at its commas, except at those inside one of the `known` names."""
    parts = text.split(",")
    most_parts = 1 + max((name.count(",") for name in known), default=0)
    names = []
    while parts:
        sizes = range(min(most_parts, len(parts)), 0, -1)
        size = next((size for size in sizes if ",".join(parts[:size]).strip() in known), 1)
        names.append(",".join(parts[:size]).strip())
        del parts[:size]
    return names
