"""Giving each of our tests its spec and marks, then selecting and sorting them."""

from __future__ import annotations

from typing import Any

import pytest

from ..core import validation as check
from ..core.errors import ConfigError
from ..formats.config import Row
from ..formats.specs import field_name
from ..formats.text import naming
from ..runner.cases import Case
from ..runner.order import start_order
from ..store import durations
from ..store.bundled import bundled
from ..tasks import suites
from . import marks, selection
from .outcomes import Outcomes
from .state import PLANNED, Planned, State, as_usage_error


def cases_of(config: pytest.Config, mark: pytest.Mark) -> list[Case]:
    with as_usage_error():
        suite = suites.canonical(*mark.args)
        return [case for case in State.of(config).cases if case.suite == suite]


def plan(config: pytest.Config, items: list[pytest.Item]) -> None:
    state = State.of(config)
    state.collected = list(items)
    for item in items:
        if "trtllm_test" in getattr(item, "fixturenames", ()):
            with as_usage_error():
                planned = item.stash[PLANNED] = _planned(state, item)
            if planned.case:
                marks.add(item, planned.case)
    config.pluginmanager.register(Outcomes(state), "trtllm-outcomes")


def _suite_case(item: pytest.Item) -> Case | None:
    return item.callspec.params.get("trtllm_case") if hasattr(item, "callspec") else None


def _planned(state: State, item: pytest.Item) -> Planned:
    if case := _suite_case(item):
        # A bundled test's node id depends on where we are installed.
        ours = item.path.parent == bundled("suites")
        return Planned(item.name if ours else item.nodeid, case, {})
    with naming(item.nodeid):
        marked = _marked(item)
        if "model" not in marked and state.model:
            if len(state.rows) > 1:
                raise ConfigError("it takes its model from the flags, so give one dtype, tp and pp")
            given = {key: value for key, value in state.rows[0].fields.items() if value is not None}
            model = state.planner.case(state.rows[0]).spec
            marked = {**given, "model": model.model, "checkpoint": model.checkpoint, **marked}
    case = case_of(state, item, marked) if "model" in marked else None
    return Planned(item.nodeid, case, marked)


def case_of(state: State, item: pytest.Item, marked: dict[str, Any]) -> Case:
    fields = {key: value for key, value in marked.items() if key != "backends"}
    backends = marked.get("backends", ())
    backends = [backends] if isinstance(backends, str) else backends
    return state.planner.case(Row(item.nodeid, state.root, fields, backends=backends))


def _marked(item: pytest.Item) -> dict[str, Any]:
    """The fields of the test's markers; a closer marker overrides a wider one."""
    found: dict[str, Any] = {}
    for mark in reversed(list(item.iter_markers())):
        if mark.name == "llm":
            if len(mark.args) > 1:
                raise ConfigError("the llm marker takes the model, and then only keywords")
            found |= dict(zip(["model"], mark.args, strict=False))
            found |= {field_name(key): value for key, value in mark.kwargs.items()}
        elif mark.name == "parallel":
            if mark.args:
                raise ConfigError("the parallel marker takes only keywords: parallel(tp=2)")
            check.known_keys(mark.kwargs, ("tp", "pp", "ep"), "keyword of parallel")
            found |= mark.kwargs
    return found


def arrange(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Other tests keep their places; ours fill the rest, with the tests of a spec together."""
    state = State.of(config)
    with as_usage_error():
        selection.select(state, items)
    places = [index for index, item in enumerate(items) if PLANNED in item.stash]
    groups: dict[str, dict[str, list[pytest.Item]]] = {}
    widths: dict[str, int] = {}
    for item in (items[index] for index in places):
        planned = item.stash[PLANNED]
        spec = planned.case and planned.case.spec
        groups.setdefault(planned.group, {}).setdefault(spec.key if spec else "", []).append(item)
        widths[planned.group] = spec.world_size if spec else 0
        if planned.case:
            state.session.expect(planned.case.spec, planned.case.task)
            if config.getoption("loadgroup", False):
                item.add_marker(pytest.mark.xdist_group(planned.group))
    known = state.from_controller.get("durations", {})
    if not hasattr(config, "workerinput"):
        known = durations.read(state.settings.cache)
    order = [i for g in start_order(widths, known) for same in groups[g].values() for i in same]
    for index, item in zip(places, order, strict=True):
        items[index] = item
