"""What a waiver or a time limit does to a test as it runs."""

from __future__ import annotations

import signal
from collections.abc import Generator
from typing import Any, NoReturn

import pytest

from ..core.errors import EngineError
from ..formats.lists import Line

WAIVER = pytest.StashKey[Line]()
MINUTES = pytest.StashKey[int]()


class _Overdue(BaseException):
    """Not an Exception, so that nothing on its way out takes it for an error to recover from."""


def _interrupt(*_: object) -> NoReturn:
    raise _Overdue


class Waivers:
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if line := item.stash.get(WAIVER, None):
            item.add_marker(pytest.mark.xfail(reason=str(line.reason), strict=False))
            if line.marker == "SKIP":
                pytest.xfail("not run")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if WAIVER in item.stash and hasattr(report, "wasxfail"):
            report.wasxfail = item.stash[WAIVER].reason
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if MINUTES not in item.stash:
            return (yield)
        handler = signal.signal(signal.SIGALRM, _interrupt)
        timer = signal.setitimer(signal.ITIMER_REAL, 60 * item.stash[MINUTES])
        try:
            return (yield)
        except _Overdue:
            raise EngineError(
                f"the test was stopped at its TIMEOUT of {item.stash[MINUTES]} min; "
                "if it is only slow, raise that in the list"
            ) from None
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)
