"""Selecting by layout, by name and by shard."""

import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_trtllm.report.results import RunResults
from pytest_trtllm.runner import sharding as jobs
from tests.support.planning import SERIAL_AND_XDIST, collected, marked, verdicts, write_tests

ENGINE = {
    "version": "1.2.1",
    "pretrained_config": {
        "architecture": "LlamaForCausalLM",
        "dtype": "float16",
        "mapping": {"world_size": 4, "tp_size": 4, "pp_size": 1},
    },
    "build_config": {"max_batch_size": 8, "max_input_len": 64, "max_seq_len": 128},
}


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("accuracy and tp2 and pp1", {"row", "file", "test_marker"}),
        ("gpus4", {"both", "engine"}),
        ("parallel(tp=2)", {"row", "file", "both", "test_marker"}),
        ("parallel(tp=1, pp=1)", {"plain"}),
        ("tp4 and float16", {"engine"}),
    ],
)
def test_marks_select_what_they_say(project, expression, expected):
    project.write("options.yaml", {"tensor_parallel_size": 2})
    project.write("built/config.json", json.dumps(ENGINE))
    rows = {
        "plain": {},
        "row": {"tp": 2},
        "both": {"tp": 2, "pp": 2},
        "file": {"options": "options.yaml"},
        "engine": {"checkpoint": "./built"},
    }
    project.write("c.yaml", {"models": [{"model": name, **row} for name, row in rows.items()]})
    write_tests(project, marked("test_marker", "'own'", marks=["parallel(tp=2)"]))
    found = collected(project.pytest("--trtllm-config=c.yaml", "-m", expression, "--co", "-q"))
    assert {name.removeprefix("test_drift[").partition("-")[0] for name in found} == expected


@pytest.fixture
def own(project):
    write_tests(
        project,
        marked("test_a1", "'a'"),
        marked("test_b", "'b'"),
        marked("test_a2", "'a'"),
        marked("test_c", "'c'", marks=["parametrize('', [(), ()], ids=['1,2', '1'])"]),
        "def test_foreign(): pass",
    )
    return project


def test_only_takes_several_names_and_the_last_flag(own):
    names = "--trtllm-only=a-auto, test_own.py::test_c[1,2]"
    outcome = own.pytest("--trtllm-only=b-auto", names)
    assert set(verdicts(outcome)) == {"test_a1", "test_a2", "test_c[1,2]"}
    assert len(outcome.report["planned"]) == 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--trtllm-only=a-auto,b-atuo"], "'b-atuo' is no test or group"),
        (["--trtllm-shard=0/2"], "give I/N"),
        (["--trtllm-shard=3/2"], "give I/N"),
        (["--trtllm-shard=1/2", "--trtllm-durations=absent.json"], "cannot read"),
        (["--trtllm-shard=1/2", "--trtllm-durations=report/results.json"], "has no durations"),
    ],
)
def test_a_wrong_selection_is_an_error(own, flags, message):
    outcome = own.pytest(*flags)
    assert (outcome.code, outcome.results) == (4, [])
    assert message in outcome.text


@pytest.mark.slow
def test_a_wrong_name_fails_under_xdist(own):
    outcome = own.pytest("--trtllm-only=a-auto,b-atuo", "-n", "1")
    assert outcome.code not in (0, 5)
    assert "'b-atuo' is no test or group" in outcome.text


def test_shards_follow_the_given_durations_and_not_the_cache(own):
    own.write("old.json", RunResults(durations={"a-auto": 5, "b-auto": 20, "c-auto": 6}).to_json())
    own.write("cache/durations.json", json.dumps({"durations": {"a-auto": 999}}))
    flags = ("--trtllm-durations=old.json", "--trtllm-cache=cache", "--co", "-q")
    first, second = (collected(own.pytest(f"--trtllm-shard={n}/2", *flags)) for n in (1, 2))
    assert first == ["test_b", "test_foreign"]
    assert second == ["test_a1", "test_a2", "test_c[1,2]", "test_c[1]"]


@pytest.mark.parametrize("workers", SERIAL_AND_XDIST)
def test_an_empty_shard_neither_fails_nor_counts(own, workers):
    outcome = own.pytest("--trtllm-shard=4/4", *workers)
    assert (outcome.code, outcome.statuses) == (0, ["skipped"])
    assert "shard 4/4 is empty, so nothing was tested here" in outcome.text
    assert "NOT TESTED" in outcome.text
    assert "passed" not in outcome.text
    merged = own.command("report", (own.folder / "report").rename(own.folder / "fourth"))
    assert merged.code == 1
    assert "no job has a result for 5 of 5 tests" in merged.text


def test_no_shard_is_left_with_only_waived_tests(own):
    own.write("waives.txt", "b-auto SKIP (bug)\nc-auto XFAIL (bug)")
    for n in (1, 2):
        flags = ("--trtllm-waives=waives.txt", f"--trtllm-report=shards/{n}")
        assert own.pytest(f"--trtllm-shard={n}/2", *flags).code == 0
    merged = own.command("report", "shards")
    assert merged.code == 0, merged
    assert "accuracy: 4 passed, 1 waived;" in merged.text


def test_a_rerun_command_finds_its_test_in_the_shard(own):
    flags = shlex.split("--trtllm-shard 2/2 --trtllm-only 'test_own.py::test_c[1]'")
    assert verdicts(own.pytest(*flags)) == {"test_c[1]": "passed"}


GROUPS = st.lists(st.tuples(st.integers(1, 3), st.integers(0, 500), st.booleans()), max_size=12)


@given(GROUPS, st.integers(1, 6), st.randoms(use_true_random=False))
def test_shards_partition_any_tests(groups, count, random):
    tests = [
        jobs.ScheduledTest(
            name=f"{g}.{t}", group=str(g), backend="b", gpus=1, runs=live, compares=live
        )
        for g, (size, _, live) in enumerate(groups)
        for t in range(size)
    ]
    durations = {str(g): seconds for g, (_, seconds, live) in enumerate(groups) if live}
    shards = jobs.shards(tests, durations, count)
    assert sorted(t.name for s in shards for t in s.tests) == sorted(t.name for t in tests)
    assert sum(len({t.group for t in s.tests}) for s in shards) == len(groups)
    assert shards == jobs.shards(random.sample(tests, len(tests)), durations, count)
    if durations:
        assert len(shards) == min(count, len(durations))
        assert all(shard.compares for shard in shards)
        seconds = [shard.seconds for shard in shards]
        assert max(seconds) - min(seconds) <= max(durations.values())
