"""Prompts in, tokens and text out, and where a generation ends."""

import json

import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.generation import Adapter

from . import truth
from .checks import STEPS, STORY, ask, assert_greedy, assert_scores, plain, refuses, run, true_rows


def ending(llm):
    """A prompt after which the model ends the text at once."""
    if not llm.tokenizer.raw.chat_template:
        return "int add(int a, int b);\n\n#ifdef __cplusplus\n}\n#endif\n\n#endif /* ADD_H */\n"
    return "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello! How can I help you today?"


def test_features_are_as_pinned(target):
    found = {variant: set(target[variant].info.features) for variant in target.expected}
    assert found == target.expected


def test_a_ragged_batch_comes_back_in_order(engine):
    prompts = [STORY, "Привет, мир! 你好", engine.encode("def add(a, b):"), "A"]
    lengths = [3, 2, 4, 1]
    requests = [ask(p, max_new_tokens=n) for p, n in zip(prompts, lengths, strict=True)]
    for prompt, length, output in zip(prompts, lengths, engine.generate(requests), strict=True):
        assert output.prompt_token_ids == engine.encode(prompt)
        assert (len(output.token_ids), output.finish_reason) == (length, "length")
        assert output.text.rstrip("\ufffd") == engine.decode(output.token_ids).rstrip("\ufffd")
        assert not output.logprobs
        assert_greedy(engine, output)


def test_chat_messages_go_through_the_template(target):
    llm = target["chat"]
    output = run(llm, [{"role": "user", "content": "Hello"}], max_new_tokens=2)
    read = llm.decode(output.prompt_token_ids, special=True)
    assert read.endswith("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
    assert_greedy(llm, output)


def test_a_prefix_counts_as_generated(engine):
    prefix = engine.encode(" dragon who could not")
    output = run(engine, prefix=prefix)
    assert output.prompt_token_ids == engine.encode(STORY)
    assert len(output.token_ids) == STEPS
    assert_greedy(engine, output, prefix)


def test_forced_tokens_are_taken_and_the_logprobs_stay_the_models_own(engine):
    forced = [*plain(engine).token_ids[:2], *engine.encode(" dragon who could not")][:STEPS]
    if refuses(engine, forced=forced, logprobs=5):
        return
    output = run(engine, forced=forced, logprobs=5)
    assert list(output.token_ids) == forced
    assert_scores(engine, output.logprobs, true_rows(engine, output), forced, 5)


@pytest.mark.parametrize("form", ["text", "ids"])
def test_a_long_prompt_is_cut_on_the_side_that_the_request_names(engine, form):
    ids, limits = engine.encode(STORY), {"max_prompt_tokens": 4, "max_new_tokens": 2}
    prompt = STORY if form == "text" else ids
    for more, kept in (({}, ids[:4]), ({"truncate_left": True}, ids[-4:])):
        output = run(engine, prompt, **limits, **more)
        assert output.prompt_token_ids == kept
        assert_greedy(engine, output)


def test_the_input_can_be_kept_in_the_output(engine):
    output = run(engine, exclude_input_from_output=False, max_new_tokens=2)
    assert output.text.startswith(STORY)
    assert output.token_ids[:-2] == engine.encode(STORY)


def test_a_request_beyond_the_window_is_refused_not_shortened(engine):
    with pytest.raises(ConfigError, match="max_seq_len"):
        run(engine, max_new_tokens=engine.info.max_seq_len)


def test_the_model_ends_a_text_with_its_end_token(engine):
    output = run(engine, ending(engine), logprobs=0)
    assert output.finish_reason == "stop"
    assert output.token_ids[-1] in engine.info.end_ids
    assert output.text == engine.decode(output.token_ids[:-1])
    assert len(output.logprobs) == len(output.token_ids)
    assert_greedy(engine, output)


def test_an_end_id_ends_the_text_and_stays_out_of_it(engine):
    tokens = plain(engine).token_ids
    end = tokens[3]
    if refuses(engine, end_id=end, pad_id=end):
        return
    output = run(engine, end_id=end, pad_id=end)
    assert (output.token_ids, output.finish_reason) == (tokens[: tokens.index(end) + 1], "stop")
    assert output.text == engine.decode(output.token_ids[:-1])


def test_ignore_eos_goes_on_past_the_end_token(engine):
    if refuses(engine, ignore_eos=True):
        return
    output = run(engine, ending(engine), ignore_eos=True)
    assert (len(output.token_ids), output.finish_reason) == (STEPS, "length")
    assert set(output.token_ids[:-1]) & set(engine.info.end_ids)


def test_min_length_holds_back_the_end_token(engine):
    if refuses(engine, min_length=STEPS - 1):
        return
    output = run(engine, ending(engine), min_length=STEPS - 1, logprobs=0)
    assert len(output.token_ids) >= STEPS - 1
    assert not set(output.token_ids[: STEPS - 1]) & set(engine.info.end_ids)
    rows = true_rows(engine, output)[: STEPS - 1]
    assert_scores(engine, output.logprobs[: STEPS - 1], rows, output.token_ids[: STEPS - 1], 0)


@pytest.mark.parametrize("case", ["whole tokens", "inside a token", "streamed", "with an end id"])
def test_a_stop_word_leaves_the_text_and_its_tokens_stay(engine, case):
    whole = plain(engine)
    word = engine.decode(whole.token_ids[2:4])[1 if case == "inside a token" else 0 :]
    settings = {"stop_words": [word], "logprobs": 0, "stream": case == "streamed"}
    settings |= {"end_id": 1} if case == "with an end id" else {}
    if refuses(engine, **settings):
        return
    output = run(engine, **settings)
    assert (output.text, output.finish_reason) == (whole.text.partition(word)[0], "stop")
    assert output.token_ids == whole.token_ids[:4]
    assert "".join(output.beams[0].chunks) == (output.text if case == "streamed" else "")


@pytest.mark.parametrize("prompt", [STORY, "中国的首都是北京。中国的"])
def test_streamed_pieces_make_the_whole(engine, prompt):
    streamed, whole = engine.generate([ask(prompt, stream=True), ask(prompt)])
    assert len(streamed.beams[0].chunks) > 1
    assert "".join(streamed.beams[0].chunks) == streamed.text == whole.text


def test_a_repeated_prompt_reports_its_cached_tokens(engine):
    prompt = engine.encode("Seventeen blue kettles hum. " * 6)
    cold, warm = (run(engine, prompt, max_new_tokens=1) for _ in range(2))
    if "cached_tokens" in engine.info.features:
        assert cold.cached_tokens < 32 <= warm.cached_tokens < len(prompt)
    else:
        assert warm.cached_tokens is None


def test_a_json_schema_guides_the_text(target):
    llm, schema = target["scoring"], {"const": "plum"}
    if refuses(llm, json_schema=schema):
        return
    assert json.loads(run(llm, json_schema=schema, max_new_tokens=16).text) == "plum"


def test_adapters_and_the_base_share_a_batch_and_a_rewritten_one_is_reloaded(target, tmp_path):
    llm, first, second = target["chat"], tmp_path / "first", tmp_path / "second"
    if refuses(llm, adapter=Adapter(first)):
        return
    changes = {None: None, second: truth.write_adapter(second, llm.deployment.model_dir, 0)}
    for seed in (1, 2):
        changes[first] = truth.write_adapter(first, llm.deployment.model_dir, seed)
        paths = [first, None, second, first]
        outputs = llm.generate([ask(adapter=path and Adapter(path), logprobs=0) for path in paths])
        assert len({output.logprobs for output in outputs[:3]}) == 3
        for path, output in zip(paths, outputs, strict=True):
            rows = true_rows(llm, output, changes=changes[path])
            assert_scores(llm, output.logprobs, rows, output.token_ids, 0)
