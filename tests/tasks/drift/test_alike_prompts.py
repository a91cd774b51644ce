"""Prompts from one template share their rounding error, which is no fault of the engine."""

import pytest

from pytest_trtllm import Drift
from pytest_trtllm.tasks.drift import sharing
from tests.support.bench import Bench

from ..workloads.cache_rigs import short

SYSTEM = "You are a helpful assistant for a ferry company. Answer briefly and politely.\nUser: "


def test_the_shared_context_is_averaged_over_pairs_of_requests():
    first, second = [0, *[1] * 9], [0, *[2] * 9]
    assert sharing.shared_context([first, second], [0, 0]) == 0
    assert sharing.shared_context([first, first], [20, 20]) == pytest.approx(9 / 20)
    assert sharing.shared_context([first, first, second], [0] * 3) == pytest.approx(0.9 / 3)


@pytest.mark.slow
def test_the_bundled_prompts_count_as_independent():
    rows = short().reference.rows
    assert sharing.phrase_labels([[ids[0] for ids in row["ids"]] for row in rows]) is None
    assert sharing.shared_context([row["prompt"] for row in rows], [36] * len(rows)) < 0.001


@pytest.mark.slow
def test_a_healthy_engine_follows_no_probe_on_templated_prompts(pythia):
    prompts = [f"{SYSTEM}Tell me about the number {n} and rivers.\nAssistant:" for n in range(24)]
    bench = Bench(pythia, Drift(prompts, max_new_tokens=12), dtypes=["float16"])
    verdict = bench.verdict(dtype="float16")
    assert {finding["rule"] for finding in verdict.data["findings"]} <= {"few-crossings"}
    t_values = [abs(size) / error for size, error, _ in verdict.data["probes"].values()]
    assert max(t_values) < 3, verdict.data["probes"]
    assert bench.verdict("attention-scale", dtype="float16").status == "regression"
