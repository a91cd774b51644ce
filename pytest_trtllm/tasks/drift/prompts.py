"""The `drift` suite: drift on a list of prompts, the user's own or the bundled short ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core.credentials import contains_token
from ...core.generation import Prompt, Request
from ...core.llm import EngineInfo, Oracle
from ...core.sampling import SamplingConfig
from ...formats.prompts import PromptRow, read_prompts
from ..filler import Item
from ..prompted import Prompted, Samples, name_of, prompt_rows, prompts_path
from ..task import DATA, Recording
from . import oracle_paths
from .plan import BlockPlan, Stage
from .task import DriftTask
from .workload import Workload

# A little more than a cache block, so that an unbroken decode always crosses one.
STEPS = 36


class Drift(Prompted, DriftTask):
    """Compares the engine's next-token probabilities on `prompts` with the oracle's.

    Each prompt is decoded greedily for `max_new_tokens`, past any end token. `name` names the
    reference.
    """

    needs_crossings = True
    probed = True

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
        """Return the task on the bundled prompts: short ones, in several languages and code."""
        return cls(read_prompts(DATA / "short.jsonl"), max_new_tokens=max_new_tokens, name="short")

    def identity(self) -> Mapping[str, Any]:
        """Return what the reference depends on: prompts, sampling settings and any adapters."""
        adapters = {"adapters": self.contents} if self.contents else {}
        return oracle_paths.identity_of(self.requests) | adapters

    def first_requests(self, oracle: Oracle) -> Sequence[Request]:
        """Return the prompts' requests as `record` first sends them to the oracle."""
        return oracle_paths.with_top_k(
            oracle_paths.with_supported_ignore_eos(oracle.info, self.requests)
        )

    def record(self, oracle: Oracle) -> Recording:
        """Record the oracle's greedy path for each prompt, with its noise floors."""
        requests = self.first_requests(oracle)
        recording = oracle_paths.record(oracle, requests)
        paths = oracle_paths.paths_of(recording.rows, requests)
        rows = []
        for row, path in zip(recording.rows, paths, strict=True):
            # By its text the store knows that a row's ids spell an API token, and seals it.
            text = oracle.decode(path.tokens)
            rows.append({**row, "text": text} if contains_token(text) else row)
        return replace(recording, rows=rows)

    def labels(self, stage: Stage, index: int) -> tuple[str, str]:
        """Return a request's name, made of its index and its prompt or origin, and no group."""
        return name_of(index, self.requests[index]), ""

    def block_plan(self) -> BlockPlan:
        """Return a plan that adds decodes across a larger KV cache block, if too few cross one."""
        return BlockPlan(
            block_size=EngineInfo.tokens_per_block,
            workload_for=_BlockCrossings,
            advice_for=lambda size: f"Set max_new_tokens to more than {size}, and record again",
            coverage_rule="few-crossings",
            always_refit=False,
        )


class _BlockCrossings(Workload):
    """Eight short decodes, each of which begins a few tokens before the first cache block ends."""

    needs_crossings = True

    def __init__(self, block_size: int) -> None:
        self.items = [
            Item(f"crossing {number}", length=block_size - 2 - number % 6, steps=16)
            for number in range(8)
        ]


def from_config(
    base: Path, *, prompts: str | None = None, max_new_tokens: int = STEPS, samples: Samples = None
) -> Drift:
    """Return the `drift` suite's task, on the file `prompts` or else on the bundled prompts.

    The file is relative to the folder `base`, and `samples` says how many of its prompts to use.
    """
    path = prompts_path(base, prompts, samples, "short.jsonl")
    if prompts is None:
        return Drift.short(max_new_tokens=max_new_tokens)
    return Drift.from_file(path, samples, max_new_tokens=max_new_tokens)
