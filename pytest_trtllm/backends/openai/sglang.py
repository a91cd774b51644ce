"""SGLang, through its own /generate, as its completions endpoint names the top tokens by text."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from ...core.chat import ChatReply, Script
from ...core.errors import Unsupported
from ...core.frozen import thaw
from ...core.generation import Adapter, Logprobs, Request
from ..standalone.server import logprob
from .adapters import ListedAdapters
from .dialect import Completion, Dialect, Input, finish_reason, literal, temperature


class SGLang(Dialect):
    name = "sglang"
    # Its penalties leave the prompt out, and a seed counts only in its deterministic mode.
    features = Dialect.features | {
        "top_k",
        "min_length",
        "ignore_eos",
        "json_schema",
        "prompt_logprobs",
    }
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
        facts = self.client.facts("/server_info") or self.client.facts("/get_server_info")
        self.version = facts.get("version", self.version)
        # `max_running_requests` is the launch setting, which is usually unset and may be more than
        # fits in memory. Each data-parallel rank forms its own batches.
        ranks = facts.get("internal_states") or ()
        sizes = filter(None, (rank.get("effective_max_running_requests_per_dp") for rank in ranks))
        self.limits["max_batch_size"] = min(sizes, default=facts.get("max_running_requests"))
        self.limits["kv_cache_tokens"] = facts.get("max_total_num_tokens")
        self.paged = facts.get("page_size") != 1
        self.limits["tokens_per_block"] = facts.get("page_size") if self.paged else None
        if facts.get("stream_output") or facts.get("incremental_streaming_output"):
            self.features -= {"stream"}
            self.notes = ("SGLang's incremental streams are not read",)
        self.defers_grammar = bool(facts.get("reasoning_parser"))
        if facts.get("enable_lora"):
            self.features |= {"adapter"}
        # The setting's name from 1.0, and before.
        self._adapter_slots = facts.get("max_device_loras") or facts.get("max_loras_per_batch")
        needs = "--enable-lora, --max-lora-rank and --lora-target-modules"
        self._listed = ListedAdapters(self.client, "", "--lora-paths", needs)
        # This is the launch setting, so None leaves the choice to the checkpoint.
        method = facts.get("quantization")
        self.add_to_report(
            "/server_info",
            checkpoint=facts.get("model_path"),
            dtype=self._resolved_dtype(facts.get("dtype")),
            quantization=None if method == "unquant" else method,
            kv_cache_dtype=facts.get("kv_cache_dtype"),
            tp=facts.get("tp_size"),
            pp=facts.get("pp_size"),
            ep=facts.get("ep_size") if self.backend.deployment.shape.is_moe else None,
        )

    def _resolved_dtype(self, launched: str | None) -> str | None:
        """Return the dtype that it computes in, or None where that depends on the architecture."""
        if launched != "auto":
            return launched
        deployment = self.backend.deployment
        stored = deployment.weights.dtype or deployment.shape.dtype
        return stored if stored in ("float16", "bfloat16") else None

    def lora_settings(self) -> Mapping[str, int]:
        return {"max_loras": self._adapter_slots} if self._adapter_slots else {}

    def serve(self, adapter: Adapter) -> Mapping[str, Any]:
        # Despite its name, this field takes the adapter's name.
        return {"lora_path": self._listed.name_of(adapter)}

    def close(self) -> None:
        self._listed.unload()

    def chat(self, body: Mapping[str, Any], script: Script) -> ChatReply:
        extra: dict[str, Any] = {"logprobs": True}
        # Only late releases give ids, and they refuse to give them in a stream.
        if "stream" not in body:
            extra |= {"return_prompt_token_ids": True, "return_token_ids": True}
        if script.answer:
            # With a reasoning parser, the model thinks freely before the grammar applies.
            extra["ebnf"] = literal(script.answer if self.defers_grammar else script.text)
        return super().chat({**body, **extra}, script)

    def complete(self, request: Request, prompt: Input) -> Completion:
        sampling, k = request.sampling, request.output.logprobs
        prompt_k, schema = request.output.prompt_logprobs, sampling.json_schema
        altered = temperature(sampling) not in (0, 1) or sampling.min_length or schema is not None
        if k is not None and altered:
            raise Unsupported(
                "SGLang's logprobs come after temperature, min_length and json_schema, and ours "
                "before; leave out logprobs or those settings"
            )
        body = {
            "text" if isinstance(prompt, str) else "input_ids": prompt,
            "sampling_params": {
                "max_new_tokens": sampling.max_new_tokens,
                "min_new_tokens": sampling.min_length,
                "temperature": temperature(sampling),
                "top_k": sampling.top_k or -1,
                "top_p": sampling.top_p or 1.0,
                "min_p": 0.0,
                "repetition_penalty": 1.0,
                "presence_penalty": 0.0,
                "frequency_penalty": 0.0,
                "stop": sampling.stop_words,
                "ignore_eos": sampling.ignore_eos,
                "json_schema": None if schema is None else json.dumps(thaw(schema)),
            },
            # Always, as that is where every release gives the generated ids.
            "return_logprob": True,
            # One number serves the prompt and the reply.
            "top_logprobs_num": max(k or 0, prompt_k or 0),
            "stream": request.stream,
            **self.adapters[request.adapter],
        }
        if prompt_k is not None:
            body["logprob_start_len"] = 0
        # Each event repeats all that came before it.
        events = self.client.post("/generate", body)
        meta = events[-1]["meta_info"]
        chosen = meta["output_token_logprobs"]
        texts = ["", *(event["text"] for event in events)]
        return Completion(
            text=texts[-1],
            finish_reason=finish_reason((meta["finish_reason"] or {}).get("type")),
            token_ids=[token for _, token, _ in chosen],
            logprobs=_steps(chosen, meta["output_top_logprobs"] if k else None, k or 0),
            prompt_logprobs=() if prompt_k is None else _prompt_steps(meta, prompt, prompt_k),
            chunks=[after[len(before) :] for before, after in itertools.pairwise(texts)],
            prompt_length=meta["prompt_tokens"],
            cached_tokens=meta.get("cached_tokens"),
            # The prefill gives the first token.
            steps=meta["spec_verify_ct"] + 1 if meta.get("spec_verify_ct") else None,
        )


def _steps(chosen: Sequence[Any], tops: Sequence[Any] | None, k: int) -> list[Logprobs]:
    """Return each position's logprobs by token id, from entries of (logprob, id, text)."""
    return [
        {token: logprob(value) for value, token, _ in (*top[:k], entry)}
        for entry, top in zip(chosen, tops or [()] * len(chosen), strict=True)
    ]


def _prompt_steps(meta: Mapping[str, Any], prompt: Input, k: int) -> list[Logprobs]:
    """Return the logprobs of the prompt from its second token, as the first has none."""
    entries = meta["input_token_logprobs"]
    if not isinstance(prompt, str):
        # The server reports the vocabulary's last id as 0.
        entries = [
            (value, token or sent, text)
            for (value, token, text), sent in zip(entries, prompt, strict=True)
        ]
    return _steps(entries[1:], meta["input_top_logprobs"][1:] if k else None, k)
