"""In the process that runs our tests: naming each outcome, and sending it with the report."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import replace
from functools import partial
from typing import Any

import pytest

from ..core.errors import Inconclusive, Regression, TrtllmError, Unavailable
from ..core.verdict import Result
from ..report import junit
from ..report.escapes import for_log
from ..report.results import HARMLESS, plain
from .state import PLANNED, Planned, State

_SENT = pytest.StashKey[int]()


class Outcomes:
    def __init__(self, state: State) -> None:
        self.state = state
        self.introduced = False
        self.waited = 0.0

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if PLANNED in item.stash and (case := item.stash[PLANNED].case):
            self.state.learn_secrets(case.spec)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, nextitem: pytest.Item | None) -> Generator[None, None, None]:
        try:
            return (yield)
        finally:
            upcoming = nextitem.stash.get(PLANNED, None) if nextitem else None
            # A test with no spec of its own may ask the factory for what is loaded.
            if upcoming is None:
                self.state.session.release()
            elif upcoming.case:
                self.state.session.release(upcoming.case.spec)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        planned = item.stash.get(PLANNED, None)
        if planned is None:
            return report
        # Waiting for GPUs is no part of a test's duration, by which the next run is ordered.
        before, self.waited = self.waited, self.state.session.pool.seconds_waited
        report.duration = max(0.0, report.duration - (self.waited - before))
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, TrtllmError) and report.failed:
            self._rename(item, report, error)
        sent = item.stash.get(_SENT, 0)
        fresh = _results(planned, planned.results[sent:], report, error, call.when)
        planned.results[sent:] = [self._placed(result, item, planned) for result in fresh]
        self._hide_secrets(report, error)
        item.stash[_SENT] = len(planned.results)
        if call.when == "teardown":
            if self.state.settings.accept and any(result.gate for result in planned.results):
                self.state.checker.layouts.checked(planned.case)
            report.user_properties = [*report.user_properties, *junit.properties(planned.results)]
        report.trtllm = self._message(item, planned, planned.results[sent:])
        if isinstance(error, TrtllmError) and report.failed and not isinstance(error, Regression):
            report.trtllm["error"] = error.status
        return report

    def _placed(self, result: Result, item: pytest.Item, planned: Planned) -> Result:
        result = replace(result, test=item.nodeid, case=planned.name)
        if planned.case and planned.case.spec.label == result.configuration:
            result = replace(result, configuration=planned.case.title)
        if result.status not in HARMLESS:
            result = replace(result, data={**result.data, "rerun": self.state.rerun(planned)})
        return self.state.secrets.result(result)

    def _rename(self, item: pytest.Item, report: Any, error: TrtllmError) -> None:
        """Only a regression is a failure, and none of our errors needs a traceback."""
        if isinstance(error, Unavailable) and not self.state.settings.strict:
            report.outcome = "skipped"
            report.longrepr = (str(item.path), item.location[1] or 0, f"Skipped: {error}")
            return
        report.longrepr = f"{error.status.upper()}: {error}"
        if report.when == "call" and not isinstance(error, Regression):
            # To pytest and JUnit, whatever goes wrong outside "call" is an error.
            report.when = "check"

    def _hide_secrets(self, report: Any, error: BaseException | None) -> None:
        """In what pytest prints and puts in JUnit. A verdict and a traceback may quote code."""
        surely = partial(self.state.secrets.hide, likely=False)
        report.sections = [(title, surely(text)) for title, text in report.sections]
        if isinstance(report.longrepr, tuple):
            report.longrepr = (*report.longrepr[:2], self.state.secrets.hide(report.longrepr[2]))
        elif isinstance(report.longrepr, str):
            likely = not isinstance(error, Regression | Inconclusive)
            report.longrepr = for_log(self.state.secrets.hide(report.longrepr, likely=likely))
        elif report.longrepr and surely(text := str(report.longrepr)) != text:
            report.longrepr = surely(text)

    def _message(self, item: pytest.Item, planned: Planned, results: list[Result]) -> Any:
        loads = self.state.session.pool.loads
        message = {
            "accuracy": item.get_closest_marker("accuracy") is not None,
            "empty shard": not planned.name,
            "group": planned.group,
            "results": results,
            "loads": loads[:],
        }
        loads.clear()
        if not self.introduced:
            notes = [self.state.secrets.hide(note, likely=False) for note in self.state.notes]
            message |= {"planned": self.state.planned, "notes": notes}
            self.introduced = True
        return plain(message)


def _results(
    planned: Planned, checks: list[Result], report: Any, error: BaseException | None, when: str
) -> list[Result]:
    """The verdicts of one phase of a test, and whatever else became of it."""
    if hasattr(report, "wasxfail") and report.skipped:
        why = f"{report.wasxfail} ({str(error).splitlines()[0] if str(error) else 'failed'})"
        waived = [
            r if r.status == "passed" else replace(r, status="waived", summary=why) for r in checks
        ]
        return waived if waived != checks else [*checks, _bare(planned, "waived", why)]
    if report.skipped:
        return [*checks, _bare(planned, "skipped", report.longrepr[2].removeprefix("Skipped: "))]
    if report.passed:
        return checks or ([_bare(planned, "ran", "")] if when == "call" else [])
    status = error.status if isinstance(error, TrtllmError) else "failed"
    if checks and checks[-1].status == status:
        return checks
    return [*checks, _bare(planned, status, str(error or report.longrepr))]


def _bare(planned: Planned, status: str, summary: str) -> Result:
    case = planned.case
    return Result(
        status=status,
        summary=summary,
        model=case.spec.name if case else "",
        configuration=case.spec.label if case else "",
        task=case.task.name if case and case.task else "",
    )
