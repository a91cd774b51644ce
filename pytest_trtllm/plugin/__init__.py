"""The pytest plugin. In a project that does not use it, only this file and two others load.

The commands import it before they start pytest: PYTEST_DONT_REWRITE.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Generator
from pathlib import Path
from types import FunctionType
from typing import Any

import pytest

from . import options

pytest_plugins = ["pytest_trtllm.plugin.fixtures"]
_PREPARED = pytest.StashKey[bool]()
_INSTALLED_SUITES = Path(__file__).resolve().parent.parent / "suites"
MARKERS = (
    "accuracy: checks whether a model still says the right things",
    "llm(model, **fields): the model and configuration that the `llm` fixture loads",
    "parallel(tp=1, pp=1, ep=1): the tensor, pipeline and expert parallel sizes",
    "trtllm_suite(name): runs once for each row of the config that names this suite",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)


@pytest.hookimpl(tryfirst=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """Settings alone do not count beside test paths, which may hold no test of ours."""
    asked = (
        _selects_accuracy(config)
        or config.getoption("trtllm_bundled")
        or options.on_command_line(config, *options.OPTIONS)
        or (config.args_source != pytest.Config.ArgsSource.ARGS and _options_apply(config))
    )
    if not asked or os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
        return None
    from .distribution import auto_workers

    return auto_workers()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # An xdist worker can be told only by this for now. Runs that inherit it prepare later.
    if "PYTEST_XDIST_WORKER" not in os.environ:
        _prepare(early_config, early_config.known_args_namespace)


def _prepare(config: pytest.Config, given: argparse.Namespace) -> None:
    flagged = any(getattr(given, f"trtllm_{name}") is not None for name in options.OPTIONS)
    if _PREPARED not in config.stash and (flagged or options.value(config, "report", given)):
        from .early import prepare

        config.stash[_PREPARED] = True
        prepare(config, given)


def pytest_configure(config: pytest.Config) -> None:
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if config.getoption("help"):
        return
    options.check_spelling(config)
    selected = re.findall(r"\w+", config.getoption("markexpr", "") or "")
    if selected:
        from .marks import register_known

        register_known(config, selected)
    if not hasattr(config, "workerinput"):
        _prepare(config, config.option)
        config.pluginmanager.register(_Listener(config))
    # The xdist controller sees no tests, so it can only go by what was asked for.
    if _options_apply(config) or _selects_accuracy(config):
        from .startup import configure

        configure(config)


def _selects_accuracy(config: pytest.Config) -> bool:
    """Return whether `-m` asks for accuracy tests, and does not merely mention them."""
    expression = config.getoption("markexpr", "") or ""
    if "accuracy" not in expression:
        return False
    from .asking import asks_for_accuracy

    return asks_for_accuracy(expression)


def _options_apply(config: pytest.Config) -> bool:
    """Return whether one of our flags is given, or a setting in a run that may use it."""
    if not options.any_given(config):
        return False
    expression = config.getoption("markexpr", "") or ""
    flagged = config.getoption("trtllm_bundled") or options.on_command_line(
        config, *options.OPTIONS
    )
    if flagged or "accuracy" not in expression:
        return True
    from .asking import excludes_accuracy

    return not excludes_accuracy(expression)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    """Keep `sys.path` as it was while one of the suites of an installed package is imported.

    pytest would put site-packages first, ahead of an engine that is on PYTHONPATH.
    """
    if not collector.path.is_relative_to(_INSTALLED_SUITES):
        return (yield)
    search_path = sys.path[:]
    try:
        return (yield)
    finally:
        sys.path[:] = search_path


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, obj: object) -> list[Any] | None:
    """A suite that the config does not name has no tests, not one skipped test."""
    marks = obj.__dict__.get("pytestmark", ()) if isinstance(obj, FunctionType) else ()
    for mark in marks:
        if mark.name == "trtllm_suite":
            from .collection import cases_of

            return None if cases_of(collector.config, mark) else []
    return None


def pytest_exception_interact(call: pytest.CallInfo[Any], report: Any) -> None:
    """A mistake that we find while a test module is imported needs its line, not a traceback."""
    if call.when == "collect" and call.excinfo and "trtllm" in call.excinfo.type.__module__:
        from .collection import shorten_mistake

        shorten_mistake(call.excinfo, report)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if mark := metafunc.definition.get_closest_marker("trtllm_suite"):
        from .collection import cases_of

        cases = cases_of(metafunc.config, mark)
        metafunc.parametrize("trtllm_case", cases, ids=[case.name for case in cases], indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    """Marks go on before `-m` selects, and sorting comes after pytest's own."""
    ours = any("trtllm_test" in getattr(item, "fixturenames", ()) for item in items)
    if not ours and not options.any_given(config):
        return (yield)
    from . import collection, selection

    collection.plan(config, items)
    if not session.testsfailed:
        selection.check_flags_are_used(config, items)
    yield
    if ours:
        collection.arrange(config, items)


class _Listener:
    """Wakes the reporter at the first report of one of our tests, which may be a worker's."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config

    def pytest_runtest_logreport(self, report: Any) -> None:
        if hasattr(report, "trtllm") or self.config.pluginmanager.has_plugin("trtllm-reporter"):
            from .reporter import Reporter

            Reporter.of(self.config).add(report)
