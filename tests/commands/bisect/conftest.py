import ast
import io
import runpy
import sys
from contextlib import closing, redirect_stdout

import pytest

from pytest_trtllm.commands.bisect.command import bisect_first_regression
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.runner.cases import Case
from pytest_trtllm.runner.checker import Checker
from pytest_trtllm.runner.session import Session
from pytest_trtllm.store.bundled import bundled


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    return tmp_path_factory.mktemp("references")


@pytest.fixture
def script(tmp_path):
    return tmp_path / "reproduce.py"


@pytest.fixture
def bisect(pythia, recorded, script):
    """Returns the exit status and the text. Engines run in real workers."""

    def run(task, model=pythia, **fields):
        settings = Settings(references=[recorded, bundled("references")], record=True)
        spec = task.spec_for(LLMSpec(str(model), **{"dtype": "float32", **fields}))
        out = io.StringIO()
        with closing(Session(settings, io.StringIO())) as session, redirect_stdout(out):
            case = Case(spec, suite=task.name, task=task, name="it")
            status = bisect_first_regression(Checker(session, 10, "record"), [case], script)
        print(out.getvalue())
        return status, out.getvalue()

    return run


@pytest.fixture
def run_here(script, monkeypatch):
    """The script's exit status, without the seconds that a process takes to import torch."""

    def run(*arguments):
        nodes = list(ast.walk(ast.parse(script.read_text(encoding="utf-8"))))
        imports = [ast.unparse(n) for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)]
        assert [line for line in imports if "pytest" in line or "from ." in line] == []
        monkeypatch.setattr(sys, "argv", [str(script), *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(script), run_name="__main__")
        return ended.value.code

    return run
