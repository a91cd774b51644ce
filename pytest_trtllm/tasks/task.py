"""What every task is to the checker."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from ..core.deployment import Deployment
from ..core.generation import Prompt, is_token_ids
from ..core.llm import LLM, Oracle
from ..core.precision import Precision
from ..core.spec import LLMSpec
from ..core.verdict import INCONCLUSIVE, Verdict
from ..store.datasets import Datasets
from ..store.fingerprints import Fingerprints
from ..store.references import Reference

DATA = Path(__file__).parent / "data"
Rows = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Context:
    """What a task may look at to settle its inputs. No engine is loaded yet."""

    deployment: Deployment
    datasets: Datasets
    fingerprints: Fingerprints
    cache: Path
    progress: TextIO


@dataclass(frozen=True)
class Recording:
    """Plain JSON values: one row a request, and `facts` that hold for all."""

    rows: Rows
    facts: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class JudgeInputs:
    """What the engine is held against. `alpha` is this check's share of the false alarms.

    While `accepting` there is no baseline, and the task should measure in full for the new one.
    """

    reference: Reference
    baseline: Reference | None
    alpha: float
    accepting: bool = False


@dataclass(frozen=True)
class Judgement:
    """`baseline` is this run, if it could be accepted; `excess` is why that needs a reason."""

    verdict: Verdict
    baseline: Recording | None = None
    excess: str | None = None


class Task(ABC):
    name: str

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """The spec that this task needs, where the user's own will not do. Asked at collection."""
        return spec

    def bind(self, context: Context) -> Task:
        """The task with its data loaded and fitted to the model. It may be shared, so copy."""
        return self

    @abstractmethod
    def identity(self) -> Mapping[str, Any] | None:
        """The inputs that make a reference stale, by name. None if it needs no reference."""

    @abstractmethod
    def record(self, oracle: Oracle) -> Recording: ...

    @abstractmethod
    def run_and_judge(self, llm: LLM, inputs: JudgeInputs) -> Judgement: ...


def request_name(index: int, prompt: Prompt) -> str:
    if is_token_ids(prompt):
        return f"request {index} ({len(prompt)} token ids)"
    last: Any = prompt[-1]
    text = prompt if isinstance(prompt, str) else str(last["content"])
    return f"request {index} ({text[:40] + '...' * (len(text) > 40)!r})"


def needs_baseline(gate: str, precision: Precision) -> Verdict:
    return Verdict(
        INCONCLUSIVE,
        gate,
        f"no floor is recorded for {precision}, so it needs a baseline; "
        "run a version that you trust once with --trtllm-accept",
    )
