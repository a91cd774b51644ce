"""The dialect of SGLang, through its own /generate.

Its completions endpoint is of no use to us, as it names the top tokens by text and not by id.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from ...core.chat import ChatReply, ReplyScript
from ...core.errors import Unsupported
from ...core.frozen import thaw
from ...core.generation import Adapter, Logprobs, Request
from ..standalone.server import logprob
from .adapters import ListedAdapters
from .dialect import (
    OUTPUT_PENALTIES,
    Completion,
    Dialect,
    Input,
    checked_finish_reason,
    choices,
    literal_grammar,
    parse_chat_reply,
    temperature,
)

# The key in `meta_info` of a (logprob, id, text) entry for each generated token.
_CHOSEN = "output_token_logprobs"
_PENALTIES = OUTPUT_PENALTIES | {"output_repetition_penalty"}
_LATE_PENALTIES = (
    "SGLang's penalties lag behind the output unless it runs with --disable-overlap-schedule and "
    "without speculation"
)
_IGNORED_SEEDS = "SGLang ignores seeds unless it runs with --enable-deterministic-inference"


class SGLang(Dialect):
    """How to talk to an SGLang server."""

    name = "sglang"
    # `inspect` adds the features that depend on the server's flags.
    features = Dialect.features | {
        "top_k",
        "min_length",
        "ignore_eos",
        "end_id",
        "json_schema",
        "prompt_logprobs",
        "images",
    }
    ignores_exif = ignores_alpha = True
    logprob_sizes = (20, 5)
    flags: ClassVar = {
        "adapter": "--enable-lora",
        "max_loras": "--max-loras-per-batch",
        "kv_cache_tokens": "--max-total-tokens",
        "speculation": "--speculative-algorithm",
        "prompt": "--chat-template",
        "tool parser": "--tool-call-parser",
        "reasoning parser": "--reasoning-parser",
    }

    def inspect(self) -> None:
        """Read SGLang's version, limits, LoRA support and configuration from /server_info."""
        client = self.client
        info = client.optional_json("/server_info") or client.optional_json("/get_server_info")
        self.version = info.get("version", self.version)
        # `max_running_requests` is the launch setting, which is usually unset and may be more than
        # fits in memory. Each data-parallel rank forms its own batches.
        ranks = info.get("internal_states") or ()
        sizes = filter(None, (rank.get("effective_max_running_requests_per_dp") for rank in ranks))
        self.limits.max_batch_size = min(sizes, default=info.get("max_running_requests"))
        self.limits.kv_cache_tokens = info.get("max_total_num_tokens")
        # It keeps back a few tokens of the context, and silently shortens a reply that needs them.
        self.limits.usable_seq_len = info.get("max_req_input_len")
        self.paged = info.get("page_size") != 1
        self.limits.tokens_per_block = info.get("page_size") if self.paged else None
        self._streams_increments = bool(info.get("incremental_streaming_output"))
        self.defers_grammar = bool(info.get("reasoning_parser"))
        self._set_features(info)
        # The first is the setting's name from 1.0, and the second its name before.
        self._adapter_slots = info.get("max_device_loras") or info.get("max_loras_per_batch")
        loading_needs = "--enable-lora, --max-lora-rank and --lora-target-modules"
        self._adapters = ListedAdapters(client, "", "--lora-paths", loading_needs)
        # This is the launch setting, so None leaves the choice to the checkpoint.
        method = info.get("quantization") or info.get("torchao_config")
        self.add_to_report(
            "/server_info",
            checkpoint=info.get("model_path"),
            dtype=self._resolved_dtype(info.get("dtype")),
            quantization=None if method == "unquant" else method,
            kv_cache_dtype=info.get("kv_cache_dtype"),
            tp=info.get("tp_size"),
            pp=info.get("pp_size"),
            ep=info.get("ep_size") if self.backend.deployment.shape.is_moe else None,
        )

    def _set_features(self, info: Mapping[str, Any]) -> None:
        """Update `features` and `notes` by the server's flags, which are in `info`."""
        if info.get("stream_output"):
            self.features -= {"stream"}
            self.notes += ("SGLang's streams are not read under --stream-output",)
        # The overlap scheduler prepares a step before the last step's token is known, so that
        # token goes unpenalised.
        if info.get("disable_overlap_schedule") and not info.get("speculative_algorithm"):
            self.features |= _PENALTIES
        else:
            self.notes += (_LATE_PENALTIES,)
        if info.get("enable_deterministic_inference"):
            self.features |= {"seed"}
        else:
            self.notes += (_IGNORED_SEEDS,)
        if info.get("enable_lora"):
            self.features |= {"adapter"}

    def _resolved_dtype(self, launched: str | None) -> str | None:
        """Return the dtype that SGLang computes in when it is launched with the dtype `launched`.

        "auto" is the checkpoint's own 16-bit dtype. For any other checkpoint it depends on the
        architecture, and None is returned.
        """
        if launched != "auto":
            return launched
        deployment = self.backend.deployment
        stored = deployment.weights.dtype or deployment.shape.dtype
        return stored if stored in ("float16", "bfloat16") else None

    def lora_settings(self) -> Mapping[str, int]:
        """Return the server's number of adapter slots as `max_loras`, or {} if it reported none."""
        return {"max_loras": self._adapter_slots} if self._adapter_slots else {}

    def serve(self, adapter: Adapter) -> Mapping[str, Any]:
        """Find or load the adapter on the server, and return the request field that selects it."""
        # Despite its name, this field takes the adapter's name.
        return {"lora_path": self._adapters.name_of(adapter)}

    def close(self) -> None:
        """Unload the LoRA adapters that this run loaded on the server."""
        self._adapters.unload()

    def chat(self, body: Mapping[str, Any], script: ReplyScript) -> ChatReply:
        """Send a chat request that returns the raw text, with a grammar for any scripted answer."""
        extra: dict[str, Any] = {"logprobs": True}
        # It refuses to give ids in a stream.
        if "stream" not in body:
            extra |= {"return_prompt_token_ids": True, "return_meta_info": True}
        if script.answer:
            # With a reasoning parser, the model thinks freely before the grammar applies.
            extra["ebnf"] = literal_grammar(script.answer if self.defers_grammar else script.text)
        events = self.client.post("/v1/chat/completions", {**body, **extra})
        scored = _joined([part for part in choices(events) if "meta_info" in part], _CHOSEN)
        reply = parse_chat_reply(events, script)
        return replace(reply, token_ids=[token for _, token, _ in scored])

    def prompt_with_images(self, request: Request, ids: Sequence[int]) -> Input:
        """Return the chat as text, whose placeholders SGLang expands as on its chat route."""
        if request.output.prompt_logprobs is not None:
            raise Unsupported(
                "SGLang does not name the tokens of images; leave prompt_logprobs out"
            )
        return self.backend.tokenizer.vision.text(request)

    def complete(self, request: Request, prompt: Input) -> Completion:
        """Return the text, token ids and logprobs that /generate gives for a request.

        A request's `end_id` replaces the model's end tokens, but SGLang can only add it to them.
        So if a reply stops at one of the model's, a further request continues it.
        """
        _check_combination(request)
        sampling, completion = request.sampling, self._generate(request, prompt)
        if sampling.end_id is None:
            return completion
        prompt_ids = prompt
        if isinstance(prompt_ids, str):
            prompt_ids = completion.prompt_ids or self.backend.tokenizer.encode(prompt_ids)
        replaced_ids = {*self.backend.deployment.shape.end_ids} - {sampling.end_id}
        while completion.finish_reason == "stop" and completion.token_ids[-1] in replaced_ids:
            tokens = completion.token_ids
            if len(tokens) == sampling.max_new_tokens:
                return replace(completion, finish_reason="length")
            remaining = replace(
                sampling,
                max_new_tokens=sampling.max_new_tokens - len(tokens),
                min_length=max(sampling.min_length - len(tokens), 0),
            )
            output = replace(request.output, prompt_logprobs=None)
            rest = replace(request, sampling=remaining, output=output)
            context = [*prompt_ids, *tokens]
            completion = _continued(completion, self._generate(rest, context))
        return completion

    def _generate(self, request: Request, prompt: Input) -> Completion:
        """Send one request to /generate, and return its reply."""
        k, prompt_k = request.output.logprobs, request.output.prompt_logprobs
        events = self.client.post("/generate", self._generate_body(request, prompt))
        meta = events[-1]["meta_info"]
        chunks = [event["text"] for event in events]
        pieces = events
        if not self._streams_increments:
            # Each streamed event then repeats all that came before it.
            pieces = events[-1:]
            chunks = [after[len(before) :] for before, after in itertools.pairwise(["", *chunks])]
        chosen = _joined(pieces, _CHOSEN)
        tops = _joined(pieces, "output_top_logprobs") if k else None
        return Completion(
            text="".join(piece["text"] for piece in pieces),
            finish_reason=checked_finish_reason((meta["finish_reason"] or {}).get("type")),
            token_ids=[token for _, token, _ in chosen],
            logprobs=_logprobs_by_id(chosen, tops, k or 0),
            prompt_logprobs=() if prompt_k is None else _prompt_logprobs(meta, prompt, prompt_k),
            chunks=chunks,
            prompt_ids=events[-1].get("prompt_token_ids"),
            prompt_length=meta["prompt_tokens"],
            cached_tokens=meta.get("cached_tokens"),
            # The prefill is one more pass, which gives the first token.
            steps=meta["spec_verify_ct"] + 1 if meta.get("spec_verify_ct") else None,
        )

    def _generate_body(self, request: Request, prompt: Input) -> dict[str, Any]:
        """Return the JSON body for /generate, with every sampler set so that no default applies."""
        sampling, output = request.sampling, request.output
        schema = sampling.json_schema
        body: dict[str, Any] = {
            "text" if isinstance(prompt, str) else "input_ids": prompt,
            "sampling_params": {
                "max_new_tokens": sampling.max_new_tokens,
                "min_new_tokens": sampling.min_length,
                "temperature": temperature(sampling),
                "top_k": sampling.top_k or -1,
                "top_p": sampling.top_p or 1.0,
                "min_p": 0.0,
                "repetition_penalty": sampling.output_repetition_penalty,
                "presence_penalty": sampling.output_presence_penalty,
                "frequency_penalty": sampling.output_frequency_penalty,
                "stop": sampling.stop_words,
                "ignore_eos": sampling.ignore_eos,
                "json_schema": None if schema is None else json.dumps(thaw(schema)),
            },
            # Logprobs are always asked for, as every release gives the generated ids with them.
            "return_logprob": True,
            # One number serves both the prompt and the reply.
            "top_logprobs_num": max(output.logprobs or 0, output.prompt_logprobs or 0),
            "stream": request.stream,
            **self.adapter_fields[request.adapter],
        }
        if sampling.end_id is not None:
            body["sampling_params"]["stop_token_ids"] = [sampling.end_id]
        if sampling.seed is not None and not sampling.greedy:
            body["sampling_params"]["sampling_seed"] = sampling.seed
        if request.images:
            body["image_data"] = [file.data_url for file in request.images]
        if isinstance(prompt, str):
            body["return_prompt_token_ids"] = True
        if output.prompt_logprobs is not None:
            # The server then bypasses its prefix cache by itself.
            body["logprob_start_len"] = 0
        return body


def _check_combination(request: Request) -> None:
    """Raise Unsupported if SGLang has each of a request's settings, but not all of them at once."""
    sampling = request.sampling
    depends_on_output = (
        sampling.output_repetition_penalty != 1
        or sampling.output_presence_penalty
        or sampling.output_frequency_penalty
        or sampling.json_schema is not None
    )
    changes_logprobs = (
        depends_on_output or sampling.min_length or temperature(sampling) not in (0, 1)
    )
    if request.output.logprobs is not None and changes_logprobs:
        raise Unsupported(
            "SGLang's logprobs come after temperature, penalties, min_length and json_schema, "
            "and ours before; leave out logprobs or those settings"
        )
    if sampling.end_id is not None and (depends_on_output or request.images):
        raise Unsupported(
            "SGLang cannot go on past the model's end token with penalties, json_schema or "
            "images; leave out end_id or those"
        )


def _continued(start: Completion, rest: Completion) -> Completion:
    """Return one reply made of `start` and of the reply `rest` that continues it."""
    return replace(
        start,
        text=start.text + rest.text,
        finish_reason=rest.finish_reason,
        token_ids=[*start.token_ids, *rest.token_ids],
        logprobs=[*start.logprobs, *rest.logprobs],
        chunks=[*start.chunks, *rest.chunks],
        steps=start.steps + rest.steps if start.steps and rest.steps else None,
    )


def _joined(events: Sequence[Any], key: str) -> list[Any]:
    """Return the entries under `key` in the `meta_info` of each event or choice, as one list."""
    return [entry for event in events for entry in event["meta_info"][key]]


def _logprobs_by_id(chosen: Sequence[Any], tops: Sequence[Any] | None, k: int) -> list[Logprobs]:
    """Return, for each position, the logprobs by token id of its own token and of the top `k`.

    `chosen` has one of SGLang's (logprob, id, text) entries per position, and `tops` has several.
    """
    return [
        {token: logprob(value) for value, token, _ in (*top[:k], entry)}
        for entry, top in zip(chosen, tops or [()] * len(chosen), strict=True)
    ]


def _prompt_logprobs(meta: Mapping[str, Any], prompt: Input, k: int) -> list[Logprobs]:
    """Return the logprobs in a reply's `meta_info` at each prompt token, from the second on.

    Each position has its own token and the top `k`. The first token has no logprobs.
    """
    entries = meta["input_token_logprobs"]
    if not isinstance(prompt, str):
        # The server reports the vocabulary's last id as 0.
        entries = [
            (value, token or sent, text)
            for (value, token, text), sent in zip(entries, prompt, strict=True)
        ]
    return _logprobs_by_id(entries[1:], meta["input_top_logprobs"][1:] if k else None, k)
