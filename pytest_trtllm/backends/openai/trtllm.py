"""trtllm-serve, which gives either text or ids, and refuses fields that it does not know."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from ...core.chat import ChatReply, Script
from ...core.generation import Adapter, Logprobs, Request
from .. import adapter_files
from ..standalone.server import logprob
from .dialect import Completion, Dialect, Input, choices, literal

# Older samplers accept these and ignore them, so no reply would tell.
_SINCE_1_2 = {"temperature", "top_k", "top_p"}
# In 1.2, min_tokens counts the prompt too.
_SINCE_1_3 = {"min_length", "seed", "repetition_penalty", "presence_penalty", "frequency_penalty"}
_NO_TEXT = "trtllm-serve gives either token ids or text, so its detokenizer is not under test"


class TrtllmServe(Dialect):
    name = "trtllm-serve"
    features = frozenset({"stop_words", "stream", "ignore_eos", "adapter"})
    flags: ClassVar = {
        "cached_tokens": "kv_cache_config.enable_block_reuse in --extra_llm_api_options",
        "kv_cache_tokens": "kv_cache_config.max_tokens in --extra_llm_api_options",
        "speculation": "speculative_config in --extra_llm_api_options",
        "tool parser": "--tool_parser",
        "reasoning parser": "--reasoning_parser",
        "response format": "guided_decoding_backend in --extra_llm_api_options",
    }

    def inspect(self) -> None:
        self.version = self.client.facts("/version").get("version", self.version)
        facts = self.client.facts("/server_info")
        self.limits["tokens_per_block"] = facts.get("tokens_per_block")
        self.limits["max_batch_size"] = facts.get("max_batch_size")
        found = re.match(r"(\d+)\.(\d+)(\.0\.?(?:rc|dev))?", self.version)
        release = (int(found[1]), int(found[2]), not found[3]) if found else (0, 0, False)
        if release >= (1, 2, True):
            self.features |= _SINCE_1_2
        # Earlier ones refuse logprobs, or die of them under speculative decoding: never probe.
        if release >= (1, 3, True):
            self.features |= _SINCE_1_3
            self.logprob_sizes = (0,)
            why = "trtllm-serve names other tokens by text, so only the chosen one's logprob counts"
        else:
            why = "trtllm-serve is not asked for logprobs, seeds or penalties before 1.3.0"
        self.notes = (_NO_TEXT, why)

    def serve(self, adapter: Adapter) -> Mapping[str, Any]:
        """The server reads the path itself, and keeps what it read under the id."""
        number = int(adapter_files.content(adapter)[:7], 16) + 1
        named = {"lora_name": adapter.name or f"adapter-{number}", "lora_int_id": number}
        source = {"lora_ckpt_source": "nemo"} if adapter.source == "nemo" else {}
        return {"lora_request": {**named, "lora_path": str(Path(adapter.path).resolve()), **source}}

    def chat(self, body: Mapping[str, Any], script: Script) -> ChatReply:
        # As in a completion, logprobs could be the death of an earlier release.
        extra: dict[str, Any] = {"logprobs": True} if self.logprob_sizes else {}
        if script.answer:
            extra["response_format"] = {"type": "ebnf", "ebnf": literal(script.text)}
        elif schema := body.get("response_format", {}).get("json_schema", {}).get("schema"):
            extra["response_format"] = {"type": "json", "schema": schema}
        return super().chat({**body, **extra}, script)

    def complete(self, request: Request, prompt: Input) -> Completion:
        sampling = request.sampling
        events = self.post(
            request,
            prompt,
            top_k=sampling.top_k,
            seed=sampling.seed,
            min_tokens=sampling.min_length,
            ignore_eos=sampling.ignore_eos,
            repetition_penalty=sampling.repetition_penalty,
            logprobs=None if request.output.logprobs is None else 1,
            detokenize=False,
            include_stop_str_in_output=True,
        )
        result, parts = self.completion(events), choices(events)
        deltas = [part["token_ids"] or () for part in parts]
        tokens = [token for delta in deltas for token in delta]
        scores = [
            s for part in parts for s in (part.get("logprobs") or {}).get("token_logprobs", ())
        ]
        steps: list[Logprobs] = []
        if scores:
            steps = [{token: logprob(s)} for token, s in zip(tokens, scores, strict=True)]
        said = tokens
        if result.finish_reason == "stop" and not isinstance(parts[-1].get("stop_reason"), str):
            eos = self.backend.tokenizer.raw.eos_token_id
            if tokens and tokens[-1] in (eos, *self.backend.deployment.shape.end_ids):
                said = tokens[:-1]
            elif parts[-1].get("stop_reason") is None:  # The engine flow leaves the end token out.
                tokens, steps = [*tokens, eos], [*steps, {}]
        result.token_ids, result.logprobs = tokens, steps
        if rate := parts[-1].get("avg_decoded_tokens_per_iter"):
            result.steps = len(tokens) / rate
        result.text = self.backend.decode(said)
        if isinstance(word := parts[-1].get("stop_reason"), str):
            # The server matches a stop word's tokens, so only the last occurrence stopped it.
            result.text = result.text.rsplit(word, 1)[0]
        result.chunks = self._chunks(result.text, said, deltas) if request.stream else ()
        return result

    def _chunks(
        self, text: str, tokens: Sequence[int], deltas: Sequence[Sequence[int]]
    ) -> list[str]:
        """The text, cut where the server's events ended."""
        cuts = [0]
        for count in itertools.accumulate(map(len, deltas)):
            so_far = self.backend.decode(tokens[:count])
            cuts.append(len(so_far) if text.startswith(so_far) else cuts[-1])
        cuts.append(len(text))
        return [text[start:end] for start, end in itertools.pairwise(cuts)]
