"""Engines that break, and runs that are killed."""

import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.pool.process import WorkerProcess
from tests.support import models

from .node import ROOT, until

pytestmark = pytest.mark.slow


def test_a_broken_engine_is_one_error_with_its_log_and_the_run_goes_on(make_node):
    node = make_node(gpus=1)
    node.job("crash", "scatter crash", engine="shared")
    node.job("hang", "scatter resist hang", engine="shared")
    node.job("memory", "exhaust", engine="shared")
    node.job("healthy", engine="shared")
    run = node.pytest("--trtllm-generate-timeout=4")
    expected = {
        "crash": "died of SIGSEGV while generating",
        "hang": "still generating after 4 s and was stopped; if it is only slow, raise --trtllm-g",
        "memory": "ran out of memory while generating",
    }
    assert run.statuses == {"healthy": "passed", **dict.fromkeys(expected, "engine error")}, run
    for name, reason in expected.items():
        assert reason in run.results[name]["summary"]
        assert "| the sleeper's last words were generate" in run.results[name]["summary"]
    assert run.code == 1
    assert "1 passed, 3 errors" in run.text
    assert node.leftovers() == []


def test_what_failed_to_build_or_load_is_not_tried_again(make_node):
    node = make_node(gpus=1)
    for attempt in (1, 2):
        node.job(f"load{attempt}", engine="l", options={"load": "crash"})
        fixture = {"fixtures": "llm_engine_dir", "body": "pass"}
        node.job(f"build{attempt}", engine="b", options={"build": "crash"}, **fixture)
    node.job("healthy")
    run = node.pytest()
    for step in ("load", "build"):
        first, second = (run.results[f"{step}{attempt}"] for attempt in (1, 2))
        assert first["status"] == second["status"] == "engine error"
        assert f"last words were {step}" in first["summary"]
        assert second["summary"] == first["summary"]
    assert [entry["name"] for entry in node.diary("load")] == ["l", "healthy"]
    assert len(node.diary("build")) == 1
    assert not list(node.cache.glob("engines/[!.]*"))
    assert node.leftovers() == []


def test_loading_has_a_deadline(make_node):
    node = make_node()
    node.job("slow", options={"load": "hang"})
    run = node.pytest("--trtllm-load-timeout=2")
    assert run.statuses == {"slow": "engine error"}
    assert "raise --trtllm-load-timeout" in run.results["slow"]["summary"]
    assert node.leftovers() == []


@pytest.mark.parametrize("room", [0, 4096], ids=["for the ticket", "for the log"])
def test_a_full_cache_disk_is_named(make_node, monkeypatch, room):
    node = make_node()
    monkeypatch.setattr(os, "environ", node.environment)
    loud = models.deployment(node.model, backend="sleeper", options={"load": "shout"})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(ConfigError, match=f"cannot write {node.cache}: .*; make room there"):
            WorkerProcess(Settings(cache=node.cache), None).call("load", loud, doing="loading")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert node.leftovers() == []


def stuck(node, *arguments):
    """A run with one result, whose engine now has stray ranks and hangs in native code."""
    node.job("done", engine="shared")
    node.job("stuck", "scatter hang", engine="shared")
    run = node.start(*arguments)

    def ranks():
        sleeping = []
        for process in node.processes():
            # A short-lived process may end between being listed and being asked.
            with suppress(psutil.NoSuchProcess):
                if "time.sleep(600)" in " ".join(process.cmdline()):
                    sleeping.append(process)
        return sleeping

    assert until(lambda: len(ranks()) >= 3 and run.results), run
    assert node.held_leases()
    return run


@pytest.mark.parametrize(
    ("name", "workers"), [("SIGINT", "0"), ("SIGINT", "1"), ("SIGTERM", "0"), ("SIGKILL", "1")]
)
def test_nothing_survives_pytest_but_its_results(make_node, name, workers):
    node = make_node(gpus=1)
    # Started in the background, we would pass on that Ctrl-C is ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run = stuck(node, "-n", workers)
    # A terminal sends Ctrl-C to the whole group.
    (os.killpg if name == "SIGINT" else os.kill)(run.process.pid, signal.Signals[name])
    assert run.finish().code != 0
    assert node.settle() == []
    assert run.statuses["done"] == "passed"
    assert not run.report["complete"]


def test_the_ranks_of_a_killed_supervisor_are_ended_too(make_node):
    node = make_node(gpus=1)
    run = stuck(node)
    (supervisor,) = psutil.Process(run.process.pid).children()
    supervisor.kill()
    assert run.finish().statuses == {"done": "passed", "stuck": "engine error"}, run
    assert node.leftovers() == []


def test_a_gpu_stays_leased_until_its_engine_is_gone(make_node):
    node = make_node(gpus=1)
    node.job("stubborn", "resist hang")
    run = node.start()
    engine = psutil.Process(until(lambda: node.diary("generate"))[0]["pid"])
    time.sleep(0.5)
    run.process.kill()
    run.finish()
    assert until(lambda: not node.held_leases())
    assert not engine.is_running()


def test_real_engines_leave_nothing_behind_when_killed(pythia):
    command = [sys.executable, "-m", "benchmarks.kills", "--model", str(pythia), "--kills", "2"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("; clean") == 2
