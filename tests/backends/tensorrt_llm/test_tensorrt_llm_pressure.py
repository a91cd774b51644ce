"""`pressure` passes on TensorRT-LLM only if it evicted a prefix or paused a request."""

import re

import pytest

from pytest_trtllm.tasks.workloads.pressure import Pressure
from tests.standin.fixtures import load, release  # noqa: F401 - fixtures
from tests.tasks.workloads.cache_rigs import shipped

# ruff: noqa: F811 - a fixture is used by its name
V1 = {"use_kv_cache_manager_v2": False}
NO_REUSE = {"enable_block_reuse": False}


@pytest.mark.parametrize(
    ("cache", "policy", "max_tokens", "status"),
    [
        # The stand-in's V2 holds 3,072 tokens: max_seq_len on the GPU, and as much on the host.
        ({}, "GUARANTEED_NO_EVICT", 6000, "passed"),
        ({}, "GUARANTEED_NO_EVICT", 2000, "inconclusive"),
        (NO_REUSE, "MAX_UTILIZATION", 6000, "inconclusive"),
        ({**V1, "host_cache_size": 10**6}, "GUARANTEED_NO_EVICT", 2000, "inconclusive"),
        ({**V1, **NO_REUSE}, "GUARANTEED_NO_EVICT", 2000, "inconclusive"),
        ({**V1, **NO_REUSE}, "MAX_UTILIZATION", 2000, "passed"),
    ],
    ids=["v2", "v2-not-filled", "v2-no-reuse", "host-tier", "only-waiting", "pausing"],
)
def test_a_pass_needs_eviction_or_pausing(
    load, tmp_path_factory, cache, policy, max_tokens, status
):
    bench = shipped(tmp_path_factory, Pressure(max_tokens=max_tokens))
    options = {
        "kv_cache_config": {"max_tokens": 1024, **cache},
        "scheduler_config": {"capacity_scheduler_policy": policy},
    }
    verdict = bench.judge(load("1.4", bench.folder, max_seq_len=1536, options=options))
    assert verdict.status == status, verdict
    assert {finding["rule"] for finding in verdict.data["findings"]} <= {"coverage", "obstacle"}
    if status == "passed":
        # Evictions are counted only with block reuse, and there must be some.
        evicted = [int(count) for count in re.findall(r"(\d+) of 16 prompts", str(verdict))]
        assert bool(evicted) == cache.get("enable_block_reuse", True), verdict
        assert 0 not in evicted, verdict
