"""A prompt's logits from trtllm-serve, and its disaggregated form, both on our mock."""

import math

import pytest

from pytest_trtllm.core.errors import EngineError, Unsupported
from pytest_trtllm.core.generation import Request
from pytest_trtllm.core.sampling import OutputConfig, SamplingConfig
from tests.support.openai_fixtures import connect  # noqa: F401
from tests.support.openai_servers import END, Trtllm

ONE = SamplingConfig(max_new_tokens=1)
SCORED = OutputConfig(prompt_logprobs=1, context_logits=True)


@pytest.fixture
def serve(connect, smollm):  # noqa: F811
    def served(version="1.3.0", disaggregated=False, **attributes):
        app = Trtllm(smollm, version, disaggregated=disaggregated)
        vars(app).update(attributes)
        return app, connect(app, options={"served_model": "served"})

    return served


def test_prompt_logprobs_come_from_the_context_logits(serve):
    app, llm = serve(reuses=False)
    assert not any("return_context_logits" in body for body in app.bodies)
    [output] = llm.generate([Request([7, 7], ONE, SCORED, prefix=[8])])
    other = -math.log(math.exp(9) + app.vocabulary - 1)
    expected = [{7: other + 9}, {7: other + 9, 8: other}]
    assert [*map(dict, output.prompt_logprobs)] == [pytest.approx(s, abs=1e-3) for s in expected]
    assert [output.context_logits[row][8] for row in range(3)] == [0, 0, 9]
    [output] = llm.generate(["It is"], ONE, OutputConfig(prompt_logprobs=0))
    assert app.bodies[-1]["prompt"] == [*output.prompt_token_ids]


def test_rows_that_the_cache_dropped_are_not_paired_with_other_tokens(serve):
    app, llm = serve(reuses=False)
    llm.generate([[7, 8, 9]], ONE, SCORED)
    app.reuses = True
    with pytest.raises(Unsupported, match=r"1 of a prompt's 3 tokens.*enable_block_reuse"):
        llm.generate([[7, 8, 9]], ONE, SCORED)


def test_a_prompt_whose_logits_are_too_large_is_refused_unsent(serve):
    app, llm = serve(reuses=False)
    sent, limit = len(app.bodies), llm.info.max_scored_tokens
    with pytest.raises(Unsupported, match=f"max_prompt_tokens: {limit}"):
        llm.generate([[7] * (limit + 1)], ONE, SCORED)
    assert (len(app.bodies), limit) == (sent, 455)


@pytest.mark.parametrize(
    "server",
    [{"reuses": True}, {"version": "1.2.1"}, {"speculates": True}, {"disaggregated": True}],
    ids=str,
)
def test_a_server_that_would_lose_rows_or_crash_is_not_asked(serve, server):
    _, llm = serve(**{"reuses": False, **server})
    assert not {"prompt_logprobs", "context_logits"} & set(llm.info.features)


@pytest.mark.parametrize(("version", "counts"), [("1.2.1", False), ("1.4.0", True)])
def test_a_handed_over_cache_is_not_taken_for_prefix_reuse(serve, version, counts):
    _, llm = serve(version, disaggregated=True)
    assert llm.info.settings["disaggregated"]
    assert ("cached_tokens" in llm.info.features) == counts


def test_an_empty_stream_is_excused_only_if_the_first_token_ends_the_reply(serve):
    app, llm = serve(disaggregated=True)
    request, script = Request([7], stream=True), app.script
    app.script = [END]
    [output] = llm.generate([request])
    assert (output.token_ids, output.finish_reason, output.text) == ((END,), "stop", "")
    app.script, whole = script, app.events
    app.events = lambda body: [] if body["stream"] else whole(body)
    with pytest.raises(EngineError, match="broke off"):
        llm.generate([request])
