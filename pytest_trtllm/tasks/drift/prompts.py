"""Drift on a list of prompts: the user's own, or the bundled `short` ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core.credentials import holds_token
from ...core.generation import Prompt
from ...core.llm import Oracle
from ...core.sampling import SamplingConfig
from ...core.verdict import Finding
from ...formats.prompts import PromptRow, read_prompts
from ..prompted import Prompted, Samples, chosen, name_of, prompt_rows
from ..task import DATA, JudgeInputs, Measurements, Recording
from ..workloads.filler import Item, Workload
from . import oracle_paths
from .driver import Stage
from .refitting import Refitting

# A little more than a cache block, so that an unbroken run always crosses one.
STEPS = 36
# Where a step of a verdict's `texts` has its two tokens.
_EXPECTED, _ACTUAL = 2, 3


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
        requests = oracle_paths.within_features(oracle.info, self.requests)
        recording, rows = oracle_paths.record(oracle, requests), []
        for row in recording.rows:
            # By its text the store knows that a row's ids spell an API token, and seals it.
            text = oracle.decode([ids[0] for ids in row["ids"]])
            rows.append({**row, "text": text} if holds_token(text) else row)
        return replace(recording, rows=rows)

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        return list(map(self._without_private_tokens, super().judge(measured, inputs)))

    def _without_private_tokens(self, finding: Finding) -> Finding:
        """Blank the tokens of an output that may repeat a logged prompt or spells an API token."""
        if "texts" not in finding.data:
            return finding
        texts = []
        for request in finding.data["texts"]:
            steps = request["steps"]
            outputs = ("".join(step[side] for step in steps) for side in (_EXPECTED, _ACTUAL))
            if self.request_log or any(map(holds_token, outputs)):
                steps = list(map(_blanked, steps))
            texts.append({**request, "steps": steps})
        return replace(finding, data={**finding.data, "texts": texts})

    def for_blocks(self, size: int) -> Workload:
        return _Crossing(size)

    def refit(self, size: int) -> str:
        return f"Set max_new_tokens to more than {size}, and record again"

    def labels(self, stage: Stage, index: int) -> tuple[str, str]:
        return name_of(index, self.requests[index]), ""


def _blanked(step: Sequence[Any]) -> list[Any]:
    """Return the step with marks that show only whether its two tokens agree."""
    blanked = list(step)
    blanked[_EXPECTED] = "."
    blanked[_ACTUAL] = "." if step[_EXPECTED] == step[_ACTUAL] else "x"
    return blanked


def from_config(
    base: Path, *, prompts: str | None = None, max_new_tokens: int = STEPS, samples: Samples = None
) -> Drift:
    path = chosen(base, prompts, samples, "short.jsonl")
    if prompts is None:
        return Drift.short(max_new_tokens=max_new_tokens)
    return Drift.from_file(path, samples, max_new_tokens=max_new_tokens)
