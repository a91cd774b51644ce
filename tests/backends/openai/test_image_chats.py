"""Requests with images reach a server's chat route, and its reply is read like a completion's."""

import base64
import io
from dataclasses import replace
from types import SimpleNamespace

import pytest
from PIL import Image

from pytest_trtllm import OutputConfig, Request, SamplingConfig
from pytest_trtllm.core.errors import Unsupported
from pytest_trtllm.tasks.images import is_known_to_fail, reason_to_leave_out
from tests.support import openai_servers as servers
from tests.support.openai_fixtures import connect as connect

pytestmark = pytest.mark.slow
EXPANDED = [7] * 9


class Seeing:
    """A chat route with logprobs, whose tokens are named as `name` says."""

    def chat(self, body):
        ids = self.script[: body["max_tokens"]]

        def entry(token, logprob):
            return {"token": self.name(token, body), "logprob": logprob}

        steps = [
            entry(token, self.top(position, 1)[token])
            | {
                "top_logprobs": [entry(*top) for top in self.top(position, k).items()]
                if k
                else None
            }
            for position, token in enumerate(ids)
            for k in [body.get("top_logprobs")]
        ]
        choice = {
            "message": {"content": self.tokenizer.decode(ids)},
            "finish_reason": "length",
            "logprobs": {"content": steps} if body.get("logprobs") is True else None,
        }
        event = {"choices": [choice], "usage": {"prompt_tokens": len(EXPANDED)}}
        if body.get("return_token_ids"):
            choice["token_ids"], event["prompt_token_ids"] = ids, EXPANDED
        return event

    def name(self, token, body):
        if body.get("return_tokens_as_token_ids"):
            return f"token_id:{token}"
        return self.tokenizer.decode([token], False)


class SeeingVllm(Seeing, servers.VLLM):
    pass


class SeeingTrtllm(Seeing, servers.Trtllm):
    def chat_refusal(self, body):
        return body.keys() & {"prompt", "detokenize", "return_context_logits"} and "extra inputs"


class SeeingSglang(servers.SGLang):
    def read(self, prompt):
        return (EXPANDED, 0) if isinstance(prompt, str) else super().read(prompt)


@pytest.fixture(autouse=True)
def _with_a_vision_tower(monkeypatch):
    monkeypatch.setattr("pytest_trtllm.formats.model_config.takes_images", lambda *_: True)


def png(colour):
    file = io.BytesIO()
    Image.new("RGB", (4, 4), colour).save(file, "PNG")
    return file.getvalue()


def request_for(tokens, logprobs, **sampling):
    parts = [{"type": "image"}, {"type": "text", "text": "or"}, {"type": "image"}]
    return Request(
        [{"role": "user", "content": parts}],
        SamplingConfig(max_new_tokens=tokens, ignore_eos=True, **sampling),
        OutputConfig(logprobs=logprobs),
        images=[png("red"), png("blue")],
        known_ids=EXPANDED,
    )


def test_vllm_gets_the_files_in_order_and_gives_top_logprobs(connect, smollm):
    app = SeeingVllm(smollm)
    [output] = connect(app).generate([replace(request_for(3, 5), known_ids=[1, 2])])
    first, text, second = app.bodies[-1]["messages"][0]["content"]
    urls = [part["image_url"]["url"].partition(",") for part in (first, second)]
    assert [base64.b64decode(data) for _, _, data in urls] == [png("red"), png("blue")]
    assert (urls[0][0], text["text"]) == ("data:image/png;base64", "or")
    assert app.bodies[-1]["ignore_eos"]
    assert list(output.token_ids) == app.script[:3]
    assert [dict(step) for step in output.logprobs] == [app.top(step, 5) for step in range(3)]
    # The server's own expansion comes back, for the check to judge.
    assert list(output.prompt_token_ids) == EXPANDED


def test_trtllm_serve_has_its_tokens_looked_up_by_their_text(connect, smollm):
    app = SeeingTrtllm(smollm)
    llm = connect(app)
    [output] = llm.generate([request_for(2, 0)])
    assert [dict(step) for step in output.logprobs] == [app.top(step, 1) for step in range(2)]
    # The script goes on with parts of characters, which all decode alike.
    with pytest.raises(Unsupported, match="names tokens by their text"):
        llm.generate([request_for(8, 0)])
    [sampled] = llm.generate([request_for(8, 0, temperature=1.0)])
    assert 2 <= len(sampled.token_ids) < 8
    assert list(sampled.token_ids) == app.script[: len(sampled.token_ids)]


def test_sglang_gets_the_rendered_chat_and_the_files(connect, smollm):
    app = SeeingSglang(smollm)
    llm, request = connect(app), request_for(3, 5)
    llm.tokenizer = SimpleNamespace(vision=SimpleNamespace(text=lambda _: "<image> or <image>"))
    [output] = llm.generate([request])
    assert app.bodies[-1]["text"] == "<image> or <image>"
    assert app.bodies[-1]["image_data"] == [file.data_url for file in request.images]
    assert [dict(step) for step in output.logprobs] == [app.top(step, 5) for step in range(3)]
    clear = io.BytesIO()
    Image.new("RGBA", (4, 4)).save(clear, "PNG")
    assert is_known_to_fail(llm.info, Request("What is it?", images=clear.getvalue()))
    assert not is_known_to_fail(llm.info, request)


@pytest.mark.parametrize(
    ("refusal", "limit"),
    [
        (None, None),
        ("At most 0 image(s) may be provided in one prompt.", 0),
        ("At most 1 image(s) may be provided in one prompt.", 1),
        ("Failed to load image", None),
    ],
)
def test_only_vllms_limit_on_images_excuses_it_from_them(connect, smollm, refusal, limit):
    app = SeeingVllm(smollm)
    app.chat_refusal = lambda _: refusal
    llm = connect(app)
    assert llm.info.max_images == limit
    assert bool(reason_to_leave_out(llm.info, [1])) == (limit == 0)
    assert is_known_to_fail(llm.info, request_for(1, 0)) == (limit is not None)
    assert is_known_to_fail(llm.info, Request("What?", images=png("red"))) == (limit == 0)


def test_a_prefix_after_images_is_refused(connect, smollm):
    with pytest.raises(Unsupported, match="media_prefix"):
        connect(SeeingVllm(smollm)).generate([replace(request_for(2, 0), prefix=[5])])
