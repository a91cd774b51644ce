"""Drift on a list of prompts: the user's own, or the bundled `short` ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...core.generation import Prompt
from ...core.llm import Oracle
from ...core.sampling import SamplingConfig
from ...formats.prompts import PromptRow, read_prompts
from .. import oracle_paths
from ..prompted import Prompted, Samples, chosen, name_of, prompt_rows
from ..task import DATA, Recording
from .driver import Stage
from .filler import Item, Workload
from .refitting import Refitting

# A little more than a cache block, so that an unbroken run always crosses one.
STEPS = 36


class _Crossing(Workload):
    """Each decode begins a few tokens before the first block ends."""

    needs_crossings = True

    def __init__(self, block: int) -> None:
        self.items = [Item(f"crossing {n}", block - 2 - n % 6, 16) for n in range(8)]


class Drift(Prompted, Refitting):
    """Holds the engine's next-token probabilities on `prompts` against the oracle's."""

    needs_crossings = probed = True
    lacking, about_blocks = "few-crossings", False

    def __init__(
        self,
        prompts: Sequence[Prompt | PromptRow],
        *,
        max_new_tokens: int = STEPS,
        name: str = "drift",
    ) -> None:
        sampling = SamplingConfig(max_new_tokens=max_new_tokens, ignore_eos=True)
        super().__init__(prompt_rows(prompts), name, sampling)

    @classmethod
    def short(cls, *, max_new_tokens: int = STEPS) -> Drift:
        """The bundled prompts: short ones, in several languages and code."""
        return cls(read_prompts(DATA / "short.jsonl"), max_new_tokens=max_new_tokens, name="short")

    def identity(self) -> Mapping[str, Any]:
        adapters = {"adapters": self.contents} if self.contents else {}
        return oracle_paths.identity_of(self.requests) | adapters

    def record(self, oracle: Oracle) -> Recording:
        return oracle_paths.record(oracle, oracle_paths.within_features(oracle.info, self.requests))

    def for_blocks(self, size: int) -> Workload:
        return _Crossing(size)

    def refit(self, size: int) -> str:
        return f"Set max_new_tokens to more than {size}, and record again"

    def labels(self, stage: Stage, index: int) -> tuple[str, str]:
        return name_of(index, self.requests[index]), ""


def from_config(
    base: Path, *, prompts: str | None = None, max_new_tokens: int = STEPS, samples: Samples = None
) -> Drift:
    path = chosen(base, prompts, samples, "short.jsonl")
    if prompts is None:
        return Drift.short(max_new_tokens=max_new_tokens)
    return Drift.from_file(path, samples, max_new_tokens=max_new_tokens)
