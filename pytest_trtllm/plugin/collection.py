"""Giving each of our tests its spec and marks, then selecting and sorting them."""

from __future__ import annotations

from typing import Any

import pytest

from ..core.errors import ConfigError, TrtllmError
from ..formats.config import Row
from ..formats.text import naming
from ..report.redaction import redacted
from ..runner.cases import Case, told_apart
from ..runner.sharding import start_order
from ..store.bundled import bundled
from ..tasks import suites
from . import marks, options, selection
from .outcomes import Outcomes
from .state import PLANNED, Planned, State, as_usage_error


@as_usage_error()
def cases_of(config: pytest.Config, mark: pytest.Mark) -> list[Case]:
    suite = suites.canonical(*mark.args)
    return [case for case in State.of(config).cases if case.suite == suite]


def shorten_mistake(raised: pytest.ExceptionInfo[BaseException], report: Any) -> None:
    lines = [entry for entry in raised.traceback if entry.name == "<module>"]
    if isinstance(error := raised.value, TrtllmError) and lines:
        where = f"{lines[-1].path}, line {lines[-1].lineno + 1}"
        report.longrepr = redacted(f"{error.status.upper()}: {where}: {error}")


@as_usage_error()
def plan(config: pytest.Config, items: list[pytest.Item]) -> None:
    state = State.of(config)
    state.collected = list(items)
    for item in items:
        if "trtllm_test" in getattr(item, "fixturenames", ()):
            with naming(item.nodeid):
                item.stash[PLANNED] = _planned(state, item)
                marks.derive(item, item.stash[PLANNED])
    specified = {planned: planned.case for planned in state.ours(items) if planned.case}
    for planned, case in zip(specified, told_apart([*specified.values()]), strict=True):
        planned.case = case
    config.pluginmanager.register(Outcomes(state), "trtllm-outcomes")


def _planned(state: State, item: pytest.Item) -> Planned:
    marked = marks.written(item)
    if case := item.callspec.params.get("trtllm_case") if hasattr(item, "callspec") else None:
        if any(mark.name in ("llm", "parallel") for mark in item.own_markers):
            raise ConfigError("a suite's test runs the config's rows; remove llm and parallel")
        # A bundled test's node id depends on where we are installed.
        ours = item.path.parent == bundled("suites")
        return Planned(item.name if ours else item.nodeid, case, flagged=True)
    if takes_flags(state, marked.get("model")):
        return _with_flags(state, item.nodeid, marked)
    return Planned(item.nodeid, case_of(state, marked) if "model" in marked else None, marked)


def takes_flags(state: State, model: Any) -> bool:
    """The flags describe their model in every test that names it, or names none."""
    if not state.model or model is None:
        return bool(state.model)
    return case_of(state, {"model": model}).spec.model == state.flags[0]["model"]


def _with_flags(state: State, name: str, marked: dict[str, Any]) -> Planned:
    """A marker overrides a setting. Against the command line, neither may win."""
    fitting: dict[str, Planned] = {}
    for flags in state.flags:
        fields = {**flags, **marked}
        planned = Planned(name, case := case_of(state, fields), fields, flagged=True)
        for key in sorted(flags.keys() & marked.keys()):
            given = options.on_command_line(state.config, key)
            if given and case_of(state, {**fields, key: flags[key]}) != case:
                planned.conflict = (
                    f"its marker has {key}={marked[key]!r}, but {options.flag(key)} is "
                    f"{state.option(key)}; make them agree"
                )
        if not planned.conflict:
            fitting[case.spec.key] = planned
    if len(fitting) > 1:
        planned.conflict = "it takes its model from the flags, so give one dtype, tp and pp"
    return fitting.popitem()[1] if len(fitting) == 1 else planned


def case_of(state: State, marked: dict[str, Any]) -> Case:
    fields = {key: value for key, value in marked.items() if key != "backends"}
    backends = marked.get("backends", ())
    backends = [backends] if isinstance(backends, str) else backends
    return state.planner.case(Row("", state.root, fields, backends=backends))


@as_usage_error()
def arrange(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Other tests keep their places; ours fill the rest, with the tests of a spec together."""
    state = State.of(config)
    selection.select(state, items)
    places = [index for index, item in enumerate(items) if PLANNED in item.stash]
    groups: dict[str, dict[str, list[pytest.Item]]] = {}
    widths: dict[str, int] = {}
    for item in (items[index] for index in places):
        planned = item.stash[PLANNED]
        if planned.conflict:
            raise ConfigError(f"{planned.name}: {planned.conflict}, or leave the test out with -k")
        spec = planned.case and planned.case.spec
        groups.setdefault(planned.group, {}).setdefault(spec.key if spec else "", []).append(item)
        widths[planned.group] = spec.world_size if spec else 0
        if planned.case:
            state.session.expect(planned.case.spec, planned.case.task)
            if config.getoption("loadgroup", False):
                item.add_marker(pytest.mark.xdist_group(state.unit(planned)))
    starts = start_order(widths, state.durations, accepting=state.settings.accept)
    order = [item for group in starts for same in groups[group].values() for item in same]
    for index, item in zip(places, order, strict=True):
        items[index] = item
    if state.settings.accept:
        _note_layouts(state, state.ours(items))


def _note_layouts(state: State, selected: list[Planned]) -> None:
    """A row of the config counts even where a test path left it uncollected."""
    layouts, collected = state.checker.layouts, state.ours(state.collected)
    layouts.selected += [planned.case for planned in selected if planned.case]
    own = [planned.case for planned in collected if planned.case and not planned.case.suite]
    rows = state.cases if any(p.case and p.case.suite for p in collected) else []
    chosen = {(case.suite, case.name, case.spec.key) for case in layouts.selected}
    layouts.deselected += [c for c in (*rows, *own) if (c.suite, c.name, c.spec.key) not in chosen]
