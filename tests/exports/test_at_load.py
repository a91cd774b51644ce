"""Engines that quantise at load are judged against the original, rounded as they round it."""

import threading
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from pytest_trtllm.backends.oracle import model as oracle_model
from pytest_trtllm.backends.quantized import simulation
from pytest_trtllm.backends.quantized.at_load import quantised_weights
from pytest_trtllm.core.capabilities import with_rounding
from pytest_trtllm.runner.load_rounding import confirm_rounding
from tests.backends.transformers.test_random_weights import NARROW, synthesized
from tests.support import models, openai_fixtures, openai_servers
from tests.support.openai_servers import VLLM, SGLang

connect = openai_fixtures.connect
LAYER = "model.layers.1."
FUSED = [
    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    ["mlp.gate_proj", "mlp.up_proj"],
    ["self_attn.o_proj"],
    ["mlp.down_proj"],
]


def deployed(folder, backend="openai", **fields):
    return with_rounding(models.deployment(folder, backend=backend, **fields))


def rounded_state(deployment):
    weights = quantised_weights(deployment)
    return dict(weights.state(weights, torch.float32))


def as_vllm(matrix):
    """Round a whole matrix to FP8 with torch's own cast."""
    scale = matrix.float().abs().max() / 448
    return (matrix.float() * (1 / scale)).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def test_vllm_has_one_scale_for_each_fused_matrix_and_rounds_nothing_else(originals):
    stored = load_file(originals["smollm"] / "model.safetensors")
    rounded = rounded_state(deployed(originals["smollm"], quantization="fp8"))
    for members in FUSED:
        names = [f"{LAYER}{member}.weight" for member in members]
        expected = as_vllm(torch.cat([stored[name] for name in names]))
        assert torch.equal(torch.cat([rounded[name] for name in names]), expected)
    changed = {name for name in stored if not torch.equal(stored[name], rounded[name].bfloat16())}
    assert changed == {name for name in stored if name.endswith("_proj.weight")}


def test_each_rank_of_an_older_vllm_rounds_its_own_shard(originals):
    stored = load_file(originals["smollm"] / "model.safetensors")
    whole = deployed(originals["smollm"], quantization="fp8")
    rounded = rounded_state(replace(whole, rounding=replace(whole.rounding, shards=3)))
    down = f"{LAYER}mlp.down_proj.weight"
    assert torch.equal(rounded[down][:, 512:1024], as_vllm(stored[down][:, 512:1024]))
    names = [f"{LAYER}self_attn.{member}_proj.weight" for member in "qkv"]
    last_rank, expected = (
        torch.cat([state[name].chunk(3)[2] for name in names]) for state in (rounded, stored)
    )
    assert torch.equal(last_rank, as_vllm(expected))


def test_each_expert_has_its_own_scales_and_the_router_none(originals):
    deployment = deployed(originals["granitemoe"], quantization="fp8")
    plain, rounded = (
        oracle_model.load(variant, "cpu").model.model.layers[1].block_sparse_moe
        for variant in (deployment.unquantised(), deployment)
    )
    for (name, before), after in zip(plain.named_parameters(), rounded.parameters(), strict=True):
        expected = before if "router" in name else torch.stack(list(map(as_vllm, before)))
        assert torch.equal(after, expected), name


@pytest.mark.parametrize("family", ["smollm", "mixtral"])
def test_the_floor_simulates_inputs_that_are_rounded_by_token(originals, family):
    deployment = deployed(originals[family], quantization="fp8")
    model = oracle_model.load(deployment, "cpu").model
    projection, inputs = model.model.layers[0].self_attn.o_proj, []
    with simulation.simulate(model, deployment):
        projection.register_forward_hook(lambda _, args, __: inputs.append(args[0][0]))
        model(torch.arange(40, 48)[None])
    codes = inputs[0] / inputs[0].abs().amax(1, keepdim=True) * 448
    assert torch.allclose(codes, codes.to(torch.float8_e4m3fn).float(), rtol=1e-4)


def test_tensorrt_llm_scales_a_row_to_8_and_rounds_ties_away_from_zero(originals):
    fields = {"flow": "engine", "quantization": "int4"}
    deployment = deployed(originals["smollm"], "tensorrt-llm", **fields)
    assert not deployment.quantises_at_run_time
    name = f"{LAYER}mlp.up_proj.weight"
    stored = load_file(originals["smollm"] / "model.safetensors")[name].double()
    scales = stored.abs().amax(1, keepdim=True) / 8
    assert ((stored / scales).frac().abs() == 0.5).any()
    codes = (stored.sign() * (stored.abs() / scales + 0.5).floor()).clamp(-8, 7)
    assert torch.equal(rounded_state(deployment)[name].double(), codes * scales)


@pytest.mark.parametrize("scheme", ["int8", "int4", "fp8"])
def test_the_embedded_engine_builds_the_oracles_weights(originals, tmp_path, scheme):
    from pytest_trtllm.backends.transformers.backend import TransformersBackend

    deployment = deployed(originals["smollm"], "transformers", dtype="float32", quantization=scheme)
    TransformersBackend.build(deployment, str(tmp_path))
    built = load_file(tmp_path / "model.safetensors")
    for name, values in rounded_state(deployment).items():
        assert torch.equal(built[name], values.float()), name


@pytest.mark.parametrize(
    ("family", "backend", "fields"),
    [
        ("smollm", "openai", {"quantization": "fp8_per_block"}),
        ("gpt_oss", "openai", {"quantization": "fp8"}),
        ("smollm", "tensorrt-llm", {"flow": "engine", "quantization": "fp8"}),
        ("smollm", "tensorrt-llm", {"flow": "engine", "quantization": "int8", "tp": 2}),
        ("mixtral", "transformers", {"quantization": "int8"}),
    ],
)
def test_a_rounding_that_we_cannot_repeat_has_no_oracle(originals, family, backend, fields):
    assert not deployed(originals[family], backend, **fields).oracle_can_simulate


def serving(server, model, root, version):
    app = server(model)
    app.pages["/v1/models"]["data"][0]["root"] = root or str(model)
    app.pages["/version"] = {"version": version}
    return app


@pytest.mark.parametrize(
    ("root", "version", "declared", "shards"),
    [
        (None, "0.26.0", {"quantization": "fp8"}, 1),
        (None, "0.27.1", {"quantization": "fp8", "tp": 3}, 3),
        (None, "0.28.0", {"quantization": "fp8", "tp": 3}, 1),
        (None, "0.26.0", {"quantization": "fp8", "tp": 9}, None),
        (None, "0.1.dev1+g1234", {"quantization": "fp8", "tp": 3}, None),
        ("/exports/fp8", "0.26.0", {"quantization": "fp8"}, None),
        ("/model", "0.26.0", {"quantization": "fp8_per_tensor"}, 1),
    ],
)
def test_a_server_must_bear_out_the_rounding(connect, smollm, root, version, declared, shards):
    server = connect(serving(VLLM, smollm, root, version), **declared)
    server.deployment = with_rounding(server.deployment)
    assert server.deployment.oracle_can_simulate
    confirm_rounding(server)
    assert server.deployment.oracle_can_simulate == bool(shards)
    assert getattr(server.deployment.rounding, "shards", None) == shards


def test_the_fp8_of_another_server_is_not_taken_for_vllms(connect, smollm):
    app = SGLang(smollm)
    app.pages["/server_info"]["quantization"] = "fp8"
    info = connect(app, quantization="fp8").info
    assert info.rounding is None
    assert "fp8_per_tensor" in str(info.notes)


class ComputingVLLM(VLLM):
    """Decodes greedily with a real model, which `quantise` rounds as `--quantization fp8` does."""

    def __init__(self, folder):
        super().__init__(folder)
        self.pages["/v1/models"]["data"][0]["root"] = str(folder)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder).bfloat16()
        self.lock = threading.Lock()

    def quantise(self):
        def by_token(_, inputs):
            scales = inputs[0].float().abs().amax(-1, keepdim=True) / 448
            return ((inputs[0] / scales).to(torch.float8_e4m3fn).float() * scales).bfloat16()

        for layer in self.model.model.layers:
            for members in FUSED:
                linears = list(map(layer.get_submodule, members))
                rounded = as_vllm(torch.cat([linear.weight.data for linear in linears]))
                rows = [linear.out_features for linear in linears]
                for linear, values in zip(linears, rounded.split(rows), strict=True):
                    linear.weight.data.copy_(values)
                    linear.register_forward_pre_hook(by_token)

    @torch.no_grad()
    def events(self, body):
        with self.lock:
            prompt = self.read(body["prompt"])[0]
            self.script, self.steps = [], []
            for _ in range(body["max_tokens"] + 1):
                logits = self.model(torch.tensor([[*prompt, *self.script]])).logits[0, -1]
                self.steps.append(logits.float().log_softmax(-1))
                self.script.append(int(logits.argmax()))
            return super().events(body)

    def top(self, position, k):
        top = self.steps[position].topk(max(k, 1))
        return dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))


def test_a_server_gets_a_first_verdict_and_fails_unless_it_rounds_as_declared(project, tmp_path):
    model = synthesized(tmp_path, {"model_type": "llama", "num_hidden_layers": 2, **NARROW})
    project.write("prompts.txt", "\n".join(f"{number} ferries left" for number in range(12)))
    suite = {"drift": {"prompts": "prompts.txt", "max_new_tokens": 12}}
    row = {"model": str(model), "dtype": "bfloat16", "quantization": "fp8", "suites": [suite]}
    project.write("accuracy.yaml", {"models": [row]})
    app = ComputingVLLM(model)

    def check(*flags):
        outcome = project.run("--trtllm-config=accuracy.yaml", f"--trtllm-url={url}", *flags)
        [result] = outcome.results
        return result["status"], [finding["rule"] for finding in result["data"]["findings"]]

    with openai_servers.serving(app) as url:
        status, rules = check("--trtllm-record")
        assert (status, "runs-original" in rules) == ("regression", True)
        app.quantise()
        assert check()[0] == "passed"
