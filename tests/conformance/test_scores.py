"""Logprobs and logits: their values, and which token each belongs to."""

import pytest
import torch

from pytest_trtllm.core.errors import Unsupported

from . import truth
from .checks import STORY, assert_scores, plain, refuses, run, tolerance, true_rows


def assert_logits(llm, logits, rows):
    found = torch.frombuffer(bytearray(logits.data), dtype=torch.float32)
    found = found.view(len(logits), -1).log_softmax(-1)
    assert found.shape == rows.shape
    likely = rows.topk(20).indices
    assert (found - rows).gather(1, likely).abs().max() < tolerance(llm)


@pytest.mark.parametrize("wanted", [0, 5])
def test_logprobs_are_the_models(engine, wanted):
    k = engine.info.best_logprobs(wanted)
    output = run(engine, logprobs=k)
    assert_scores(engine, output.logprobs, true_rows(engine, output), output.token_ids, k)


def test_more_logprobs_than_the_engine_has_are_refused(engine):
    with pytest.raises(Unsupported, match=f"at most {engine.info.max_logprobs}"):
        run(engine, logprobs=engine.info.max_logprobs + 1)


def test_a_sampled_token_has_its_raw_logprob(engine):
    k = engine.info.best_logprobs(1)
    settings = {"temperature": 5.0, "top_k": 50, "logprobs": k}
    if refuses(engine, **settings):
        return
    output = run(engine, **settings)
    assert_scores(engine, output.logprobs, true_rows(engine, output), output.token_ids, k)


@pytest.mark.parametrize("ends_early", [False, True])
def test_generation_logits_have_a_row_for_each_token(engine, ends_early):
    if refuses(engine, generation_logits=True):
        return
    end = plain(engine).token_ids[3] if ends_early else None
    output = run(engine, generation_logits=True, end_id=end)
    assert output.finish_reason == ("stop" if ends_early else "length")
    assert_logits(engine, output.beams[0].generation_logits, true_rows(engine, output))


def test_the_prompt_is_scored_in_full_even_when_it_is_repeated(target):
    llm, prompt = target["scoring"], f"{STORY} bird. " * 4
    settings = {"context_logits": True, "prompt_logprobs": 0, "max_new_tokens": 1}
    if refuses(llm, **settings):
        return
    prefix = llm.encode("The end")
    ids = [*llm.encode(prompt), *prefix]
    rows = truth.logprobs(llm, ids[:1], [*ids[1:], 0])
    for _ in range(2):
        output = run(llm, prompt, prefix=prefix, **settings)
        assert_logits(llm, output.context_logits, rows)
        assert_scores(llm, output.prompt_logprobs, rows[:-1], ids[1:], 0)
