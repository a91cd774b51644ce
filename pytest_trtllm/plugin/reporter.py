"""In the controller, or a serial run: gathering results, and what the run ends with."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any

import pytest

from ..core.errors import EngineError, TrtllmError
from ..core.verdict import Result
from ..report import run_status, terminal
from ..report.files import write_report
from ..report.results import Run
from ..store import durations
from . import options
from .early import only_looking
from .state import State

_NAME = "trtllm-reporter"
_JUDGING = ("config", "checkpoint", "suites", "prompts", "record", "update", "accept")


class Reporter:
    def __init__(self, state: State) -> None:
        self.state = state
        self.run = Run.starting()
        self.selected = self.empty_shard = False
        self._only_looking = only_looking(state.config, state.config.option)
        self._next_save = 0.0
        self._failures: list[Any] = []

    @classmethod
    def of(cls, config: pytest.Config) -> Reporter:
        if not config.pluginmanager.has_plugin(_NAME):
            config.pluginmanager.register(cls(State.of(config)), _NAME)
        found: Any = config.pluginmanager.getplugin(_NAME)
        return found

    def add(self, report: Any) -> None:
        run, message = self.run, getattr(report, "trtllm", None)
        if message:
            self._failures += [report] * (report.failed and isinstance(report.longrepr, str))
            self.selected |= message["accuracy"]
            self.empty_shard |= message["empty shard"]
            run.results += [Result(**result) for result in message["results"]]
            run.loads += message["loads"]
            run.planned = message.get("planned", run.planned)
            run.notes = list(dict.fromkeys((*run.notes, *message.get("notes", ()))))
            seconds = run.durations.get(message["group"], 0.0) + report.duration
            run.durations[message["group"]] = round(seconds, 3)
        elif report.when == "???":
            crash = Result(
                status=EngineError.status, test=report.nodeid, summary=str(report.longrepr)
            )
            run.results.append(self.state.secrets.result(crash))
        if message and message["results"] and time.monotonic() >= self._next_save:
            with suppress(TrtllmError):
                self._save()

    def _save(self) -> None:
        """After each test, to survive a kill. Only a report that is slow to make is saved less."""
        folder = self.state.option("report")
        if folder and not self._only_looking:
            started = time.thread_time()
            write_report(folder, self.run)
            self._next_save = time.monotonic() + 20 * (time.thread_time() - started - 0.1)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str] | None:
        error = getattr(report, "trtllm", {}).get("error")
        return ("error", "E", error.upper()) if error else None

    @property
    def _must_compare(self) -> bool:
        config = self.state.config
        idle = config.getoption("setuponly", False) or config.getoption("setupplan", False)
        if idle or self._only_looking or self.empty_shard:
            return False
        judging = config.getoption("trtllm_bundled") or options.on_command_line(config, *_JUDGING)
        # A test's own assertions may be all that a model's name, or one job of many, asks for.
        if self.run.counts["ran"] and (not judging or self.state.option("only")):
            return self.selected
        return self.selected or judging or options.on_command_line(config, "model", "url")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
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
            self._tell_junit()
        if run.complete and run.compared_something:
            durations.update(self.state.settings.cache, run.durations)

    def _shorten_repeats(self) -> None:
        """For the terminal, as JUnit has each in full by now. One mistake can fail every test."""
        firsts: dict[str, Any] = {}
        for report in self._failures:
            if (first := firsts.setdefault(report.longrepr, report)) is not report:
                report.longrepr = f"The same as {first.head_line}"

    def _tell_junit(self) -> None:
        """No test failed, as when all skipped or one caught a regression, so it would be green."""
        stands, plugins = run_status.standing(self.run), self.state.config.pluginmanager
        why = f"{stands.headline}: {stands.explanation}"
        report = pytest.TestReport("accuracy", ("", None, "accuracy"), {}, "failed", why, "setup")
        for plugin in plugins.get_plugins():
            if type(plugin).__name__ == "LogXML":
                plugin.pytest_runtest_logreport(report)

    def _note_own_checks(self) -> None:
        own = sum(1 for result in self.run.results if result.gate and "::" in result.case)
        if own > self.state.settings.own_checks:
            self.run.notes.append(
                f"Your own tests made {own} checks; set trtllm_own_checks to at least that, "
                "to keep false alarms under 1% a run."
            )

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        in_full = self.state.config.getoption("tbstyle") not in ("no", "line")
        tabled = self._must_compare or any(r.gate or r.test == "report" for r in self.run.results)
        if tabled:
            terminalreporter.section("accuracy")
            told = {report.nodeid for report in self._failures if in_full}
            for line, colour in terminal.lines(self.run, told):
                terminalreporter.line(line, **({colour: True} if colour else {}))
        # pytest's short summary comes next, and would repeat each reason.
        for report in self._failures if tabled or in_full else ():
            report.longrepr = None
