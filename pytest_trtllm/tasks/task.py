"""What every task is to the checker."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, TextIO, TypeVar

from ..core import validation as check
from ..core.credentials import mask_credentials
from ..core.deployment import Deployment, ModelShape
from ..core.generation import Prompt, Request, is_token_ids
from ..core.llm import LLM, EngineInfo, Oracle
from ..core.spec import LLMSpec
from ..core.verdict import Finding
from ..formats.quant_config import fewest_bits
from ..store.datasets import Datasets
from ..store.fingerprints import Fingerprints
from ..store.references import Reference
from .precision import uncovered_precision

DATA = Path(__file__).parent / "data"
Rows = Sequence[Mapping[str, Any]]
_Self = TypeVar("_Self", bound="Task")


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
class Measurements:
    """What an engine did, as plain values. Judging reads these, and never the engine.

    `runs` has what the task measured: at first under "", then under each finding's `repeat`.
    `bits` is the width of the narrowest number format in use, if that is known.
    """

    info: EngineInfo
    shape: ModelShape
    bits: int | None
    runs: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, llm: LLM, inputs: JudgeInputs, output: Any) -> Measurements:
        """Return a task's output together with the facts about the engine that judging needs."""
        precision = uncovered_precision(inputs.reference, llm.info.precision)
        weights = Path(llm.deployment.weights_dir)
        bits = fewest_bits(precision, weights if weights.is_dir() else None)
        return cls(replace(llm.info, precision=precision), llm.deployment.shape, bits, {"": output})

    @property
    def output(self) -> Any:
        """What `Task.measure` returned."""
        return self.runs[""]

    @property
    def first(self) -> Any:
        return self.runs[""]


@dataclass(frozen=True)
class JudgeInputs:
    """What the engine is held against. `alpha` is this check's share of the false alarms.

    While `accepting`, the task should measure in full for a new baseline. The same measurements
    are judged without one, and against the one that is `replaced`.
    """

    reference: Reference
    baseline: Reference | None
    alpha: float
    accepting: bool = False
    replaced: Reference | None = None


@dataclass(frozen=True)
class BaselineCandidate(Recording):
    """A run as it would be stored, with what speaks against that."""

    objections: Sequence[Finding] = ()


class Task(ABC):
    """`notices` name what the user wrote and this task does not use."""

    name: str
    gate: str
    notices: Sequence[str] = ()
    # Whether its reference gets the signatures of the probes.
    probed = False
    # Whether its long prompts are there for faults that only length shows.
    of_length = False
    # Without one, `measure` gets the checkpoint's files.
    needs_engine = True
    # Whether it asks what quantisation costs, which an export's own oracle would leave out.
    against_original = False
    # The log that its prompts come from. No file that we write may then hold their text.
    request_log: Path | None = None
    progress: TextIO | None = None

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """The spec that this task needs, where the user's own will not do. Asked at collection."""
        return spec

    def bind(self: _Self, context: Context) -> _Self:
        """A prepared copy, as a task may be shared."""
        bound = copy.copy(self)
        bound.progress = context.progress
        bound.prepare(context)
        return bound

    def prepare(self, context: Context) -> None:  # noqa: B027
        """Loads its data, and fits it to the model."""

    def identity(self) -> Mapping[str, Any] | None:
        """The inputs that make a reference stale, by name. None if it needs no reference."""
        return None

    def first_requests(self, oracle: Oracle) -> Sequence[Request]:
        """Return the requests of the first `oracle.generate` call that `record` will make.

        The recorder decodes those of all a model's tasks in one batch, and the oracle remembers
        the outputs. This only saves time, so a task may return none. It must not generate.
        """
        return ()

    def record(self, oracle: Oracle) -> Recording:
        """For a task with an identity."""
        raise NotImplementedError

    def record_floors(self, oracle: Oracle, reference: Reference) -> Recording:
        """For the oracle's dtypes. Only what the reference lacks is taken from it."""
        return self.record(oracle)

    def planned(self, reference: Reference) -> Sequence[Request]:
        """One request for each row of the reference, where those are the oracle's paths."""
        return ()

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        """Why there is no use in running this on the engine at all."""
        return None

    @abstractmethod
    def measure(self, llm: LLM, inputs: JudgeInputs, repeat: str) -> Any:
        """The only step that calls the engine. `repeat` is "", and later what a finding asks."""

    @abstractmethod
    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]: ...

    def candidate(self, measured: Measurements, inputs: JudgeInputs) -> BaselineCandidate | None:
        """None if this task has no baselines."""
        return None


def at_least(least: int) -> Any:
    """For a setting of a task that is `Checked`, as in `Annotated[int, at_least(2)]`."""
    return partial(check.whole, least=least)


def request_name(index: int, prompt: Prompt) -> str:
    if is_token_ids(prompt):
        return f"request {index} ({len(prompt)} token ids)"
    last: Any = prompt[-1]
    text = prompt if isinstance(prompt, str) else str(last["content"])
    # Half a credential is no longer recognised, so mask well beyond the cut first.
    text = mask_credentials(text[:1000])
    return f"request {index} ({text[:40] + '...' * (len(text) > 40)!r})"


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))))
