"""What the SGLang dialect makes of the server's flags and limits."""

import pytest

from pytest_trtllm.core.errors import ConfigError, Unsupported
from pytest_trtllm.core.generation import Request
from pytest_trtllm.core.sampling import OutputConfig, SamplingConfig
from tests.support.openai_fixtures import connect  # noqa: F401
from tests.support.openai_servers import END, SCRIPT, SGLang


@pytest.fixture
def launched(connect, smollm):  # noqa: F811
    """Return a function that gives a mock with these entries in /server_info, and its client."""

    def launched(info, **spec):
        app = SGLang(smollm)
        app.pages["/server_info"] |= info
        return app, connect(app, **spec)

    return launched


@pytest.mark.parametrize(
    ("sampling", "setting", "field", "value"),
    [
        (SamplingConfig(top_k=2, seed=0), "enable_deterministic_inference", "sampling_seed", 0),
        (
            SamplingConfig(output_repetition_penalty=1.5),
            "disable_overlap_schedule",
            "repetition_penalty",
            1.5,
        ),
    ],
)
def test_a_setting_is_sent_only_where_a_flag_makes_it_work(
    launched, sampling, setting, field, value
):
    with pytest.raises(Unsupported, match=setting.replace("_", "-")):
        launched({})[1].generate([[1]], sampling)
    app, llm = launched({setting: True})
    llm.generate([[1]], sampling)
    assert app.bodies[-1]["sampling_params"][field] == value


def test_an_incremental_stream_gives_what_a_cumulative_one_does(launched):
    request = Request("Say", output=OutputConfig(logprobs=2), stream=True)
    cumulative, incremental = (
        launched({"incremental_streaming_output": flag})[1].generate([request])[0]
        for flag in (False, True)
    )
    assert incremental.beams == cumulative.beams
    assert "".join(incremental.beams[0].chunks) == incremental.text == SCRIPT


def test_the_ids_of_a_text_are_those_that_the_server_read(launched):
    app, llm = launched({})
    app.read = lambda prompt: ([7, 8, 9], 0)
    assert llm.generate(["Say"])[0].prompt_token_ids == (7, 8, 9)


@pytest.mark.parametrize(("declared", "usable"), [(None, 506), (512, 506), (128, 128)])
def test_the_tokens_that_it_keeps_back_are_not_planned_with(launched, declared, usable):
    assert launched({}, max_seq_len=declared)[1].info.max_seq_len == usable


@pytest.mark.parametrize(("declared", "in_flight"), [(None, 128), (256, 256)])
def test_thousands_of_slots_are_filled_only_on_request(launched, declared, in_flight):
    info = {"internal_states": [{"effective_max_running_requests_per_dp": 4096}]}
    assert launched(info, max_batch_size=declared)[1].info.max_batch_size == in_flight


def test_weights_that_torchao_rounds_must_be_declared(launched):
    with pytest.raises(ConfigError, match="no quantization, but /server_info reports int8"):
        launched({"torchao_config": "int8wo"})


@pytest.mark.parametrize("extra", [0, 2])
def test_an_end_id_takes_the_place_of_the_models(launched, extra):
    """The mock stops at the model's end token as SGLang does, and starts its script again."""
    app, llm = launched({})
    sampling = SamplingConfig(max_new_tokens=len(app.script) + extra, end_id=30)
    [output] = llm.generate([Request("Say", sampling, OutputConfig(logprobs=1))])
    assert app.script[-1] == END
    assert output.token_ids == (*app.script, *app.script[:extra])
    assert output.text == SCRIPT + app.text(extra)
    assert (output.finish_reason, len(output.logprobs)) == ("length", len(output.token_ids))
    assert app.bodies[-1]["sampling_params"]["stop_token_ids"] == [30]
    assert app.seen[-1] == [*output.prompt_token_ids, *(app.script if extra else ())]


def test_an_end_id_is_refused_where_a_reply_could_not_be_continued(launched):
    _, llm = launched({"disable_overlap_schedule": True})
    with pytest.raises(Unsupported, match="leave out end_id"):
        llm.generate([[1]], SamplingConfig(end_id=30, output_presence_penalty=1))
