"""The warm servers, which most other tests' processes come from, must act as a real start does."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests import warm

WORKER = """
import json, os, subprocess, sys
torch = sys.modules.get("torch")
seen = {"warm": bool(torch), "draw": torch and torch.rand(1).item(), "folder": os.getcwd()}
seen |= {"arguments": sys.argv[1:], "note": os.environ["NOTE"]}
seen |= {"ours": "pytest_trtllm" in sys.modules}
stray = subprocess.Popen(["sleep", "600"], start_new_session=True) if torch else None
print(json.dumps(seen | {"pids": [os.getpid(), stray and stray.pid]}), flush=True)
sys.exit(int(input()))
"""


@pytest.fixture
def start(tmp_path):
    if not Path(os.environ.get(warm.VARIABLE, "0")).is_socket():
        pytest.skip("the warm server is off")
    (tmp_path / "boot.py").write_text(WORKER)

    def started(**variables):
        process = subprocess.Popen(
            [sys.executable, "boot.py", "serve", "a ticket"],
            cwd=tmp_path,
            env=os.environ | {"NOTE": "é"} | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        return process, json.loads(process.stdout.readline())

    return started


def test_a_fork_has_its_callers_arguments_files_and_status_but_its_own_draws(start, tmp_path):
    draws = set()
    for status in (0, 3):
        process, seen = start()
        process.communicate(b"%d\n" % status)
        assert process.returncode == status
        assert not any(map(psutil.pid_exists, seen.pop("pids")))
        draws.add(seen.pop("draw"))
        expected = {"folder": str(tmp_path), "arguments": ["serve", "a ticket"], "note": "é"}
        assert seen == {"warm": True, "ours": False, **expected}
    assert len(draws) == 2


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_fork_and_its_children_end_with_the_caller(start, ending):
    process, seen = start()
    family = [psutil.Process(pid) for pid in seen["pids"]]
    with process:
        process.send_signal(ending)
        assert psutil.wait_procs(family, timeout=60)[1] == []


@pytest.mark.parametrize("variables", [{"HF_HOME": "elsewhere"}, {warm.VARIABLE: "0"}], ids=str)
def test_a_worker_that_would_import_differently_starts_by_itself(start, variables):
    process, seen = start(**variables)
    process.communicate(b"0\n")
    assert (seen["warm"], seen["pids"][0], process.returncode) == (False, process.pid, 0)


COMMAND = """
import os, sys, pytest

def test_it(pytestconfig):
    assert ("scipy" in sys.modules) == (os.environ["EXPECTED"] == "warm")
    # These read the environment or the search path in ways that a fork would not repeat.
    assert not {"huggingface_hub", "pynvml", "torch"} & set(sys.modules)
    assert os.getcwd() in sys.path
    assert pytestconfig.invocation_params.args[-1] == "-q"
    pytest.exit("as asked", returncode=7)
"""


@pytest.mark.parametrize(
    ("expected", "variables"), [("warm", {}), ("cold", {"PYTHONHASHSEED": "77"})], ids=str
)
def test_pytest_is_a_light_fork_unless_it_would_start_differently(
    start, project, expected, variables
):
    project.write("tests/test_it.py", COMMAND)
    outcome = project.python("-m", "pytest", "-q", EXPECTED=expected, **variables)
    assert outcome.code == 7, outcome
