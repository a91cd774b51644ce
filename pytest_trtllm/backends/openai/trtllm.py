"""The dialect of trtllm-serve, which gives either text or ids, and refuses unknown fields."""

from __future__ import annotations

import itertools
import re
import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from ...core.chat import ChatReply, ReplyScript
from ...core.errors import Unsupported
from ...core.generation import Adapter, Logprobs, Request
from ...core.sampling import SamplingConfig
from .. import adapter_files
from ..standalone.server import logprob
from . import context_logits
from .client import Refused
from .dialect import Completion, Dialect, Input, choices, literal_grammar

# Older samplers accept these settings and ignore them, so no reply would reveal it.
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
# An adapter's id is made of this many hex digits of its digest, which fit in a 32-bit integer.
_ADAPTER_ID_DIGITS = 7


class TrtllmServe(Dialect):
    """How to talk to trtllm-serve."""

    name = "trtllm-serve"
    features = frozenset({"stop_words", "stream", "ignore_eos", "adapter"})
    # It defers a grammar with --reasoning_parser, and does not report whether it has one.
    defers_grammar = True
    ignores_exif = True
    flags: ClassVar = {
        "cached_tokens": "kv_cache_config.enable_block_reuse in --extra_llm_api_options",
        "kv_cache_tokens": "kv_cache_config.max_tokens in --extra_llm_api_options",
        "speculation": "speculative_config in --extra_llm_api_options",
        "tool parser": "--tool_parser",
        "reasoning parser": "--reasoning_parser",
        "response format": "guided_decoding_backend in --extra_llm_api_options",
    }

    def inspect(self) -> None:
        """Read trtllm-serve's version and limits, and add the features that its release honours."""
        # Replies are read in several threads, and a tokenizer can encode in only one at a time.
        self._tokenizer_lock = threading.Lock()
        # A prompt's logits can be as large as all unfinished replies may be together.
        self._logits_lock = threading.Lock()
        self.is_disaggregated = bool(self.client.optional_text("/cluster_info"))
        self.version = self.client.optional_json("/version").get("version", self.version)
        info = self.client.optional_json("/server_info")
        self.limits.tokens_per_block = info.get("tokens_per_block")
        self.limits.max_batch_size = info.get("max_batch_size")
        if _is_at_least(self.version, 1, 2):
            self.features |= _SINCE_1_2
        # Earlier releases refuse logprobs, or crash on them under speculation, so we never probe.
        if _is_at_least(self.version, 1, 3):
            self.features |= _SINCE_1_3
            self.logprob_sizes = (0,)
            note = (
                "trtllm-serve names other tokens by text, so only the chosen one's logprob counts"
            )
        else:
            note = "trtllm-serve is not asked for logprobs, seeds or penalties before 1.3.0"
        self.notes = (_NO_TEXT, note)

    def probe(self, max_seq_len: int | None, block_size: int) -> None:
        """Probe as for any server, drop the settings that this one refuses, and add its logits."""
        super().probe(max_seq_len, block_size)
        # The chat route gives no token ids, so they are read from its logprobs.
        if "logprobs" in self.features:
            self.features |= {"images"}
        self._offer_context_logits()
        refused = [name for name in _REFUSABLE if name in self.features and self._refuses(name)]
        if refused:
            self.features -= set(refused)
            self.notes += (f"the server refuses {', '.join(refused)}, as one that speculates does",)

    def _offer_context_logits(self) -> None:
        """Add the features that a prompt's logits give, or a note that says why there are none.

        They are not tried, as that can crash a server which is only being checked for drift.
        """
        shape = self.backend.deployment.shape
        # A release or a speculation that gives no logprobs may die of a request for logits.
        if "logprobs" not in self.features or shape.encoder_decoder:
            return
        if self.is_disaggregated:
            self.notes += ("a disaggregated trtllm-serve gives no prompt logprobs",)
        elif "cached_tokens" in self.features:
            # Only the chat route takes a cache_salt, and only the completions route gives logits.
            self.notes += (f"prompt logprobs need {context_logits.HOW_TO_ENABLE}",)
        else:
            self.features |= context_logits.FEATURES
            self.max_scored_tokens = context_logits.longest_prompt(shape.vocab_size)

    def _refuses(self, setting: str) -> bool:
        """Send a tiny request that uses this sampling setting, and return whether it is refused."""
        prompt = (self.backend.deployment.shape.vocab_size // 2,)
        sampling = SamplingConfig(max_new_tokens=2, **{setting: _REFUSABLE[setting]})
        try:
            self.complete(Request(prompt, sampling, needs_text=False), prompt)
        except Refused:
            return True
        return False

    def serve(self, adapter: Adapter) -> Mapping[str, Any]:
        """Return the `lora_request` field that makes the server load the adapter from its path.

        The server keeps what it read under the id, so the id is made from the adapter's content.
        """
        adapter_id = int(adapter_files.content_digest(adapter)[:_ADAPTER_ID_DIGITS], 16) + 1
        lora_request = {
            "lora_name": adapter.name or f"adapter-{adapter_id}",
            "lora_int_id": adapter_id,
            "lora_path": str(Path(adapter.path).resolve()),
        }
        if adapter.source == "nemo":
            lora_request["lora_ckpt_source"] = "nemo"
        return {"lora_request": lora_request}

    def chat(self, body: Mapping[str, Any], script: ReplyScript) -> ChatReply:
        """Send a chat request, forcing any scripted answer by a structural tag or a grammar."""
        # Logprobs carry the raw text. We ask only if the probe got them, as they can crash an early
        # release, and speculation refuses them.
        if "logprobs" in self.features:
            body = {**body, "logprobs": True}
        if not script.answer:
            return super().chat(body, script)
        # A reasoning parser puts a free thought before any grammar but a structural tag. Early
        # releases and llguidance refuse that tag, but then they have no such thought either.
        tag = {"type": "structural_tag", "format": {"type": "const_string", "value": script.text}}
        with suppress(Refused):
            return super().chat({**body, "response_format": tag}, script)
        grammar = {"type": "ebnf", "ebnf": literal_grammar(script.text)}
        return super().chat({**body, "response_format": grammar}, script)

    def needs_ids_for(self, request: Request) -> bool:
        """Return whether the request scores its prompt, as no reply says how a text was split."""
        return context_logits.are_wanted(request)

    def complete(self, request: Request, prompt: Input) -> Completion:
        """Send a request to /v1/completions, and return its token ids with our decoding of them.

        A greedy request with `engine_text` gets the server's own text instead, by a second request.
        """
        if request.images:
            return self._complete_with_images(request, prompt)
        if context_logits.are_wanted(request):
            context_logits.check_request(
                request, len(prompt), self.backend.deployment.shape.vocab_size
            )
            with self._logits_lock:
                return self._complete_from_ids(request, prompt)
        if request.engine_text and request.sampling.greedy:
            return self._complete_with_server_text(request, prompt)
        return self._complete_from_ids(request, prompt)

    def _complete_with_images(self, request: Request, prompt: Input) -> Completion:
        """Send a request to the chat route, and look each generated token's id up by its text.

        Several tokens may have one text, as parts of a character do. The ids of a sampled reply
        end before such a token. A greedy reply is then Unsupported, as it would seem cut short.
        """
        if context_logits.are_wanted(request):
            raise Unsupported("trtllm-serve cannot score a prompt with images; leave that out")
        events = self.post_completion(request, prompt, **_sampling_fields(request), logprobs=0)
        result, parts = self.parse_completion(events), choices(events)
        texts = [text for part in parts for text in part["logprobs"]["tokens"]]
        with self._tokenizer_lock:
            known_texts = itertools.takewhile(self._ids_by_text.__contains__, texts)
            result.token_ids = [self._ids_by_text[text] for text in known_texts]
        if len(result.token_ids) < len(texts) and request.sampling.greedy:
            raise Unsupported(
                "trtllm-serve's chat route names tokens by their text, and this reply has one "
                "whose text other tokens have too; test images on the tensorrt-llm backend"
            )
        values = (value for part in parts for value in part["logprobs"]["token_logprobs"])
        result.logprobs = [
            {token: logprob(value)} for token, value in zip(result.token_ids, values, strict=False)
        ]
        return result

    @cached_property
    def _ids_by_text(self) -> dict[str, int]:
        """Return the id of each token whose text no other token of the vocabulary has."""
        tokenizer = self.backend.tokenizer
        texts = tokenizer.raw.batch_decode([[token] for token in range(tokenizer.size)])
        counts = Counter(texts)
        return {text: token for token, text in enumerate(texts) if counts[text] == 1}

    def _complete_with_server_text(self, request: Request, prompt: Input) -> Completion:
        """Send the request twice, and return the ids of one reply with the text of the other.

        No reply has both, and two greedy runs can diverge at a near-tie. So a text that differs
        from the ids is kept, as the detokenizer's, only if both come back the same several times.
        Otherwise the text is our own decoding.
        """
        replies = set()
        for _ in range(_TEXT_ATTEMPTS):
            result = self._complete_from_ids(request, prompt)
            as_text = self.parse_completion(self._post(request, prompt, detokenize=True))
            replies.add((tuple(result.token_ids), as_text.text))
            if as_text.text == result.text:
                break
            if len(replies) > 1:
                return result
        result.text, result.chunks = as_text.text, as_text.chunks
        return result

    def _post(self, request: Request, prompt: Input, detokenize: bool) -> list[Any]:
        """POST the request to /v1/completions for text if `detokenize`, else ids; return events."""
        events = self.post_completion(
            request,
            prompt,
            **_sampling_fields(request),
            logprobs=None if request.output.logprobs is None else 1,
            return_context_logits=context_logits.are_wanted(request) or None,
            detokenize=detokenize,
            # The ids keep a stop word, and the text leaves it out.
            include_stop_str_in_output=not detokenize,
        )
        if self.is_disaggregated and request.stream and not events:
            # If the prefill server's one token ends the reply, the proxy streams nothing at all.
            whole = self._post(replace(request, stream=False), prompt, detokenize)
            if whole[0]["usage"]["completion_tokens"] <= 1:
                return whole
        return events

    def _complete_from_ids(self, request: Request, prompt: Input) -> Completion:
        """Ask the server for token ids, and return a completion whose text is our own decoding."""
        sampling, events = request.sampling, self._post(request, prompt, detokenize=False)
        result, parts = self.parse_completion(events), choices(events)
        if context_logits.are_wanted(request):
            rows, vocab_size = parts[0]["context_logits"], self.backend.deployment.shape.vocab_size
            context_logits.add_to(result, rows, request, list(map(int, prompt)), vocab_size)
        deltas = [part["token_ids"] or () for part in parts]
        tokens = [token for delta in deltas for token in delta]
        steps = _chosen_logprobs(parts, tokens)
        text_tokens = tokens
        stop_reason = parts[-1].get("stop_reason")
        # The stop reason is a string where a stop word ended the reply, and not an end token.
        if result.finish_reason == "stop" and not isinstance(stop_reason, str):
            if tokens and self._is_end_token(tokens[-1]):
                text_tokens = tokens[:-1]
            elif stop_reason is None:  # The engine flow leaves the end token out.
                tokens, steps = [*tokens, self.backend.tokenizer.raw.eos_token_id], [*steps, {}]
        result.token_ids, result.logprobs = tokens, steps
        if tokens_per_step := parts[-1].get("avg_decoded_tokens_per_iter"):
            result.steps = len(tokens) / tokens_per_step
        if not (request.needs_text or request.stream or sampling.stop_words):
            return result
        result.text = self.backend.decode(text_tokens)
        stop_words = [word for word in sampling.stop_words if word in result.text]
        if stop_words and not self._ran_past_stop_tokens(sampling, text_tokens):
            self._cut_at_first_stop_word(result, stop_words)
        result.chunks = self._chunks(result.text, text_tokens, deltas) if request.stream else ()
        return result

    def _is_end_token(self, token: int) -> bool:
        """Return whether the model's config, or else its tokenizer, names this as an end token."""
        backend = self.backend
        return (
            token in backend.deployment.shape.end_ids or token == backend.tokenizer.raw.eos_token_id
        )

    def _ran_past_stop_tokens(self, sampling: SamplingConfig, tokens: Sequence[int]) -> bool:
        """Return whether generation went on after the exact tokens of one of the stop words.

        That is a fault of the engine, which we must not hide by cutting the reply ourselves.
        """
        # From 1.3, ignore_eos also clears the engine's stop words.
        if sampling.ignore_eos:
            return False
        for word in sampling.stop_words:
            with self._tokenizer_lock:
                ids = self.backend.tokenizer.raw.encode(word, add_special_tokens=False)
            starts = range(len(tokens) - len(ids))
            if any(tokens[start : start + len(ids)] == ids for start in starts):
                return True
        return False

    def _cut_at_first_stop_word(self, result: Completion, words: Sequence[str]) -> None:
        """Truncate `result` in place at the first of these stop words, as a text client sees it.

        The server finds a stop word that was tokenised in another way only as it detokenises,
        which we switch off to get the token ids.
        """
        tokens = result.token_ids

        def has_word(count: int) -> bool:
            """Return whether the text of the first `count` tokens contains a stop word."""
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
        """Split `text` into one piece for each streamed event, and a last one for any remainder.

        `deltas` are the token ids of each event, and `tokens` are the ids that `text` decodes.
        """
        cuts = [0]
        for count in itertools.accumulate(map(len, deltas)):
            text_so_far = self.backend.decode(tokens[:count])
            cuts.append(len(text_so_far) if text.startswith(text_so_far) else cuts[-1])
        cuts.append(len(text))
        return [text[start:end] for start, end in itertools.pairwise(cuts)]


def _sampling_fields(request: Request) -> dict[str, Any]:
    """Return the request's sampling settings that OpenAI's API lacks, under this server's names."""
    sampling = request.sampling
    return {
        "top_k": sampling.top_k,
        "seed": sampling.seed,
        "min_tokens": sampling.min_length,
        "ignore_eos": sampling.ignore_eos,
        "repetition_penalty": sampling.repetition_penalty,
    }


def _is_at_least(version: str, major: int, minor: int) -> bool:
    """Return whether `version` is the final release major.minor.0 or later; False if unreadable."""
    match = re.match(r"(\d+)\.(\d+)(\.0\.?(?:rc|dev))?", version)
    if not match:
        return False
    release, is_prerelease = (int(match[1]), int(match[2])), bool(match[3])
    return release > (major, minor) or (release == (major, minor) and not is_prerelease)


def _chosen_logprobs(parts: Sequence[Any], tokens: Sequence[int]) -> list[Logprobs]:
    """Return {token: logprob} for each generated token, from a reply's choices; [] without any."""
    values = [
        value for part in parts for value in (part.get("logprobs") or {}).get("token_logprobs", ())
    ]
    if not values:
        return []
    return [{token: logprob(value)} for token, value in zip(tokens, values, strict=True)]
