"""The drift task, and the `short` workload."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.generation import Prompt, Request
from ..core.llm import LLM, Oracle
from ..core.sampling import SamplingConfig
from ..core.verdict import INCONCLUSIVE, Verdict
from ..formats.prompts import PromptRow, read_prompts
from . import anchoring, prompted, traces
from .anchoring import Walk
from .comparison import Comparison
from .task import DATA, JudgeInputs, Judgement, Recording, Task, request_name
from .traces import OraclePath

# A little more than a cache block, so that an unbroken run always crosses one.
STEPS = 36
ROUNDS = 4
# A baseline must cover the steps that later runs will reach.
ACCEPT_ROUNDS = 4 * ROUNDS
# Late rounds buy few steps for many tokens, so a check stops at the larger of these.
TOKENS = 1000
_SPARE = 1.15


class Drift(Task):
    """Holds the engine's next-token probabilities on `prompts` against the oracle's."""

    needs_crossings = True

    def __init__(
        self,
        prompts: Sequence[Prompt | PromptRow],
        *,
        max_new_tokens: int = STEPS,
        name: str = "drift",
    ) -> None:
        check.text("name", name)
        self.name = name
        rows = prompted.prompt_rows(prompts)
        self.notices = prompted.notices(rows, "expected", "keywords")
        self.requests = [
            Request(
                row.prompt,
                SamplingConfig(
                    max_new_tokens=row.max_new_tokens or max_new_tokens, ignore_eos=True
                ),
                **row.template,
            )
            for row in rows
        ]

    @staticmethod
    def from_file(path: prompted.PathLike, *, max_new_tokens: int = STEPS) -> Drift:
        rows, name = prompted.from_file(path, "drift")
        return Drift(rows, max_new_tokens=max_new_tokens, name=name)

    @staticmethod
    def short(*, max_new_tokens: int = STEPS) -> Drift:
        """The bundled prompts: short ones, in several languages and code."""
        return Drift(
            read_prompts(DATA / "short.jsonl"), max_new_tokens=max_new_tokens, name="short"
        )

    def identity(self) -> Mapping[str, Any]:
        return traces.identity_of(self.requests)

    def record(self, oracle: Oracle) -> Recording:
        requests = self.requests
        if "ignore_eos" not in oracle.info.features:
            requests = [
                replace(r, sampling=replace(r.sampling, ignore_eos=False)) for r in requests
            ]
        return traces.record(oracle, requests)

    def walk(self, llm: LLM, paths: Sequence[OraclePath], rounds: int) -> list[Walk]:
        """One walk a request. A workload overrides this to submit them in its own way."""
        steps = sum(len(path.tokens) for path in paths)
        budget = None if rounds == ACCEPT_ROUNDS else max(TOKENS, round(_SPARE * steps))
        return anchoring.follow(llm, self.requests, paths, rounds, budget)

    def request_name(self, index: int) -> str:
        return request_name(index, self.requests[index].prompt)

    def groups(self) -> Sequence[str]:
        """What each request shares with some others, if a fault may be of that alone."""
        return ()

    def run_and_judge(self, llm: LLM, inputs: JudgeInputs) -> Judgement:
        if "token_ids" not in llm.info.features:
            reason = "the engine does not tell which tokens it chose; use the similarity suite"
            return Judgement(Verdict(INCONCLUSIVE, "drift", reason, details=llm.info.notes))
        rows = zip(inputs.reference.rows, self.requests, strict=True)
        paths = [OraclePath.from_row(*pair) for pair in rows]
        rounds = ACCEPT_ROUNDS if inputs.accepting else ROUNDS
        names = [self.request_name(index) for index in range(len(paths))]
        comparison = Comparison(llm, inputs, paths, names, self.needs_crossings, self.groups())
        return comparison.judge(lambda: self.walk(llm, paths, rounds))


def from_config(base: Path, *, prompts: str | None = None, max_new_tokens: int = STEPS) -> Drift:
    if prompts is None:
        return Drift.short(max_new_tokens=max_new_tokens)
    path = prompted.anchored(base, "prompts", prompts)
    return Drift.from_file(path, max_new_tokens=max_new_tokens)
