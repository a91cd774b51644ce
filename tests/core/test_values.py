import dataclasses
import math
import pickle

import numpy as np
import pytest

from pytest_trtllm import GenerationOutput, LLMSpec, OutputConfig, Request, SamplingConfig
from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.generation import Beam, Logits
from pytest_trtllm.core.llm import as_requests
from pytest_trtllm.core.precision import Precision

BEAM = Beam(text="a", token_ids=[1], finish_reason="length", logprobs=[{1: -0.5}])


@pytest.mark.parametrize(
    "value",
    [
        SamplingConfig(top_p=0.9, top_p_decay=0.5, stop_words=["x"], json_schema={"a": [1]}),
        OutputConfig(logprobs=5, context_logits=True),
        Request([{"role": "user", "content": "hi"}], prefix=[1, 2]),
        GenerationOutput(prompt_token_ids=[3], beams=[BEAM]),
        LLMSpec("m", options={"kv_cache_config": {"max_attention_window": [1, 2]}}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_are_frozen_hashable_and_picklable(value):
    copy = pickle.loads(pickle.dumps(value))
    assert (copy, hash(copy)) == (value, hash(value))
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(value, dataclasses.fields(value)[0].name, None)


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (SamplingConfig, {"max_new_tokens": 0}, "max_new_tokens is 0"),
        (SamplingConfig, {"max_new_tokens": True}, "max_new_tokens is True"),
        (SamplingConfig, {"top_p": 0}, "top_p is 0"),
        (SamplingConfig, {"top_p": 1.5}, "top_p is 1.5; give a finite number above 0 up to 1"),
        (SamplingConfig, {"temperature": math.nan}, "temperature is nan"),
        (SamplingConfig, {"repetition_penalty": 0}, "repetition_penalty is 0"),
        (SamplingConfig, {"min_length": 40}, "above max_new_tokens"),
        (SamplingConfig, {"beam_width": 2, "top_k": 5}, "does not sample"),
        (SamplingConfig, {"top_p_decay": 0.5}, "need top_p"),
        (SamplingConfig, {"stop_words": "end"}, "list of strings"),
        (SamplingConfig, {"stop_words": [""]}, "non-empty"),
        (OutputConfig, {"logprobs": True}, "logprobs is True"),
        (OutputConfig, {"context_logits": 1}, "true or false"),
        (Request, {"prompt": ""}, "not usable"),
        (Request, {"prompt": ["a", "b"]}, "not usable"),
        (Request, {"prompt": [{"role": "user"}]}, "not usable"),
        (GenerationOutput, {"prompt_token_ids": [1], "beams": []}, "at least one beam"),
        (LLMSpec, {"model": "m", "dtype": "flaot16"}, "Did you mean 'float16'"),
        (
            LLMSpec,
            {"model": "m", "lora": {"targets": "q_proj"}},
            "targets is 'q_proj'; give a list",
        ),
        (LLMSpec, {"model": "m", "tp": 0}, "tp is 0"),
        (LLMSpec, {"model": "m", "tp": 2, "ep": 4}, "must divide"),
        (LLMSpec, {"model": "m", "layers": 2}, "no_weights"),
        (LLMSpec, {"model": "m", "url": "http://localhost"}, "--trtllm-backend openai"),
    ],
)
def test_bad_values_are_refused_on_construction(kind, fields, message):
    with pytest.raises(ConfigError, match=message):
        kind(**fields)


def test_spellings_of_one_spec_share_a_key():
    one = LLMSpec("m", dtype="BF16", options={"a": 1, "b": [2]})
    assert one.key == LLMSpec("m", dtype="torch.bfloat16", options={"b": (2,), "a": 1}).key
    assert one.key != LLMSpec("m", dtype="half", options={"a": 1, "b": [2]}).key


@pytest.mark.parametrize(
    ("precision", "lowest", "quantized"),
    [
        (Precision("float32"), "float32", ()),
        (Precision("float32", tf32=True), "float16", ()),
        (Precision("float32", kv_cache_dtype="float16"), "float16", ()),
        (Precision("float16", kv_cache_dtype="bfloat16"), "bfloat16", ()),
        (Precision("bfloat16", "int4", "fp8"), "bfloat16", ("int4", "fp8")),
    ],
)
def test_a_precision_is_the_lowest_in_it(precision, lowest, quantized):
    assert (precision.lowest, precision.quantized) == (lowest, quantized)


def test_logits_are_a_matrix_to_numpy():
    matrix = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert np.array_equal(np.asarray(Logits(2, 3, matrix.tobytes())), matrix)


def test_a_lone_string_is_not_taken_for_a_list_of_letters():
    with pytest.raises(ConfigError, match="put this one in a list"):
        as_requests("hello")
