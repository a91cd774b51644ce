"""The audit on small models, healthy and with one thing wrong."""

import re
from dataclasses import replace
from unittest.mock import patch

import pytest
from safetensors.torch import load_file, save_file

from pytest_trtllm import Audit, make_adapter
from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.parts import Part
from pytest_trtllm.core.precision import Precision
from pytest_trtllm.formats.prompts import PromptRow
from pytest_trtllm.tasks.audit.sensitivity import visible_errors
from pytest_trtllm.tasks.audit.task import from_config
from tests.backends.transformers.test_random_weights import synthesized
from tests.support.bench import Bench

from .rigs import DENSE, MIXTURE, PROMPTS, bench_of, best, changed, limited, rules, task

pytestmark = pytest.mark.slow

UP = "model.layers.2.mlp.up_proj.weight"
DOWN = "model.layers.2.mlp.down_proj.weight"
OUTPUT = "model.layers.1.self_attn.o_proj.weight"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return bench_of(tmp_path_factory.mktemp("dense"), DENSE)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return bench_of(tmp_path_factory.mktemp("mixture"), MIXTURE)


def assert_named(verdict, place, names, gain):
    suspect = best(verdict)
    assert (verdict.status, rules(verdict)) == ("regression", ["wrong-part"]), verdict
    assert (suspect["place"], sorted(suspect["names"])) == (place, names), verdict
    assert abs(1 + suspect["size"] - gain) <= suspect["margin"] < abs(gain - 1) / 2, verdict


def test_a_healthy_engine_passes_and_is_told_what_would_have_failed(dense):
    verdict = dense.verdict()
    figures = verdict.data["audit"]
    assert (verdict.status, figures["tokens"], len(figures["layers"])) == ("passed", 768, 4), (
        verdict
    )
    assert verdict.measured < verdict.limit
    assert "the median of 28 matrices" in verdict.details[0]
    assert 0.002 < figures["visible"]["matrix"] < 0.05


def test_a_running_server_gets_its_prompts_ids_from_the_oracle(dense):
    """Its client would otherwise import transformers, which takes longer than it generates."""
    served = Bench(dense.folder, task(), dtype="bfloat16", backend="openai", url="http://served")
    llm = dense.engine()
    with patch.object(llm, "generate", wraps=llm.generate) as generate:
        assert served.judge(llm).status == "passed"
    [requests] = generate.call_args.args
    assert [tuple(request.known_ids) for request in requests] == list(map(llm.encode, PROMPTS))


def test_an_error_that_a_pass_would_have_seen_does_fail(dense):
    visible = visible_errors(dense.examine(dense.engine()).measured.output.search)
    error = visible[Part("matrix", "mlp.up_proj", "layer 2", 2)]
    llm = dense.engine()
    # On the output, as so small a change of the weights would be lost in rounding them.
    up = llm.engine.model.get_submodule(UP.removesuffix(".weight"))
    up.forward = lambda x: (x.float() @ up.weight.float().T * (1 + 1.2 * error)).to(x.dtype)
    assert rules(dense.judge(llm)) == ["wrong-part"]


def test_a_kernel_that_truncates_instead_of_rounding_is_no_fault(dense):
    """As vLLM's attention does on CPUs. In so shallow a model it is much of the error."""
    llm = dense.engine()
    output = llm.engine.model.get_submodule("model.layers.0.self_attn.o_proj")
    output.forward = lambda x: (x.float() @ output.weight.float().T * 0.994).to(x.dtype)
    verdict = dense.judge(llm)
    assert (verdict.status, best(verdict)["t"] > 7) == ("passed", True), verdict


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_it_passes_in_the_other_precisions(dense, dtype):
    assert dense.verdict(dtype=dtype, max_batch_size=7).status == "passed"


def test_a_wrong_scale_is_named_with_its_size(dense):
    verdict = dense.judge(changed(dense, UP, lambda weight: weight.mul_(1.0625)))
    assert_named(verdict, "layer 2", ["mlp.down_proj", "mlp.up_proj"], 1.0625)
    layers = verdict.data["audit"]["layers"]
    assert layers.index(max(layers)) == 2
    assert max(layers) >= round(verdict.measured, 5)
    assert re.fullmatch(
        r"layer 2, down or up projection: acts like 1\.0\d+ times what it should be "
        r"\(99% interval 1\.0\d+ to 1\.0\d+\), which explains \d+% of the error",
        verdict.summary,
    )


@pytest.mark.parametrize(
    "limits", [{}, {"max_logprobs": 0}, {"without": ("temperature",)}], ids=str
)
def test_a_lost_head_is_named_on_any_evidence(dense, limits):
    llm = limited(changed(dense, OUTPUT, lambda weight: weight[:, 32:48].zero_()), **limits)
    assert_named(dense.judge(llm), "layer 1", ["head 2"], 0.0)


@pytest.mark.parametrize("limits", [{"max_logprobs": 0}, {"without": ("temperature",)}], ids=str)
def test_a_healthy_engine_passes_on_any_evidence(dense, limits):
    assert dense.judge(limited(dense.engine(), **limits)).status == "passed"


def test_a_wrong_scale_is_named_in_a_matrix_with_a_large_bias(tmp_path):
    """The scale of a matrix does not apply to its bias."""
    folder = synthesized(tmp_path, DENSE | {"mlp_bias": True})
    weights = load_file(folder / "model.safetensors")
    weights[DOWN.replace("weight", "bias")] *= 10
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    bench = Bench(folder, task(), dtype="bfloat16")
    verdict = bench.judge(changed(bench, DOWN, lambda weight: weight.mul_(1.25)))
    suspect = best(verdict)
    assert (suspect["place"], "mlp.down_proj" in suspect["names"]) == ("layer 2", True), verdict
    assert abs(suspect["size"] - 0.25) <= suspect["margin"] < 0.1, verdict


def test_a_matrix_that_is_rounded_to_four_bits_is_named(dense):
    from pytest_trtllm.backends.transformers.quantize import rounded

    down = "model.layers.3.mlp.down_proj.weight"
    verdict = dense.judge(
        changed(dense, down, lambda weight: weight.copy_(rounded(weight, "int4")))
    )
    suspect = best(verdict)
    assert (rules(verdict), suspect["kind"], suspect["place"]) == (
        ["wrong-part"],
        "damage",
        "layer 3",
    )
    assert list(suspect["names"]) == ["mlp.down_proj"]


def test_a_few_channels_with_the_wrong_scale_are_named(dense):
    down = "model.layers.1.mlp.down_proj.weight"
    verdict = dense.judge(changed(dense, down, lambda weight: weight[-3:].mul_(0.75)))
    suspect = best(verdict)
    assert (rules(verdict), suspect["kind"], suspect["place"], *suspect["names"]) == (
        ["wrong-part"],
        "channels",
        "layer 1",
        "mlp.down_proj",
    )


def test_more_top_logprobs_are_more_evidence(dense, monkeypatch):
    # No amount of evidence narrows that part of the interval.
    monkeypatch.setattr("pytest_trtllm.tasks.audit.search._ROUNDING_BIAS_SHARE", 0.0)
    llm = changed(dense, UP, lambda weight: weight.mul_(1.0625))
    with_twenty = best(dense.judge(llm))["margin"]
    assert best(dense.judge(limited(llm, max_logprobs=5)))["margin"] > 1.2 * with_twenty


@pytest.mark.parametrize("tokens", [0, 20])
def test_one_output_that_ends_early_fails(dense, tokens):
    llm = dense.engine()
    run = llm.run

    def run_cutting_the_last(requests):
        *others, last = run(requests)
        logprobs = last.logprobs[:tokens]
        beam = replace(last.beams[0], token_ids=last.token_ids[:tokens], logprobs=logprobs)
        return [*others, replace(last, beams=[beam])]

    llm.run = run_cutting_the_last
    assert rules(dense.judge(llm)) == ["cut-short"]


@pytest.mark.parametrize(
    ("fault", "rule", "kind", "name"),
    [
        ("fp8-activations", "wrong-part", "FP8", "self_attn.o_proj"),
        ("attention-scale", "known-fault", "probe", "attention-scale"),
    ],
)
def test_other_kinds_of_fault_are_named(dense, fault, rule, kind, name):
    verdict = dense.verdict(fault)
    assert (rules(verdict), best(verdict)["kind"], *best(verdict)["names"]) == ([rule], kind, name)


@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        ("nan", "not-finite"),
        ("bad-row", "outlier"),
        ("int4-weights", "over-margin"),
    ],
)
def test_faults_that_are_in_no_one_part_fail(dense, fault, rule):
    verdict = dense.verdict(fault)
    assert (verdict.status, rule in rules(verdict)) == ("regression", True), verdict
    assert "wrong-part" not in rules(verdict)


def test_an_engine_that_reads_a_prompt_otherwise_fails(dense):
    llm = dense.engine()
    row = llm.engine.row
    llm.engine.row = lambda request: replace(row(request), prompt=row(request).prompt[1:])
    assert rules(dense.judge(llm)) == ["tokenization"]


def test_an_engine_that_reports_well_but_samples_too_hot_fails(dense):
    llm = dense.engine()
    run = llm.run
    llm.run = lambda requests: run(
        [replace(r, sampling=replace(r.sampling, temperature=50.0)) for r in requests]
    )
    assert rules(dense.judge(llm)) == ["unlikely-tokens"]


def test_a_greedy_engine_that_picks_another_token_fails(dense):
    llm = limited(dense.engine("wrong-token"), without=("temperature",))
    assert rules(dense.judge(llm)) == ["not-greedy"]


def test_too_little_evidence_is_no_pass(dense):
    assert rules(dense.judge(limited(dense.engine(), without=("logprobs",)))) == ["obstacle"]
    short = Bench(dense.folder, task(max_new_tokens=8), dtype="bfloat16")
    assert rules(short.verdict()) == ["few-tokens"]


def test_weights_that_the_oracle_cannot_round_alike_are_no_pass(dense):
    llm = dense.engine()
    llm.info = replace(llm.info, precision=Precision("bfloat16", "q4_k_m"))
    verdict = dense.judge(llm)
    assert (verdict.status, rules(verdict)) == ("inconclusive", ["obstacle"])


def test_rounding_weights_that_are_stored_in_float32_is_no_fault(tmp_path, dense):
    import torch

    llm = dense.engine(dtype="float32")
    torch.manual_seed(0)
    for weight in llm.engine.model.parameters():
        weight.data *= 1 + 0.1 * torch.randn_like(weight)
    llm.engine.model.save_pretrained(tmp_path)
    for path in dense.folder.glob("*token*"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    verdict = Bench(tmp_path, task(), dtype="bfloat16").verdict()
    assert verdict.status == "passed", verdict


def test_a_healthy_mixture_passes_and_a_weak_expert_is_named(mixture):
    verdict = mixture.verdict()
    assert (verdict.status, "of the 24 experts" in verdict.details[1]) == ("passed", True), verdict
    llm = mixture.engine()
    layer = llm.engine.model.model.layers[1]
    [weight for weight in layer.parameters() if weight.ndim == 3][-1].data[5] *= 0.5
    assert_named(mixture.judge(llm), "layer 1", ["expert 5"], 0.5)


def test_adapters_are_audited(tmp_path, dense):
    adapter = make_adapter(tmp_path / "adapter", dense.folder, seed=1)
    rows = [PromptRow(prompt, lora_request=adapter) for prompt in PROMPTS]
    bench = Bench(dense.folder, Audit(rows, max_new_tokens=32, requests=24), dtype="bfloat16")
    assert bench.verdict().status == "passed"
    assert bench.verdict("ignored-alpha").status == "regression"


def test_streamed_layers_give_the_same_scores(dense):
    llm = changed(dense, UP, lambda weight: weight.mul_(1.0625))
    roomy = dense.examine(llm).measured.output.search
    streamed = Bench(dense.folder, task(), dtype="bfloat16", oracle_memory=1e-6)
    tight = streamed.examine(llm).measured.output.search
    assert [score.part for score in tight.scores] == [score.part for score in roomy.scores]
    assert tight.shares == pytest.approx(roomy.shares, abs=1e-3)
    assert tight.cause.size == pytest.approx(roomy.cause.size, abs=1e-3)


def test_an_encoder_decoder_model_is_audited_in_its_encoder_too(tmp_path):
    config = {"model_type": "t5", "num_layers": 2, "d_model": 64, "d_kv": 16, "d_ff": 96}
    config |= {"num_heads": 4, "vocab_size": 512, "decoder_start_token_id": 0}
    bench = bench_of(tmp_path, config, dtype="float16")
    name = "encoder.block.1.layer.1.DenseReluDense.wo.weight"
    verdict = bench.judge(changed(bench, name, lambda weight: weight.mul_(1.25)))
    assert (rules(verdict), best(verdict)["place"]) == (["wrong-part"], "encoder layer 1"), verdict


def test_the_number_of_requests_never_drops_a_prompt(tmp_path):
    assert len(from_config(tmp_path).requests) == len(set(from_config(tmp_path).requests)) == 48
    assert len(from_config(tmp_path, requests=12).requests) == 12
    assert len(Audit(["one", "two"]).requests) == 48
    with pytest.raises(ConfigError, match="would leave out some of the 24 prompts"):
        Audit(PROMPTS, requests=12)
    with pytest.raises(ConfigError, match="requests"):
        from_config(tmp_path, requests=3)
