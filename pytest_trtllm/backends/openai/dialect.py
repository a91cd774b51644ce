"""The plain completions and chat API, from which each server's dialect departs."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from ...core.chat import ChatReply, ChatRequest, Script
from ...core.errors import EngineError
from ...core.frozen import FrozenMap, thaw
from ...core.generation import Adapter, Logprobs, Request
from ...core.sampling import OutputConfig, SamplingConfig
from ..base import Backend
from .client import Client, Refused
from .configuration import Reported

# What a server is sent: text for its own tokenizer, or ids.
Input = str | Sequence[int]
# Longer than a cache block, so that a repeat shows whether reuse is counted.
_PROBE_LENGTH = 72


@dataclass(kw_only=True)
class Completion:
    """A reply in our terms. None and empty stand for what the server did not tell."""

    text: str
    finish_reason: str
    token_ids: Sequence[int] = ()
    logprobs: Sequence[Logprobs] = ()
    chunks: Sequence[str] = ()
    prompt_ids: Sequence[int] | None = None
    prompt_length: int | None = None
    prompt_logprobs: Sequence[Logprobs] = ()
    cached_tokens: int | None = None
    steps: float | None = None


class Dialect:
    """`features` are those that the server has by its source; probes add the rest.

    `logprob_sizes` are the values of k to try, largest first. `limits` are EngineInfo's fields.
    A cache that is not `paged` has no blocks whose size we would need to know. `flags` are
    EngineInfo's too.
    """

    name = "plain"
    features = frozenset({"temperature", "top_p", "stop_words", "stream"})
    logprob_sizes: Sequence[int] = ()
    notes: tuple[str, ...] = ()
    paged = takes_ids = True
    # Whether a grammar may apply only after a thought whose length we cannot limit.
    defers_grammar = False
    max_logprobs = 0
    flags: ClassVar[Mapping[str, str]] = {}

    def __init__(self, client: Client, card: Mapping[str, Any], backend: Backend) -> None:
        self.client, self.card, self.backend = client, card, backend
        self.version = "unknown"
        self.limits: dict[str, int | None] = {"max_seq_len": card.get("max_model_len")}
        # The fields of a request that choose each adapter.
        self.adapters: dict[Adapter | None, Mapping[str, Any]] = {None: {}}
        self.report: dict[str, Reported] = {}
        self.inspect()

    def inspect(self) -> None:
        """Ask the server for its version, its limits and its `report` of its configuration."""

    def add_to_report(self, route: str, **settings: Any) -> None:
        """Keep the settings for which `route` gave a value."""
        for name, value in settings.items():
            if value:
                self.report[name] = Reported(value, route)

    def probe(self, max_seq_len: int | None, block: int) -> None:
        """Ask for two tokens a few times, to learn what its release and its flags give."""
        shape = self.backend.deployment.shape

        def ask(logprobs: int | None = None) -> Completion:
            request = Request(
                prompt, SamplingConfig(max_new_tokens=2), OutputConfig(logprobs=logprobs)
            )
            return self.complete(request, prompt)

        def scores(k: int) -> bool:
            with suppress(Refused):
                return any(ask(k).logprobs)
            return False

        length = max(_PROBE_LENGTH, block + 8)
        room = max_seq_len or shape.max_positions or 2 * length
        prompt: Input = (shape.vocab_size // 2,) * max(min(length, room - 8), 1)
        try:
            ask()
        except Refused:
            if type(self) is not Dialect:
                raise
            prompt, self.takes_ids = "1, 2, 3,", False
            self.notes += ("the server takes no token ids as a prompt",)
        repeat = ask()
        top = next(filter(scores, self.logprob_sizes), None) if repeat.token_ids else None
        found = {
            "prefix": self.takes_ids and not shape.encoder_decoder,
            "cached_tokens": repeat.cached_tokens,
            "token_ids": repeat.token_ids,
            "logprobs": top is not None,
        }
        self.features |= {name for name, present in found.items() if present}
        self.max_logprobs = top or 0
        if top is None:
            self.features -= {"prompt_logprobs"}
            lacking = "logprobs, so only tokens" if repeat.token_ids else "token ids, so only texts"
            self.notes += (f"the server gives no {lacking} can be judged",)

    def lora_settings(self) -> Mapping[str, int]:
        """`max_loras`, if the server tells that once it has answered a request."""
        return {}

    def serve(self, adapter: Adapter) -> Mapping[str, Any]:
        """Its entry in `adapters`, for a dialect with that feature."""
        raise NotImplementedError

    def close(self) -> None:
        """Leave a server that goes on running as it was."""

    def chat(self, body: Mapping[str, Any], script: Script) -> ChatReply:
        """With the raw text, and forced to the script's answer, as far as the server can."""
        return _chat_reply(self.client.post("/v1/chat/completions", body), script)

    def model(self, request: Request) -> dict[str, Any]:
        return {"model": self.card["id"], **self.adapters[request.adapter]}

    def complete(self, request: Request, prompt: Input) -> Completion:
        return self.completion(self.post(request, prompt))

    def post(self, request: Request, prompt: Input, **extra: Any) -> list[Any]:
        sampling = request.sampling
        body = {
            **self.model(request),
            "prompt": prompt,
            "max_tokens": sampling.max_new_tokens,
            "temperature": temperature(sampling),
            "top_p": sampling.top_p or 1.0,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "stop": sampling.stop_words or None,
            "stream": request.stream,
            "stream_options": {"include_usage": True} if request.stream else None,
            **extra,
        }
        given = {name: value for name, value in body.items() if value is not None}
        return self.client.post("/v1/completions", given)

    def completion(self, events: Sequence[Any]) -> Completion:
        parts, usage = choices(events), _usage(events)
        pieces = [part["text"] for part in parts]
        return Completion(
            text="".join(pieces),
            finish_reason=finish_reason(parts[-1].get("finish_reason") if parts else None),
            chunks=pieces,
            prompt_length=usage.get("prompt_tokens"),
            cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
        )


def choices(events: Sequence[Any]) -> list[Any]:
    return [choice for event in events for choice in event["choices"]]


def _usage(events: Sequence[Any]) -> Any:
    return next((event["usage"] for event in reversed(events) if event.get("usage")), {})


def chat_body(asked: ChatRequest) -> dict[str, Any]:
    request = asked.request
    given = {
        "messages": asked.messages,
        "max_tokens": request.sampling.max_new_tokens,
        "tools": request.tools,
        "tool_choice": request.tools and "auto",
        "chat_template_kwargs": request.chat_template_kwargs,
        "response_format": asked.response_format,
        "stream": request.stream,
        "stream_options": request.stream and {"include_usage": True},
    }
    stated = {name: thaw(value) for name, value in given.items() if value}
    return {"temperature": 0, **stated, **request.template_flags}


def _chat_reply(events: Sequence[Any], script: Script) -> ChatReply:
    """A stream's pieces are put together as OpenAI's own client does."""
    parts = choices(events)
    pieces = [choice.get("message") or choice.get("delta") or {} for choice in parts]
    calls: dict[int, list[str]] = {}
    for piece in pieces:
        for place, call in enumerate(piece.get("tool_calls") or ()):
            found = calls.setdefault(call.get("index") or place, ["", ""])
            for at, key in enumerate(("name", "arguments")):
                found[at] += (call.get("function") or {}).get(key) or ""
    tokens = [t for choice in parts for t in (choice.get("logprobs") or {}).get("content") or ()]
    reasons = [choice["finish_reason"] for choice in parts if choice.get("finish_reason")]
    # vLLM's name and SGLang's.
    ids = [choice.get("token_ids") or choice.get("response_token_ids") or () for choice in parts]
    told = (one.get("prompt_token_ids") for one in (*events[:1], *parts[:1]))
    return ChatReply(
        script=script,
        read=next(filter(None, told), None),
        content="".join(piece.get("content") or "" for piece in pieces),
        reasoning="".join(p.get("reasoning_content") or p.get("reasoning") or "" for p in pieces),
        calls=list(calls.values()),
        finish_reason=" and ".join(reasons) or None,
        raw="".join(token["token"] for token in tokens) if tokens else None,
        token_ids=[token for piece in ids for token in piece],
        usage=FrozenMap(_usage(events)),
    )


def literal(text: str) -> str:
    """A grammar of this text alone, in the GBNF that llama.cpp and xgrammar read."""
    return f"root ::= {json.dumps(text, ensure_ascii=False)}"


def temperature(sampling: SamplingConfig) -> float:
    return 0.0 if sampling.greedy else sampling.temperature or 1.0


def finish_reason(reason: Any) -> str:
    if reason not in ("stop", "length"):
        raise EngineError(
            f"the server broke off a request (its finish reason is {reason!r}); read its log"
        )
    return reason
