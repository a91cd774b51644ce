import json
from dataclasses import replace

import pytest

from pytest_trtllm.core.deployment import Deployment, Gpu, ModelShape, RequiredLengths
from pytest_trtllm.core.errors import Unavailable
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.formats.model_config import read_weights
from pytest_trtllm.pool.sizing import GIB, bench_limits, cache_bytes_per_token, with_fitted_limits

# Llama 3.1 8B: a token takes 2 x 32 x 8 x 128 x 2 bytes, so a GiB holds 8,192 of them.
SHAPE = ModelShape(
    model_type="llama",
    layers=32,
    hidden_size=4096,
    heads=32,
    kv_heads=8,
    head_dim=128,
    vocab_size=128256,
    intermediate_size=14336,
    max_positions=131072,
    dtype="bfloat16",
)


def weights(path, gib):
    with path.open("wb") as file:
        file.truncate(int(gib * GIB))  # sparse, so it takes no room


@pytest.fixture
def deploy(tmp_path):
    """15 GiB of weights on 80 GiB GPUs, for requests of 1,000 + 1,000 tokens."""
    weights(tmp_path / "model-00001-of-00002.safetensors", 10)
    weights(tmp_path / "model-00002-of-00002.safetensors", 5)

    def deployment(lengths=((1000, 1000),) * 1000, memory=80, **fields):
        spec = LLMSpec("m", **fields)
        return Deployment(
            weights=read_weights(tmp_path),
            spec=spec,
            shape=SHAPE,
            **dict.fromkeys(("model_dir", "weights_dir", "tokenizer_dir"), str(tmp_path)),
            gpus=[Gpu(id=str(n), name="g", memory=memory, sm=90) for n in range(spec.world_size)],
            lengths=RequiredLengths.of(lengths),
        )

    return deployment


def limits(deployment):
    spec = with_fitted_limits(deployment).spec
    return spec.max_batch_size, spec.max_num_tokens


@pytest.mark.parametrize(
    ("tp", "dtype", "size"),
    [(1, None, 131072), (8, "fp8", 65536), (16, "float16", 262144), (1, "nvfp4", 32768)],
)
def test_cache_bytes(tp, dtype, size):
    assert cache_bytes_per_token(SHAPE, tp, dtype) == size


@pytest.mark.parametrize(
    ("free", "read", "written", "pp", "expected"),
    [
        # 65 GiB x 0.95 x 8,192 = 505,856 tokens.
        (65, 1000, 1000, 1, (256, 2048)),  # 252.9 requests, 506 tokens a step
        (65, 1000, 100, 1, (512, 5120)),  # 459.9 requests, 5,059 tokens
        (65, 1000, 100, 2, (256, 2560)),  # half of each
        (65, 128, 128, 1, (2048, 4096)),  # 1,976 requests, 3,952 tokens
        (65, 3000, 50, 1, (192, 10240)),  # 165.9 requests, 10,117 tokens
        (65, 16, 40, 1, (4096, 6144)),  # capped at 4,096 requests, 5,734 tokens
        (65, 4094, 2, 1, (128, 32768)),  # 123.5 requests, capped at 32,768 tokens
        (0.1, 1000, 1000, 1, (64, 2048)),  # the least of both
    ],
)
def test_the_formula(free, read, written, pp, expected):
    lengths = {"mean_input": read, "mean_output": written}
    assert bench_limits(free_gib=free, token_bytes=131072, pp=pp, **lengths) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (256, 2000 + 256)),
        ({"options": {"enable_chunked_prefill": True}}, (256, 2048)),
        ({"kv_cache_dtype": "fp8"}, (512, 2000 + 512)),  # 505.9 requests
        ({"tp": 2}, (640, 2000 + 640)),  # 145 GiB, 564.2 requests
        ({"pp": 2}, (384, 2000 + 384)),  # 282.1 for each stage
        ({"quantization": "fp8"}, (384, 2000 + 384)),  # 72.5 GiB, 282.1 requests
        ({"dtype": "float32"}, (128, 2000 + 128)),  # 50 GiB at twice the size, 97.3 requests
        ({"max_batch_size": 8}, (8, 2048)),
        ({"max_batch_size": 999}, (999, 2000 + 999)),
        ({"max_num_tokens": 1500}, (256, 1500)),
        ({"max_num_tokens": 400, "max_beam_width": 4}, (100, 400)),
        ({"max_beam_width": 10}, (256, 2560)),
        ({"max_batch_size": 3, "max_num_tokens": 7}, (3, 7)),
    ],
)
def test_only_what_the_user_left_out_is_derived(deploy, fields, expected):
    deployment = deploy(**fields)
    assert limits(deployment) == expected
    assert with_fitted_limits(with_fitted_limits(deployment)) == with_fitted_limits(deployment)


def test_one_long_prompt_fits_with_its_output_for_re_anchoring(deploy):
    batch, tokens = limits(deploy([(30_000, 500)] + [(700, 700)] * 999))
    assert (batch, tokens) == (384, 30_500 + 384)


@pytest.mark.parametrize(
    ("lengths", "fields", "expected"),
    [
        ([(16, 40)] * 24, {}, (64, 8192)),
        ([(16, 40)] * 130, {"pp": 2}, (130, 8192)),
        ([(9000, 100)], {}, (64, 18_200)),
        ([(70_000, 100)], {}, (64, None)),
        ([(16, 40)], {"max_seq_len": 100_000}, (64, 100_000)),
    ],
)
def test_no_room_is_made_for_far_more_than_is_sent(deploy, lengths, fields, expected):
    spec = with_fitted_limits(deploy(lengths, **fields)).spec
    assert (spec.max_batch_size, spec.max_seq_len) == expected


def test_copies_of_the_weights_count_once(deploy, tmp_path):
    weights(tmp_path / "consolidated.safetensors", 15)
    weights(tmp_path / "pytorch_model.bin", 15)
    assert limits(deploy())[0] == 256


def test_weights_that_are_already_quantised_are_not_halved_again(deploy, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert limits(deploy(quantization="fp8"))[0] == 256


def test_random_weights_are_counted_from_their_files_in_bfloat16(deploy, tmp_path):
    with pytest.raises(Unavailable, match=r"about 15\.0 GiB"):
        with_fitted_limits(deploy(memory=3, no_weights=True))
    with pytest.raises(Unavailable, match=r"about 30\.0 GiB"):
        with_fitted_limits(
            replace(deploy(memory=3, no_weights=True), shape=replace(SHAPE, dtype="float32"))
        )
    for path in tmp_path.glob("*.safetensors"):
        weights(path, 1.385)  # of two layers, which leave 0.23 GiB: 14.3 requests
    cut = replace(deploy(memory=3, no_weights=True, layers=2), shape=replace(SHAPE, layers=2))
    assert limits(cut)[0] == 64


def test_weights_that_do_not_fit_are_a_reason_to_skip(deploy):
    with pytest.raises(Unavailable, match=r"15\.0 GiB, and tp=1 x pp=1 GPUs have 12\.0 GiB"):
        with_fitted_limits(deploy(memory=12))


def test_other_deployments_stay_as_they_are(deploy, tmp_path):
    plain = deploy()
    for other in (deploy(backend="openai"), replace(plain, gpus=()), replace(plain, lengths=None)):
        assert with_fitted_limits(other) is other
    engine = {"builder_config": {"precision": "float16", "max_batch_size": 8}}
    (tmp_path / "config.json").write_text(json.dumps(engine))
    built = deploy()
    assert with_fitted_limits(built) is built
