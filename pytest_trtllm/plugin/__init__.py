"""The pytest plugin's hooks. In a project that does not use it, only two more files load.

A test's way through it: `collection` gives it an engine configuration, `fixtures` and `running`
give it an engine and run its check, `outcomes` sends its results with its pytest report, and
`reporter` gathers those into the run's reports.

The commands import this module before they start pytest, hence PYTEST_DONT_REWRITE.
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
    """Declare the --trtllm-* flags and the matching settings."""
    options.declare(parser)


@pytest.hookimpl(tryfirst=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """Return the number of workers for `-n auto` in an accuracy run, or None to let xdist choose.

    Beside test paths, settings alone do not make an accuracy run, as the paths may have no test of
    ours.
    """
    has_test_paths = config.args_source == pytest.Config.ArgsSource.ARGS
    is_accuracy_run = (
        _selects_accuracy(config)
        or config.getoption("trtllm_bundled")
        or options.on_command_line(config, *options.OPTIONS)
        or (not has_test_paths and _options_apply(config))
    )
    if not is_accuracy_run or os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
        return None
    from .distribution import auto_workers

    return auto_workers()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Prepare the run before any conftest.py loads, unless this is an xdist worker."""
    # So early, only this variable identifies an xdist worker. A nested run that merely inherits
    # it is prepared later, in pytest_configure.
    if "PYTEST_XDIST_WORKER" not in os.environ:
        _prepare(early_config, early_config.known_args_namespace)


@pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_load_initial_conftests")
def pytest_answer_git_bisect(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    """Under --trtllm-git-bisect, take over the exit status before anything can end the run."""
    if not options.value(early_config, "git_bisect", early_config.known_args_namespace):
        return (yield)
    from .git_bisect import starting

    with starting(early_config, parser, args):
        return (yield)


def _prepare(config: pytest.Config, arguments: argparse.Namespace) -> None:
    """Reset the report and check pytest's config file, once, if a flag or a report is asked for."""
    has_flag = any(getattr(arguments, f"trtllm_{name}") is not None for name in options.OPTIONS)
    if _PREPARED not in config.stash and (has_flag or options.value(config, "report", arguments)):
        from .early import prepare

        config.stash[_PREPARED] = True
        prepare(config, arguments)


def pytest_configure(config: pytest.Config) -> None:
    """Register the markers, and start the rest of the plugin if the run asks for accuracy tests."""
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if config.getoption("help"):
        return
    options.check_spelling(config)
    selected_markers = re.findall(r"\w+", config.getoption("markexpr", "") or "")
    if selected_markers:
        from .marks import register_known

        register_known(config, selected_markers)
    is_xdist_worker = hasattr(config, "workerinput")
    if not is_xdist_worker:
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
    has_flag = config.getoption("trtllm_bundled") or options.on_command_line(
        config, *options.OPTIONS
    )
    if has_flag or "accuracy" not in expression:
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
    """Let a module that imports `LLM` call it, and collect nothing for a suite that no row names.

    pytest would otherwise show one skipped test for that suite's function.
    """
    llm_module = sys.modules.get("pytest_trtllm.llmapi.llm")
    if llm_module and obj is llm_module.LLM:
        collector.add_marker(pytest.mark.usefixtures("trtllm_llm_calls"))
    marks = obj.__dict__.get("pytestmark", ()) if isinstance(obj, FunctionType) else ()
    for mark in marks:
        if mark.name == "trtllm_suite":
            from .collection import cases_of

            return None if cases_of(collector.config, mark) else []
    return None


def pytest_exception_interact(call: pytest.CallInfo[Any], report: Any) -> None:
    """Show one of our errors during a test module's import as its line, with no traceback."""
    if call.when == "collect" and call.excinfo and "trtllm" in call.excinfo.type.__module__:
        from .collection import shorten_mistake

        shorten_mistake(call.excinfo, report)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Parametrize a suite's test function with each of the config's tests for that suite."""
    if mark := metafunc.definition.get_closest_marker("trtllm_suite"):
        from .collection import cases_of

        cases = cases_of(metafunc.config, mark)
        metafunc.parametrize("trtllm_case", cases, ids=[case.name for case in cases], indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    """Mark our tests before `-m` selects, and narrow and sort them after pytest's own sorting."""
    from .fixtures import is_ours

    has_our_tests = any(map(is_ours, items))
    if not has_our_tests and not options.any_given(config):
        return (yield)
    from . import collection, running, selection

    collection.plan(config, items)
    config.pluginmanager.register(running)
    if not session.testsfailed:
        selection.check_flags_are_used(config, items)
    yield
    if has_our_tests:
        collection.arrange(config, items)


class _Listener:
    """A plugin that starts the reporter at the first report of one of our tests.

    The report may come from an xdist worker, whose tests the controller never sees.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.config = config

    def pytest_runtest_logreport(self, report: Any) -> None:
        """Pass a report to the reporter, if it is of our tests or the reporter is running."""
        if hasattr(report, "trtllm") or self.config.pluginmanager.has_plugin("trtllm-reporter"):
            from .reporter import Reporter

            Reporter.of(self.config).add(report)
