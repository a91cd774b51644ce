"""Our mock of SGLang says nothing that the real one did not."""

import json

import httpx
import pytest

from tests.support.openai_servers import SGLang, serving
from tests.support.replies import exchanges
from tests.vllm.test_mock import events, forms

from .servers import recording


def recorded(name, route):
    """Return the body and the reply's text of each request to a route that the server answered."""
    rows = exchanges(recording(name))
    return [(body, text) for path, body, status, text in rows if (path, status) == (route, 200)]


def kind(body):
    """Return what decides the form of the reply to a request."""
    return bool(body.get("stream")), bool(body.get("top_logprobs_num")), *sorted(body)


@pytest.mark.parametrize("route", ["/generate", "/v1/chat/completions"])
def test_its_replies_have_the_real_ones_form(smollm, route):
    real, bodies = {}, {}
    for body, text in recorded("default", route):
        # The others were sent by the test itself, and not by the dialect.
        if "model" in body or "stream" in body:
            real.setdefault(kind(body), set()).update(forms(events(text)))
            bodies[kind(body)] = body
    assert len(bodies) > 3
    with serving(SGLang(smollm)) as url:
        for key, body in bodies.items():
            reply = httpx.post(url + route, json=body, trust_env=False)
            assert forms(events(reply.text)) - real[key] == set(), body


def test_it_reuses_all_but_the_last_token_as_the_real_one(smollm):
    app = SGLang(smollm)
    probes = [row for row in recorded("default", "/generate") if "input_ids" in row[0]][:2]
    told = [json.loads(text)["meta_info"]["cached_tokens"] for _, text in probes]
    assert [app.read(body["input_ids"])[1] for body, _ in probes] == told == [0, 71]


@pytest.mark.parametrize("route", ["/v1/models", "/server_info"])
def test_its_pages_have_the_real_ones_form(smollm, route):
    _, text = recorded("default", route)[0]
    pages = SGLang(smollm).pages
    # The real server was started with this limit.
    pages["/server_info"]["max_running_requests"] = 64
    assert forms(pages[route]) <= forms(json.loads(text))
