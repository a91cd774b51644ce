"""Our mock of vLLM says nothing that the real one did not."""

import json

import httpx
import pytest

from tests.support import vllm
from tests.support.openai_servers import VLLM, serving
from tests.support.replies import exchanges


def forms(value, path=""):
    """The path and type of each value in it. Keys that name a token all count as one."""
    if isinstance(value, dict):
        named = (("*" if key[-1].isdigit() else key, item) for key, item in value.items())
        return {form for key, item in named for form in forms(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {form for item in value for form in forms(item, f"{path}[]")}
    return {(path, "number" if type(value) in (int, float) else type(value).__name__)}


def events(text):
    lines = (line.removeprefix("data: ") for line in text.splitlines())
    return [json.loads(line) for line in lines if line and line != "[DONE]"]


def recorded(name, route):
    return [one for one in exchanges(vllm.HERE / f"replies/{name}.jsonl.gz") if one[0] == route]


def kind(body):
    return (body["stream"], *sorted(body))


@pytest.mark.parametrize("name", ["plain", "speculation"])
def test_its_completions_have_the_real_ones_form(smollm, name):
    app = VLLM(smollm)
    app.tells_details, app.accepted = (True, 1) if name == "speculation" else (False, None)
    real, bodies = {}, {}
    for _, body, _, text in recorded(name, "/v1/completions"):
        real.setdefault(kind(body), set()).update(forms(events(text)))
        bodies[kind(body)] = body
    assert len(bodies) > (4 if name == "plain" else 1)
    with serving(app) as url:
        for key, body in bodies.items():
            reply = httpx.post(f"{url}/v1/completions", json=body, trust_env=False)
            assert forms(events(reply.text)) - real[key] == set(), body


def test_it_reuses_whole_blocks_as_the_real_one(smollm):
    app = VLLM(smollm)
    app.block = 128
    cold_and_warm = recorded("speculation", "/v1/completions")[:2]
    told = [json.loads(text)["usage"]["prompt_tokens_details"] for *_, text in cold_and_warm]
    ours = [app.read(body["prompt"])[1] for _, body, *_ in cold_and_warm]
    assert ours == [one["cached_tokens"] for one in told] == [0, 128]


def test_its_cards_and_errors_have_the_real_ones_form(smollm):
    app = VLLM(smollm)
    app.add_adapter("ferries", "/models")
    *_, cards = recorded("template-and-adapters", "/v1/models")[0]
    assert forms(app.pages["/v1/models"]) <= forms(json.loads(cards))
    refusals = [one[3] for one in recorded("no-parsers", "/v1/chat/completions") if one[2] == 400]
    assert forms(app.error("no")) <= forms(json.loads(refusals[0]))
