"""Giving each of our tests its spec and marks, then selecting and sorting them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pytest

from ..core.errors import ConfigError, TrtllmError
from ..formats.config import ConfigRow
from ..formats.text import prefix_errors
from ..report.redaction import redacted
from ..runner.cases import Case, with_server_ids
from ..runner.sharding import start_order
from ..store.bundled import bundled
from ..tasks import suites
from . import marks, options, selection
from .fixtures import is_ours
from .outcomes import Outcomes
from .state import PLANNED, PlannedTest, State, as_usage_error


@as_usage_error()
def cases_of(config: pytest.Config, mark: pytest.Mark) -> list[Case]:
    """Return the config's tests for the suite that a `trtllm_suite` marker names."""
    suite = suites.canonical(*mark.args)
    return [case for case in State.of(config).cases if case.suite == suite]


def shorten_mistake(raised: pytest.ExceptionInfo[BaseException], report: Any) -> None:
    """Replace a collection report's traceback with one line, if the error is one of ours."""
    module_frames = [entry for entry in raised.traceback if entry.name == "<module>"]
    error = raised.value
    if isinstance(error, TrtllmError) and module_frames:
        where = f"{module_frames[-1].path}, line {module_frames[-1].lineno + 1}"
        report.longrepr = redacted(f"{error.status.upper()}: {where}: {error}")


@as_usage_error()
def plan(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Give each collected test that uses our fixtures its engine configuration and markers."""
    state = State.of(config)
    state.collected = list(items)
    for item in items:
        if is_ours(item):
            with prefix_errors(item.nodeid):
                item.stash[PLANNED] = _planned(state, item)
                marks.derive(item, item.stash[PLANNED])
    cases = {planned: planned.case for planned in state.ours(items) if planned.case}
    for planned, case in zip(cases, with_server_ids([*cases.values()]), strict=True):
        planned.case = case
    config.pluginmanager.register(Outcomes(state), "trtllm-outcomes")


def _planned(state: State, item: pytest.Item) -> PlannedTest:
    """Return what a test will run, from its config row, or else its markers and the flags."""
    marked = marks.marker_keys(item)
    case = item.callspec.params.get("trtllm_case") if hasattr(item, "callspec") else None
    if case:
        if any(mark.name in ("llm", "parallel") for mark in item.own_markers):
            raise ConfigError("a suite's test runs the config's rows; remove llm and parallel")
        # A bundled test's node id depends on where we are installed.
        is_bundled = item.path.parent == bundled("suites")
        return PlannedTest(item.name if is_bundled else item.nodeid, case, flagged=True)
    if takes_flags(state, marked.get("model")):
        return with_flags(state, item.nodeid, marked)
    return PlannedTest(item.nodeid, case_of(state, marked) if "model" in marked else None, marked)


def takes_flags(state: State, model: Any) -> bool:
    """Return whether --trtllm-model and its flags apply to a test that names `model`.

    They apply to every test that names their model, or names none.
    """
    if not state.model:
        return False
    if model is None:
        return True
    return case_of(state, {"model": model}).spec.model == state.flags[0]["model"]


def with_flags(
    state: State, name: str, marked: dict[str, Any], source: str = "its marker"
) -> PlannedTest:
    """Return what a test will run, with its marker's keys laid over those of the flags.

    A marker overrides a setting in pytest's config file. If it disagrees with the command line, or
    the flags give several configurations, the result has a `conflict`, which calls the keys'
    origin `source`.
    """
    compatible: dict[str, PlannedTest] = {}
    for flags in state.flags:
        fields = {**flags, **marked}
        case = case_of(state, fields)
        planned = PlannedTest(name, case, fields, flagged=True)
        for key in sorted(flags.keys() & marked.keys()):
            is_flag = options.on_command_line(state.config, key)
            if is_flag and case_of(state, {**fields, key: flags[key]}) != case:
                planned.conflict = (
                    f"{source} has {key}={marked[key]!r}, but {options.flag(key)} is "
                    f"{state.option(key)}; make them agree"
                )
        if not planned.conflict:
            compatible[case.spec.key] = planned
    if len(compatible) > 1:
        planned.conflict = "it takes its model from the flags, so give one dtype, tp and pp"
    return compatible.popitem()[1] if len(compatible) == 1 else planned


def case_of(state: State, marked: dict[str, Any]) -> Case:
    """Return the test, with its engine configuration, that a marker's keys describe."""
    fields = {key: value for key, value in marked.items() if key != "backends"}
    backends = marked.get("backends", ())
    backends = [backends] if isinstance(backends, str) else backends
    return state.planner.case(ConfigRow("", state.root, fields, backends=backends))


@as_usage_error()
def arrange(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Narrow our tests by lists, shard and name, and sort them in place in `items`.

    Other tests keep their positions. Ours fill the rest, with the tests of each engine together.
    """
    state = State.of(config)
    selection.select(state, items)
    positions = [index for index, item in enumerate(items) if PLANNED in item.stash]
    our_items = [items[index] for index in positions]
    for item in our_items:
        _schedule(state, item)
    ordered = _in_start_order(state, our_items, durations={})
    for position, item in enumerate(ordered):
        item.stash[PLANNED].position = position
    # Starting with the longest tests only shortens a parallel run. A serial run keeps one order,
    # so that what it records does not depend on the timing of earlier runs.
    if hasattr(config, "workerinput"):
        ordered = _in_start_order(state, our_items, state.durations)
    for index, item in zip(positions, ordered, strict=True):
        items[index] = item
    if state.settings.accept:
        _note_layouts(state, state.ours(items))


def _schedule(state: State, item: pytest.Item) -> None:
    """Add a selected test to the session's plan and to its xdist group.

    Raise ConfigError if its marker conflicts with the command line.
    """
    planned = item.stash[PLANNED]
    if planned.conflict:
        raise ConfigError(f"{planned.name}: {planned.conflict}, or leave the test out with -k")
    if planned.case:
        state.session.expect(planned.case.spec, planned.case.task)
        if state.config.getoption("loadgroup", False):
            item.add_marker(pytest.mark.xdist_group(state.unit(planned)))


def _in_start_order(
    state: State, items: list[pytest.Item], durations: Mapping[str, float]
) -> list[pytest.Item]:
    """Return our tests with those of each engine together, so that it loads only once.

    `durations` has the seconds that groups of tests took before, and puts the longest first.
    """
    by_group_and_spec: dict[str, dict[str, list[pytest.Item]]] = {}
    gpus_by_group: dict[str, int] = {}
    for item in items:
        planned = item.stash[PLANNED]
        spec = planned.case.spec if planned.case else None
        by_spec = by_group_and_spec.setdefault(planned.group, {})
        by_spec.setdefault(spec.key if spec else "", []).append(item)
        gpus_by_group[planned.group] = spec.world_size if spec else 0
    ordered = []
    for group in start_order(gpus_by_group, durations, accepting=state.settings.accept):
        for items_of_spec in by_group_and_spec[group].values():
            ordered += sorted(items_of_spec, key=_may_unload_engine)
    return ordered


def _may_unload_engine(item: pytest.Item) -> bool:
    """Return whether a test loads the oracle as it measures, and so should be its engine's last."""
    case = item.stash[PLANNED].case
    return bool(case and case.task and case.task.loads_oracle)


def _note_layouts(state: State, selected: list[PlannedTest]) -> None:
    """Tell the checker which tests were selected and which were left out, for accepting.

    It needs both to know which parallel layout may set a baseline. A row of the config counts as
    left out even where a test path kept it from being collected.
    """
    layouts = state.checker.layouts
    layouts.selected += [planned.case for planned in selected if planned.case]
    collected = [planned.case for planned in state.ours(state.collected) if planned.case]
    user_cases = [case for case in collected if not case.suite]
    suite_cases = state.cases if any(case.suite for case in collected) else []
    selected_ids = {(case.suite, case.name, case.spec.key) for case in layouts.selected}
    for case in (*suite_cases, *user_cases):
        if (case.suite, case.name, case.spec.key) not in selected_ids:
            layouts.deselected.append(case)
