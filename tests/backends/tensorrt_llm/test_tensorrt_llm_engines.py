"""Building and loading engines, on the stand-in."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

from pytest_trtllm.backends.tensorrt_llm import arguments
from pytest_trtllm.backends.tensorrt_llm import release as installed
from pytest_trtllm.backends.tensorrt_llm.backend import TensorRTLLMBackend
from pytest_trtllm.backends.tensorrt_llm.encoder_decoder import runner_settings
from pytest_trtllm.core.deployment import Gpu
from pytest_trtllm.core.errors import ConfigError, EngineError, Unsupported
from pytest_trtllm.core.frozen import digest
from pytest_trtllm.core.precision import Precision
from pytest_trtllm.formats.specs import build_spec
from tests.conformance import truth
from tests.conformance.checks import ask, assert_beams, assert_greedy, assert_scores, run, true_rows
from tests.standin.fixtures import deployment, load, release  # noqa: F401 - fixtures

# ruff: noqa: F811 - a fixture is used by its name


def built(llm, half=""):
    return json.loads(Path(llm.deployment.engine_dir, half, "config.json").read_text())


def gpu(sm):
    return Gpu(id="0", name="any", memory=80, sm=sm)


def test_the_recipe_changes_with_all_that_shapes_an_engine_and_nothing_else(release, pythia):
    def key(**fields):
        fields = {"flow": "engine", "gpus": [gpu(90)], **fields}
        return digest(TensorRTLLMBackend.recipe(deployment(pythia, **fields)))

    release("1.0")
    older = key()
    release("1.2")
    changes = [
        {},
        {"gpus": [gpu(89)]},
        {"dtype": "bfloat16"},
        {"quantization": "int8"},
        {"kv_cache_dtype": "fp8"},
        {"tp": 2},
        {"pp": 2},
        {"max_batch_size": 2},
        {"max_seq_len": 99},
        {"max_beam_width": 2},
        {"lora": {}},
        {"options": {"build_config": {"plugin_config": {"tokens_per_block": 64}}}},
        {"options": {"kv_cache_config": {"enable_block_reuse": False}}},
    ]
    assert len({older, *(key(**change) for change in changes)}) == len(changes) + 1
    assert key(options={"kv_cache_config": {"max_tokens": 99}, "cuda_graph_config": {}}) == key()
    assert TensorRTLLMBackend.recipe(deployment(pythia)) is None


def test_another_build_of_the_same_version_builds_its_own_engine(release, pythia, tmp_path):
    def recipe():
        return TensorRTLLMBackend.recipe(deployment(pythia, flow="engine", gpus=[gpu(90)]))

    release("1.2")
    original, package = recipe(), installed.module()
    copy = shutil.copytree(Path(package.__file__).parent, tmp_path / "tensorrt_llm")
    package.__file__ = str(copy / "__init__.py")
    assert recipe() == original
    recipes = [original]
    for name, content in [("libs.so.1", "a"), ("libs.so.1", "b"), ("runtime.py", "")]:
        (copy / name).write_text(content)
        assert recipe() not in recipes
        recipes.append(recipe())


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"disable_overlap_scheduler": True}, "engine flow's option disable_overlap_scheduler"),
        ({"cuda_graph_config": {"enable_padding": True}}, "cuda_graph_config"),
        ({"build_config": {"max_tokens": 1}}, "build_config.max_tokens"),
        ({"build_config": {"plugin_config": {"gem_plugin": "auto"}}}, "gem_plugin"),
    ],
)
def test_a_wrong_option_is_refused_before_the_build(release, pythia, options, named):
    release("1.0")
    with pytest.raises(ConfigError if named == "gem_plugin" else Unsupported, match=named):
        TensorRTLLMBackend.recipe(deployment(pythia, flow="engine", options=options))


def test_the_engine_is_built_as_the_spec_says(load):
    options = {"cuda_graph_config": {}, "build_config": {"plugin_config": {"tokens_per_block": 64}}}
    limits = {"max_batch_size": 2, "max_seq_len": 64, "max_num_tokens": 4096}
    quantised = {"dtype": "bfloat16", "quantization": "int8", "kv_cache_dtype": "fp8"}
    llm = load("1.2", flow="engine", tp=2, options=options, **limits, **quantised)
    model = built(llm)["pretrained_config"]
    assert (model["mapping"]["tp_size"], model["quantization"]["quant_algo"]) == (2, "W8A16")
    assert llm.info.precision == Precision("bfloat16", "int8", "fp8")
    assert (llm.info.max_batch_size, llm.info.max_seq_len, llm.info.tokens_per_block) == (2, 64, 64)
    assert llm.info.settings["extended_runtime_perf_knob_config"] == {"cuda_graph_mode": True}


def test_a_prebuilt_engine_is_loaded_as_it_is(load):
    folder = load("1.2", flow="engine", max_batch_size=4).deployment.engine_dir
    no_reuse = {"kv_cache_config": {"enable_block_reuse": False}}
    llm = load("1.2", weights_dir=folder, dtype="auto", options=no_reuse)
    assert llm.deployment.engine_dir is None
    assert (llm.info.precision.dtype, llm.info.max_batch_size) == ("float32", 4)
    assert "context_logits" not in llm.info.features
    assert "gather_context_logits" in llm.info.notes[0]
    assert_greedy(llm, run(llm))
    for name, fields, error, named in (
        ("1.2", {"dtype": "float16"}, ConfigError, "has dtype=float32"),
        ("1.2", {"max_batch_size": 5}, ConfigError, "has max_batch_size=4"),
        ("1.2", {"options": {"fast_build": True}}, Unsupported, "cannot change the built engine"),
        ("1.0", {}, EngineError, "built by 1.2.1"),
        ("1.3", {}, Unsupported, "no engine flow"),
    ):
        with pytest.raises(error, match=named):
            load(name, weights_dir=folder, **fields)


@pytest.mark.parametrize("asked", [{"quantization": "fp8"}, {"kv_cache_dtype": "float16"}])
def test_an_engine_that_was_not_built_as_asked_is_refused(load, monkeypatch, asked):
    build = arguments.for_build
    monkeypatch.setattr(arguments, "for_build", lambda it: build(it) | {"quant_config": {}})
    with pytest.raises(Unsupported, match="but the engine was built with"):
        load("1.2", flow="engine", **asked)


def test_an_engine_from_before_1_0_is_refused(load, tmp_path):
    (tmp_path / "config.json").write_text('{"builder_config": {"precision": "float16"}}')
    (tmp_path / "rank0.engine").touch()
    with pytest.raises(Unsupported, match="build it again"):
        load("1.2", weights_dir=str(tmp_path), dtype="auto")


@pytest.fixture(scope="module")
def bart(tmp_path_factory, pythia):
    """A tiny random BART, whose first token is forced as bart-large-cnn's is."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    halves = {f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in sizes.items()}
    config = transformers.BartConfig(**halves, d_model=32, vocab_size=50304, init_std=0.5)
    folder = truth.write_model(tmp_path_factory.mktemp("a bart; of sorts"), config, pythia)
    tokens = {"decoder_start_token_id": 2, "eos_token_id": 2, "forced_bos_token_id": 0}
    (folder / "generation_config.json").write_text(json.dumps(tokens))
    return folder


@pytest.mark.parametrize(("name", "flow"), [("1.2", "engine"), ("1.3", "pytorch")])
def test_a_forced_first_token_is_input_in_both_flows(load, bart, name, flow):
    llm = load(name, bart, flow=flow)
    output = run(llm, logprobs=2)
    assert len(output.token_ids) == 5
    assert_scores(llm, output.logprobs, true_rows(llm, output), output.token_ids, 2)


def test_an_encoder_decoder_engine_takes_a_rows_cuda_graphs(tmp_path):
    options = {"use_cuda_graph": True, "kv_cache_config": {"max_tokens": 99}}
    spec = build_spec({"model": "m", "flow": "engine", "options": options}, tmp_path)
    settings = runner_settings(spec)
    assert (settings["cuda_graph_mode"], settings["max_tokens_in_paged_kv_cache"]) == (True, 99)


def test_an_encoder_decoder_engine_on_two_ranks_with_several_widths(load, bart, capfd, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("PMIX_RANK", "0")
    limits = {"max_batch_size": 2, "max_input_len": 20, "max_seq_len": 30}
    llm = load("1.0", bart, flow="engine", tp=2, max_beam_width=3, **limits)
    assert capfd.readouterr().out.count("trtllm-build --checkpoint_dir") == 2
    assert built(llm, "encoder")["build_config"]["max_input_len"] == 20
    widths = [1, 3, 2, 1, 1]
    outputs = llm.generate([ask([9 + n] * 3, beam_width=w) for n, w in enumerate(widths)])
    for number, (width, output) in enumerate(zip(widths, outputs, strict=True)):
        assert output.prompt_token_ids == (9 + number,) * 3
        assert_beams(llm, output, width)
    seeded = [run(llm, temperature=5.0, seed=seed).token_ids for seed in (1, 2, 1)]
    assert seeded[0] == seeded[2] != seeded[1]
    with pytest.raises(ConfigError, match="21 of the encoder's max_input_len"):
        run(llm, [9] * 21)
    again = load("1.0", bart, tp=2, weights_dir=llm.deployment.engine_dir)
    assert run(again, [9] * 3).token_ids == outputs[0].token_ids


@pytest.mark.parametrize(
    ("fields", "error", "named"),
    [
        ({"convert_script": None}, ConfigError, "--trtllm-convert-script"),
        ({"convert_script": "absent.py"}, ConfigError, "absent.py"),
        ({"pp": 2}, Unsupported, "has no pp"),
        ({"quantization": "fp8"}, Unsupported, "cannot quantise"),
        ({"options": {"enable_chunked_prefill": True}}, Unsupported, "enable_chunked_prefill"),
    ],
)
def test_what_an_encoder_decoder_build_cannot_do_is_named(load, bart, fields, error, named):
    with pytest.raises(error, match=named):
        load("1.2", bart, flow="engine", **fields)


def test_a_failed_conversion_leaves_its_log_and_no_engine(load, bart, tmp_path, capfd):
    script = tmp_path / "convert.py"
    script.write_text("raise SystemExit('no such tensor')")
    with pytest.raises(EngineError, match="exited with 1"):
        load("1.2", bart, flow="engine", convert_script=str(script))
    assert "no such tensor" in capfd.readouterr().err
    assert not list(tmp_path.rglob("*.engine"))
