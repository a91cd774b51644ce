"""Adapters on two real ranks, run as a user would."""

import json

import pytest

from pytest_trtllm.core.generation import Adapter
from tests.support import models

from .asking import PROMPT, ask, scores

USERS_TEST = """
    import json
    from pathlib import Path

    import pytest
    from pytest_trtllm import Adapter, OutputConfig, Request, SamplingConfig
    from pytest_trtllm.core.errors import Unsupported
    from pytest_trtllm.store.adapters import make_adapter

    @pytest.mark.llm({model!r}, dtype="float32", lora={{"max_rank": 8, "gpu": 2, "cpu": 2}})
    @pytest.mark.parallel(tp=2)
    def test_own(llm, llm_model_dir):
        with pytest.raises(Unsupported, match="max_rank"):
            llm.generate([Request("a", adapter=make_adapter("large", llm_model_dir, rank=16))])
        adapters = [
            make_adapter("0", llm_model_dir, targets=["qkv_proj", "gate_up_proj"]),
            None,
            make_adapter("2", llm_model_dir, seed=2),
            make_adapter("3", llm_model_dir, seed=3, rank=3),
        ]
        settings = SamplingConfig(max_new_tokens=4, ignore_eos=True), OutputConfig(logprobs=0)
        outputs = llm.generate([Request({prompt!r}, *settings, one) for one in adapters * 2])
        found = [[max(step.values()) for step in output.logprobs] for output in outputs]
        Path("found.json").write_text(json.dumps(found))
"""


def test_fused_modules_at_tp2_agree_with_tp1_through_evictions(project, tiny):
    project.write("test_own.py", USERS_TEST.format(model=str(tiny("phi3")), prompt=PROMPT))
    outcome = project.pytest("--trtllm-backend=transformers")
    assert outcome.code == 0, outcome
    adapters = [Adapter(project.folder / name) if name else None for name in ("0", "", "2", "3")]
    llm = models.engine(tiny("phi3"), dtype="float32", lora={})
    alone = [scores(output) for output in llm.generate(list(map(ask, adapters)))]
    assert len(set(map(tuple, alone))) == 4
    sharded = json.loads((project.folder / "found.json").read_text())
    assert sharded == [pytest.approx(steps, abs=2e-4) for steps in alone * 2]


def test_the_fused_variant_on_a_model_whose_adapters_are_sharded_too(project):
    row = {"model": models.PYTHIA, "revision": models.REVISIONS[models.PYTHIA]}
    config = {"dtype": "float32", "suites": [{"lora": {"variants": ["fused"]}}]}
    path = project.write("accuracy.yaml", {"models": [{**row, "configs": [config]}]})
    outcome = project.run("--trtllm-config", path, "--trtllm-backend=transformers")
    assert (outcome.code, outcome.statuses) == (0, ["passed"]), outcome
    assert "ran at tp=2" in " ".join(outcome.results[0]["details"])
