"""The exit statuses of a run under --trtllm-git-bisect, which are those of `git bisect run`.

git takes every status from 1 to 127 but 125 for a bad commit. With pytest's own statuses it would
blame a commit whose engine does not load, or any commit at all after a mistake in a flag.
"""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import pytest
from _pytest.config import ConftestImportFailure

from ..core.verdict import REGRESSION
from . import options
from .early import COMMAND, only_looking
from .reporter import Reporter


class Answer(NamedTuple):
    """An exit status for git, and what it says of the commit."""

    status: int
    meaning: str


GOOD = Answer(0, "this commit is good")
BAD = Answer(1, "this commit is bad")
SKIP = Answer(125, "this commit is skipped, as it has no verdict")
STOP = Answer(128, "bisecting stops, as the run was interrupted or its flags or config are wrong")


def _announce(answer: Answer, error: Exception | None = None) -> int:
    """Print the answer after the error that led to it, if any, and return its exit status."""
    if error:
        print(f"ERROR: {error}", file=sys.stderr)
    print(f"git bisect: {answer.meaning} (exit status {answer.status})", file=sys.stderr)
    return answer.status


@contextmanager
def starting(config: pytest.Config, parser: pytest.Parser, words: Sequence[str]) -> Iterator[None]:
    """Register the plugin, and exit with git's status if loading the conftest.py files fails.

    The block loads them. The command line `words` are then checked, as pytest would next reject a
    wrong flag where no plugin can change the status.
    """
    if config.pluginmanager.has_plugin(COMMAND):
        raise pytest.UsageError(
            "--trtllm-git-bisect is for pytest and `pytest-trtllm run`; leave it out here"
        )
    if only_looking(config, config.known_args_namespace):
        yield
        return
    config.pluginmanager.register(GitBisect(config))
    try:
        yield
        parser.parse(list(words))
    except ConftestImportFailure as error:
        # It may import an engine that this commit has broken.
        sys.exit(_announce(SKIP, error))
    except pytest.UsageError as error:
        sys.exit(_announce(STOP, error))


class GitBisect:
    """The plugin that turns a run's outcome into an answer for git."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self._has_failed_assertion = False
        self._was_interrupted = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        """Note on a test's report whether it ended in a failed assertion and not another error."""
        report = yield
        assertions = (AssertionError, pytest.fail.Exception)
        report.trtllm_asserted = bool(call.excinfo and call.excinfo.errisinstance(assertions))
        return report

    def pytest_runtest_logreport(self, report: Any) -> None:
        """Note a failed assertion in the body of a test, which may have run in an xdist worker."""
        if report.failed and report.when == "call" and getattr(report, "trtllm_asserted", False):
            self._has_failed_assertion = True

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """Note a Ctrl-C. pytest also calls this, with a subclass, after an error in collection."""
        self._was_interrupted = excinfo.type is KeyboardInterrupt

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self) -> Generator[None, int, int]:
        """Run pytest, and return the status for git in place of pytest's own."""
        try:
            status = yield
        except pytest.UsageError as error:
            return _announce(STOP, error)
        if hasattr(self.config, "workerinput"):
            return status
        return _announce(self._answer(status))

    def pytest_configure(self) -> None:
        """Raise UsageError under --trtllm-accept, with which each commit would judge itself."""
        if options.value(self.config, "accept"):
            raise pytest.UsageError(
                "--trtllm-accept would make each commit its own baseline; accept a good commit "
                "first, and then bisect without that flag"
            )

    def _answer(self, status: int) -> Answer:
        """Return the answer for a run that has ended with pytest's exit `status`."""
        run = Reporter.of(self.config).run
        if self._was_interrupted or status == pytest.ExitCode.USAGE_ERROR:
            return STOP
        if run.counts[REGRESSION] or self._has_failed_assertion:
            return BAD
        return GOOD if status == pytest.ExitCode.OK and run.compared_something else SKIP
