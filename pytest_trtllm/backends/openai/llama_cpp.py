"""The dialect of llama.cpp, through its own /completion, which alone lists every generated id.

It reports nothing else about a token that ends inside a character, whether streamed or not, and
drops the logprobs of a stop word. We ask again for what is missing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from ...core.chat import ChatReply, ReplyScript
from ...core.errors import EngineError
from ...core.frozen import thaw
from ...core.generation import Logprobs, Request
from ...core.llm import features_used
from ...core.sampling import SamplingConfig
from ..standalone.server import logprob
from .client import Refused
from .configuration import Reported
from .dialect import (
    Completion,
    Dialect,
    Input,
    checked_finish_reason,
    literal_grammar,
    temperature,
)

_FINISH_REASONS = {"eos": "stop", "word": "stop", "limit": "length"}
# To llama.cpp, this seed means a random one.
_RANDOM_SEED = 2**32 - 1
# The most by which rounding in a second pass may put another token's logprob ahead.
_ROUNDING_TOLERANCE = 0.25
# The gap between the logit biases of two scripted tokens, which exceeds any model's preference.
_BIAS_STEP = 100
# How often a scripted token can be written before the model's own choice overtakes it.
_MAX_REUSES = 16
_THINKING_BUDGET = 3
# How far beyond the top k we first look for a generated token, before the whole vocabulary.
_EXTRA_CANDIDATES = 20


class LlamaCpp(Dialect):
    """How to talk to llama.cpp's server."""

    name = "llama.cpp"
    # ignore_eos is missing here: llama.cpp's bans the end token, where ours goes on after it.
    features = Dialect.features | {
        "top_k",
        "seed",
        "repetition_penalty",
        "presence_penalty",
        "frequency_penalty",
        "json_schema",
    }
    logprob_sizes = (100,)
    paged = False
    flags: ClassVar = {
        "kv_cache_tokens": "--ctx-size",
        "speculation": "--spec-type",
        "prompt": "--jinja --chat-template-file",
        "tool parser": "--jinja --no-skip-chat-parsing",
        "reasoning parser": "--reasoning-format",
    }
    notes = (
        "llama.cpp omits the logprobs and streamed ids of tokens that end inside a character, "
        "so those come from a second request",
    )

    def inspect(self) -> None:
        """Read llama.cpp's build, slot count and context size, and whether it is quantised."""
        props = self.client.optional_json("/props")
        self.version = props.get("build_info", self.version)
        slots = props.get("total_slots")
        context_size = props.get("default_generation_settings", {}).get("n_ctx")
        self.limits.max_batch_size = slots
        self.limits.max_seq_len = context_size
        # Several slots may share one cache or each have their own, and it does not say which.
        self.limits.kv_cache_tokens = context_size if slots == 1 else None
        self._report_quantization()

    def _report_quantization(self) -> None:
        """Add to `report` whether the weights are quantised, if their bits per parameter show it.

        The server does not name the weights' type, but it does give their size.
        """
        meta = self.card.get("meta") or {}
        if not meta.get("size") or not meta.get("n_params"):
            return
        bits = 8 * meta["size"] / meta["n_params"]
        if bits < 16:
            self.report["quantization"] = Reported("quantised weights", "/v1/models")
        # Norms are always in float32. A size in between could be any mixture of types.
        elif bits < 16.1 or bits == 32:
            self.report["quantization"] = Reported(None, "/v1/models")

    def chat(self, body: Mapping[str, Any], script: ReplyScript) -> ChatReply:
        """Send a chat request, forced to the script's answer if it has one, and return the reply.

        The prompt's token ids are fetched separately, from /apply-template and /tokenize.
        """
        [rendered] = self._post("/apply-template", {**body, "stream": False})
        prompt_ids = self._tokenize(rendered["prompt"])
        # Logprobs carry the raw text, but a stream lacks those of what the parser takes out.
        extra: dict[str, Any] = {} if "stream" in body else {"logprobs": True, "top_logprobs": 1}
        if script.answer and "tools" in body:
            extra |= self._steering_fields(script, prompt_ids)
        elif script.answer:
            extra["grammar"] = literal_grammar(script.text)
        elif "response_format" in body:
            extra["thinking_budget_tokens"] = _THINKING_BUDGET
        return replace(super().chat({**body, **extra}, script), read=prompt_ids)

    def _steering_fields(self, script: ReplyScript, prompt: Sequence[int]) -> dict[str, Any]:
        """Return the sampling settings that make the model write the script beside `tools`.

        llama.cpp takes no grammar beside tools, but applies its own once a call has begun. So each
        of the script's tokens gets a bias, the earliest the largest, and a frequency penalty moves
        it behind all the others each time that it is used. That writes the script in order as far
        as the first call, and then makes the script's choice wherever the grammar leaves one.
        """
        ids = script.ids
        reasoning = [*ids["opening"], *ids["thought"], *ids["closing"]] if script.closing else []
        text = script.answer.partition(script.lead)[0].strip() if script.lead else ""
        content = self._post("/tokenize", {"content": text})[0]["tokens"]
        order = list(dict.fromkeys([*reasoning, *content, *ids["lead"], *ids["answer"]]))
        penalty = _BIAS_STEP * (len(order) + 2)
        scores = {token: -_BIAS_STEP * rank for rank, token in enumerate(order)}
        end_ids = self.backend.deployment.shape.end_ids
        if end_ids:
            # The end token waits until the call's opening marker has been used for every call.
            calls = max(1, ids["answer"].count(ids["lead"][0])) if ids["lead"] else 1
            scores[end_ids[0]] = -_BIAS_STEP * len(order) - penalty * (calls - 1)
        # Every token stays ahead of the model's own choice for a few uses, beyond those in the
        # prompt, which the penalty counts too.
        bias = [
            [token, score + penalty * (prompt.count(token) + _MAX_REUSES)]
            for token, score in scores.items()
        ]
        return {"logit_bias": bias, "frequency_penalty": penalty, "repeat_last_n": -1}

    def complete(self, request: Request, prompt: Input) -> Completion:
        """Send one request to /completion, and return its text, token ids and logprobs.

        Ids and logprobs that the server leaves out are filled in from further requests.
        """
        prompt_ids = self._tokenize(prompt) if isinstance(prompt, str) else prompt
        body = _completion_body(request, prompt, len(prompt_ids))
        try:
            events = self._post("/completion", body)
        except Refused as error:
            plain_greedy = features_used(request) <= {"logprobs", "prefix"}
            if "Failed to parse input" not in str(error) or not plain_greedy:
                raise
            return self._complete_token_by_token(request, prompt_ids)
        last = events[-1]
        result = Completion(
            text="".join(event["content"] for event in events),
            finish_reason=checked_finish_reason(_FINISH_REASONS.get(last.get("stop_type"))),
            token_ids=[token for event in events for token in event["tokens"]],
            chunks=[event["content"] for event in events],
            prompt_ids=prompt_ids,
            prompt_length=last["tokens_evaluated"],
            cached_tokens=last["timings"].get("cache_n"),
            steps=last["tokens_predicted"] - last["timings"].get("draft_n_accepted", 0),
        )
        if request.stream and len(result.token_ids) < last["tokens_predicted"]:
            unstreamed = self.complete(replace(request, stream=False), prompt)
            if _agrees_with_stream(unstreamed.token_ids, events):
                result.token_ids, result.logprobs = unstreamed.token_ids, unstreamed.logprobs
            else:
                # The second run diverged from the stream, so the stream's ids stay unknown.
                result.token_ids, result.logprobs = (), ()
        elif request.output.logprobs is not None:
            sources = events[:-1] if request.stream else events
            entries = [
                entry for event in sources for entry in event.get("completion_probabilities", ())
            ]
            result.logprobs = self._all_logprobs(prompt_ids, result.token_ids, entries, request)
        return result

    def _complete_token_by_token(self, request: Request, prompt: Sequence[int]) -> Completion:
        """Decode greedily with one request per token, taking each token from the top logprobs.

        This is for output that is not valid UTF-8, as after a prefix that ends inside a character.
        The server answers the usual request for that with an error.
        """
        k, end_ids = request.output.logprobs, self.backend.deployment.shape.end_ids
        tokens: list[int] = []
        steps = []
        while len(tokens) < request.sampling.max_new_tokens:
            top = self._top_next_tokens([*prompt, *tokens], k or 1)
            tokens.append(top[0]["id"])
            steps.append(_logprobs_by_id(top))
            if tokens[-1] in end_ids:
                break
        return Completion(
            text=self.backend.decode(tokens) if request.needs_text else "",
            finish_reason="stop" if tokens[-1] in end_ids else "length",
            token_ids=tokens,
            logprobs=() if k is None else steps,
            prompt_ids=prompt,
            prompt_length=len(prompt),
        )

    def _post(self, path: str, body: dict[str, Any]) -> list[Any]:
        """POST `body` to `path` with the model's name added, and return the reply's events."""
        return self.client.post(path, {"model": self.card["id"], **body})

    def _tokenize(self, text: str) -> Sequence[int]:
        """Return the server's own token ids for `text`, with special tokens added."""
        return self._post("/tokenize", {"content": text, "add_special": True})[0]["tokens"]

    def _all_logprobs(
        self, prompt: Sequence[int], tokens: Sequence[int], entries: Sequence[Any], request: Request
    ) -> list[Logprobs]:
        """Return the top-k logprobs at each generated token, asking again for any that are missing.

        `entries` are the server's `completion_probabilities`, which may skip some of the `tokens`.
        """
        k = request.output.logprobs or 0
        # A token accepted from a draft has an entry with no true values in it.
        entries = [entry for entry in entries if entry["top_logprobs"]]
        positions = unambiguous_positions([entry["id"] for entry in entries], tokens)
        steps = {
            position: _logprobs_by_id([*entry["top_logprobs"][:k], entry])
            for position, entry in zip(positions, entries, strict=True)
            if position is not None
        }
        # Going backwards, each request finds all but its last token in the server's cache.
        for position in reversed(range(len(tokens))):
            if position not in steps:
                step = self._rescore([*prompt, *tokens[:position]], tokens[position], k)
                steps[position] = with_near_tie_restored(step, tokens[position], request.sampling)
        return [steps[position] for position in range(len(tokens))]

    def _rescore(self, context: Sequence[int], token: int, k: int) -> Logprobs:
        """Ask the server for the logprobs after `context` of the top `k` tokens and of `token`."""
        for size in (k + _EXTRA_CANDIDATES, self.backend.deployment.shape.vocab_size):
            top = self._top_next_tokens(context, size)
            if token_entries := [entry for entry in top if entry["id"] == token]:
                return _logprobs_by_id([*top[:k], *token_entries])
        raise EngineError(f"llama.cpp generated token {token}, which is not in the model")

    def _top_next_tokens(self, context: Sequence[int], size: int) -> Sequence[Any]:
        """Ask the server for the `size` likeliest tokens after `context`, and return its entries.

        A bias makes it generate a whole letter, for which it does list the unbiased logprobs.
        """
        body = {"prompt": context, "n_predict": 1, "temperature": 0, "logit_bias": [["a", 1e4]]}
        [reply] = self._post("/completion", {**body, "n_probs": size})
        return reply["completion_probabilities"][0]["top_logprobs"]


def _agrees_with_stream(token_ids: Sequence[int], events: Sequence[Any]) -> bool:
    """Return whether these ids have the stream's length, and match every id that it did report."""
    streamed = {
        event["tokens_predicted"] - 1: event["tokens"][0] for event in events if event["tokens"]
    }
    if len(token_ids) != events[-1]["tokens_predicted"]:
        return False
    return all(token_ids[position] == token for position, token in streamed.items())


def unambiguous_positions(part: Sequence[int], whole: Sequence[int]) -> list[int | None]:
    """Return the index in `whole` of each item of its subsequence `part`; None if ambiguous."""
    earliest = _earliest_positions(part, whole)
    from_the_end = _earliest_positions(part[::-1], whole[::-1])
    latest = [len(whole) - 1 - position for position in reversed(from_the_end)]
    return [first if first == last else None for first, last in zip(earliest, latest, strict=True)]


def _earliest_positions(part: Sequence[int], whole: Sequence[int]) -> list[int]:
    """Return the earliest indices at which the subsequence `part` can be matched in `whole`."""
    positions = []
    position = -1
    for item in part:
        position = whole.index(item, position + 1)
        positions.append(position)
    return positions


def with_near_tie_restored(step: Logprobs, token: int, sampling: SamplingConfig) -> Logprobs:
    """Return logprobs from a second pass, capped at the chosen `token`'s if it only just trails.

    A second pass rounds differently, and may reverse a near-tie that the first one decided. A
    plain greedy choice proves that no rival was ahead then. With any other sampling, or a lead
    too large for rounding, the logprobs are returned unchanged so that a check sees them.
    """
    penalties = (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
    took_best = sampling.greedy and penalties == (1, 0, 0) and sampling.json_schema is None
    if took_best and max(step.values()) - step[token] <= _ROUNDING_TOLERANCE:
        return {rival: min(value, step[token]) for rival, value in step.items()}
    return step


def _logprobs_by_id(entries: Sequence[Any]) -> Logprobs:
    """Convert llama.cpp's list of token entries to a mapping from token id to logprob."""
    return {entry["id"]: logprob(entry["logprob"]) for entry in entries}


def _completion_body(request: Request, prompt: Input, prompt_length: int) -> dict[str, Any]:
    """Return the JSON body for /completion, with every sampler set so that no default applies."""
    sampling, k = request.sampling, request.output.logprobs
    body = {
        "prompt": prompt,
        "n_predict": sampling.max_new_tokens,
        # This is our order. It also leaves out min-p and the rest of the server's default chain.
        "samplers": ["penalties", "temperature", "top_k", "top_p"],
        "mirostat": 0,
        "dynatemp_range": 0.0,
        "ignore_eos": False,
        "temperature": temperature(sampling),
        "top_k": 1 if sampling.greedy else (sampling.top_k or 0),
        "top_p": sampling.top_p or 1.0,
        "seed": _RANDOM_SEED if sampling.seed is None else sampling.seed % _RANDOM_SEED,
        "repeat_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repeat_last_n": prompt_length + sampling.max_new_tokens,
        "stop": sampling.stop_words,
        "n_probs": 0 if k is None else max(k, 1),
        "return_tokens": True,
        "stream": request.stream,
    }
    if sampling.json_schema is not None:
        body["json_schema"] = thaw(sampling.json_schema)
    return body
