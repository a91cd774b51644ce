"""Real ranks, judged against the references of a single one."""

import pytest

from pytest_trtllm.core.errors import Unavailable
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.store.bundled import bundled

pytestmark = pytest.mark.slow

LLAMA = {"model": str(bundled("suites") / "models" / "llama"), "no_weights": True}


FAULTS = {
    "tp": ("dropped-all-reduce", "doubled-all-reduce"),
    "pp": ("dropped-handover", "doubled-handover"),
}


@pytest.mark.parametrize("layout", FAULTS)
def test_a_wrong_exchange_between_ranks_is_a_regression(project, layout):
    """suites/quick.yaml has the healthy ranks. Few steps are enough here, and ranks are slow."""
    row = {**LLAMA, layout: 2, "dtype": "float32", "device": "cpu"}
    row["suites"] = [{"drift": {"max_new_tokens": 3}}]
    row["configs"] = [{"options": {"fault": fault}} for fault in FAULTS[layout]]
    project.write("accuracy.yaml", {"backend": "transformers", "models": [row]})
    selection = ("-m", f"accuracy and {layout}2")
    outcome = project.run("--trtllm-config", "accuracy.yaml", "--trtllm-record", *selection)
    assert (outcome.code, outcome.statuses) == (1, ["regression"] * 2), outcome
    assert all(result["measured"] > result["limit"] for result in outcome.results)


def test_a_pipeline_runs_a_model_whose_norm_and_cache_have_other_names(project, pythia):
    project.write("prompts.txt", "The ferry leaves at\nOnce\n")
    row = {"model": str(pythia), "pp": 2, "device": "cpu", "prompts": "prompts.txt"}
    project.write("accuracy.yaml", {"backend": "transformers", "models": [row]})
    outcome = project.run("--trtllm-config=accuracy.yaml", "--trtllm-record")
    assert (outcome.code, outcome.statuses) == (0, ["recorded"]), outcome


def test_a_layout_that_cannot_divide_the_model_is_refused_before_loading(project, pythia):
    outcome = project.run(
        "--trtllm-model", pythia, "--trtllm-backend=transformers", "--trtllm-tp=3"
    )
    assert (outcome.statuses, outcome.report["loads"]) == (["config error"], [])
    assert "tp=3" in outcome.text


def test_an_older_transformers_skips_with_the_reason(monkeypatch):
    import transformers.distributed

    from pytest_trtllm.backends.transformers.ranks import rank_options

    monkeypatch.setattr(transformers.distributed, "DistributedConfig", lambda tp_size=None: None)
    with pytest.raises(Unavailable, match="too old for pp_size"):
        rank_options(LLMSpec("model", pp=2))
