"""Runs an OpenAI-compatible server's model, by a route that gives token ids if it has one."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

REQUEST_TIMEOUT = 600


def post(settings: dict[str, Any], path: str, body: dict[str, Any]) -> Any:
    """POST the body's fields that are not None to the server, and return its parsed JSON reply.

    This uses no proxy and follows no redirect. Raise RuntimeError for any status but 200.
    """
    url, key = urlsplit(settings["url"]), os.environ.get(settings["api_key_env"], "").strip()
    if not key.isascii() or not key.isprintable():
        raise RuntimeError("the API key has a character that a header cannot carry")
    headers = {"Content-Type": "application/json"}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    connection_class = HTTPSConnection if url.scheme == "https" else HTTPConnection
    fields = {name: value for name, value in body.items() if value is not None} | {"stream": False}
    with closing(connection_class(url.netloc, timeout=REQUEST_TIMEOUT)) as connection:
        root = url.path.rstrip("/").removesuffix("/v1")
        connection.request("POST", root + path, json.dumps(fields), headers)
        response = connection.getresponse()
        text = response.read().decode(errors="replace")
    if response.status != 200:
        text = text.replace(key, "***") if key else text
        raise RuntimeError(f"{path} answered {response.status}: {text[:500]!r}")
    return json.loads(text)


def logprob(value: float | None) -> float:
    """Return a logprob from a server's JSON as a float, with NaN for null.

    JSON has no NaN, so servers write null. A check must see it as the NaN that it was.
    """
    return math.nan if value is None else float(value)


def vllm_steps(scores: Any) -> list[dict[int, float]]:
    """Return each step's logprobs by token id, from the `logprobs` object of a vLLM choice."""
    # The chosen token is always among the keys, which read "token_id:N".
    return [
        {int(name.partition("token_id:")[2]): logprob(value) for name, value in step.items()}
        for step in (scores["top_logprobs"] if scores else ())
    ]


def ask_completions(settings: dict[str, Any], request: dict[str, Any]) -> dict[str, Any]:
    """Send a greedy request to /v1/completions, and return its text, token ids and logprobs.

    This serves vLLM, trtllm-serve and plain servers, of which the last give only the text.
    """
    dialect = settings["dialect"]
    body = {
        "model": settings["served_model"],
        "prompt": request["prompt"],
        "temperature": 0,
        "max_tokens": request["max_tokens"],
    }
    if dialect != "plain":
        body["ignore_eos"] = request["ignore_eos"]
        body["repetition_penalty"] = 1.0
        body["logprobs"] = settings["logprobs"]
    if dialect == "vllm":
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    if dialect == "trtllm-serve":
        body["detokenize"] = settings["text"]
    choice = post(settings, "/v1/completions", body)["choices"][0]
    tokens, scores = choice.get("token_ids") or [], choice.get("logprobs") or {}
    if dialect == "vllm":
        steps = vllm_steps(scores)
    else:
        chosen = zip(tokens, scores.get("token_logprobs", ()), strict=False)
        steps = [{token: logprob(value)} for token, value in chosen]
    return {"text": choice["text"], "tokens": tokens, "logprobs": steps}


def ask_llama_cpp(settings: dict[str, Any], request: dict[str, Any]) -> dict[str, Any]:
    """Send a greedy request to llama.cpp's /completion; return its text, token ids and logprobs."""
    body = {
        "model": settings["served_model"],
        "prompt": request["prompt"],
        "temperature": 0,
        "n_predict": request["max_tokens"],
        "n_probs": settings["logprobs"],
        "top_k": 1,
        "repeat_penalty": 1.0,
        "return_tokens": True,
    }
    reply = post(settings, "/completion", body)
    # A token that ends inside a character has no entry, so entries count only up to the first such.
    entries = reply.get("completion_probabilities", ())
    steps = []
    for token, entry in zip(reply["tokens"], entries, strict=False):
        if entry["id"] != token:
            break
        steps.append({rival["id"]: logprob(rival["logprob"]) for rival in entry["top_logprobs"]})
    return {"text": reply["content"], "tokens": reply["tokens"], "logprobs": steps}


def ask_sglang(settings: dict[str, Any], request: dict[str, Any]) -> dict[str, Any]:
    """Send a greedy request to SGLang's /generate, and return its text, token ids and logprobs."""
    prompt, k = request["prompt"], settings["logprobs"] or 0
    body = {
        "text" if isinstance(prompt, str) else "input_ids": prompt,
        "top_logprobs_num": k,
        "sampling_params": {
            "max_new_tokens": request["max_tokens"],
            "ignore_eos": request["ignore_eos"],
            "temperature": 0,
        },
        "return_logprob": True,
    }
    reply = post(settings, "/generate", body)
    meta = reply["meta_info"]
    steps = meta["output_top_logprobs"] if k else ()
    return {
        "text": reply["text"],
        "tokens": [token for _, token, _ in meta["output_token_logprobs"]],
        "logprobs": [{token: logprob(value) for value, token, _ in step} for step in steps],
    }


@contextmanager
def engine(settings: dict[str, Any]) -> Iterator[Any]:
    """Yield a function that sends a batch of requests to the server concurrently, for replies."""
    if not settings["url"]:
        raise RuntimeError("start the server, and give its address as this script's argument")
    native_routes = {"llama.cpp": ask_llama_cpp, "sglang": ask_sglang}
    ask = partial(native_routes.get(settings["dialect"], ask_completions), settings)

    def generate(batch: Any) -> list[dict[str, Any]]:
        """Return the server's reply to each request of the batch."""
        if any("adapter" in request for request in batch):
            raise RuntimeError(
                "this script cannot give a server the adapter that the failure needs"
            )
        with ThreadPoolExecutor(settings["concurrency"]) as threads:
            return list(threads.map(ask, batch))

    yield generate
