"""The LLM API's calls give what our own requests do, on an engine in this process.

The name LLM is not imported, as the plugin would then report on these tests.
"""

import asyncio
import dataclasses

import pytest
import torch

from pytest_trtllm import (
    GuidedDecodingParams,
    LoRARequest,
    OutputConfig,
    Request,
    SamplingConfig,
    SamplingParams,
    similar,
)
from pytest_trtllm.core.errors import ConfigError, Unsupported
from pytest_trtllm.llmapi import llm as llm_api
from pytest_trtllm.llmapi.settings import UNTRANSLATED
from tests.support import models

PROMPT = "The ferry leaves at nine, and"
OTHER = "import os"


@pytest.fixture(scope="module")
def engine(pythia):
    return models.engine(pythia, dtype="float32")


@pytest.fixture
def llm(engine):
    return llm_api.LLM.of(engine)


@pytest.fixture
def batches(engine, monkeypatch):
    """The requests of each call that reaches the engine."""
    calls, run = [], engine.run
    monkeypatch.setattr(engine, "run", lambda requests: calls.append(requests) or run(requests))
    return calls


@pytest.fixture(scope="module")
def greedy(engine):
    return engine.generate([PROMPT], SamplingConfig(max_new_tokens=8), OutputConfig(logprobs=3))[0]


def first(llm, **fields):
    return llm.generate(PROMPT, SamplingParams(**{"max_tokens": 8, **fields})).outputs[0]


def test_every_form_of_one_prompt_gives_one_output(llm, greedy):
    ids = list(greedy.prompt_token_ids)
    for prompt in (PROMPT, ids, {"prompt": PROMPT}, {"prompt_token_ids": ids}):
        output = llm.generate(prompt, sampling_params=SamplingParams(max_tokens=8), use_tqdm=False)
        [sequence] = output.outputs
        assert (sequence.text, sequence.token_ids) == (greedy.text, list(greedy.token_ids))
        assert (sequence.finish_reason, sequence.stop_reason, sequence.length) == (
            "length",
            None,
            8,
        )
        assert (output.prompt_token_ids, output.finished) == (ids, True)
        assert output.prompt == (PROMPT if PROMPT in str(prompt) else None)


def test_a_list_of_settings_is_one_batch(llm, batches):
    settings = [SamplingParams(end_id=-1, pad_id=-1), SamplingParams()]
    settings[1].max_tokens = 3
    outputs = llm.generate([PROMPT, OTHER], settings)
    assert [output.outputs[0].length for output in outputs] == [32, 3]
    assert [[request.sampling.ignore_eos for request in batch] for batch in batches] == [
        [True, False]
    ]
    with pytest.raises(ConfigError, match="sampling_params has 2 items for 1 prompts"):
        llm.generate([PROMPT], settings)


def test_our_own_style_still_works(llm, greedy):
    sampling = SamplingConfig(max_new_tokens=8)
    assert llm.generate([PROMPT], sampling)[0].token_ids == greedy.token_ids
    assert llm.generate([Request(PROMPT, sampling)])[0].token_ids == greedy.token_ids
    [either] = llm.generate([PROMPT])
    assert either.token_ids[:8] == greedy.token_ids
    assert either.text == either.outputs[0].text
    with pytest.raises(ConfigError, match="lora_request= goes with SamplingParams"):
        llm.generate([PROMPT], sampling, lora_request=None)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("included", [False, True])
@pytest.mark.parametrize("kind", ["stop", "stop_token_ids"])
def test_a_stop_is_named_and_left_out_of_text_and_tokens(llm, greedy, kind, included, streaming):
    tokens = list(greedy.token_ids)
    position = max(index for index in range(7) if tokens[index] not in tokens[:index])
    stop = llm.decode(tokens[position : position + 2]) if kind == "stop" else tokens[position]
    params = SamplingParams(max_tokens=8, include_stop_str_in_output=included, **{kind: [stop]})
    steps = [step.outputs[0] for step in llm.generate_async(PROMPT, params, streaming=streaming)]
    stop_length = 2 if kind == "stop" else 1
    kept = tokens[: position + stop_length if included else position]
    assert position > 1
    assert (steps[-1].token_ids, steps[-1].text) == (kept, llm.decode(kept))
    assert (steps[-1].finish_reason, steps[-1].stop_reason) == ("stop", stop)
    assert "".join(step.text_diff for step in steps) == steps[-1].text


def test_an_end_id_stops_without_a_stop_reason(llm, greedy):
    sequence = first(llm, end_id=greedy.token_ids[0], stop="never said")
    assert (sequence.text, sequence.finish_reason, sequence.stop_reason) == ("", "stop", None)


def test_n_sequences_differ_and_best_of_keeps_the_likeliest(llm):
    settings = {"max_tokens": 6, "temperature": 1.0, "seed": 5}
    every = llm.generate(PROMPT, SamplingParams(n=4, **settings)).outputs
    assert [sequence.index for sequence in every] == [0, 1, 2, 3]
    assert len({sequence.text for sequence in every}) == 4
    best = llm.generate(PROMPT, SamplingParams(n=2, best_of=4, **settings)).outputs
    ranked = sorted(every, key=lambda sequence: -sequence.cumulative_logprob)
    assert [sequence.text for sequence in best] == [sequence.text for sequence in ranked[:2]]
    assert best[0].logprobs == []
    with pytest.raises(ValueError, match="greedy decoding gives one sequence"):
        SamplingParams(n=2)


def test_best_of_is_the_beam_width(llm, engine):
    [native] = engine.generate([PROMPT], SamplingConfig(max_new_tokens=4, beam_width=3))
    params = SamplingParams(max_tokens=4, n=2, best_of=3, use_beam_search=True)
    texts = [sequence.text for sequence in llm.generate(PROMPT, params).outputs]
    assert texts == [beam.text for beam in native.beams[:2]]


SAME_NAME = {
    **{"temperature": 0.5, "top_k": 4, "top_p": 0.9, "top_p_min": 0.2, "top_p_decay": 0.8},
    **{"top_p_reset_ids": 7, "seed": 3, "end_id": 5, "pad_id": 6, "ignore_eos": True},
    **{"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.3},
}
BEAM_SCORES = {"length_penalty": 1.0, "beam_search_diversity_rate": 0.5}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (SAME_NAME, SAME_NAME),
        ({"min_tokens": 1, "stop": "x"}, {"min_length": 1, "stop_words": ["x"]}),
        ({"top_k": 0, "seed": 1}, {"temperature": 1.0, "seed": 1}),
        ({"top_p": 0.0, "temperature": 2.0}, {}),
        ({**BEAM_SCORES, "early_stopping": 5}, {}),
        (
            {**BEAM_SCORES, "early_stopping": 0, "n": 2, "use_beam_search": True},
            {**BEAM_SCORES, "early_stopping": False, "beam_width": 2},
        ),
    ],
)
def test_each_setting_reaches_the_engine(llm, batches, theirs, ours):
    first(llm, max_tokens=1, **theirs)
    assert batches[0][0].sampling == SamplingConfig(max_new_tokens=1, **ours)


def test_the_settings_for_text(llm, greedy):
    assert first(llm, detokenize=False).text == ""
    assert first(llm, exclude_input_from_output=False).text == PROMPT + greedy.text
    truncated = llm.generate(PROMPT, SamplingParams(max_tokens=1, truncate_prompt_tokens=3))
    assert truncated.prompt_token_ids == list(greedy.prompt_token_ids[:3])
    assert llm.tokenizer.encode(PROMPT) == llm.tokenizer(PROMPT).input_ids
    assert llm.tokenizer.decode(greedy.token_ids) == greedy.text


def test_special_tokens_can_be_left_out_of_the_prompt_and_shown_in_the_text(llm, monkeypatch):
    def encode(text, add_special_tokens=True):
        return [0, 11] if add_special_tokens else [11]

    monkeypatch.setattr(llm.tokenizer, "encode", encode, raising=False)
    output = llm.generate(PROMPT, SamplingParams(max_tokens=1, add_special_tokens=False))
    assert (output.prompt, output.prompt_token_ids) == (PROMPT, [11])
    for skips, start in ((True, "*"), (False, "<|endoftext|>*")):
        fields = {"skip_special_tokens": skips, "exclude_input_from_output": False}
        output = llm.generate([0, 11], SamplingParams(max_tokens=1, **fields))
        assert output.outputs[0].text.startswith(start)


def test_logprobs_are_ranked_and_aligned_as_in_the_llm_api(llm, greedy):
    fields = {"return_context_logits": True, "return_generation_logits": True}
    params = SamplingParams(max_tokens=8, logprobs=2, prompt_logprobs=3, **fields)
    output = llm.generate(PROMPT, params)
    [sequence] = output.outputs
    predicted = output.prompt_token_ids[1:] + sequence.token_ids[:1]
    for k, tokens, steps, logits in (
        (3, predicted, sequence.prompt_logprobs, output.context_logits),
        (2, sequence.token_ids, sequence.logprobs, sequence.generation_logits),
    ):
        assert isinstance(logits, torch.Tensor)
        for token, step, row in zip(tokens, steps, logits.log_softmax(-1), strict=True):
            order = row.argsort(descending=True).tolist()
            assert step.keys() == {token, *order[:k]}
            for key, entry in step.items():
                assert entry.rank == order.index(key) + 1
                assert entry.logprob == pytest.approx(row[key].item(), abs=1e-4)
    unasked = llm.generate(PROMPT, SamplingParams(max_tokens=1, prompt_logprobs=1))
    assert (unasked.context_logits, unasked.outputs[0].logprobs) == (None, [])


def test_a_stream_grows_by_the_engines_pieces(llm, greedy):
    future = llm.generate_async(PROMPT, SamplingParams(max_tokens=8, logprobs=1), streaming=True)
    steps = [(step.finished, step.outputs[0]) for step in future]
    assert [finished for finished, _ in steps] == [False] * 7 + [True]
    assert [step.finish_reason for _, step in steps] == [None] * 7 + ["length"]
    for count, (_, step) in enumerate(steps, 1):
        token = greedy.token_ids[count - 1]
        assert (step.token_ids_diff, step.text_diff) == ([token], llm.decode([token]))
        assert (step.length, [*step.logprobs_diff[0]]) == (count, [token])


def test_a_fault_in_the_stream_shows(pythia, greedy, engine):
    broken = models.engine(pythia, dtype="float32", options={"fault": "streamed-stop-word"})
    params = SamplingParams(max_tokens=8, stop=engine.decode(greedy.token_ids[3:5]))
    streamed = llm_api.LLM.of(broken).generate_async(PROMPT, params, streaming=True).result()
    assert (
        streamed.outputs[0].text != llm_api.LLM.of(broken).generate(PROMPT, params).outputs[0].text
    )


def test_futures_and_tasks_share_a_batch(llm, batches, greedy):
    params = SamplingParams(max_tokens=8)

    async def stream():
        future = llm.generate_async(PROMPT, params, streaming=True)
        return "".join([step.outputs[0].text_diff async for step in future])

    async def wait():
        return (await llm.generate_async(PROMPT, params)).outputs[0].text

    async def together():
        return await asyncio.gather(stream(), wait())

    earlier = llm.generate_async(PROMPT, params)
    assert asyncio.run(together()) == [greedy.text] * 2
    assert earlier.result().outputs[0].text == greedy.text
    assert list(map(len, batches)) == [3]
    with pytest.raises(TimeoutError):
        llm.generate_async(PROMPT, params).result(timeout=0)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        *(({name: "set"}, name) for name in UNTRANSLATED),
        ({"embedding_bias": torch.zeros(3)}, "embedding_bias"),
        ({"stop_token_ids": [1], "min_tokens": 2}, "stop_token_ids .* min_tokens"),
        ({"guided_decoding": GuidedDecodingParams(regex="a")}, "regex"),
        ({"guided_decoding": GuidedDecodingParams(json='{"type": "null"}')}, "guided_decoding"),
        ({"use_beam_search": True, "n": 2, "early_stopping": 2}, "early_stopping"),
    ],
)
def test_a_field_that_would_be_dropped_is_refused_by_name(llm, fields, named):
    with pytest.raises(Unsupported, match=named):
        first(llm, **fields)


def test_so_is_any_other_part_of_the_api(llm, tmp_path):
    future = llm.generate_async(PROMPT, SamplingParams(max_tokens=1))
    newer = dataclasses.make_dataclass("SamplingParams", [("new_field", int, 0)])
    for named, call in {
        "cache_salt": lambda: llm.generate(PROMPT, cache_salt="a"),
        "prompt_adapter_request": lambda: llm.generate_async(PROMPT, None, None, object()),
        "multi_modal_data": lambda: llm.generate({"prompt": PROMPT, "multi_modal_data": {}}),
        "new_field": lambda: llm.generate(PROMPT, newer(1)),
        "get_stats": lambda: llm.get_stats(),
        "abort": lambda: future.abort(),
        "request_perf_metrics": lambda: future.outputs[0].request_perf_metrics,
        "lora_request": lambda: llm.generate(PROMPT, lora_request=LoRARequest("a", 1, tmp_path)),
    }.items():
        with pytest.raises(Unsupported, match=named):
            call()
    with pytest.raises(ConfigError, match="lora_int_id 1 is given to both"):
        llm.generate(PROMPT, lora_request=LoRARequest("a", 1, tmp_path.parent))
    llm.shutdown()
    with pytest.raises(ConfigError, match="shut down"):
        llm.generate(PROMPT)


def test_similar_has_the_threshold_of_four_fifths():
    assert similar("abcdefghij", "abcdefghXY")
    assert not similar("abcdefghij", "abcdefgXYZ")
    assert similar("abcdefghij", "abcdefgXYZ", threshold=0.7)


def test_the_manual_says_who_applies_each_field():
    page = (models.ROOT / "docs/llm-api.md").read_text(encoding="utf-8")
    honoured, _, refused = page.partition("| Who applies it")[2].partition("| Not supported")
    for name in SamplingParams.__dataclass_fields__:
        assert (f"`{name}`" in honoured) != (name in UNTRANSLATED), name
        assert f"`{name}`" not in refused.partition("\n")[0] or name in UNTRANSLATED
