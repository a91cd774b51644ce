"""Whole pytest runs on a node with pretend GPUs."""

import json
import time
import xml.etree.ElementTree as ET

from pytest_trtllm.runner.sharding import start_order
from pytest_trtllm.store import durations

from .node import until


def test_wide_groups_start_first_and_then_long_ones():
    widths = {"short": 1, "new": 1, "long": 1, "wide": 4}
    known = {"short": 1.0, "long": 9.0, "wide": 2.0}
    assert start_order(widths, known) == ["wide", "long", "new", "short"]
    assert start_order(widths, known, accepting=True) == ["long", "new", "short", "wide"]


def test_only_a_parallel_run_starts_with_what_took_longest_and_no_report_shows_it(make_node):
    node = make_node()
    for name in "abc":
        node.job(name)
    first = node.pytest()
    stored = durations.read(node.cache)
    assert stored == first.report["durations"]
    assert len(stored) == 3
    durations.update(node.cache, dict(zip(first.report["durations"], (2, 1, 3), strict=True)))
    parallel = node.pytest("-n", "1")
    assert list(parallel.results) == list(first.results) == [*"abc"]
    durations.update(node.cache, dict(zip(first.report["durations"], (2, 1, 3), strict=True)))
    node.pytest()
    assert [entry["name"] for entry in node.diary("load")] == [*"abc", *"cab", *"abc"]


def test_damaged_durations_are_ignored_and_replaced(tmp_path):
    (tmp_path / "durations.json").write_text(json.dumps({"durations": [1]}))
    assert durations.read(tmp_path) == {}
    durations.update(tmp_path, {"a": 1})
    assert durations.read(tmp_path) == {"a": 1}


def test_n_auto_follows_the_gpus_and_each_spec_loads_once(make_node):
    node = make_node(gpus=8)
    for number in range(12):
        node.job(f"job{number}", engine=f"engine{number % 4}", tp=1 + number % 2)
    run = node.pytest("-n", "auto", CUDA_VISIBLE_DEVICES="5,6,7")
    assert "3 workers" in run.text, run
    assert list(run.statuses.values()) == ["passed"] * 12
    assert sorted(name for name, *_ in node.tenures()) == [f"engine{n}" for n in range(4)]
    assert set().union(*(gpus for _, gpus, *_ in node.tenures())) <= {"5", "6", "7"}
    assert node.double_leases() == []
    assert node.leftovers() == []


TIMING_CONFTEST = """
import time, pytest

@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    started = time.monotonic()
    outcome = yield
    print("\\ntook", time.monotonic() - started)
    return outcome
"""


def test_two_runs_share_a_node_and_waiting_is_not_counted_as_work(make_node):
    node = make_node(gpus=2)
    hold = "llm.info\n    while not os.path.exists('go'): time.sleep(0.05)"
    node.job("holder", body=hold)
    node.job("waiter", body="llm.info", tp=2)
    (node.folder / "conftest.py").write_text(TIMING_CONFTEST)
    first = node.start("-k", "holder", name="first")
    assert until(lambda: node.diary("load")), first
    second = node.start("-k", "waiter", name="second")
    assert until(lambda: list(node.folder.glob("leases/waiting-*"))), second
    time.sleep(2)
    (node.folder / "go").touch()
    assert (first.finish().code, second.finish().code) == (0, 0), (first, second)
    assert node.double_leases() == []
    took = float(second.text.partition("\ntook ")[2].split()[0])
    # The waiter's whole test took these two seconds more than its work, however slow the machine.
    assert second.report["loads"][0]["seconds"] < took - 1.9
    assert sum(second.report["durations"].values()) < took - 1.9


def test_two_engines_in_each_of_two_tests_do_not_deadlock(make_node):
    node = make_node(gpus=2)
    body = (
        "llm.info\n"
        "    while open('diary').read().count('load') < 2: time.sleep(0.05)\n"
        "    llm_factory(tp=2).generate(['0'])\n"
        "    assert llm.generate(['0'])[0].text == 'zzz'"
    )
    for name in ("one", "other"):
        node.job(name, body=body, fixtures="llm, llm_factory")
    run = node.start("-n", "2").finish(300)
    assert run.statuses == {"one": "ran", "other": "ran"}, run
    assert node.double_leases() == []


def test_a_forked_child_does_not_keep_the_lease(make_node):
    node = make_node(gpus=1)
    node.job("forks", body="llm.info\n    if not os.fork(): time.sleep(600); os._exit(0)")
    node.job("after")
    run = node.start().finish(300)
    assert run.statuses == {"forks": "ran", "after": "passed"}, run


def test_a_test_that_kills_its_xdist_worker_is_reported_once(make_node):
    node = make_node(gpus=2)
    node.job("before", engine="shared")
    node.job("fatal", body="llm.generate(['scatter']); os._exit(1)", engine="shared")
    node.job("after", engine="shared")
    for name in "abc":
        node.job(name)
    run = node.pytest("-n", "2", "--junitxml=junit.xml")
    passed = dict.fromkeys(("before", "after", *"abc"), "passed")
    assert run.statuses == {"fatal": "engine error", **passed}, run
    assert len(run.report["results"]) == 6
    assert len(list(ET.parse(node.folder / "junit.xml").iter("testcase"))) == 6
    assert node.settle() == []
