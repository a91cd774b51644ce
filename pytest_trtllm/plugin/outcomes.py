"""Turning the outcome of each of our tests into results, and sending them with its report."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import replace
from functools import partial
from typing import Any

import pytest

from ..core.errors import Inconclusive, Regression, TrtllmError, Unavailable
from ..core.frozen import plain
from ..core.verdict import RAN, Result
from ..report import junit
from ..report.escapes import for_log, one_line
from ..report.results import NON_FAILING_STATUSES
from ..report.run_status import check_name
from .fixtures import calls_llm
from .message import Message
from .next_steps import with_whole_commands
from .own_engines import OWN_ENGINES, OwnEngines
from .state import PLANNED, PlannedTest, State

# How many of a test's results its earlier phases have sent.
_SENT = pytest.StashKey[int]()


class Outcomes:
    """The plugin that acts around each test, in the process that runs it."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._has_sent_plan = False
        self._seconds_waited = 0.0

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Learn the secrets in a test's configuration, so that its output can be masked."""
        if PLANNED in item.stash and (case := item.stash[PLANNED].case):
            for spec in case.specs:
                self.state.learn_secrets(spec)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, None, None]:
        """After a test's teardown, unload the engines that the next test is not likely to use."""
        try:
            return (yield)
        finally:
            upcoming = nextitem.stash.get(PLANNED, None) if nextitem else None
            # A test with no spec of its own may ask the factory for what is loaded.
            if nextitem is None or upcoming is None:
                self.state.session.release()
            elif calls_llm(nextitem):
                # Its engines are not known yet, and neighbouring tests tend to load the same.
                just_used = item.stash.get(OWN_ENGINES, OwnEngines()).specs.values()
                marked = [upcoming.case.spec] if upcoming.case else []
                if just_used:
                    self.state.session.release(*just_used, *marked)
            elif upcoming.case:
                self.state.session.release(upcoming.case.spec)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        """Attach the results of a test's phase to its pytest report, and mask secrets in it."""
        report = yield
        planned = item.stash.get(PLANNED, None)
        if planned is None:
            return report
        self._discount_waiting(report)
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, TrtllmError) and report.failed:
            self._classify_error(item, report, error)
        sent = item.stash.get(_SENT, 0)
        results = _results(planned, planned.results[sent:], report, error, call.when)
        results = [self._for_report(result, item, planned) for result in results]
        planned.results[sent:] = results
        item.stash[_SENT] = len(planned.results)
        self._hide_secrets(report, error)
        if report.failed and results and "::" not in planned.name:
            # pytest heads a failure with this. A test's id has only a digest of its options.
            report.location = (*report.location[:2], one_line(check_name(results[-1])))
        if call.when == "teardown":
            if self.state.settings.accept and any(result.gate for result in planned.results):
                self.state.checker.layouts.checked(planned.case)
            report.user_properties = [*report.user_properties, *junit.properties(planned.results)]
        message = self._message(item, planned, results)
        if isinstance(error, TrtllmError) and report.failed and not isinstance(error, Regression):
            message = replace(message, error=error.status)
        message.attach_to(report)
        return report

    def _discount_waiting(self, report: Any) -> None:
        """Take the time spent waiting for GPUs out of a report's duration.

        The next run orders its tests by these durations.
        """
        total = self.state.session.pool.seconds_waited
        report.duration = max(0.0, report.duration - (total - self._seconds_waited))
        self._seconds_waited = total

    def _for_report(self, result: Result, item: pytest.Item, planned: PlannedTest) -> Result:
        """Return a result with its test's names, commands that can be pasted, and no secrets."""
        result = replace(result, test=item.nodeid, case=planned.name)
        if not result.gate:
            result = item.stash[OWN_ENGINES].described(result)
        if planned.case and planned.case.spec.label == result.configuration:
            result = replace(result, configuration=planned.case.title)
        if result.status not in NON_FAILING_STATUSES:
            result = replace(result, data={**result.data, "rerun": self.state.rerun(planned)})
        result = replace(result, details=with_whole_commands(result.details, self.state, planned))
        return self.state.secrets.result(result)

    def _classify_error(self, item: pytest.Item, report: Any, error: TrtllmError) -> None:
        """Rewrite the report of a test that raised one of our errors, without the traceback.

        Only a regression stays a pytest failure. What this machine cannot run becomes a skip,
        unless the run is strict, and all else becomes an error.
        """
        if isinstance(error, Unavailable) and not self.state.settings.strict:
            report.outcome = "skipped"
            report.longrepr = (str(item.path), item.location[1] or 0, f"Skipped: {error}")
            return
        lines = with_whole_commands(str(error).split("\n"), self.state, item.stash[PLANNED])
        report.longrepr = f"{error.status.upper()}: " + "\n".join(lines)
        if report.when == "call" and not isinstance(error, Regression):
            # To pytest and JUnit, whatever goes wrong outside "call" is an error.
            report.when = "check"

    def _hide_secrets(self, report: Any, error: BaseException | None) -> None:
        """Mask secrets in the parts of a report that pytest prints or writes to JUnit.

        A verdict, a traceback or captured output may quote code, so only known secrets are masked
        there.
        """
        hide_known = partial(self.state.secrets.hide, likely=False)
        report.sections = [(title, hide_known(text)) for title, text in report.sections]
        if isinstance(report.longrepr, tuple):
            report.longrepr = (*report.longrepr[:2], self.state.secrets.hide(report.longrepr[2]))
        elif isinstance(report.longrepr, str):
            likely = not isinstance(error, Regression | Inconclusive)
            report.longrepr = for_log(self.state.secrets.hide(report.longrepr, likely=likely))
        elif report.longrepr:
            # A traceback keeps its structure and colours unless it has a secret.
            text = str(report.longrepr)
            if hide_known(text) != text:
                report.longrepr = hide_known(text)

    def _message(self, item: pytest.Item, planned: PlannedTest, results: list[Result]) -> Message:
        """Return the message for one phase of a test, with the engine loads since the last one."""
        pool = self.state.session.pool
        message = Message(
            is_accuracy_test=item.get_closest_marker("accuracy") is not None,
            is_empty_shard=not planned.name,
            position=planned.position,
            group=planned.group,
            results=results,
            loads=plain(pool.loads),
        )
        pool.loads.clear()
        if self._has_sent_plan:
            return message
        self._has_sent_plan = True
        notes = [self.state.secrets.hide(note, likely=False) for note in self.state.notes]
        return replace(message, planned=self.state.planned, notes=notes)


def _results(
    planned: PlannedTest, checks: list[Result], report: Any, error: BaseException | None, when: str
) -> list[Result]:
    """Return the results of one phase of a test: its `checks`, and any other way it ended.

    A skip, a waived failure, an error, or a pass without any check each adds a result of its own.
    """
    if hasattr(report, "wasxfail") and report.skipped:
        failure = str(error).splitlines()[0] if str(error) else "failed"
        reason = f"{report.wasxfail} ({failure})"
        waived = [
            check if check.status == "passed" else replace(check, status="waived", summary=reason)
            for check in checks
        ]
        if waived != checks:
            return waived
        return [*checks, _without_verdict(planned, "waived", reason)]
    if report.skipped:
        _, _, reason = report.longrepr
        return [*checks, _without_verdict(planned, "skipped", reason.removeprefix("Skipped: "))]
    if report.passed:
        return [_without_verdict(planned, RAN, "")] if when == "call" and not checks else checks
    status = error.status if isinstance(error, TrtllmError) else "failed"
    if checks and checks[-1].status == status:
        return checks
    return [*checks, _without_verdict(planned, status, str(error or report.longrepr))]


def _without_verdict(planned: PlannedTest, status: str, summary: str) -> Result:
    """Return a result for a test that ended with `status` and no verdict, such as a skip."""
    case = planned.case
    return Result(
        status=status,
        summary=summary,
        model=case.spec.name if case else "",
        configuration=case.spec.label if case else "",
        task=case.task.name if case and case.task else "",
    )
