"""The direction of drift on real models, with planted faults and with changed configs."""

import copy
import json
import re
from dataclasses import replace

import pytest

from pytest_trtllm import Drift, Similarity
from pytest_trtllm.core.precision import Precision
from pytest_trtllm.store.references import Reference
from pytest_trtllm.tasks.drift import signatures
from pytest_trtllm.tasks.similarity import task as similarity
from pytest_trtllm.tasks.task import JudgeInputs
from pytest_trtllm.tasks.workloads.long import Long
from pytest_trtllm.tasks.workloads.unbroken import UnbrokenDecode
from tests.backends.transformers.test_random_weights import NARROW, synthesized
from tests.standin.fixtures import variant
from tests.support.bench import Bench
from tests.support.drifts import rules_of

from ..workloads.cache_rigs import short, told

pytestmark = pytest.mark.slow

PROMPTS = [list(range(step, 12 * step, step)) for step in range(3, 19)]
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "original_max_position_embeddings": 32}


def number_in(verdict):
    return float(re.search(r"acts like ([\d.,e-]+), not", verdict.summary)[1].replace(",", ""))


def unsigned(bench):
    plain = copy.copy(bench)
    plain.reference = replace(bench.reference, signatures={})
    return plain


def changed(bench, folder, **config):
    other = copy.copy(bench)
    other.folder = variant(bench.folder, folder, config=config)
    return other


@pytest.mark.parametrize(
    ("fault", "probe", "truth"),
    [("rope-base-10", "rope-base", 9000), ("embedding-scale", "embedding-scale", 0.97)],
)
def test_a_fault_under_the_floor_is_named_at_its_size_and_unseen_without_signatures(
    fault, probe, truth
):
    run = short().examine(short().engine(fault, dtype="float16"))
    verdict = run.verdict()
    assert (verdict.status, verdict.data["fault"]) == ("regression", probe), verdict
    assert number_in(verdict) == pytest.approx(truth, rel=0.02)
    assert verdict.measured > verdict.limit
    assert "pattern" not in verdict.data
    older = replace(run, inputs=replace(run.inputs, reference=unsigned(short()).reference))
    assert [found["rule"] for found in older.verdict().data["findings"]] == ["no-signatures"]


@pytest.mark.parametrize("info", [{"without": ["forced"]}, {"max_logprobs": 0}])
def test_an_engine_that_is_re_anchored_or_reports_one_logprob_is_judged_so_too(info):
    verdict = short().judge(told(short().engine("attention-scale", dtype="float16"), **info))
    assert verdict.data["fault"] == "attention-scale", verdict
    assert number_in(verdict) == pytest.approx(1.05 * 32**-0.5, rel=0.02)
    assert short().judge(told(short().engine(dtype="float16"), **info)).status == "passed"


def test_a_pass_compares_every_step_and_says_what_it_would_have_seen():
    verdict = short().verdict(dtype="float16")
    assert (verdict.status, verdict.data["steps"]) == ("passed", 24 * 36)
    claim = r"would have failed this check: .*attention scale ([\d.]+)%.* RoPE base \d"
    seen = re.search(claim, str(verdict))
    assert float(seen[1]) < 1.5
    assert re.search("could go unseen: .*INT8 KV cache", str(verdict))


@pytest.mark.parametrize("fault", ["scaled-matrix", "clipped-activations", "int4-weights"])
def test_a_fault_without_a_probe_is_not_named(fault):
    verdict = short().verdict(fault, dtype="float16")
    assert (verdict.status, verdict.data.get("fault")) == ("regression", None)
    assert "pytest-trtllm locate" in str(verdict)


def test_probes_that_healthy_runs_follow_are_dropped_and_the_verdict_says_so():
    assert "attention-scale" in short().reference.signatures["dropped"]["bfloat16"]
    verdict = short().verdict(dtype="bfloat16")
    assert verdict.data["probes"] == {}
    assert re.search("rounding has a similar effect on this model: .*attention scale", str(verdict))


def test_a_quantised_run_is_measured_from_its_baseline():
    def quantized(*faults):
        from pytest_trtllm.backends.transformers.faults import plant

        llm = told(short().engine("int4-weights"), precision=Precision("float32", "int4"))
        for fault in faults:
            plant(fault, llm.engine)
        return llm

    baseline, _ = short().accept(quantized())
    assert short().judge(quantized(), baseline).status == "passed"
    verdict = short().judge(quantized("attention-scale"), baseline)
    assert verdict.status == "regression", verdict
    older = replace(baseline, rows=[{"drift": row["drift"]} for row in baseline.rows])
    verdict = short().judge(quantized("attention-scale"), older)
    assert (verdict.status, rules_of(verdict)[0]) == ("inconclusive", "no-residuals")
    assert "--trtllm-accept" in verdict.summary


def test_a_fresh_baseline_without_logprobs_is_called_that():
    baseline, _ = short().accept(told(short().engine(), without=["logprobs"]))
    [notice] = short().judge(short().engine(), baseline).data["notices"]
    assert "accepted without logprobs" in notice


@pytest.mark.parametrize(
    ("probe", "config", "wrong"),
    [
        (
            "logit-cap",
            {"model_type": "gemma2", "final_logit_softcapping": 9.0},
            {"final_logit_softcapping": 12.0},
        ),
        ("window", {"model_type": "mistral", "sliding_window": 16}, {"sliding_window": 17}),
        ("activation", {"model_type": "llama"}, {"hidden_act": "gelu"}),
        ("norm-epsilon", {"model_type": "llama", "rms_norm_eps": 1e-3}, {"rms_norm_eps": 1e-2}),
        (
            "router-norm",
            {"model_type": "qwen3_moe", "num_experts": 8, **EXPERTS},
            {"norm_topk_prob": True},
        ),
        (
            "rope-factor",
            {"model_type": "llama", "rope_parameters": {**YARN, "factor": 4.0}},
            {"rope_parameters": {**YARN, "factor": 3.0}},
        ),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, probe, config, wrong):
    folder = synthesized(
        tmp_path, {"num_hidden_layers": 2, "tie_word_embeddings": False, **NARROW, **config}
    )
    bench = Bench(folder, Drift(PROMPTS, max_new_tokens=24), dtypes=("float16",))
    assert bench.verdict(dtype="float16").status == "passed"
    verdict = changed(bench, tmp_path / "export", **wrong).verdict(dtype="float16")
    assert verdict.data.get("fault") == probe, verdict


def test_a_probe_that_does_not_fit_a_family_is_left_out(tmp_path, monkeypatch):
    from pytest_trtllm.backends.oracle.probes import AppliedProbes

    monkeypatch.delattr(AppliedProbes, "rope_base")
    folder = synthesized(tmp_path, {"model_type": "llama", "num_hidden_layers": 2, **NARROW})
    verdict = Bench(folder, Drift(PROMPTS)).verdict()
    assert (verdict.status, "attention-scale" in verdict.data["probes"]) == ("passed", True)
    assert "RoPE" not in str(verdict)


def test_a_lost_router_bias_is_named(tmp_path):
    from safetensors.torch import load_file, save_file

    sizes = {"n_routed_experts": 8, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
    latent = {
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "num_key_value_heads": 4,
    }
    config = {"model_type": "deepseek_v3", "num_hidden_layers": 2, **NARROW, **EXPERTS}
    lost = synthesized(tmp_path, config | sizes | latent)
    weights = load_file(lost / "model.safetensors")
    biases = [name for name in weights if name.endswith("e_score_correction_bias")]
    weights |= {name: weights[name] * 0 for name in biases}
    save_file(weights, lost / "model.safetensors", {"format": "pt"})
    for name in biases:
        weights[name][::2] = 0.05
    model = variant(lost, tmp_path / "model", model={})
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    bench = Bench(model, Drift(PROMPTS, max_new_tokens=24), dtypes=("float16",))
    assert bench.verdict(dtype="float16").status == "passed"
    bench.folder = lost
    assert bench.verdict(dtype="float16").data.get("fault") == "router-bias"


def test_a_rope_factor_of_8_for_32_is_caught_in_bfloat16(shared, tmp_path):
    config = json.loads((shared / "cases/rope-factor-8-for-32/config.json").read_text())
    bench = Bench(synthesized(tmp_path, config), Long(4608), dtypes=("bfloat16",))
    rope = {**config["rope_scaling"], "factor": 8.0}
    export = changed(bench, tmp_path / "export", rope_scaling=rope)
    verdict = export.verdict(dtype="bfloat16")
    assert verdict.data.get("fault") == "rope-factor", verdict
    assert number_in(verdict) == pytest.approx(8, rel=0.2)
    findings = bench.verdict(dtype="bfloat16").data["findings"]
    assert [found["rule"] for found in findings] == ["coverage"]


def test_long_names_a_fault_of_each_token_from_its_short_prompts(tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 2, "max_position_embeddings": 1200}
    bench = Bench(synthesized(tmp_path, config | NARROW), Long(1200), dtypes=("float16",))
    rows = [row["probes"] for row in bench.reference.signatures["rows"]]
    assert [sum(n in row for row in rows) for n in ("embedding-scale", "rope-base")] == [8, 12]
    assert bench.verdict(dtype="float16").status == "passed"
    assert bench.verdict("embedding-scale", dtype="float16").data["fault"] == "embedding-scale"


class TestAMixtureOfExperts:
    @pytest.fixture(scope="class")
    @classmethod
    def bench(cls, tmp_path_factory):
        config = {"model_type": "mixtral", "num_hidden_layers": 3, "num_local_experts": 8}
        folder = synthesized(tmp_path_factory.mktemp("mixture"), config | NARROW)
        return Bench(folder, Drift(PROMPTS), dtypes=("float16",))

    def test_one_bad_row_fails_where_the_routers_near_ties_are_known(self, bench):
        assert bench.verdict(dtype="float16", max_batch_size=5).status == "passed"
        verdict = bench.verdict("bad-row", dtype="float16")
        assert (verdict.status, verdict.data["worst"]["request"]) == ("regression", 5)
        blanket = unsigned(bench).verdict("bad-row", dtype="float16")
        rules = [[found["rule"] for found in one.data["findings"]] for one in (verdict, blanket)]
        assert ["outlier" in found for found in rules] == [True, False]
        assert (blanket.status != "passed", "no-signatures" in rules[1]) == (True, True)

    def test_one_bad_row_does_not_pass_the_unbroken_decode(self, bench):
        decode = Bench(bench.folder, UnbrokenDecode(128, 256), dtypes=("bfloat16",))
        assert decode.verdict(dtype="bfloat16").status == "passed"
        run = decode.examine(decode.engine("bad-row", dtype="bfloat16"))
        assert run.verdict().status != "passed"
        assert "some-outliers" in [finding.rule for finding in run.findings]
        # Were this rounding, a baseline that is accepted with a reason would cure it.
        baseline = Reference(run.candidate().rows, run.candidate().facts, {})
        accepted = replace(run, inputs=replace(run.inputs, baseline=baseline))
        assert "some-outliers" not in [finding.rule for finding in accepted.findings]

    def test_a_probe_keeps_the_oracles_experts(self, bench):
        assert bench.reference.signatures["dropped"] == {"float16": []}
        assert bench.verdict("attention-scale", dtype="float16").data["fault"] == "attention-scale"
        # 1% is half the probe, and so near its limit here that the processor decides on the name.
        slight = bench.verdict("attention-scale-1", dtype="float16")
        assert slight.status == "regression"
        assert slight.data["probes"]["attention-scale"][0] == pytest.approx(0.5, abs=0.1)

    def test_similarity_allows_for_a_routing_flip_at_that_step_alone(self, bench):
        texts = Bench(bench.folder, Similarity(PROMPTS), dtypes=("bfloat16",))
        flip_drifts = signatures.rerouted(texts.reference, 0, "bfloat16")
        known, blind = (
            similarity.near_tie_allowance(JudgeInputs(one.reference, None, 0.01), 0, "bfloat16")
            for one in (texts, unsigned(texts))
        )
        more = [known(at) - blind(at) for at in range(len(flip_drifts))]
        assert min(more) < 0.05 < max(more)
