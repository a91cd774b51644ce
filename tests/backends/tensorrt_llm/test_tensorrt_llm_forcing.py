"""Forcing is offered only where it is seen to work. tests/conformance has its contract."""

import pytest

from tests.conformance.checks import STORY, run
from tests.standin.fixtures import load, release  # noqa: F401
from tests.tasks.workloads.cache_rigs import short

CHUNKED = {"enable_chunked_prefill": True}


def test_a_drift_check_compares_every_step_in_one_round_and_names_a_fault(load, monkeypatch):  # noqa: F811
    llm = load("1.3", dtype="float16")
    verdict = short().judge(llm)
    assert (verdict.status, verdict.data["steps"]) == ("passed", 24 * 36), verdict
    monkeypatch.setenv("TRTLLM_STANDIN_WRONG", "always")
    assert short().judge(llm).status == "regression"


def test_an_engine_that_never_calls_the_processor_is_re_anchored(load, monkeypatch):  # noqa: F811
    monkeypatch.setenv("TRTLLM_STANDIN_WRONG", "processors")
    assert "forced" not in load("1.3").info.features


def test_ranks_of_a_launcher_are_not_sent_a_processor(load, monkeypatch):  # noqa: F811
    monkeypatch.setenv("TLLM_SPAWN_PROXY_PROCESS", "1")
    assert "forced" not in load("1.3").info.features


@pytest.mark.parametrize("overlap", [True, False])
def test_a_chunked_prefill_is_forced_only_without_the_overlap_scheduler(load, overlap):  # noqa: F811
    options = {**CHUNKED, "disable_overlap_scheduler": not overlap}
    llm = load("1.3", options=options, max_num_tokens=64)
    assert ("forced" in llm.info.features) is not overlap
    assert overlap or run(llm, STORY * 10, forced=[5, 6, 7, 8, 9]).token_ids == (5, 6, 7, 8, 9)
