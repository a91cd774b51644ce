"""The plain OpenAI completions and chat API, which each known server's dialect extends."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from ...core.chat import ChatReply, ChatRequest, ReplyScript
from ...core.errors import EngineError
from ...core.frozen import FrozenMap, thaw
from ...core.generation import Adapter, GenerationOutput, Logits, Logprobs, Request, Segment
from ...core.sampling import OutputConfig, SamplingConfig
from ..base import Backend
from .client import Client, Refused
from .configuration import Reported
from .image_chats import post_as_chat

# A prompt as it is sent to a server: text for the server's own tokenizer, or token ids.
Input = str | Sequence[int]
# The probing prompt is longer than a cache block, so that a repeat shows whether reuse is counted.
_PROBE_LENGTH = 72
# The tokens by which that prompt exceeds a larger block, and stays short of the context window.
_PROBE_MARGIN = 8
# The presence and frequency penalties of a server that counts only the generated tokens.
OUTPUT_PENALTIES = frozenset({"output_presence_penalty", "output_frequency_penalty"})


@dataclass(kw_only=True)
class Completion:
    """A server's reply to a completion request. None or empty means that it was not reported.

    Attributes:
        logprobs: For each generated token, the logprobs by token id.
        chunks: The text of each streamed event.
        prompt_ids: The token ids that the server read.
        prompt_length: The number of tokens that it read.
        prompt_logprobs: The logprobs at each token of the prompt, from the second on.
        context_logits: The logits at each token of the prompt.
        cached_tokens: How many of the prompt's tokens came from the prefix cache.
        steps: How many forward passes gave the tokens, which speculation makes fewer.
        segments: The timed parts of a transcript, with their logprobs.
    """

    text: str
    finish_reason: str
    token_ids: Sequence[int] = ()
    logprobs: Sequence[Logprobs] = ()
    chunks: Sequence[str] = ()
    prompt_ids: Sequence[int] | None = None
    prompt_length: int | None = None
    prompt_logprobs: Sequence[Logprobs] = ()
    context_logits: Logits | None = None
    cached_tokens: int | None = None
    steps: float | None = None
    segments: Sequence[Segment] = ()


@dataclass(kw_only=True)
class ServerLimits:
    """A server's limits, under EngineInfo's names for them. None or 0 means unknown.

    `usable_seq_len` is how many tokens a request may really have, if that is under `max_seq_len`.
    """

    max_seq_len: int | None = None
    usable_seq_len: int | None = None
    max_batch_size: int | None = None
    kv_cache_tokens: int | None = None
    tokens_per_block: int | None = None


class Dialect:
    """How to talk to one kind of server. This base class speaks the plain OpenAI API.

    Attributes:
        name: The kind of server, for messages and results.
        features: What the server supports according to its source code. `probe` adds the rest.
        logprob_sizes: The values of k for top-k logprobs that `probe` tries, largest first.
        notes: Sentences that say why the server returns less than it might.
        paged: Whether its KV cache has blocks, whose size we would need to know.
        takes_ids: Whether it takes token ids as a prompt.
        defers_grammar: Whether a grammar may apply only after reasoning that we cannot limit.
        max_logprobs: The largest k that `probe` found to work.
        max_scored_tokens: The longest prompt whose logprobs it can send, or None for any.
        is_disaggregated: Whether it is known to be a proxy for prefill and decode servers.
        ignores_exif: Whether it is known not to turn an image by its EXIF orientation.
        ignores_alpha: Whether it is known to drop the alpha channel of an image.
        flags: The server's command-line flags for each thing that a task may find missing.
        card: The model's entry in /v1/models.
        adapter_fields: For each LoRA adapter in use, the fields of a request that select it.
        report: The server's own account of its configuration.
    """

    name = "plain"
    features = frozenset({"temperature", "top_p", "stop_words", "stream"})
    logprob_sizes: Sequence[int] = ()
    notes: tuple[str, ...] = ()
    paged = True
    takes_ids = True
    defers_grammar = False
    max_logprobs = 0
    max_scored_tokens: int | None = None
    is_disaggregated = False
    ignores_exif = False
    ignores_alpha = False
    flags: ClassVar[Mapping[str, str]] = {}

    def __init__(self, client: Client, card: Mapping[str, Any], backend: Backend) -> None:
        self.client = client
        self.card = card
        self.backend = backend
        self.version = "unknown"
        self.limits = ServerLimits(max_seq_len=card.get("max_model_len"))
        self.adapter_fields: dict[Adapter | None, Mapping[str, Any]] = {None: {}}
        self.report: dict[str, Reported] = {}
        self.inspect()

    def inspect(self) -> None:
        """Fill in `version`, `limits` and `report` from the server. A plain one has no routes."""

    def add_to_report(self, route: str, **settings: Any) -> None:
        """Record that the server reported these settings at `route`, skipping empty values."""
        for name, value in settings.items():
            if value:
                self.report[name] = Reported(value, route)

    def probe(self, max_seq_len: int | None, block_size: int) -> None:
        """Send a few two-token requests, and update `features` and `max_logprobs` by the replies.

        They show whether this release, with its flags, takes token ids and returns ids, logprobs
        and prefix cache hits. `block_size` is the KV cache's in tokens, or 0 if unknown.
        """
        shape = self.backend.deployment.shape
        length = max(_PROBE_LENGTH, block_size + _PROBE_MARGIN)
        window = max_seq_len or shape.max_positions or 2 * length
        prompt: Input = (shape.vocab_size // 2,) * max(min(length, window - _PROBE_MARGIN), 1)
        try:
            self._probe_request(prompt)
        except Refused:
            # Every server that we know takes token ids, so its refusal has another cause.
            if type(self) is not Dialect:
                raise
            prompt, self.takes_ids = "1, 2, 3,", False
            self.notes += ("the server takes no token ids as a prompt",)
        repeat = self._probe_request(prompt)
        top_k = self._largest_top_k(prompt) if repeat.token_ids else None
        detected = {
            "prefix": self.takes_ids and not shape.encoder_decoder,
            # Reuse never covers a prompt's last token. A decode server that counts all of them is
            # counting what the prefill server handed over.
            "cached_tokens": repeat.cached_tokens and repeat.cached_tokens != repeat.prompt_length,
            "token_ids": repeat.token_ids,
            "logprobs": top_k is not None,
            # A known server's dialect says for itself whether it can send them.
            "images": type(self) is Dialect,
        }
        self.features |= {name for name, present in detected.items() if present}
        self.max_logprobs = top_k or 0
        if top_k is None:
            self.features -= {"prompt_logprobs"}
            lacking = "logprobs, so only tokens" if repeat.token_ids else "token ids, so only texts"
            self.notes += (f"the server gives no {lacking} can be judged",)

    def _probe_request(self, prompt: Input, logprobs: int | None = None) -> Completion:
        """Ask the server for two greedy tokens after `prompt`, with top-`logprobs` if given."""
        sampling, output = SamplingConfig(max_new_tokens=2), OutputConfig(logprobs=logprobs)
        return self.complete(Request(prompt, sampling, output, needs_text=False), prompt)

    def _largest_top_k(self, prompt: Input) -> int | None:
        """Return the first k in `logprob_sizes` for which the server returns logprobs, or None."""
        for k in self.logprob_sizes:
            with suppress(Refused):
                if any(self._probe_request(prompt, k).logprobs):
                    return k
        return None

    def lora_settings(self) -> Mapping[str, int]:
        """Return the server's number of adapter slots as `max_loras`. A plain server reports none.

        A server may report that only once it has answered a request.
        """
        return {}

    def serve(self, adapter: Adapter) -> Mapping[str, Any]:
        """Make a LoRA adapter available on the server, and return the request fields that pick it.

        Only a dialect with the feature "adapter" implements this.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Undo this run's changes to a server that goes on running. A plain one has none."""

    def chat(self, body: Mapping[str, Any], script: ReplyScript) -> ChatReply:
        """POST `body` to the chat route as it is, and return the parsed reply.

        A subclass adds the fields that force the model to write `script`, and that return the raw
        text, as far as its server can.
        """
        return parse_chat_reply(self.client.post("/v1/chat/completions", body), script)

    def model_fields(self, request: Request) -> dict[str, Any]:
        """Return the fields of a request body that select the model and the request's adapter."""
        return {"model": self.card["id"], **self.adapter_fields[request.adapter]}

    def needs_ids_for(self, request: Request) -> bool:
        """Return whether this request's prompt must be sent as token ids, even if it is text."""
        return False

    def prompt_with_images(self, request: Request, ids: Sequence[int]) -> Input:
        """Return the prompt that `complete` gets for a request with images, which has these ids.

        By default it is the ids, in whose place the chat route gets the request's messages.
        """
        return ids

    def complete(self, request: Request, prompt: Input) -> Completion:
        """Send one request to /v1/completions, and return its text, without ids or logprobs."""
        return self.parse_completion(self.post_completion(request, prompt))

    def send_alone(self, send: Callable[[], GenerationOutput]) -> GenerationOutput:
        """Call `send`, which makes our only request in flight, and return its output.

        A subclass adds what the server's totals over all requests then say about this one.
        """
        return send()

    def post_completion(self, request: Request, prompt: Input, **extra: Any) -> list[Any]:
        """POST the request's standard fields and `extra` to /v1/completions; return the events.

        A field whose value is None is left out. A request with images goes to the chat route.
        """
        sampling = request.sampling
        body = {
            **self.model_fields(request),
            "prompt": prompt,
            "max_tokens": sampling.max_new_tokens,
            "temperature": temperature(sampling),
            "top_p": sampling.top_p or 1.0,
            # A server has only one of each pair of penalties, and the other was refused earlier.
            "presence_penalty": sampling.presence_penalty or sampling.output_presence_penalty,
            "frequency_penalty": sampling.frequency_penalty or sampling.output_frequency_penalty,
            "stop": sampling.stop_words or None,
            "stream": request.stream,
            "stream_options": {"include_usage": True} if request.stream else None,
            **extra,
        }
        fields = {name: value for name, value in body.items() if value is not None}
        if request.images:
            return post_as_chat(self.client, request, fields)
        return self.client.post("/v1/completions", fields)

    def parse_completion(self, events: Sequence[Any]) -> Completion:
        """Return the text, finish reason and token counts in the events of /v1/completions."""
        parts, usage = choices(events), _usage(events)
        pieces = [part["text"] for part in parts]
        return Completion(
            text="".join(pieces),
            finish_reason=checked_finish_reason(parts[-1].get("finish_reason") if parts else None),
            chunks=pieces,
            prompt_length=usage.get("prompt_tokens"),
            cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
        )


def choices(events: Sequence[Any]) -> list[Any]:
    """Return the entries of `choices` from all of a reply's events, in one list."""
    return [choice for event in events for choice in event["choices"]]


def _usage(events: Sequence[Any]) -> Any:
    """Return the token counts of the last event that has a `usage`, or {} if none has."""
    return next((event["usage"] for event in reversed(events) if event.get("usage")), {})


def chat_body(asked: ChatRequest) -> dict[str, Any]:
    """Return the JSON body of a greedy request to /v1/chat/completions, without the model."""
    request = asked.request
    fields = {
        "messages": asked.messages,
        "max_tokens": request.sampling.max_new_tokens,
        "tools": request.tools,
        "tool_choice": "auto" if request.tools else None,
        "chat_template_kwargs": request.chat_template_kwargs,
        "response_format": asked.response_format,
        "stream": request.stream,
        "stream_options": {"include_usage": True} if request.stream else None,
    }
    present = {name: thaw(value) for name, value in fields.items() if value}
    return {"temperature": 0, **present, **request.template_flags}


def parse_chat_reply(events: Sequence[Any], script: ReplyScript) -> ChatReply:
    """Assemble a chat reply from its events, joining streamed deltas as OpenAI's client does."""
    parts = choices(events)
    messages = [part.get("message") or part.get("delta") or {} for part in parts]
    scored = [
        token for part in parts for token in (part.get("logprobs") or {}).get("content") or ()
    ]
    reasons = [part["finish_reason"] for part in parts if part.get("finish_reason")]
    ids = [part.get("token_ids") or () for part in parts]
    # Servers differ in what they call the reasoning, and in where they put the prompt's ids.
    thoughts = [
        message.get("reasoning_content") or message.get("reasoning") or "" for message in messages
    ]
    prompt_ids = (source.get("prompt_token_ids") for source in (*events[:1], *parts[:1]))
    return ChatReply(
        script=script,
        read=next(filter(None, prompt_ids), None),
        content="".join(message.get("content") or "" for message in messages),
        reasoning="".join(thoughts),
        calls=_tool_calls(parts),
        finish_reason=" and ".join(reasons) or None,
        raw="".join(token["token"] for token in scored) if scored else None,
        token_ids=[token for piece in ids for token in piece],
        usage=FrozenMap(_usage(events)),
    )


def _tool_calls(parts: Sequence[Any]) -> list[list[str]]:
    """Return [name, arguments] for each tool call in a whole reply, or in a stream's deltas."""
    calls: dict[int, list[str]] = {}
    for part in parts:
        whole = part.get("message")
        for position, call in enumerate((whole or part.get("delta") or {}).get("tool_calls") or ()):
            # Only a delta's index says which call it is. In a whole reply SGLang gives the tool's.
            index = position if whole else call.get("index") or position
            function = call.get("function") or {}
            name, arguments = calls.get(index, ("", ""))
            name += function.get("name") or ""
            arguments += function.get("arguments") or ""
            calls[index] = [name, arguments]
    return list(calls.values())


def literal_grammar(text: str) -> str:
    """Return a grammar that allows only this text, in the GBNF that llama.cpp and xgrammar read."""
    return f"root ::= {json.dumps(text, ensure_ascii=False)}"


def temperature(sampling: SamplingConfig) -> float:
    """Return the temperature to send a server: 0 if greedy, else the config's, by default 1."""
    if sampling.greedy:
        return 0.0
    return sampling.temperature or 1.0


def checked_finish_reason(reason: Any) -> str:
    """Return a finish reason of "stop" or "length" as it is, and raise EngineError for others."""
    if reason not in ("stop", "length"):
        raise EngineError(
            f"the server broke off a request (its finish reason is {reason!r}); read its log"
        )
    return reason
