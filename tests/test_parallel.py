"""Real ranks, judged against the references of a single one."""

import pytest

from pytest_trtllm.core.errors import Unavailable
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.store.bundled import bundled

LLAMA = {"model": str(bundled("suites") / "models" / "llama"), "no_weights": True}


@pytest.mark.parametrize(
    ("layout", "fault"),
    [
        ("tp", "dropped-all-reduce"),
        ("tp", "doubled-all-reduce"),
        ("pp", "dropped-handover"),
        ("pp", "doubled-handover"),
    ],
)
def test_a_wrong_exchange_between_ranks_is_a_regression(project, layout, fault):
    row = {**LLAMA, layout: 2, "dtype": "float32", "device": "cpu", "options": {"fault": fault}}
    project.write("accuracy.yaml", {"backend": "transformers", "models": [row]})
    outcome = project.run("--trtllm-config", "accuracy.yaml", "-m", f"accuracy and {layout}2")
    assert (outcome.code, outcome.statuses) == (1, ["regression"]), outcome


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
