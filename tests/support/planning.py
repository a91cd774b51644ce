"""Projects whose tests are collected and run without loading any model."""

import os
import sys
from pathlib import Path

import pytest

SERIAL_AND_XDIST = [
    pytest.param((), id="serial"),
    pytest.param(("-n", "2"), id="xdist", marks=pytest.mark.slow),
]
# The plugin's own reports, from tests that bring a verdict instead of asking an engine for it.
CONFTEST = """
    import pytest

    from pytest_trtllm.core.errors import Regression
    from pytest_trtllm.core.verdict import Result
    from pytest_trtllm.plugin.state import PLANNED

    @pytest.fixture
    def llm_reference(trtllm_test, request):
        def conclude(status="passed"):
            request.node.stash[PLANNED].results.append(Result(status=status, gate="drift"))
            if status == "regression":
                raise Regression("the engine drifted")

        return conclude
"""


def marked(name, model, status="passed", marks=()):
    """The source of one test. `model` is the arguments of its llm marker."""
    lines = [f"@pytest.mark.{mark}" for mark in ("accuracy", f"llm({model})", *marks)]
    return "\n".join((*lines, f"def {name}(llm_reference):", f"    llm_reference({status!r})", ""))


def write_tests(project, *tests, file="test_own.py"):
    project.write("pytest.ini", "[pytest]\n")
    project.write("conftest.py", CONFTEST)
    project.write(file, "\n".join(("import pytest", *tests)))


def collected(outcome):
    """The test names that `--collect-only -q` printed."""
    assert outcome.code in (0, 5), outcome
    return sorted(line.split("::", 1)[1] for line in outcome.text.splitlines() if "::" in line)


def verdicts(outcome):
    return {result["case"].rpartition("::")[2]: result["status"] for result in outcome.results}


def search_path(*folders):
    """A PATH on which `pytest` and `pytest-trtllm` are this environment's."""
    return os.pathsep.join(map(str, (*folders, Path(sys.executable).parent, os.environ["PATH"])))


def write_program(project, name, source):
    project.write(f"bin/{name}", source).chmod(0o755)
    return search_path(project.folder / "bin")
