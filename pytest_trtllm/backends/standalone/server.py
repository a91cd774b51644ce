"""An OpenAI-compatible server, in the dialect that gives token ids if it has one."""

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


def post(settings: dict[str, Any], path: str, body: dict[str, Any]) -> Any:
    """To that host alone: no proxy and no redirect."""
    url, key = urlsplit(settings["url"]), os.environ.get(settings["api_key_env"], "").strip()
    if not key.isascii() or not key.isprintable():
        raise RuntimeError("the API key has a character that a header cannot carry")
    headers = {"Content-Type": "application/json"}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    kind = HTTPSConnection if url.scheme == "https" else HTTPConnection
    given = {name: value for name, value in body.items() if value is not None} | {"stream": False}
    with closing(kind(url.netloc, timeout=600)) as connection:
        root = url.path.rstrip("/").removesuffix("/v1")
        connection.request("POST", root + path, json.dumps(given), headers)
        response = connection.getresponse()
        text = response.read().decode(errors="replace")
    if response.status != 200:
        text = text.replace(key, "***") if key else text
        raise RuntimeError(f"{path} answered {response.status}: {text[:500]!r}")
    return json.loads(text)


def logprob(value: float | None) -> float:
    """JSON has no NaN, so servers write null. It must reach the gate as what it was."""
    return math.nan if value is None else float(value)


def vllm_steps(scores: Any) -> list[dict[int, float]]:
    # The chosen token is always among the keys, which read "token_id:N".
    return [
        {int(name.partition("token_id:")[2]): logprob(value) for name, value in top.items()}
        for top in (scores["top_logprobs"] if scores else ())
    ]


def completions(settings: dict[str, Any], request: dict[str, Any]) -> dict[str, Any]:
    if "adapter" in request:
        raise RuntimeError("this script cannot give a server the adapter that the failure needs")
    dialect, top = settings["dialect"], settings["logprobs"]
    body = {"model": settings["served_model"], "prompt": request["prompt"], "temperature": 0}
    body["max_tokens"] = request["max_tokens"]
    if dialect != "plain":
        body |= {"ignore_eos": request["ignore_eos"], "repetition_penalty": 1.0, "logprobs": top}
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


def llama_cpp(settings: dict[str, Any], request: dict[str, Any]) -> dict[str, Any]:
    body = {"model": settings["served_model"], "prompt": request["prompt"], "temperature": 0}
    body |= {"n_predict": request["max_tokens"], "n_probs": settings["logprobs"]}
    body |= {"top_k": 1, "repeat_penalty": 1.0, "return_tokens": True}
    found = post(settings, "/completion", body)
    # It has no entry for a token that ends inside a character, so trust them only up to there.
    steps = []
    for token, entry in zip(
        found["tokens"], found.get("completion_probabilities", ()), strict=False
    ):
        if entry["id"] != token:
            break
        steps.append({top["id"]: logprob(top["logprob"]) for top in entry["top_logprobs"]})
    return {"text": found["content"], "tokens": found["tokens"], "logprobs": steps}


def sglang(settings: dict[str, Any], request: dict[str, Any]) -> dict[str, Any]:
    prompt, top = request["prompt"], settings["logprobs"] or 0
    sampling = {"max_new_tokens": request["max_tokens"], "ignore_eos": request["ignore_eos"]}
    body = {"text" if isinstance(prompt, str) else "input_ids": prompt, "top_logprobs_num": top}
    body |= {"sampling_params": {**sampling, "temperature": 0}, "return_logprob": True}
    found = post(settings, "/generate", body)
    meta = found["meta_info"]
    steps = meta["output_top_logprobs"] if top else ()
    return {
        "text": found["text"],
        "tokens": [token for _, token, _ in meta["output_token_logprobs"]],
        "logprobs": [{token: logprob(value) for value, token, _ in step} for step in steps],
    }


@contextmanager
def engine(settings: dict[str, Any]) -> Iterator[Any]:
    if not settings["url"]:
        raise RuntimeError("start the server, and give its address as this script's argument")
    ask = {"llama.cpp": llama_cpp, "sglang": sglang}.get(settings["dialect"], completions)
    with ThreadPoolExecutor(settings["concurrency"]) as threads:
        yield lambda batch: list(threads.map(partial(ask, settings), batch))
