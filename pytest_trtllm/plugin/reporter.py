"""Gathering the results of all tests into the run's reports and its exit status."""

from __future__ import annotations

import bisect
import math
import time
from contextlib import suppress
from typing import Any

import pytest

from ..core.errors import EngineError, TrtllmError
from ..core.verdict import RAN, Result
from ..report import run_status, terminal
from ..report.escapes import one_line
from ..report.files import write_report
from ..report.results import RunResults
from ..store import durations
from . import options
from .early import only_looking
from .message import Message
from .state import State

_NAME = "trtllm-reporter"
# The flags that ask for verdicts, so that a run with one of them must give some.
_JUDGING = ("config", "against", "checkpoint", "suites", "prompts", "record", "update", "accept")
# Writing the report may take this many seconds freely. Beyond that, it gets a 20th of the time.
_FREE_SAVE_SECONDS = 0.1
_WAIT_PER_SAVE_SECOND = 20


class Reporter:
    """The plugin that gathers results, in the xdist controller or in a run without workers."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.run = RunResults.starting()
        self._ran_accuracy_test = False
        self._is_empty_shard = False
        self._only_looking = only_looking(state.config, state.config.option)
        self._next_save = 0.0
        self._failures: list[Any] = []
        # For each of the run's results, the position of its test.
        self._positions: list[float] = []

    @classmethod
    def of(cls, config: pytest.Config) -> Reporter:
        """Return the run's reporter, and register it with pytest if this is the first call."""
        if not config.pluginmanager.has_plugin(_NAME):
            config.pluginmanager.register(cls(State.of(config)), _NAME)
        reporter: Any = config.pluginmanager.getplugin(_NAME)
        return reporter

    def add(self, report: Any) -> None:
        """Add the results on a pytest report to the run, and write the report files if due."""
        message = Message.of(report)
        if message:
            self._add_message(report, message)
        elif report.when == "???":
            # This is how xdist reports a test whose worker died.
            summary = str(report.longrepr)
            crash = Result(status=EngineError.status, test=report.nodeid, summary=summary)
            self._insert(self.state.secrets.result(crash), position=math.inf)
        if message and message.results and time.monotonic() >= self._next_save:
            with suppress(TrtllmError):
                self._save()

    def _add_message(self, report: Any, message: Message) -> None:
        """Add the results, engine loads, notes and duration of one of our reports to the run."""
        run = self.run
        if report.failed and isinstance(report.longrepr, str):
            self._failures.append(report)
        self._ran_accuracy_test |= message.is_accuracy_test
        self._is_empty_shard |= message.is_empty_shard
        for result in message.results:
            self._insert(result, message.position)
        run.loads += message.loads
        if message.planned is not None:
            run.planned = message.planned
        run.notes = list(dict.fromkeys((*run.notes, *message.notes)))
        seconds = run.durations.get(message.group, 0.0) + report.duration
        run.durations[message.group] = round(seconds, 3)

    def _insert(self, result: Result, position: float) -> None:
        """Add a result at its test's position, as xdist's workers report in no fixed order."""
        index = bisect.bisect_right(self._positions, position)
        self._positions.insert(index, position)
        self.run.results.insert(index, result)

    def _save(self) -> None:
        """Write the report files if they were asked for, and set when to write them next.

        They are written after each test, to survive a kill, and less often only if that is slow.
        """
        folder = self.state.option("report")
        if folder and not self._only_looking:
            started = time.thread_time()
            write_report(folder, self.run)
            excess_seconds = time.thread_time() - started - _FREE_SAVE_SECONDS
            self._next_save = time.monotonic() + _WAIT_PER_SAVE_SECOND * excess_seconds

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str] | None:
        """Have pytest count one of our errors as an error, and print its status as the word."""
        message = Message.of(report)
        return ("error", "E", message.error.upper()) if message and message.error else None

    @property
    def _must_compare(self) -> bool:
        """Whether this run fails if no check gave a verdict, as it asked for accuracy tests."""
        config = self.state.config
        only_sets_up = config.getoption("setuponly", False) or config.getoption("setupplan", False)
        if only_sets_up or self._only_looking or self._is_empty_shard:
            return False
        if self._ran_accuracy_test:
            return True
        has_judging_flag = options.on_command_line(config, *_JUDGING)
        asks_verdicts = config.getoption("trtllm_bundled") or has_judging_flag
        # One job of many may have only tests that generate nothing.
        if self.run.counts[RAN] and self.state.option("only"):
            return False
        return asks_verdicts or options.on_command_line(config, "model", "url")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Set the exit status from the results, and write the final reports and durations."""
        run, codes = self.run, pytest.ExitCode
        finished = session.exitstatus in (codes.OK, codes.TESTS_FAILED, codes.NO_TESTS_COLLECTED)
        run.complete = finished and not session.shouldfail and not session.shouldstop
        self._note_own_checks()
        self._shorten_repeats()
        session.exitstatus = run.end(session.exitstatus, must_compare=self._must_compare)
        try:
            self._save()
        except TrtllmError as error:
            run.results.append(Result(status=error.status, test="report", summary=str(error)))
            session.exitstatus = session.exitstatus or codes.TESTS_FAILED
        if run.failed and not session.testsfailed:
            self._fail_in_junit()
        if run.complete and run.compared_something:
            durations.update(self.state.settings.cache, run.durations)

    def _shorten_repeats(self) -> None:
        """Replace each failure text that repeats an earlier one with a pointer to that one.

        One mistake can fail every test. This is for the terminal, as JUnit has each in full by now.
        """
        first_by_text: dict[str, Any] = {}
        for report in self._failures:
            first = first_by_text.setdefault(report.longrepr, report)
            if first is not report:
                report.longrepr = f"The same as {first.head_line}"

    def _fail_in_junit(self) -> None:
        """Add an error to the JUnit file, for a run that failed though no test did.

        The file would otherwise be green, as when all tests skipped or one caught a regression.
        """
        status, plugins = run_status.overall_status(self.run), self.state.config.pluginmanager
        text = f"{status.headline}: {status.explanation}"
        report = pytest.TestReport("accuracy", ("", None, "accuracy"), {}, "failed", text, "setup")
        for plugin in plugins.get_plugins():
            if type(plugin).__name__ == "LogXML":
                plugin.pytest_runtest_logreport(report)

    def _note_own_checks(self) -> None:
        """Add a note if the user's own tests made more checks than the false-alarm budget has."""
        count = sum(1 for result in self.run.results if result.gate and "::" in result.case)
        if count > self.state.settings.own_checks:
            self.run.notes.append(
                f"Your own tests made {count} checks; set trtllm_own_checks to at least that, "
                "to keep false alarms under 1% a run."
            )

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        """Print the table of verdicts, and keep pytest's summary from repeating each failure."""
        shows_failures = self.state.config.getoption("tbstyle") not in ("no", "line")
        has_rows = any(
            result.gate or result.passed_own_assertions or result.test == "report"
            for result in self.run.results
        )
        shows_table = self._must_compare or has_rows or self._is_empty_shard
        if shows_table:
            terminalreporter.section("accuracy")
            already_shown = {report.nodeid for report in self._failures if shows_failures}
            for line, colour in terminal.lines(self.run, already_shown):
                terminalreporter.line(line, **({colour: True} if colour else {}))
        # pytest's short summary comes next, and would repeat each reason.
        if shows_table or shows_failures:
            for report in self._failures:
                report.longrepr = _configuration_hidden_in_id(report)


def _configuration_hidden_in_id(report: Any) -> str | None:
    """Return what the table calls a test's configuration, if its id has a digest in that place."""
    message = Message.of(report)
    if not message or not message.results:
        return None
    configuration = message.results[-1].configuration
    return None if configuration in report.nodeid else one_line(configuration)
