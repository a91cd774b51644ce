"""Faults in choosing tokens. Plain greedy decoding shows none of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ....core.sampling import SamplingConfig
from ..batch import Row
from ..engine import Engine

Fault = Callable[[Engine], None]
Ids = Sequence[int]


def overriding(**values: Any) -> Fault:
    """The sampler takes these values, whatever a request asks for."""

    def plant(engine: Engine) -> None:
        class Deaf(engine.sampler_class):  # type: ignore[name-defined]
            def __init__(self, config: SamplingConfig, prompt: Ids, end_ids: Ids) -> None:
                super().__init__(_changed(config, values), prompt, end_ids)

        engine.sampler_class = Deaf

    return plant


def _changed(config: SamplingConfig, values: dict[str, Any]) -> SamplingConfig:
    """A greedy request stays greedy, and one that samples goes on sampling."""
    kept: dict[str, Any]
    if config.greedy:
        kept = {"temperature": None, "top_k": None, "top_p": None}
    else:
        kept = {"temperature": values.get("temperature", config.temperature or 1.0)}
    return replace(config, **values | kept)


def penalty_misses_output(engine: Engine) -> None:
    """Penalties count the prompt, and never the generated tokens."""

    class Forgetful(engine.sampler_class):  # type: ignore[name-defined]
        def penalised(self, logits: Any, generated: Ids) -> Any:
            return super().penalised(logits, generated if self.config.min_length else ())

    engine.sampler_class = Forgetful


def ignored_seed(engine: Engine) -> None:
    """All requests draw from one generator."""
    shared = torch.Generator().manual_seed(0)

    class Unseeded(engine.sampler_class):  # type: ignore[name-defined]
        def __init__(self, config: SamplingConfig, prompt: Ids, end_ids: Ids) -> None:
            super().__init__(config, prompt, end_ids)
            self.random = shared

    engine.sampler_class = Unseeded


def leaking_settings(engine: Engine) -> None:
    """Every row of a batch is sampled with the first row's settings, but for its seed."""
    first: list[SamplingConfig] = []

    class Noting(engine.batch_class):  # type: ignore[name-defined]
        def __init__(self, model: Any, rows: Sequence[Row]) -> None:
            super().__init__(model, rows)
            first[:] = [rows[0].request.sampling]

    class Borrowing(engine.sampler_class):  # type: ignore[name-defined]
        def __init__(self, config: SamplingConfig, prompt: Ids, end_ids: Ids) -> None:
            super().__init__(replace(first[0], seed=config.seed), prompt, end_ids)

    engine.batch_class, engine.sampler_class = Noting, Borrowing


def stale_beam_cache(engine: Engine) -> None:
    """Beams change places, and their KV caches stay where they were."""

    class Stale(engine.batch_class):  # type: ignore[name-defined]
        def select(self, indices: Sequence[int]) -> None:
            if len(indices) != len(self.rows) or self.rows[0].request.sampling.beam_width == 1:
                super().select(indices)

    engine.batch_class = Stale


FAULTS: dict[str, Fault] = {
    "ignored-temperature": overriding(temperature=1.0),
    "ignored-top-k": overriding(top_k=None),
    "ignored-top-p": overriding(top_p=None, top_p_min=None, top_p_decay=None, top_p_reset_ids=None),
    "hidden-top-k": overriding(top_k=50),
    "ignored-repetition-penalty": overriding(repetition_penalty=1.0),
    "ignored-presence-penalty": overriding(presence_penalty=0.0),
    "ignored-frequency-penalty": overriding(frequency_penalty=0.0),
    "penalty-misses-output": penalty_misses_output,
    "ignored-seed": ignored_seed,
    "leaking-settings": leaking_settings,
    "stale-beam-cache": stale_beam_cache,
}
