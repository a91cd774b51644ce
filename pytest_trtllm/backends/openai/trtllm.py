"""trtllm-serve, which gives either text or ids, and refuses fields that it does not know."""

from __future__ import annotations

import itertools
import re
import threading
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from ...core.chat import ChatReply, Script
from ...core.generation import Adapter, Logprobs, Request
from ...core.sampling import SamplingConfig
from .. import adapter_files
from ..standalone.server import logprob
from .client import Refused
from .dialect import Completion, Dialect, Input, choices, literal

# Older samplers accept these and ignore them, so no reply would tell.
_SINCE_1_2 = {"temperature", "top_k", "top_p"}
# In 1.2, min_tokens counts the prompt too.
_SINCE_1_3 = {"min_length", "seed", "repetition_penalty", "presence_penalty", "frequency_penalty"}
# A server that speculates within one model (MTP, Eagle3) may refuse these. Each has a value to try.
_REFUSABLE: Mapping[str, Any] = {
    "min_length": 1,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
}
_NO_TEXT = "trtllm-serve gives either token ids or text, so only `text` tests its detokenizer"
_TEXT_ATTEMPTS = 5


class TrtllmServe(Dialect):
    name = "trtllm-serve"
    features = frozenset({"stop_words", "stream", "ignore_eos", "adapter"})
    # It does so with --reasoning_parser, and does not tell whether it has one.
    defers_grammar = True
    flags: ClassVar = {
        "cached_tokens": "kv_cache_config.enable_block_reuse in --extra_llm_api_options",
        "kv_cache_tokens": "kv_cache_config.max_tokens in --extra_llm_api_options",
        "speculation": "speculative_config in --extra_llm_api_options",
        "tool parser": "--tool_parser",
        "reasoning parser": "--reasoning_parser",
        "response format": "guided_decoding_backend in --extra_llm_api_options",
    }

    def inspect(self) -> None:
        # Replies are read in several threads, and a tokenizer can encode in only one at a time.
        self._encoding = threading.Lock()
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

    def probe(self, max_seq_len: int | None, block: int) -> None:
        super().probe(max_seq_len, block)
        refused = [name for name in _REFUSABLE if name in self.features and self._refuses(name)]
        if refused:
            self.features -= set(refused)
            self.notes += (f"the server refuses {', '.join(refused)}, as one that speculates does",)

    def _refuses(self, setting: str) -> bool:
        prompt = (self.backend.deployment.shape.vocab_size // 2,)
        sampling = SamplingConfig(max_new_tokens=2, **{setting: _REFUSABLE[setting]})
        try:
            self.complete(Request(prompt, sampling), prompt)
        except Refused:
            return True
        return False

    def serve(self, adapter: Adapter) -> Mapping[str, Any]:
        """The server reads the path itself, and keeps what it read under the id."""
        number = int(adapter_files.content(adapter)[:7], 16) + 1
        named = {"lora_name": adapter.name or f"adapter-{number}", "lora_int_id": number}
        source = {"lora_ckpt_source": "nemo"} if adapter.source == "nemo" else {}
        return {"lora_request": {**named, "lora_path": str(Path(adapter.path).resolve()), **source}}

    def chat(self, body: Mapping[str, Any], script: Script) -> ChatReply:
        # Only if the probe got them: they can kill an early release, and speculation refuses them.
        if "logprobs" in self.features:
            body = {**body, "logprobs": True}
        if not script.answer:
            return super().chat(body, script)
        # A reasoning parser puts a free thought before any grammar but a structural tag. Early
        # releases and llguidance refuse that tag, but then they have no such thought either.
        tag = {"type": "structural_tag", "format": {"type": "const_string", "value": script.text}}
        with suppress(Refused):
            return super().chat({**body, "response_format": tag}, script)
        grammar = {"type": "ebnf", "ebnf": literal(script.text)}
        return super().chat({**body, "response_format": grammar}, script)

    def complete(self, request: Request, prompt: Input) -> Completion:
        if request.engine_text and request.sampling.greedy:
            return self._with_servers_text(request, prompt)
        return self._from_ids(request, prompt)

    def _with_servers_text(self, request: Request, prompt: Input) -> Completion:
        """Return the ids of one request with the text of another, as no reply has both.

        Two greedy runs can part at a near-tie. So a text that differs from the ids counts as the
        detokenizer's only if both come back the same several times.
        """
        replies = set()
        for _ in range(_TEXT_ATTEMPTS):
            result = self._from_ids(request, prompt)
            written = self.completion(self._post(request, prompt, detokenize=True))
            replies.add((tuple(result.token_ids), written.text))
            if written.text == result.text:
                break
            if len(replies) > 1:
                return result
        result.text, result.chunks = written.text, written.chunks
        return result

    def _post(self, request: Request, prompt: Input, detokenize: bool) -> list[Any]:
        sampling = request.sampling
        return self.post(
            request,
            prompt,
            top_k=sampling.top_k,
            seed=sampling.seed,
            min_tokens=sampling.min_length,
            ignore_eos=sampling.ignore_eos,
            repetition_penalty=sampling.repetition_penalty,
            logprobs=None if request.output.logprobs is None else 1,
            detokenize=detokenize,
            # The ids keep a stop word, and the text leaves it out.
            include_stop_str_in_output=not detokenize,
        )

    def _from_ids(self, request: Request, prompt: Input) -> Completion:
        """Return a completion whose text is our own decoding of the server's ids."""
        sampling, events = request.sampling, self._post(request, prompt, detokenize=False)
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
        words = [word for word in sampling.stop_words if word in result.text]
        if words and not self._ran_past_stop_tokens(sampling, said):
            self._cut_at_first_stop_word(result, words)
        result.chunks = self._chunks(result.text, said, deltas) if request.stream else ()
        return result

    def _ran_past_stop_tokens(self, sampling: SamplingConfig, tokens: Sequence[int]) -> bool:
        """Return whether the engine missed a stop word's own tokens, which we must not hide."""
        # From 1.3, ignore_eos also clears the engine's stop words.
        if sampling.ignore_eos:
            return False
        for word in sampling.stop_words:
            with self._encoding:
                ids = self.backend.tokenizer.raw.encode(word, add_special_tokens=False)
            starts = range(len(tokens) - len(ids))
            if any(tokens[start : start + len(ids)] == ids for start in starts):
                return True
        return False

    def _cut_at_first_stop_word(self, result: Completion, words: Sequence[str]) -> None:
        """End the reply where it would for a client that asks for text.

        The server finds a stop word that was tokenised in another way only as it detokenises,
        which we switch off to get the token ids.
        """
        tokens = result.token_ids

        def has_word(count: int) -> bool:
            text = self.backend.decode(tokens[:count])
            return any(word in text for word in words)

        count = bisect_left(range(len(tokens)), True, key=has_word)
        result.text = result.text[: min(map(result.text.index, words))]
        result.token_ids, result.logprobs = tokens[:count], result.logprobs[:count]
        result.finish_reason = "stop"
        if result.steps:
            result.steps *= count / len(tokens)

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
