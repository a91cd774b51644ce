"""A declaration is never believed against the server's own report."""

from dataclasses import replace

import pytest

from pytest_trtllm.backends.openai.configuration import Reported, contradictions
from pytest_trtllm.core.deployment import WeightsConfig
from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.precision import Precision
from tests.support import models, openai_fixtures, vllm
from tests.support.openai_servers import VLLM, SGLang, Trtllm

connect = openai_fixtures.connect


def vllm_with(model, dtype="bfloat16", quantization=None, cache="auto", tp=1, pp=1):
    """Return a vLLM in development mode, whose /server_info has `str(VllmConfig)`."""
    app = VLLM(model)
    app.pages["/metrics"] = app.pages["/metrics"].replace("auto", cache)
    app.pages["/server_info"] = {
        "vllm_config": f"model='/models', speculative_config=None, dtype=torch.{dtype}, "
        f"max_seq_len=512, tensor_parallel_size={tp}, pipeline_parallel_size={pp}, "
        f"quantization={quantization}, enforce_eager=False, kv_cache_dtype={cache}, "
        "pooler_config=PoolerConfig(task=None, dtype=float32)"
    }
    return app


def sglang_with(model, dtype="bfloat16", quantization=None, cache="auto", tp=1, pp=1):
    app = SGLang(model)
    settings = {"dtype": dtype, "quantization": quantization, "kv_cache_dtype": cache}
    app.pages["/server_info"] |= settings | {"tp_size": tp, "pp_size": pp}
    return app


@pytest.mark.parametrize("server", [vllm_with, sglang_with])
@pytest.mark.parametrize(
    ("running", "declared", "setting"),
    [
        ({"dtype": "float16"}, {"dtype": "bfloat16"}, "dtype"),
        ({}, {"kv_cache_dtype": "fp8"}, "kv_cache_dtype"),
        ({"cache": "fp8_e4m3"}, {}, "kv_cache_dtype"),
        ({"cache": "fp8_e5m2"}, {"kv_cache_dtype": "fp8"}, "kv_cache_dtype"),
        ({"quantization": "fp8"}, {}, "quantization"),
        ({"quantization": "fp8"}, {"quantization": "nvfp4"}, "quantization"),
        ({}, {"tp": 3}, "tp"),
        ({"tp": 3}, {}, "tp"),
        ({"pp": 2}, {"pp": 3}, "pp"),
    ],
)
def test_a_contradicted_setting_is_refused(connect, smollm, server, running, declared, setting):
    app = server(smollm, **running)
    with pytest.raises(ConfigError, match=f"configuration: you declare (no )?{setting}\\b"):
        connect(app, **declared)
    assert not app.bodies


@pytest.mark.parametrize("server", [vllm_with, sglang_with])
def test_a_true_declaration_is_verified_and_auto_takes_the_servers_dtype(connect, smollm, server):
    app = server(smollm, "float16", "compressed-tensors", "fp8_e4m3", tp=3)
    info = connect(app, quantization="w4a16", kv_cache_dtype="fp8", tp=3).info
    assert info.precision == Precision("float16", "w4a16", "fp8")
    reported = info.settings["reported_by_server"]
    assert list(reported) == ["dtype", "kv_cache_dtype", "pp", "quantization", "tp"]
    assert (reported["quantization"], reported["tp"]) == ("compressed-tensors", 3)


def test_a_dtype_that_nobody_has_stated_is_called_an_assumption(connect, smollm):
    [line] = connect(Trtllm(smollm), dtype="auto").info.adjustments
    assert "the model's own, bfloat16, is assumed" in line
    assert not connect(Trtllm(smollm), dtype="float16").info.adjustments
    assert not connect(vllm_with(smollm, "float16"), dtype="auto").info.adjustments


def test_vllm_without_quantised_weights_is_not_taken_for_quantised(connect, smollm):
    message = "you declare quantization fp8, but /server_info reports none"
    with pytest.raises(ConfigError, match=message):
        connect(vllm_with(smollm), quantization="fp8")


def test_a_real_vllms_metrics_contradict_a_declared_fp8_cache(connect):
    with pytest.raises(ConfigError, match="kv_cache_dtype fp8, but /metrics reports auto"):
        connect(vllm.Replay(vllm.HERE / "replies/plain.jsonl.gz"), kv_cache_dtype="fp8")


def test_an_auto_cache_may_be_the_checkpoints_own(smollm):
    deployment = models.deployment(smollm, kv_cache_dtype="fp8")
    deployment = replace(deployment, weights=WeightsConfig(kv_cache_dtype="fp8"))
    assert not contradictions(deployment, {"kv_cache_dtype": Reported("auto", "/metrics")})


def test_a_server_that_loaded_the_original_does_not_sign_off_an_export(connect, smollm):
    app = VLLM(smollm)
    [card] = app.pages["/v1/models"]["data"]
    for card["root"] in (str(smollm), smollm.name):
        with pytest.raises(ConfigError, match="checkpoint /exports/fp8, but /v1/models"):
            connect(app, checkpoint="/exports/fp8")
    for card["root"] in ("/exports/fp8", f"/mounted/{smollm.name}"):
        connect(app, checkpoint="/exports/fp8")


def test_the_batch_size_is_the_one_that_the_server_can_run(connect, smollm):
    sglang, trtllm = SGLang(smollm), Trtllm(smollm)
    trtllm.pages["/server_info"] = {"max_batch_size": 8}
    assert [connect(app).info.max_batch_size for app in (sglang, trtllm)] == [48, 8]
    with pytest.raises(ConfigError, match="max_batch_size is 64, but the server has 48"):
        connect(sglang, max_batch_size=64)


def test_sglangs_auto_is_the_checkpoints_own_half_precision(connect, smollm):
    with pytest.raises(ConfigError, match="dtype float16, but /server_info reports bfloat16"):
        connect(SGLang(smollm), dtype="float16")
