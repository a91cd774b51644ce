"""SGLang, through its own /generate, as its completions endpoint names the top tokens by text."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping
from typing import Any, ClassVar

from ...core.chat import ChatReply, Script
from ...core.errors import Unsupported
from ...core.frozen import thaw
from ...core.generation import Request
from ..standalone.server import logprob
from .dialect import Completion, Dialect, Input, finish_reason, literal, temperature


class SGLang(Dialect):
    name = "sglang"
    # Its penalties leave the prompt out, and a seed counts only in its deterministic mode.
    features = Dialect.features | {"top_k", "min_length", "ignore_eos", "json_schema"}
    logprob_sizes = (20, 5)
    flags: ClassVar = {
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
        self.add_to_report(
            "/server_info",
            checkpoint=facts.get("model_path"),
            # These are launch settings: "auto" and None leave the choice to the checkpoint.
            dtype=None if facts.get("dtype") == "auto" else facts.get("dtype"),
            quantization=None
            if facts.get("quantization") == "unquant"
            else facts.get("quantization"),
            kv_cache_dtype=facts.get("kv_cache_dtype"),
            tp=facts.get("tp_size"),
            pp=facts.get("pp_size"),
            ep=facts.get("ep_size") if self.backend.deployment.shape.is_moe else None,
        )

    def chat(self, body: Mapping[str, Any], script: Script) -> ChatReply:
        # Only late releases give ids, and those not in a stream.
        extra: dict[str, Any] = {"logprobs": True, "return_prompt_token_ids": "stream" not in body}
        extra |= {"ebnf": literal(script.text)} if script.answer else {}
        return super().chat({**body, **extra}, script)

    def complete(self, request: Request, prompt: Input) -> Completion:
        sampling, k = request.sampling, request.output.logprobs
        schema = sampling.json_schema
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
            "top_logprobs_num": k or 0,
            "stream": request.stream,
        }
        # Each event repeats all that came before it.
        events = self.client.post("/generate", body)
        meta = events[-1]["meta_info"]
        chosen = meta["output_token_logprobs"]
        tops = meta["output_top_logprobs"] if k else [()] * len(chosen)
        texts = ["", *(event["text"] for event in events)]
        return Completion(
            text=texts[-1],
            finish_reason=finish_reason((meta["finish_reason"] or {}).get("type")),
            token_ids=[token for _, token, _ in chosen],
            logprobs=[
                {token: logprob(value) for value, token, _ in (*top, own)}
                for own, top in zip(chosen, tops, strict=True)
            ],
            chunks=[after[len(before) :] for before, after in itertools.pairwise(texts)],
            prompt_length=meta["prompt_tokens"],
            cached_tokens=meta.get("cached_tokens"),
            # The prefill gives the first token.
            steps=meta["spec_verify_ct"] + 1 if meta.get("spec_verify_ct") else None,
        )
