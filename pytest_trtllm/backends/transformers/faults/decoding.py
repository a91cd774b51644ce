"""Faults in reading text, choosing tokens, and writing and ending text. Each logprob is right."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ....core.errors import Unsupported
from ....core.generation import GenerationOutput, Request, is_token_ids
from ....core.sampling import SamplingConfig
from ..batch import Row
from ..continuation import UNFINISHED, Continuation
from ..engine import Engine
from ..sampler import Sampler


def _overriding(**values: Any) -> type[Sampler]:
    """The sampler takes these values. A greedy request stays greedy, and no other becomes so."""

    class Deaf(Sampler):
        def __init__(self, config: SamplingConfig, *others: Sequence[int]) -> None:
            sampled = {"temperature": config.temperature or 1.0} | values
            greedy = values | dict.fromkeys(("temperature", "top_k", "top_p"))
            super().__init__(replace(config, **greedy if config.greedy else sampled), *others)

    return Deaf


IgnoredTemperature = _overriding(temperature=1.0)
IgnoredTopK = _overriding(top_k=None)
IgnoredTopP = _overriding(top_p=None, top_p_min=None, top_p_decay=None, top_p_reset_ids=None)
HiddenTopK = _overriding(top_k=50)
IgnoredRepetitionPenalty = _overriding(repetition_penalty=1.0)
IgnoredPresencePenalty = _overriding(presence_penalty=0.0)
IgnoredFrequencyPenalty = _overriding(frequency_penalty=0.0)
IgnoredMinLength = _overriding(min_length=0)


class WrongToken(Sampler):
    """The tenth token is the runner-up."""

    def choose(self, logits: Any, generated: Sequence[int], best: int | None = None) -> int:
        if len(generated) == 9:
            return int(logits.topk(2).indices[1])
        return super().choose(logits, generated, best)


class PenaltyMissesOutput(Sampler):
    """Penalties count the prompt, and never the generated tokens."""

    def penalised(self, logits: Any, generated: Sequence[int]) -> Any:
        return super().penalised(logits, generated if self.config.min_length else ())


class IgnoredSeed(Engine):
    """All requests draw from one generator."""

    shared = None

    def start(self, row: Row) -> Continuation:
        state = super().start(row)
        state.sampler.random = self.shared = self.shared or torch.Generator().manual_seed(0)
        return state


class LeakingSettings(Engine):
    """Every row of a batch is sampled with the first row's settings, but for its seed."""

    def run_batch(self, rows: Sequence[Row]) -> list[GenerationOutput]:
        self.first = rows[0].request.sampling
        return super().run_batch(rows)

    def start(self, row: Row) -> Continuation:
        state = super().start(row)
        borrowed = replace(self.first, seed=row.request.sampling.seed)
        state.sampler = self.sampler_class(borrowed, state.sampler.prompt, state.sampler.end_ids)
        return state


class DoubledBos(Engine):
    """The engine adds a BOS to text, although the tokenizer or its chat template already has."""

    def row(self, request: Request) -> Row:
        row, bos = super().row(request), self.tokenizer.raw.bos_token_id
        if bos is None:
            raise Unsupported("this model has no BOS token, so it cannot be doubled")
        return row if is_token_ids(request.prompt) else replace(row, prompt=(bos, *row.prompt))


class SplitStopWord(Continuation):
    """A stop word is looked for in the newest token alone."""

    def stop_index(self) -> int | None:
        newest = self.decode(self.tokens[-1:])
        seen = any(word in newest for word in self.request.sampling.stop_words)
        return super().stop_index() if seen else None


class StreamedStopWord(Continuation):
    """A stream sends the start of a stop word before it is known to be one."""

    def settled_text(self) -> str:
        return self.text().rstrip(UNFINISHED)


class BrokenCharacter(Continuation):
    """A stream sends the first bytes of a character without waiting for the rest."""

    def settled_text(self) -> str:
        return self.text() if self.text().endswith(UNFINISHED) else super().settled_text()


class IgnoredEos(Continuation):
    def at_end_token(self) -> bool:
        return False
