"""Trying an engine's features. Each probe asks for one, and looks for its effect in the output."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from ..core.errors import Unsupported
from ..core.generation import GenerationOutput, Logprobs, Request
from ..core.llm import LLM
from ..core.sampling import OutputConfig, SamplingConfig

# Open-ended, so that no model is sure of the next token.
_PROMPT = "Once upon a time, in a town by the sea, there was a"
_TOKENS = 12
_DRAWS = 24


class Probes:
    """Each gives whether the effect showed, and raises Unsupported if the backend refuses."""

    def __init__(self, llm: LLM) -> None:
        self.llm = llm

    def by_feature(self) -> dict[str, Callable[[], bool]]:
        return {
            "greedy": lambda: bool(self._plain.text) and self._one().text == self._plain.text,
            "token_ids": self._token_ids,
            "logprobs": self._logprobs,
            "prompt_logprobs": self._prompt_logprobs,
            "generation_logits": self._generation_logits,
            "context_logits": self._context_logits,
            "prefix": self._prefix,
            "stream": self._stream,
            "stop_words": self._stop_words,
            "end_id": lambda: len(self._one(end_id=self._plain.token_ids[0]).token_ids) == 1,
            "min_length": lambda: len(self._ended_early(min_length=4).token_ids) >= 4,
            "ignore_eos": lambda: len(self._ended_early(ignore_eos=True).token_ids) == _TOKENS,
            "temperature": self._temperature,
            # A tie may let a third token in.
            "top_k": lambda: self._variety(top_k=2) in (2, 3),
            "top_p": lambda: self._variety(top_p=0.001) <= 2 < self._variety(top_p=0.99),
            "seed": self._seed,
            "repetition_penalty": lambda: self._changes("repetition_penalty", 2.0, 0.5),
            "presence_penalty": lambda: self._changes("presence_penalty", 2.0, -2.0),
            "frequency_penalty": lambda: self._changes("frequency_penalty", 2.0, -2.0),
            "beam_width": lambda: len({b.token_ids for b in self._one(beam_width=2).beams}) == 2,
            "json_schema": self._json_schema,
            "cached_tokens": self._cached_tokens,
        }

    def _one(self, output: OutputConfig | None = None, **sampling: Any) -> GenerationOutput:
        settings = SamplingConfig(**{"max_new_tokens": _TOKENS, **sampling})
        return self.llm.generate([_PROMPT], settings, output)[0]

    @cached_property
    def _plain(self) -> GenerationOutput:
        return self._one()

    def _token_ids(self) -> bool:
        if "token_ids" not in self.llm.info.features:
            raise Unsupported("it gives only text")
        return self.llm.decode(self._plain.token_ids).strip() == self._plain.text.strip()

    def _logprobs(self) -> bool:
        wanted = self.llm.info.best_logprobs(5) or 0
        found = self._one(OutputConfig(logprobs=wanted))
        steps = [
            (t, step) for t, step in zip(found.token_ids, found.logprobs, strict=False) if step
        ]
        led = all(step[token] == max(step.values()) for token, step in steps)
        return led and _are_logprobs([step for _, step in steps], wanted)

    def _prompt_logprobs(self) -> bool:
        return _are_logprobs(self._one(OutputConfig(prompt_logprobs=1)).prompt_logprobs, 1)

    def _generation_logits(self) -> bool:
        beam = self._one(OutputConfig(generation_logits=True)).beams[0]
        rows = beam.generation_logits
        return rows is not None and all(
            rows[row][token] == max(rows[row]) for row, token in enumerate(beam.token_ids)
        )

    def _context_logits(self) -> bool:
        found = self._one(OutputConfig(context_logits=True), max_new_tokens=1)
        rows = found.context_logits
        return rows is not None and rows[-1][found.token_ids[0]] == max(rows[-1])

    def _prefix(self) -> bool:
        tokens = self._plain.token_ids
        request = Request(_PROMPT, SamplingConfig(max_new_tokens=1), prefix=tokens[:2])
        return self.llm.generate([request])[0].token_ids == tokens[2:3]

    def _stream(self) -> bool:
        request = Request(_PROMPT, SamplingConfig(max_new_tokens=_TOKENS), stream=True)
        chunks = self.llm.generate([request])[0].beams[0].chunks
        return len(chunks) > 1 and "".join(chunks) == self._plain.text

    def _stop_words(self) -> bool:
        # One whole token, as some engines match stop words by their tokens.
        tokens = self._plain.token_ids
        word = self.llm.decode(tokens[:3]).removeprefix(self.llm.decode(tokens[:2])) or "."
        found = self._one(stop_words=[word])
        return found.finish_reason == "stop" and len(found.text) < len(self._plain.text)

    def _ended_early(self, **sampling: Any) -> GenerationOutput:
        """With the first token as the end token, unless `sampling` holds that off."""
        if "end_id" not in self.llm.info.features:
            self._one(**sampling)
            raise Untried("accepted, but its effect cannot be seen without end_id")
        return self._one(end_id=self._plain.token_ids[0], **sampling)

    def _variety(self, **sampling: Any) -> int:
        """How many different first tokens are drawn."""
        heat = {"temperature": 1.5} if "temperature" in self.llm.info.features else {}
        settings = SamplingConfig(**{"max_new_tokens": 1, **heat, **sampling})
        return len({found.text for found in self.llm.generate([_PROMPT] * _DRAWS, settings)})

    def _temperature(self) -> bool:
        return self._variety(temperature=0.001) <= 2 < self._variety(temperature=2.0)

    def _seed(self) -> bool:
        first, again, other = (self._one(top_p=0.99, seed=seed).text for seed in (1, 1, 2))
        return first == again != other

    def _changes(self, name: str, *values: float) -> bool:
        return any(self._one(None, **{name: value}).text != self._plain.text for value in values)

    def _json_schema(self) -> bool:
        found = self._one(json_schema={"type": "string", "enum": ["yes", "no"]})
        with suppress(ValueError):
            return json.loads(found.text) in ("yes", "no")
        return False

    def _cached_tokens(self) -> bool:
        if "cached_tokens" not in self.llm.info.features:
            raise Unsupported("it does not tell")
        size = self.llm.info.tokens_per_block + 8
        prompt = (tuple(self.llm.encode(_PROMPT)) * size)[:size]
        once = SamplingConfig(max_new_tokens=1)
        cold, warm = (self.llm.generate([prompt], once)[0].cached_tokens or 0 for _ in range(2))
        return warm > cold


class Untried(Exception):
    """The feature's effect cannot be looked for on this engine."""


def _are_logprobs(steps: Sequence[Logprobs], least: int) -> bool:
    """A constant, such as 0 for every token, is how some engines say that they have none."""
    sums = [sum(math.exp(min(value, 1)) for value in step.values()) for step in steps]
    sound = all(0 < total < 1.01 for total in sums) and all(len(step) >= least for step in steps)
    return sound and len(set(sums)) > 1
