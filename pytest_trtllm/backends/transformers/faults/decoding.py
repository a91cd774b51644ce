"""Faults in tokenizing, sampling, streaming and stopping. The model's arithmetic stays right."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ....core.errors import Unsupported
from ....core.generation import GenerationOutput, Request, is_token_ids
from ....core.sampling import SamplingConfig
from ..batch import Row
from ..continuation import INCOMPLETE_CHARACTER, Continuation
from ..engine import Engine
from ..sampler import Sampler


def _overriding(**values: Any) -> type[Sampler]:
    """Return a faulty sampler class that uses these settings in place of each request's own.

    A greedy request stays greedy, and no other becomes so.
    """

    class OverriddenSampler(Sampler):
        """A sampler that replaces some of its request's settings."""

        def __init__(self, config: SamplingConfig, *args: Sequence[int]) -> None:
            overrides: dict[str, Any]
            if config.greedy:
                overrides = values | {"temperature": None, "top_k": None, "top_p": None}
            else:
                overrides = {"temperature": config.temperature or 1.0} | values
            super().__init__(replace(config, **overrides), *args)

    return OverriddenSampler


IgnoredTemperature = _overriding(temperature=1.0)
IgnoredTopK = _overriding(top_k=None)
IgnoredTopP = _overriding(top_p=None, top_p_min=None, top_p_decay=None, top_p_reset_ids=None)
HiddenTopK = _overriding(top_k=50)
IgnoredRepetitionPenalty = _overriding(repetition_penalty=1.0, output_repetition_penalty=1.0)
IgnoredPresencePenalty = _overriding(presence_penalty=0.0, output_presence_penalty=0.0)
IgnoredFrequencyPenalty = _overriding(frequency_penalty=0.0, output_frequency_penalty=0.0)
IgnoredMinLength = _overriding(min_length=0)


class WrongToken(Sampler):
    """A fault in which the tenth generated token is the runner-up."""

    def choose(self, logits: Any, generated: Sequence[int], best: int | None = None) -> int:
        """Return the sampler's usual choice, but the second likeliest token at the tenth step."""
        if len(generated) == 9:
            return int(logits.topk(2).indices[1])
        return super().choose(logits, generated, best)


class PenaltyMissesOutput(Sampler):
    """A fault in which penalties count the prompt, and not the generated tokens."""

    def penalised(self, logits: Any, generated: Sequence[int]) -> Any:
        """Return the logits penalised for the prompt's tokens alone.

        A request with a `min_length` is penalised rightly, as that setting needs the generated
        tokens.
        """
        return super().penalised(logits, generated if self.config.min_length else ())


class IgnoredSeed(Engine):
    """A fault in which all requests draw from one random generator, whatever their seeds."""

    shared_generator = None

    def start(self, row: Row) -> Continuation:
        """Return the row's initial generation state, with the one shared random generator."""
        state = super().start(row)
        if self.shared_generator is None:
            self.shared_generator = torch.Generator().manual_seed(0)
        state.sampler.random = self.shared_generator
        return state


class LeakingSettings(Engine):
    """A fault in which every row is sampled with its batch's first row's settings, but its own
    seed.
    """

    def run_batch(self, rows: Sequence[Row]) -> list[GenerationOutput]:
        """Remember the first row's sampling settings for all rows, and return the outputs."""
        self.first_sampling = rows[0].request.sampling
        return super().run_batch(rows)

    def start(self, row: Row) -> Continuation:
        """Return the row's initial generation state, with the first row's settings and its own
        seed.
        """
        state = super().start(row)
        borrowed = replace(self.first_sampling, seed=row.request.sampling.seed)
        state.sampler = self.sampler_class(borrowed, state.sampler.prompt, state.sampler.end_ids)
        return state


class DoubledBos(Engine):
    """A fault in which text gets a BOS token, although the tokenizer or chat template added one."""

    def row(self, request: Request) -> Row:
        """Return the request with its prompt's ids, and an extra BOS if the prompt was text."""
        row, bos = super().row(request), self.tokenizer.raw.bos_token_id
        if bos is None:
            raise Unsupported("this model has no BOS token, so it cannot be doubled")
        return row if is_token_ids(request.prompt) else replace(row, prompt=(bos, *row.prompt))


class SplitStopWord(Continuation):
    """A fault in which a stop word is missed if it spans several tokens."""

    def stop_index(self) -> int | None:
        """Return the first stop word's index in the text, but None unless the newest token contains
        one.
        """
        newest = self.decode(self.tokens[-1:])
        is_in_newest = any(word in newest for word in self.request.sampling.stop_words)
        return super().stop_index() if is_in_newest else None


class StreamedStopWord(Continuation):
    """A fault in which a stream sends the start of a stop word before it is known to be one."""

    def streamable_text(self) -> str:
        """Return the text to stream, without holding back an ending that may become a stop word."""
        return self.text().rstrip(INCOMPLETE_CHARACTER)


class BrokenCharacter(Continuation):
    """A fault in which a stream sends a character's first bytes without waiting for the rest."""

    def streamable_text(self) -> str:
        """Return the text to stream, without holding back an incomplete last character."""
        return (
            self.text() if self.text().endswith(INCOMPLETE_CHARACTER) else super().streamable_text()
        )


class IgnoredEos(Continuation):
    """A fault in which generation goes on after an end-of-sequence token."""

    def at_end_token(self) -> bool:
        """Return False, so that no end-of-sequence token ends the request."""
        return False
