"""`--no-skips`, for CI: a missing program or folder must not look like a pass."""

import pytest

# The first skips on every machine; the others need more of one than CI is given.
ALLOWED = (
    "this server has a decoder-only model",
    "needs a working srun",
    "needs network namespaces",
)


class NoSkips:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):
        return _unskipped((yield))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self):
        return _unskipped((yield))


def _unskipped(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith(ALLOWED):
            report.outcome, report.longrepr = "failed", f"--no-skips forbids this skip: {reason}"
    return report
