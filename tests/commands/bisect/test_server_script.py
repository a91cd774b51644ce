"""The part of a script that talks to a server, against our mocks."""

import pytest

from pytest_trtllm.backends.standalone.server import engine
from tests.support.openai_servers import VLLM, SGLang, Trtllm, serving


@pytest.mark.parametrize(
    ("kind", "dialect", "logprobs"),
    [(VLLM, "vllm", 5), (SGLang, "sglang", 5), (Trtllm, "trtllm-serve", 1)],
)
def test_it_gets_tokens_and_logprobs(smollm, kind, dialect, logprobs):
    app = kind(smollm)
    with serving(app) as url:
        settings = {"url": url, "dialect": dialect, "served_model": "served", "text": False}
        settings |= {"logprobs": logprobs, "api_key_env": "NO_SUCH_KEY", "concurrency": 2}
        with engine(settings) as generate:
            [reply] = generate([{"prompt": [5, 6], "max_tokens": 3, "ignore_eos": True}])
    assert reply["tokens"] == app.script[:3]
    assert reply["logprobs"] == [app.top(at, logprobs) for at in range(3)]


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
def test_it_does_not_run_without_an_adapter_that_the_failure_needs(smollm, dialect):
    with (
        serving(SGLang(smollm)) as url,
        engine({"url": url, "dialect": dialect}) as generate,
        pytest.raises(RuntimeError, match="adapter"),
    ):
        generate([{"prompt": [5, 6], "adapter": "ferries"}])
