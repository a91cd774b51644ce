"""Each dialect against a server of our own. test_llama_cpp.py has the real one."""

import itertools
import math
import shutil
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_trtllm import Adapter, make_adapter
from pytest_trtllm.backends.openai.llama_cpp import unambiguous_positions, with_near_tie_restored
from pytest_trtllm.core.errors import ConfigError, EngineError, Unsupported
from pytest_trtllm.core.generation import Request
from pytest_trtllm.core.sampling import OutputConfig, SamplingConfig
from pytest_trtllm.store.references import Reference
from pytest_trtllm.tasks.task import JudgeInputs
from pytest_trtllm.tasks.text import parts
from pytest_trtllm.tasks.text.task import Text
from tests.support import openai_fixtures
from tests.support.openai_servers import END, SCRIPT, VLLM, Plain, SGLang, Trtllm

connect = openai_fixtures.connect
PROMPT = "What is it?"
WITH_IDS = [VLLM, SGLang, Trtllm]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", [*WITH_IDS, partial(Trtllm, version="1.2.1", engine_flow=True)])
def test_text_and_ids_of_each_way_to_end(connect, smollm, kind, stream):
    app = kind(smollm)
    llm = connect(app)
    settings = [{}, {"max_new_tokens": 2}, {"stop_words": [" The"]}]
    whole, short, stopped = llm.generate(
        [Request(PROMPT, SamplingConfig(**each), stream=stream) for each in settings]
    )
    assert (whole.text, whole.finish_reason) == (SCRIPT, "stop")
    assert list(whole.token_ids) == app.script
    assert whole.prompt_token_ids == llm.encode(PROMPT)
    assert (short.text, short.finish_reason, len(short.token_ids)) == (" It is", "length", 2)
    assert (stopped.text, stopped.finish_reason) == (" It is 世界.", "stop")
    assert llm.decode(stopped.token_ids) == " It is 世界. The"
    for output in (whole, short, stopped):
        chunks = output.beams[0].chunks
        assert "".join(chunks) == output.text and len(chunks) > 1 if stream else not chunks


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("kind", "most"), [(VLLM, 20), (SGLang, 20), (Trtllm, 0)])
def test_logprobs_are_keyed_by_id(connect, smollm, kind, most, stream):
    app = kind(smollm)
    llm = connect(app)
    assert llm.info.max_logprobs == most
    for k in (0, llm.info.best_logprobs(5)):
        [output] = llm.generate([Request(PROMPT, output=OutputConfig(logprobs=k), stream=stream)])
        assert list(output.logprobs) == [app.top(n, k) for n in range(len(app.script))]
    assert llm.generate([PROMPT])[0].logprobs == ()


@pytest.mark.parametrize("kind", [Plain, *WITH_IDS])
def test_text_goes_as_text_unless_we_extend_or_cut_it(connect, smollm, kind):
    app = kind(smollm)
    llm = connect(app, options={"concurrency": 1})
    ids = list(llm.encode(PROMPT))
    chat = [{"role": "user", "content": PROMPT}]
    outputs = llm.generate(
        [PROMPT, Request(PROMPT, prefix=[7, 8]), Request(PROMPT, max_prompt_tokens=2), chat]
    )
    sent = [b.get("prompt") or b.get("text") or b["input_ids"] for b in app.bodies[-4:]]
    assert sent == [PROMPT, [*ids, 7, 8], ids[:2], list(llm.encode(chat))]
    assert list(outputs[1].prompt_token_ids) == ids


@pytest.mark.parametrize("kind", WITH_IDS)
def test_sampling_settings_reach_the_server(connect, smollm, kind):
    app = kind(smollm)
    llm = connect(app)
    llm.generate([PROMPT])
    llm.generate([PROMPT], SamplingConfig(top_k=7, top_p=0.5, min_length=3, ignore_eos=True))
    greedy, sampled = (body.get("sampling_params", body) for body in app.bodies[-2:])
    assert greedy["temperature"] == 0
    assert [sampled[name] for name in ("temperature", "top_k", "top_p")] == [1, 7, 0.5]
    assert sampled.get("min_tokens", sampled.get("min_new_tokens")) == 3
    assert sampled["ignore_eos"] is True


@pytest.mark.parametrize("kind", [Plain, VLLM, SGLang])
def test_a_penalty_that_means_something_else_there_is_refused(connect, smollm, kind):
    with pytest.raises(Unsupported, match="presence_penalty"):
        connect(kind(smollm)).generate([PROMPT], SamplingConfig(presence_penalty=1))


def test_a_plain_server_gives_text_and_no_guessed_ids(connect, smollm):
    llm = connect(Plain(smollm))
    [output] = llm.generate([PROMPT])
    assert (output.text, output.token_ids, output.cached_tokens) == (SCRIPT, (), None)
    assert not {"token_ids", "logprobs", "cached_tokens"} & set(llm.info.features)
    assert "only texts can be judged" in llm.info.notes[-1]


def test_a_plain_server_may_take_only_text(connect, smollm):
    app = Plain(smollm)
    app.refusal = lambda path, body: not isinstance(body["prompt"], str) and "not a string"
    llm = connect(app)
    assert "prefix" not in llm.info.features
    assert llm.generate([PROMPT])[0].text == SCRIPT
    with pytest.raises(Unsupported, match="takes no token ids"):
        llm.generate([[5, 6]])


def test_a_second_start_token_is_shown_or_is_an_error(connect, smollm):
    def with_start_token(kind):
        app = kind(smollm)
        read = app.read
        app.read = lambda p: read(f"<|im_start|>{p}" if isinstance(p, str) else p)
        return connect(app)

    llm = with_start_token(VLLM)
    assert llm.generate([PROMPT])[0].prompt_token_ids == (1, *llm.encode(PROMPT))
    with pytest.raises(EngineError, match="read 5 tokens of a prompt that has 4"):
        with_start_token(Trtllm).generate([PROMPT])


@pytest.mark.parametrize(
    ("kind", "limits", "reused"), [(VLLM, (512, 16, 1600), 32), (SGLang, (506, 32, 9000), 39)]
)
def test_limits_and_reuse_are_reported(connect, smollm, kind, limits, reused):
    llm = connect(kind(smollm))
    info = llm.info
    assert (info.max_seq_len, info.tokens_per_block, info.kv_cache_tokens) == limits
    assert [llm.generate([[7] * 40])[0].cached_tokens for _ in range(2)] == [0, reused]


def test_reuse_is_seen_however_large_the_blocks_are(connect, smollm):
    app = VLLM(smollm)
    app.block, app.pages["/metrics"] = 256, app.pages["/metrics"].replace("16", "256")
    assert "cached_tokens" in connect(app).info.features


def test_an_end_id_takes_the_place_of_the_models_on_vllm(connect, smollm):
    connect(app := VLLM(smollm)).generate([PROMPT], SamplingConfig(end_id=30))
    assert (app.bodies[-1]["stop_token_ids"], app.bodies[-1]["ignore_eos"]) == ([30], True)


@pytest.mark.parametrize(
    ("kind", "pages", "block"),
    [
        (VLLM, {}, 16),
        (SGLang, {}, 32),
        (SGLang, {"/server_info": {"page_size": 64}}, 64),
        (Trtllm, {"/server_info": {"tokens_per_block": 128}}, 128),
    ],
)
def test_a_block_size_is_known_if_it_is_told_or_there_are_no_blocks(
    connect, smollm, kind, pages, block
):
    app = kind(smollm)
    app.pages |= pages
    info = connect(app).info
    assert (info.block_size_known, info.tokens_per_block) == (True, block)
    assert "tokens_per_block" not in str(info.notes)


@pytest.mark.parametrize("kind", [Plain, *WITH_IDS])
def test_an_untold_block_size_is_unknown_until_the_config_states_it(connect, smollm, kind):
    app = kind(smollm)
    app.pages = {"/v1/models": app.pages["/v1/models"]}
    info = connect(app).info
    assert not info.block_size_known
    assert "state it in the option kv_cache_config.tokens_per_block" in info.notes[0]
    info = connect(app, options={"kv_cache_config": {"tokens_per_block": 256}}).info
    assert (info.block_size_known, info.tokens_per_block) == (True, 256)


def test_vllm_steps_down_to_its_limit_and_scores_prompts(connect, smollm):
    app = VLLM(smollm)
    app.max_logprobs = 5
    llm = connect(app)
    assert (llm.info.max_logprobs, llm.info.versions) == (5, {"vllm": "0.32.0"})
    [output] = llm.generate([[5, 6, 7]], output=OutputConfig(prompt_logprobs=0))
    assert output.prompt_logprobs == ({6: -6}, {7: -7})


def test_a_null_logprob_stays_not_a_number(connect, smollm):
    app = SGLang(smollm)
    llm = connect(app)
    app.top = lambda position, k: {app.script[position]: None}
    [output] = llm.generate([PROMPT], output=OutputConfig(logprobs=0))
    assert math.isnan(output.logprobs[-1][END])


def test_sglang_does_not_pass_off_tempered_logprobs_as_raw(connect, smollm):
    llm = connect(SGLang(smollm))
    with pytest.raises(Unsupported, match="after temperature"):
        llm.generate([PROMPT], SamplingConfig(temperature=0.5), OutputConfig(logprobs=1))


@pytest.mark.parametrize(
    ("version", "features"),
    [
        ("1.0.0", set()),
        ("1.2.1", {"temperature"}),
        ("1.3.0rc4", {"temperature"}),
        ("1.3.0", {"temperature", "seed", "logprobs"}),
        ("1.10.0rc1", {"temperature", "seed", "logprobs"}),
        ("custom", set()),
    ],
)
def test_trtllm_serve_is_not_asked_for_what_it_would_ignore_or_die_of(
    connect, smollm, version, features
):
    app = Trtllm(smollm, version)
    info = connect(app).info
    assert set(info.features) & {"temperature", "seed", "logprobs"} == features
    assert ("min_length" in info.features) == ("seed" in features)
    assert any("logprobs" in body for body in app.bodies) == ("logprobs" in features)


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=8))
def test_a_place_is_certain_only_if_every_alignment_agrees(marked):
    whole = [token for token, _ in marked]
    part = [token for token, kept in marked if kept]
    choices = itertools.combinations(range(len(whole)), len(part))
    fits = [places for places in choices if [whole[place] for place in places] == part]
    expected = [each[0] if len(set(each)) == 1 else None for each in zip(*fits, strict=True)]
    assert unambiguous_positions(part, whole) == expected


def test_a_second_pass_may_not_reverse_a_near_tie_but_a_wrong_choice_stays_visible():
    near, far = {1: -1.0, 2: -1.01, 3: -4.0}, {1: -1.0, 2: -2.0}
    assert with_near_tie_restored(near, 2, SamplingConfig()) == {1: -1.01, 2: -1.01, 3: -4.0}
    assert with_near_tie_restored(near, 1, SamplingConfig()) == near
    assert with_near_tie_restored(far, 2, SamplingConfig()) == far
    assert with_near_tie_restored(near, 2, SamplingConfig(temperature=1)) == near
    assert with_near_tie_restored(near, 2, SamplingConfig(presence_penalty=1)) == near


@pytest.fixture
def adapter(smollm, tmp_path):
    return make_adapter(tmp_path / "ferries", smollm, rank=1, targets=["q_proj"])


def test_vllm_gets_an_adapter_by_its_name_or_its_folder(connect, smollm, adapter):
    app = VLLM(smollm)
    app.add_adapter("elsewhere", "/on/the/server")
    app.add_adapter("here", adapter.path)
    llm = connect(app, lora={}, options={"concurrency": 1})
    named = Adapter(adapter.path, name="elsewhere")
    llm.generate([Request(PROMPT, adapter=one) for one in (named, adapter, None)])
    assert [body["model"] for body in app.bodies[-3:]] == ["elsewhere", "here", "served"]
    with pytest.raises(ConfigError, match=r"no adapter 'ferry' among .* --lora-modules ferry="):
        llm.generate([Request(PROMPT, adapter=Adapter(adapter.path, name="ferry"))])


def test_vllm_loads_any_other_adapter_for_the_run_if_it_may(connect, smollm, adapter):
    llm = connect(app := VLLM(smollm))
    with pytest.raises(ConfigError, match="VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"):
        llm.generate([Request(PROMPT, adapter=adapter)])
    app.adapter_routes = "/v1"
    llm.generate([Request(PROMPT, adapter=adapter)])
    _, card = app.pages["/v1/models"]["data"]
    assert (app.bodies[-1]["model"], card["root"]) == (card["id"], adapter.path)
    llm.close()
    assert len(app.pages["/v1/models"]["data"]) == 1


def test_trtllm_serve_gets_a_lora_request_whose_id_follows_the_content(connect, smollm, adapter):
    llm = connect(app := Trtllm(smollm), lora={})
    llm.generate([Request(PROMPT, adapter=adapter)])
    shutil.rmtree(adapter.path)
    make_adapter(adapter.path, smollm, seed=1, rank=1, targets=["q_proj"])
    llm.generate([Request(PROMPT, adapter=adapter)])
    first, second = (body["lora_request"] for body in app.bodies[-2:])
    assert {*first} == {"lora_name", "lora_int_id", "lora_path"}
    assert first["lora_path"] == second["lora_path"] == adapter.path
    assert first["lora_int_id"] != second["lora_int_id"]


def test_sglang_gets_an_adapter_that_it_has_or_loads_for_the_run(connect, smollm, adapter):
    app = SGLang(smollm)
    app.enable_lora()
    app.add_adapter("elsewhere", "/on/the/server")
    llm = connect(app, lora={}, options={"concurrency": 1})
    named = Adapter(adapter.path, name="elsewhere")
    llm.generate([Request(PROMPT, adapter=one) for one in (named, adapter, None)])
    *_, card = app.pages["/v1/models"]["data"]
    assert [body.get("lora_path") for body in app.bodies[-3:]] == ["elsewhere", card["id"], None]
    assert (card["root"], llm.info.settings["max_loras"]) == (adapter.path, 3)
    llm.close()
    assert card not in app.pages["/v1/models"]["data"]


@pytest.mark.parametrize("kind", [Plain, SGLang])
def test_other_servers_refuse_adapters(connect, smollm, adapter, kind):
    with pytest.raises(Unsupported, match="cannot be given lora"):
        connect(kind(smollm), lora={})
    with pytest.raises(Unsupported, match="cannot honour adapter"):
        connect(kind(smollm)).generate([Request(PROMPT, adapter=adapter)])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", WITH_IDS)
def test_the_steps_of_speculation_are_read(connect, smollm, kind, stream):
    llm = connect(app := kind(smollm))
    assert llm.generate([Request(PROMPT, stream=stream)])[0].steps is None
    app.accepted = 4
    [output] = llm.generate([Request(PROMPT, stream=stream)])
    assert output.steps == pytest.approx(len(app.script) - 4)


def test_a_batch_is_no_larger_than_the_requests_in_flight(connect, smollm):
    options = ({}, {"concurrency": 5})
    assert [connect(VLLM(smollm), options=one).info.max_batch_size for one in options] == [64, 5]


def test_sglang_scores_prompts(connect, smollm):
    llm = connect(SGLang(smollm))
    last = llm.deployment.shape.vocab_size - 1
    [output] = llm.generate([[5, 6, last]], output=OutputConfig(prompt_logprobs=0))
    assert output.prompt_logprobs == ({6: -6}, {last: -last})
    # The server has one number of top logprobs for the prompt and the reply.
    [output] = llm.generate([[5, 6]], output=OutputConfig(prompt_logprobs=1, logprobs=3))
    assert (output.prompt_logprobs, len(output.logprobs[0])) == (({40000: -1, 6: -6},), 3)
    [output] = llm.generate([[5, 6]], output=OutputConfig(prompt_logprobs=3, logprobs=0))
    assert (len(output.prompt_logprobs[0]), len(output.logprobs[0])) == (4, 1)


@pytest.mark.parametrize("enable_penalty", [False, True])
def test_a_speculating_trtllm_serve_lacks_what_it_refuses(connect, smollm, enable_penalty):
    app = Trtllm(smollm)
    app.speculates, app.enable_penalty = True, enable_penalty
    features = set(connect(app).info.features)
    penalties = {"repetition_penalty", "presence_penalty", "frequency_penalty"}
    assert features & {"logprobs", "min_length", "seed"} == {"seed"}
    assert features & penalties == (penalties if enable_penalty else set())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("settings", "text", "said"),
    [
        ({"stop_words": ["Th"]}, " It is 世界. ", " It is 世界. The"),
        ({"stop_words": [" end", "s 世"]}, " It i", " It is 世"),
        ({"stop_words": [" The"], "ignore_eos": True}, " It is 世界.", " It is 世界. The"),
    ],
)
def test_trtllm_serve_stops_where_a_clients_text_would(
    connect, smollm, settings, text, said, stream
):
    llm = connect(Trtllm(smollm))
    request = Request(PROMPT, SamplingConfig(**settings), OutputConfig(logprobs=0), stream=stream)
    [output] = llm.generate([request])
    assert (output.text, output.finish_reason, llm.decode(output.token_ids)) == (text, "stop", said)
    assert "".join(output.beams[0].chunks) == (text if stream else "")


def test_a_trtllm_serve_that_runs_past_a_stop_words_own_tokens_is_not_covered_for(connect, smollm):
    llm = connect(app := Trtllm(smollm))
    app.stops_at = lambda *_: False
    assert llm.generate([PROMPT], SamplingConfig(stop_words=[" The"]))[0].text == SCRIPT


def test_a_disaggregated_trtllm_serve_needs_only_the_models_name(connect, smollm):
    app = Trtllm(smollm, "1.2.1", disaggregated=True)
    with pytest.raises(ConfigError, match="served_model"):
        connect(app)
    llm = connect(app, options={"served_model": "served"})
    assert llm.info.versions == {"trtllm-serve": "1.2.1"}
    assert list(llm.generate([PROMPT])[0].token_ids) == app.script


@pytest.mark.parametrize(
    ("writings", "status"),
    [(["界"], "held"), (["\ufffd"], "broken"), (["间", "界", "代"], "held")],
    ids=["healthy", "lost character", "parts at a near-tie"],
)
def test_the_text_suite_judges_trtllm_serves_own_text(connect, smollm, writings, status):
    llm = connect(app := Trtllm(smollm), options={"concurrency": 1})
    turns = itertools.cycle(writings)
    app.detokenized = lambda text: text.replace("界", next(turns)) if "界" in text else text
    row = {"given": PROMPT, "prompt": [], "tokens": [], "leads": []}
    inputs = JudgeInputs(Reference([row], {"noise": {}}, {}), None, 0.01)
    groups = Text().measure(llm, inputs).groups
    found = (parts.decoding(groups.whole), parts.streaming(groups.streamed))
    assert [part.status for part in found] == [status, status]
