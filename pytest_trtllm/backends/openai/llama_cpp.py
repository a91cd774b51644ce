"""llama.cpp, through its own /completion, which alone lists every generated id.

It reports nothing else about a token that ends inside a character, whether streamed or not, and
drops the logprobs of a stop word. We ask again for what is missing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from ...core.chat import ChatReply, Script
from ...core.errors import EngineError
from ...core.frozen import thaw
from ...core.generation import Logprobs, Request
from ...core.llm import features_used
from ...core.sampling import SamplingConfig
from ..standalone.server import logprob
from .client import Refused
from .configuration import Reported
from .dialect import Completion, Dialect, Input, finish_reason, literal, temperature

_REASONS = {"eos": "stop", "word": "stop", "limit": "length"}
_RANDOM_SEED = 2**32 - 1
_ROUNDING = 0.25
# Between the biases of two tokens, and more than any model's own preference.
_STEP = 100
_REUSES = 16


class LlamaCpp(Dialect):
    name = "llama.cpp"
    # Its ignore_eos bans the end token, where ours goes on after it.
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
        facts = self.client.facts("/props")
        self.version = facts.get("build_info", self.version)
        slots = self.limits["max_batch_size"] = facts.get("total_slots")
        room = facts.get("default_generation_settings", {}).get("n_ctx")
        self.limits["max_seq_len"] = room
        # Several slots may share one cache or each have their own, and it does not say which.
        self.limits["kv_cache_tokens"] = room if slots == 1 else None
        self._report_weights()

    def _report_weights(self) -> None:
        """It does not name the weights' type, but their size shows whether they are quantised."""
        meta = self.card.get("meta") or {}
        if not meta.get("size") or not meta.get("n_params"):
            return
        bits = 8 * meta["size"] / meta["n_params"]
        if bits < 16:
            self.report["quantization"] = Reported("quantised weights", "/v1/models")
        # Norms are always in float32. A size in between could be any mixture of types.
        elif bits < 16.1 or bits == 32:
            self.report["quantization"] = Reported(None, "/v1/models")

    def chat(self, body: Mapping[str, Any], script: Script) -> ChatReply:
        [rendered] = self._post("/apply-template", {**body, "stream": False})
        read = self._tokenize(rendered["prompt"])
        # Its streams lack the logprobs of what the parser takes out.
        extra: dict[str, Any] = {} if "stream" in body else {"logprobs": True, "top_logprobs": 1}
        if script.answer:
            grammar = {"grammar": literal(script.text)}
            extra |= self._steering(script, read) if "tools" in body else grammar
        elif "response_format" in body:
            extra["thinking_budget_tokens"] = 3
        return replace(super().chat({**body, **extra}, script), read=read)

    def _steering(self, script: Script, prompt: Sequence[int]) -> dict[str, Any]:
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
        penalty = _STEP * (len(order) + 2)
        # The end token waits until the call's opening marker has been used for every call.
        calls = max(1, sum(token in ids["lead"][:1] for token in ids["answer"]))
        scores = {token: -_STEP * rank for rank, token in enumerate(order)}
        for token in self.backend.deployment.shape.end_ids[:1]:
            scores[token] = -_STEP * len(order) - penalty * (calls - 1)
        # Every token stays ahead of the model's own choice for a few uses, beyond those in the
        # prompt, which the penalty counts too.
        bias = [
            [token, score + penalty * (prompt.count(token) + _REUSES)]
            for token, score in scores.items()
        ]
        return {"logit_bias": bias, "frequency_penalty": penalty, "repeat_last_n": -1}

    def complete(self, request: Request, prompt: Input) -> Completion:
        ids = self._tokenize(prompt) if isinstance(prompt, str) else prompt
        body = _body(request, prompt, len(ids))
        try:
            events = self._post("/completion", body)
        except Refused as error:
            plain_greedy = features_used(request) <= {"logprobs", "prefix"}
            if "Failed to parse input" not in str(error) or not plain_greedy:
                raise
            return self._stepwise(request, ids)
        last = events[-1]
        result = Completion(
            text="".join(event["content"] for event in events),
            finish_reason=finish_reason(_REASONS.get(last.get("stop_type"))),
            token_ids=[token for event in events for token in event["tokens"]],
            chunks=[event["content"] for event in events],
            prompt_ids=ids,
            prompt_length=last["tokens_evaluated"],
            cached_tokens=last["timings"].get("cache_n"),
            steps=last["tokens_predicted"] - last["timings"].get("draft_n_accepted", 0),
        )
        if request.stream and len(result.token_ids) < last["tokens_predicted"]:
            whole = self.complete(replace(request, stream=False), prompt)
            known = {e["tokens_predicted"] - 1: e["tokens"][0] for e in events if e["tokens"]}
            same = len(whole.token_ids) == last["tokens_predicted"] and all(
                whole.token_ids[position] == token for position, token in known.items()
            )
            # If the second run went another way, the stream's ids stay unknown.
            result.token_ids, result.logprobs = (
                (whole.token_ids, whole.logprobs) if same else ((), ())
            )
        elif request.output.logprobs is not None:
            sources = events[:-1] if request.stream else events
            entries = [entry for e in sources for entry in e.get("completion_probabilities", ())]
            result.logprobs = self._steps(ids, result.token_ids, entries, request)
        return result

    def _stepwise(self, request: Request, prompt: Sequence[int]) -> Completion:
        """It answers with an error when the text is not UTF-8, as after a prefix that ends inside
        a character. So take each greedy token from the logprobs, one request a step.
        """
        k, end_ids = request.output.logprobs, self.backend.deployment.shape.end_ids
        tokens: list[int] = []
        steps = []
        while len(tokens) < request.sampling.max_new_tokens and not set(tokens[-1:]) & {*end_ids}:
            top = self._likeliest([*prompt, *tokens], k or 1)
            tokens.append(top[0]["id"])
            steps.append(_scores(top))
        return Completion(
            text=self.backend.decode(tokens),
            finish_reason="stop" if tokens[-1] in end_ids else "length",
            token_ids=tokens,
            logprobs=() if k is None else steps,
            prompt_ids=prompt,
            prompt_length=len(prompt),
        )

    def _post(self, path: str, body: dict[str, Any]) -> list[Any]:
        return self.client.post(path, {"model": self.card["id"], **body})

    def _tokenize(self, text: str) -> Sequence[int]:
        return self._post("/tokenize", {"content": text, "add_special": True})[0]["tokens"]

    def _steps(
        self, prompt: Sequence[int], tokens: Sequence[int], entries: Sequence[Any], request: Request
    ) -> list[Logprobs]:
        k = request.output.logprobs or 0
        # A token accepted from a draft has an entry with no true values in it.
        entries = [entry for entry in entries if entry["top_logprobs"]]
        places = certain_places([entry["id"] for entry in entries], tokens)
        steps = {
            place: _scores([*entry["top_logprobs"][:k], entry])
            for place, entry in zip(places, entries, strict=True)
            if place is not None
        }
        # Backwards, so that each finds all but its last token in the server's cache.
        for place in reversed(range(len(tokens))):
            if place not in steps:
                step = self._rescored([*prompt, *tokens[:place]], tokens[place], k)
                steps[place] = reconciled(step, tokens[place], request.sampling)
        return [steps[place] for place in range(len(tokens))]

    def _rescored(self, context: Sequence[int], token: int, k: int) -> Logprobs:
        for size in (k + 20, self.backend.deployment.shape.vocab_size):
            top = self._likeliest(context, size)
            if own := [entry for entry in top if entry["id"] == token]:
                return _scores([*top[:k], *own])
        raise EngineError(f"llama.cpp generated token {token}, which is not in the model")

    def _likeliest(self, context: Sequence[int], size: int) -> Sequence[Any]:
        """Make the server pick a whole letter here, for which it does list the raw logprobs."""
        forced = {"prompt": context, "n_predict": 1, "temperature": 0, "logit_bias": [["a", 1e4]]}
        [reply] = self._post("/completion", {**forced, "n_probs": size})
        return reply["completion_probabilities"][0]["top_logprobs"]


def certain_places(part: Sequence[int], whole: Sequence[int]) -> list[int | None]:
    """Where each item of a subsequence stands in `whole`; None if it could be in several places."""

    def earliest(items: Sequence[int], among: Sequence[int]) -> list[int]:
        places = [-1]
        for item in items:
            places.append(among.index(item, places[-1] + 1))
        return places[1:]

    latest = [len(whole) - 1 - place for place in earliest(part[::-1], whole[::-1])][::-1]
    return [a if a == b else None for a, b in zip(earliest(part, whole), latest, strict=True)]


def reconciled(step: Logprobs, token: int, sampling: SamplingConfig) -> Logprobs:
    """A second pass rounds differently, and may reverse a near-tie that the first one decided.

    A greedy choice shows that no rival was ahead then. A lead beyond rounding is left to be seen.
    """
    penalties = (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
    took_best = sampling.greedy and penalties == (1, 0, 0) and sampling.json_schema is None
    if took_best and max(step.values()) - step[token] <= _ROUNDING:
        return {rival: min(value, step[token]) for rival, value in step.items()}
    return step


def _scores(entries: Sequence[Any]) -> Logprobs:
    return {entry["id"]: logprob(entry["logprob"]) for entry in entries}


def _body(request: Request, prompt: Input, prompt_length: int) -> dict[str, Any]:
    sampling, k = request.sampling, request.output.logprobs
    body = {
        "prompt": prompt,
        "n_predict": sampling.max_new_tokens,
        # Our order. It also leaves out min-p and the rest of the server's default chain.
        "samplers": ["penalties", "temperature", "top_k", "top_p"],
        "mirostat": 0,
        "dynatemp_range": 0.0,
        "ignore_eos": False,
        "temperature": temperature(sampling),
        "top_k": 1 if sampling.greedy else sampling.top_k or 0,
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
