"""The llama.cpp dialect against the real server."""

import contextlib
import dataclasses

import pytest

from pytest_trtllm.backends.openai.backend import OpenAIBackend
from pytest_trtllm.core.errors import ConfigError, Unsupported
from pytest_trtllm.core.generation import Request
from pytest_trtllm.core.sampling import OutputConfig, SamplingConfig
from tests.support import llama_cpp

llama_deployment = llama_cpp.llama_deployment
COUNT = "1, 2, 3, 4,"
PARROTS = "🦜🦜🦜🦜"
TOP = OutputConfig(logprobs=3)


@pytest.fixture(scope="module")
def llm(llama_deployment):
    """A server whose own sampling defaults are far from neutral."""
    defaults = ["--top-k", "2", "--min-p", "0.9", "--repeat-penalty", "9", "--mirostat", "2"]
    spec = dataclasses.replace(llama_deployment.spec, server=llama_cpp.server_command(*defaults))
    backend = OpenAIBackend(dataclasses.replace(llama_deployment, spec=spec))
    with contextlib.closing(backend):
        yield backend


def test_the_server_tells_its_limits_and_reuse(llm):
    info = llm.info
    assert (info.max_seq_len, info.max_batch_size, info.max_logprobs) == (1024, 4, 100)
    assert info.block_size_known
    prompt, one = "Only this test asks about herons and", SamplingConfig(max_new_tokens=1)
    cold, warm = (llm.generate([prompt], one)[0] for _ in range(2))
    assert cold.prompt_token_ids == llm.encode(prompt)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, len(cold.prompt_token_ids) - 1)
    with pytest.raises(Unsupported, match="ignore_eos"):
        llm.generate([prompt], SamplingConfig(ignore_eos=True))


def test_a_prefix_may_end_inside_a_character(llm):
    [whole] = llm.generate([Request(PARROTS, SamplingConfig(max_new_tokens=5), TOP)])
    assert "\N{REPLACEMENT CHARACTER}" in llm.decode(whole.token_ids[:1])
    request = Request(PARROTS, SamplingConfig(max_new_tokens=4), TOP, prefix=whole.token_ids[:1])
    [rest] = llm.generate([request])
    assert rest.token_ids == whole.token_ids[1:]


@pytest.mark.parametrize("stream", [False, True])
def test_tokens_inside_a_character_keep_their_ids_and_logprobs(llm, stream):
    [output] = llm.generate(
        [Request(PARROTS, SamplingConfig(max_new_tokens=6), TOP, stream=stream)]
    )
    assert (output.text, output.token_ids) == ("🦜🦜", llm.encode("🦜🦜"))
    assert [max(step, key=step.get) for step in output.logprobs] == list(output.token_ids)
    assert {len(step) for step in output.logprobs} == {3}


def test_a_stop_word_keeps_its_tokens_and_the_logprobs_that_it_had(llm):
    stopped, free = llm.generate(
        [
            Request(COUNT, SamplingConfig(stop_words=["6, 7"]), TOP),
            Request(COUNT, SamplingConfig(max_new_tokens=8), TOP),
        ]
    )
    assert (stopped.text, free.text, stopped.token_ids) == (" 5, ", " 5, 6, 7", free.token_ids)
    for asked_again, direct in zip(stopped.logprobs, free.logprobs, strict=True):
        assert dict(asked_again) == pytest.approx(dict(direct), abs=0.05)


def test_sampling_reaches_beyond_the_servers_defaults_with_raw_logprobs(llm):
    hot = [SamplingConfig(max_new_tokens=1, temperature=5, seed=seed) for seed in (1, 1, 2, 3, 4)]
    greedy, *sampled = llm.generate(
        [Request(COUNT, each, TOP) for each in (SamplingConfig(max_new_tokens=1), *hot)]
    )
    assert sampled[0].token_ids == sampled[1].token_ids
    assert len({output.token_ids for output in sampled}) == 4
    [best] = greedy.token_ids
    for output in sampled:
        assert len(output.logprobs[0]) == 4
        assert output.logprobs[0][best] == pytest.approx(greedy.logprobs[0][best], abs=0.02)


@pytest.mark.parametrize("name", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
def test_penalties_count_the_prompt(llm, name):
    [output] = llm.generate([COUNT], SamplingConfig(max_new_tokens=1, **{name: 50}), TOP)
    [step] = output.logprobs
    assert max(step, key=step.get) in output.prompt_token_ids
    assert output.token_ids[0] not in output.prompt_token_ids


def test_the_end_token_closes_the_ids_and_stays_out_of_the_text(llm):
    chat, said = [{"role": "user", "content": "Say hi"}], llm.encode("Hi! How can I help you today")
    [output] = llm.generate([Request(chat, output=TOP, prefix=said)])
    assert (output.text, output.finish_reason) == ("?", "stop")
    assert output.token_ids == (*llm.encode("?"), *llm.info.end_ids)


def test_the_size_of_the_weights_shows_whether_they_are_quantised(
    llama_deployment, smollm, tmp_path
):
    llama_cpp.write_gguf(smollm, weights := tmp_path / "q8.gguf", "q8_0", layers=1)
    with pytest.raises(ConfigError, match="no quantization, but /v1/models"):
        OpenAIBackend(dataclasses.replace(llama_deployment, weights_dir=str(weights)))
    spec = dataclasses.replace(llama_deployment.spec, quantization="q8_0")
    message = "you declare quantization q8_0, but /v1/models reports none"
    with pytest.raises(ConfigError, match=message):
        OpenAIBackend(dataclasses.replace(llama_deployment, spec=spec))
