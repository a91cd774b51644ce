"""Specs, the API key, and servers that misbehave or that we start."""

import os
import re
import sys
import threading
import time
import traceback

import psutil
import pytest

from pytest_trtllm.backends.openai import client
from pytest_trtllm.core import input_limits
from pytest_trtllm.core.errors import ConfigError, EngineError, Unsupported
from pytest_trtllm.core.precision import Precision
from pytest_trtllm.core.sampling import SamplingConfig
from tests.support import openai_fixtures, openai_servers
from tests.support.openai_servers import SCRIPT, VLLM, Plain, serving

connect = openai_fixtures.connect
KEY = "sk-not-a-real-key"
COMMAND = [sys.executable, openai_servers.__file__, "{model}", "{port}"]


@pytest.fixture
def app(smollm):
    return VLLM(smollm)


def answer(app, *replies):
    """Give each of these statuses and bodies once, then behave again."""
    usual, waiting = app.handle, list(replies)

    def handle(http):
        if not waiting:
            return usual(http)
        http.rfile.read(int(http.headers["Content-Length"]))
        return http.send(*waiting.pop(0))

    app.handle = handle
    return waiting


def test_the_precision_and_layout_are_as_declared(connect, app):
    assert connect(app).info.precision == Precision("bfloat16")
    app.pages["/metrics"] = app.pages["/metrics"].replace("auto", "fp8")
    spec = {"dtype": "fp16", "quantization": "fp8", "kv_cache_dtype": "fp8", "tp": 2}
    info = connect(app, url="/v1/", max_seq_len=100, **spec).info
    assert (info.precision, info.max_seq_len) == (Precision("float16", "fp8", "fp8"), 100)
    assert info.settings["tp"] == 2


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"no_weights": True}, Unsupported, "cannot honour no_weights"),
        ({"max_beam_width": 2}, Unsupported, "cannot honour max_beam_width"),
        ({"options": {"attn_backend": "x"}}, ConfigError, "go in its server's command"),
        ({"options": {"kv_cache_config": {"max_tokens": 9}}}, ConfigError, "its server's command"),
        ({"options": {"kv_cache_config": {"tokens_per_block": 0}}}, ConfigError, "block is 0"),
        ({"options": {"kv_cache_config": {"tokens_per_block": 64}}}, ConfigError, "server has 16"),
        ({"options": {"concurrency": 0}}, ConfigError, "concurrency is 0"),
        ({"options": {"served_model": "other"}}, ConfigError, "no model 'other'.*served"),
        ({"options": {"api_key_env": "NO_SUCH_VARIABLE"}}, ConfigError, "is empty"),
        ({"max_seq_len": 513}, ConfigError, "the server has 512"),
        ({"server": COMMAND}, ConfigError, "exactly one"),
    ],
)
def test_what_a_server_cannot_honour_is_an_error(connect, app, fields, error, message):
    with pytest.raises(error, match=message):
        connect(app, **fields)


@pytest.mark.parametrize("url", ["127.0.0.1", "ftp://127.0.0.1", "http://127.0.0.1:x", "http://"])
def test_a_bad_url_is_named(connect, url):
    with pytest.raises(ConfigError, match="give an address such as"):
        connect(url=url)


def test_one_of_several_models_must_be_chosen(connect, app):
    app.pages["/v1/models"]["data"].append(app.card("second"))
    with pytest.raises(ConfigError, match="has 2 models"):
        connect(app)
    connect(app, options={"served_model": "second"})
    assert {body["model"] for body in app.bodies} == {"second"}


def test_requests_overlap_up_to_the_concurrency_and_keep_their_order(connect, app):
    llm = connect(app, options={"concurrency": 3})
    together, room, usual = threading.Barrier(3, timeout=30), threading.Semaphore(3), app.events

    def events(body):
        assert room.acquire(blocking=False)
        together.wait()
        room.release()
        return usual(body)

    app.events = events
    prompts = [(token,) for token in range(10, 19)]
    assert [output.prompt_token_ids for output in llm.generate(prompts)] == prompts
    assert sum(len(body["prompt"]) == 1 for body in app.bodies) == 9


def test_one_failure_does_not_wait_for_the_other_requests(connect, app):
    llm = connect(app, options={"concurrency": 2})
    together, over = threading.Barrier(2, timeout=30), threading.Event()

    def refusal(path, body):
        together.wait()
        if body["prompt"] == "stuck":
            over.wait(30)
            over.set()
        return "refused"

    app.refusal = refusal
    with pytest.raises(EngineError, match="refused"):
        llm.generate(["stuck", "broken"])
    assert not over.is_set()
    over.set()


def test_a_reply_that_is_cut_short_is_asked_for_again(connect, app, capsys):
    llm, usual = connect(app), app.handle

    def cut_short(http):
        app.handle = usual
        http.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 99\r\n\r\n{}")

    app.handle = cut_short
    assert llm.generate(["Hi"])[0].text == SCRIPT
    assert capsys.readouterr().err.count("trying again") == 1


def test_a_busy_server_gets_four_tries(connect, app, capsys):
    llm = connect(app)
    answer(app, (429, "wait"), (503, "wait"), (502, "wait"))
    assert llm.generate(["Hi"])[0].text == SCRIPT
    assert capsys.readouterr().err.count("trying again") == 3
    waiting = answer(app, *[(503, "busy")] * 5)
    with pytest.raises(EngineError, match="HTTP 503: 'busy', at the last of 4 tries"):
        llm.generate(["Hi"])
    assert len(waiting) == 1


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((500, "CUDA error"), "HTTP 500: 'CUDA error'"),
        ((200, "<html>"), "did not answer in JSON"),
        ((200, {"error": {"message": "out of memory"}}), "out of memory"),
        ((200, []), "unexpected form"),
        ((200, {"choices": [{"text": None}]}), "unexpected form"),
        ((200, {"choices": [{"text": "a", "finish_reason": "abort"}]}), "broke off.*abort"),
        ((200, {"choices": []}), "broke off"),
        ((200, " " * 200_000), "over 100,000 bytes"),
    ],
    ids=range(8),
)
def test_a_broken_reply_is_an_engine_error_at_once(connect, app, monkeypatch, reply, message):
    monkeypatch.setattr(input_limits, "REPLY_BYTES", 100_000)
    llm = connect(app)
    answer(app, reply)
    with pytest.raises(EngineError, match=message):
        llm.generate(["Hi"])


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\nX: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_the_deadline_holds_against_a_trickle(app, start):
    def trickle(http):
        http.wfile.write(start)
        while True:
            http.wfile.write(b" ")
            time.sleep(0.02)

    app.handle = trickle
    with serving(app) as url, pytest.raises(EngineError, match=r"in 0\.2 s"):
        client.Client(url, "", timeout=0.2).get("/v1/models")


def test_the_key_is_sent_and_shown_nowhere(connect, app, monkeypatch, capsys):
    monkeypatch.setenv("MY_KEY", KEY + "\n")
    app.pages["/version"] = {"version": KEY}
    llm = connect(app, options={"api_key_env": "MY_KEY"})
    assert set(app.keys) == {f"Bearer {KEY}"}
    shown = [repr(llm.info)]
    finished = {"choices": [{"text": "", "finish_reason": KEY}]}
    for reply in [(401, KEY), (400, "x" * 490 + KEY), (200, KEY), (200, finished)]:
        answer(app, (503, KEY), reply)
        with pytest.raises((ConfigError, EngineError)) as caught:
            llm.generate(["Hi"], SamplingConfig())
        shown += traceback.format_exception(caught.value)
    assert KEY[:8] not in "".join([*shown, *capsys.readouterr()])


def test_a_misplaced_key_is_not_quoted(connect, app, monkeypatch):
    attempts = [{"url": f"?key={KEY}"}, {"options": {"api_key_env": KEY}}, {}]
    monkeypatch.setenv("TRTLLM_TEST_API_KEY", f"{KEY}\nmore")
    for fields in attempts:
        with pytest.raises(ConfigError) as caught:
            connect(app, **fields)
        assert KEY not in str(caught.value)
    with pytest.raises(ConfigError, match="bare address") as caught:
        client.Client(f"http://me:{KEY}@127.0.0.1", "", 1)
    assert KEY not in str(caught.value)
    assert not app.keys


def test_neither_a_redirect_nor_a_proxy_gets_the_key(connect, app, smollm, monkeypatch):
    monkeypatch.setenv("TRTLLM_TEST_API_KEY", KEY)
    other = Plain(smollm)
    with serving(other) as elsewhere:
        monkeypatch.setenv("http_proxy", elsewhere)
        app.handle = lambda http: http.send(307, "", Location=elsewhere + http.path)
        with pytest.raises(ConfigError, match=f"redirect to '{elsewhere}"):
            connect(app)
    assert not other.keys


def server_process(log):
    return psutil.Process(int(re.search(r"pid (\d+)", log)[1]))


def test_a_command_is_filled_in_started_and_stopped(connect, monkeypatch, capsys):
    monkeypatch.setenv("TRTLLM_TEST_API_KEY", KEY)
    extra = ["--load={checkpoint}", "{tp}", '{"a": {"b": 1}}']
    llm = connect(server=[*COMMAND, *extra], checkpoint="/a b/$x.gguf", tp=2)
    assert llm.generate(["Hi"])[0].text == SCRIPT
    log = capsys.readouterr().err
    assert """'--load=/a b/$x.gguf', '2', '{"a": {"b": 1}}'] ***""" in log
    process = server_process(log)
    llm.close()
    assert not process.is_running()


def test_a_started_server_without_a_list_of_models_is_ready_once_it_is_healthy(connect):
    llm = connect(server=[*COMMAND, "disaggregated"], options={"served_model": "served"})
    assert llm.info.settings["server"] == "trtllm-serve"


def test_a_server_that_dies_is_an_engine_error(connect, capsys):
    llm = connect(server=COMMAND)
    process = server_process(capsys.readouterr().err)
    process.kill()
    # A process shows as a zombie before its last thread has ended, so wait as its parent would.
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    with pytest.raises(EngineError, match="killed by signal 9"):
        llm.generate(["Hi"])


def test_a_server_that_exits_at_once_leaves_its_log(connect, capsys):
    with pytest.raises(EngineError, match="exited with code 1"):
        connect(server=[sys.executable, "-c", "exit('no such model')", "{port}"])
    assert "no such model" in capsys.readouterr().err


def test_a_server_that_is_never_ready_is_stopped(connect):
    before = psutil.Process().children()
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)", "{port}"]
    with pytest.raises(EngineError, match="raise the option startup_timeout"):
        connect(server=sleeper, options={"startup_timeout": 0.2})
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"server": COMMAND[:-1]}, "has no {port}"),
        ({"server": COMMAND, "checkpoint": "q8.gguf"}, "has no {checkpoint}"),
        ({"server": [*COMMAND, "{modle}"]}, "Did you mean 'model'"),
        ({"server": [*COMMAND, "{max_seq_len}"]}, "which is not set"),
        ({"server": ["no-such-server --port {port}"]}, "a list of words"),
        ({}, "exactly one"),
    ],
)
def test_a_bad_command_is_named(connect, fields, message):
    with pytest.raises(ConfigError, match=message):
        connect(**fields)
