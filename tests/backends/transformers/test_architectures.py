"""Today's architectures with random weights. The configs are those of ../shared/cases."""

import json

import pytest
from safetensors.torch import load_file

from pytest_trtllm import Drift
from pytest_trtllm.backends.transformers import synthetic
from pytest_trtllm.core.errors import ConfigError, Unsupported
from tests.support import models
from tests.support.bench import Bench, LocalOracle

from .test_random_weights import PROMPTS, synthesized

pytestmark = pytest.mark.slow


@pytest.fixture
def made(shared, tmp_path):
    def make(case, layers=None):
        config = json.loads((shared / "cases" / case / "model/config.json").read_text())
        return synthesized(tmp_path / str(layers), config, layers)

    return make


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("case", "layers"),
    [
        ("gemma-random-weights-blind", None),
        ("gemma4-shared-kv-layers", 3),
        ("qwen3-next-two-layers", 2),
        ("kimi-k2-model-type", None),
        ("nemotron-layers-ignored", 3),
    ],
)
def test_it_passes_and_a_fault_shows(made, case, layers):
    bench = Bench(made(case, layers), Drift(PROMPTS), no_weights=True)
    assert bench.verdict().status == "passed"
    assert bench.verdict("int4-weights").status == "regression"


def test_a_cut_keeps_each_kind_of_layer_or_names_the_fewest(made):
    assert config_of(made("nemotron-layers-ignored", 3))["hybrid_override_pattern"] == "M*-"
    with pytest.raises(ConfigError, match="set layers to 3 or more"):
        made("nemotron-layers-ignored", 2)


def test_a_cut_keeps_a_layer_that_shares_its_cache(made):
    config = config_of(made("gemma4-shared-kv-layers", 3))
    assert config["layer_types"] == ["sliding_attention", "full_attention", "full_attention"]
    assert config["num_kv_shared_layers"] == 1


def test_buffers_are_drawn(made):
    stored = load_file(made("router-bias-is-zero") / "model.safetensors")
    assert stored["model.layers.1.mlp.gate.e_score_correction_bias"].std() > 0.03
    stored = load_file(made("deepseek-v4-float16-floor", 4) / "model.safetensors")
    table = next(tensor for name, tensor in stored.items() if name.endswith("tid2eid"))
    assert (len(table.unique()), bool((table[:, 0] == table[:, 1]).any())) == (8, False)


def test_a_dtype_that_cannot_run_loses_only_its_own_floor(made):
    oracle = LocalOracle(models.deployment(made("deepseek-v4-float16-floor", 4)))
    assert oracle.runs_in("bfloat16")

    def float16_fails(_, given):
        if str(given[0].dtype) == "torch.float16":
            raise RuntimeError("expected m1 and m2 to have the same dtype")

    oracle._loaded.engine.model.lm_head.register_forward_pre_hook(float16_fails)
    assert [oracle.runs_in(d) for d in ("float16", "bfloat16", "float32")] == [False, True, True]


def test_prefix_reuse_is_refused_for_recurrent_layers(made):
    with pytest.raises(Unsupported, match="no recurrent layers"):
        models.engine(made("hybrid-reuse-crash"), options={"kv_cache_config": {}})


def test_a_random_model_that_only_repeats_itself_is_not_recorded(made, monkeypatch):
    monkeypatch.setattr(synthetic, "_is_norm", lambda module: False)
    with pytest.raises(Unsupported, match="a pass would mean nothing"):
        Bench(made("gemma-random-weights-blind"), Drift(PROMPTS), no_weights=True)
