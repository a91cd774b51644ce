"""The oracle's search for a known fault, on tokens that faulty engines sampled themselves."""

import json

import pytest

from pytest_trtllm import OutputConfig, Request, SamplingConfig
from pytest_trtllm.core.errors import Unsupported
from pytest_trtllm.core.precision import Precision
from tests.backends.transformers.test_random_weights import NARROW, synthesized
from tests.standin.fixtures import variant
from tests.support import models
from tests.support.bench import LocalOracle

pytestmark = pytest.mark.slow

LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "rope_theta": 1e5, **NARROW}
HALF = Precision("float16")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return synthesized(tmp_path_factory.mktemp("llama"), LLAMA)


def engine(folder, fault=None):
    return models.engine(folder, dtype="float16", options={"fault": fault} if fault else {})


def sampled(llm, logprobs=5):
    """Return the requests, tokens and logprobs of twelve outputs that the engine samples."""
    requests = [
        Request(
            list(range(step, 12 * step, step)),
            SamplingConfig(max_new_tokens=24, ignore_eos=True, temperature=1, top_k=512, seed=step),
            OutputConfig(logprobs=logprobs),
        )
        for step in range(3, 15)
    ]
    outputs = llm.generate(requests)
    return requests, [out.token_ids for out in outputs], [out.logprobs for out in outputs]


def search(folder, evidence, precision=HALF):
    return LocalOracle(models.deployment(folder)).search_faults(*evidence, precision, 3600)


def assert_sized(fit, name, truth):
    """An interval misses one time in twenty, so the truth need only lie within three margins."""
    assert (fit.name, fit.explains()) == (name, True), fit
    assert abs(fit.probe.size_of(truth / fit.original) - fit.size) < 3 * fit.margin
    assert fit.interval == pytest.approx((truth, truth), rel=0.02)


@pytest.mark.parametrize("logprobs", [5, 0], ids=["top-k", "chosen"])
def test_a_rope_base_of_10000_for_100000_is_named_with_its_interval(llama, tmp_path, logprobs):
    rope = {"rope_theta": 1e4, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
    fit = search(llama, sampled(engine(variant(llama, tmp_path / "wrong", config=rope)), logprobs))
    assert_sized(fit, "rope-base", 1e4)
    assert (fit.original, fit.share > 0.99) == (1e5, True)


def test_deepseeks_attention_scale_without_its_mscale_gets_the_right_size(shared, tmp_path):
    config = json.loads((shared / "cases/deepseek-v2-mscale/tiny/config.json").read_text())
    folder = synthesized(tmp_path, config)
    llm = engine(folder)
    for layer in llm.engine.model.model.layers:
        layer.self_attn.scaling = 48**-0.5
    assert_sized(search(folder, sampled(llm)), "attention-scale", 48**-0.5)


@pytest.mark.parametrize(
    ("layer_type", "names"),
    [
        ("full_attention", {"rope-layers"}),
        # Without YaRN on the one full layer, no layer has any scaling.
        ("sliding_attention", {"rope-layers", "rope-unscaled"}),
    ],
)
def test_olmos_rope_of_one_layer_type_on_all_layers_is_named(shared, tmp_path, layer_type, names):
    case = shared / "cases/olmo3-yarn-on-sliding-layers/tiny/config.json"
    folder = synthesized(tmp_path, json.loads(case.read_text()) | NARROW)
    llm = engine(folder)
    rotary = llm.engine.model.model.rotary_emb
    rotary.register_forward_pre_hook(lambda _, args: (*args[:2], layer_type))
    fit = search(folder, sampled(llm))
    assert (fit.name in names, fit.explains(), fit.share > 0.99) == (True, True, True), fit


@pytest.mark.parametrize(
    ("model_type", "read_as", "variant_word"),
    [("llama", "helium", "neighbours"), ("helium", "llama", "half")],
)
def test_rope_on_the_wrong_pairs_is_named(tmp_path, model_type, read_as, variant_word):
    """Helium is a Llama whose RoPE rotates neighbouring channels."""
    config = LLAMA | {"model_type": model_type, "head_dim": 16, "rms_norm_eps": 1e-6}
    folder = synthesized(tmp_path, config)
    misread = {"model_type": read_as, "architectures": [f"{read_as.title()}ForCausalLM"]}
    fit = search(folder, sampled(engine(variant(folder, tmp_path / "wrong", config=misread))))
    assert (fit.name, variant_word in fit.variant, fit.share > 0.99) == ("rope-pairs", True, True)


def test_an_ignored_sliding_window_is_named(tmp_path):
    folder = synthesized(tmp_path, LLAMA | {"model_type": "mistral", "sliding_window": 16})
    wrong = variant(folder, tmp_path / "wrong", config={"sliding_window": None})
    fit = search(folder, sampled(engine(wrong)))
    assert (fit.name, fit.explains()) == ("no-window", True)


@pytest.mark.parametrize(
    ("fault", "name", "declared"),
    [
        ("fp8-weights", "fp8-weights", Precision("float16", quantization="fp8")),
        ("fp8-kv-cache", "fp8-kv", Precision("float16", kv_cache_dtype="fp8")),
    ],
)
def test_fp8_is_named_unless_it_is_declared(llama, fault, name, declared):
    evidence = sampled(engine(llama, fault))
    fit = search(llama, evidence)
    assert (fit.name, fit.explains()) == (name, True), fit
    other = search(llama, evidence, declared)
    assert other is None or not other.explains()


def test_fp8_experts_are_named(tmp_path):
    experts = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
    folder = synthesized(tmp_path, LLAMA | experts)
    fit = search(folder, sampled(engine(folder, "fp8-weights")))
    assert (fit.name, fit.share > 0.8) == ("fp8-weights", True), fit


def test_matrices_that_are_fused_before_they_are_rounded_are_told_apart(llama):
    import torch

    llm = engine(llama)
    for layer in llm.engine.model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        qkv = attention.q_proj, attention.k_proj, attention.v_proj
        for group in (qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]):
            scale = torch.cat([linear.weight for linear in group]).abs().max().float() / 448
            for linear in group:
                codes = (linear.weight.float() / scale).to(torch.float8_e4m3fn)
                linear.weight.data.copy_(codes.float() * scale)
    fit = search(llama, sampled(llm))
    assert (fit.name, "fused" in fit.variant, fit.share > 0.95) == ("fp8-weights", True, True), fit


@pytest.mark.parametrize("fault", [None, "skipped-feed-forward", "int4-weights"])
def test_no_fault_is_named_for_rounding_or_for_other_damage(llama, fault):
    fit = search(llama, sampled(engine(llama, fault)))
    assert fit is None or not fit.explains(), fit


def test_missing_and_masked_logprobs_are_left_out(llama):
    requests, paths, logprobs = sampled(engine(llama, "attention-scale"))
    damaged = [[{}, {5: float("nan")}, {6: -9999.0, 7: 0.0}, *steps[3:20]] for steps in logprobs]
    assert_sized(search(llama, (requests, paths, damaged)), "attention-scale", 1.05 * 16**-0.5)
    assert search(llama, (requests, paths, [[] for _ in paths])) is None


def test_a_search_that_runs_out_of_time_says_so(llama):
    oracle = LocalOracle(models.deployment(llama))
    with pytest.raises(Unsupported, match="--trtllm-search-timeout"):
        oracle.search_faults(*sampled(engine(llama)), HALF, -1)
