"""t5-small, where a backend runs such models."""

import pytest

from pytest_trtllm.core.errors import Unsupported

from .checks import ask, assert_beams, assert_greedy, assert_scores, refuses, true_rows

SOURCE = "translate English to German: Thank you."


def test_translation(target):
    if "t5" not in target.expected:
        if target["plain"].info.backend == "openai":
            pytest.skip("this server has a decoder-only model")
        with pytest.raises(Unsupported, match="set flow to 'engine'"):
            target["t5"]
        return
    llm = target["t5"]
    requests = [
        ask(SOURCE, logprobs=2, max_new_tokens=8),
        ask("summarize: It rained.", max_new_tokens=2),
    ]
    ended, cut = llm.generate(requests)
    assert ended.prompt_token_ids == llm.encode(SOURCE)
    assert "Dank" in ended.text
    assert (ended.finish_reason, ended.token_ids[-1]) == ("stop", 1)
    assert (cut.finish_reason, len(cut.token_ids)) == ("length", 2)
    assert_greedy(llm, ended)
    assert_scores(llm, ended.logprobs[:-1], true_rows(llm, ended)[:-1], ended.token_ids[:-1], 2)

    prefix = llm.encode("Ich möchte")[:-1]
    if not refuses(llm, prefix=prefix):
        assert_greedy(llm, llm.generate([ask(SOURCE, prefix=prefix, max_new_tokens=2)])[0], prefix)
    if not refuses(llm, beam_width=2):
        assert_beams(llm, llm.generate([ask(SOURCE, beam_width=2, max_new_tokens=3)])[0], 2)
