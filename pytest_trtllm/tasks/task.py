"""The base class of every task, and the records that pass between a task and the checker."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from os.path import commonprefix
from pathlib import Path
from typing import Any, TextIO, TypeVar

from ..core import validation as check
from ..core.credentials import mask_credentials
from ..core.deployment import Deployment, ModelShape
from ..core.generation import GenerationOutput, Prompt, Request, is_token_ids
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
# How many characters of a prompt a request's name quotes, and how many are searched for secrets.
_QUOTED_LENGTH = 40
_MASKED_LENGTH = 1000
_Self = TypeVar("_Self", bound="Task")


@dataclass(frozen=True)
class Context:
    """What a task may use to load its data and fit itself to a model. No engine is loaded yet.

    `load_oracle` is for a task that stores no reference. It gives the oracle of the weights that
    the engine runs, for the length of a block, and may unload the engine to make room.
    `search_seconds` is the longest that this oracle may search for the name of a fault.
    `oracle_obstacle` says why the oracle is not worth loading only to explain a verdict, if so.
    `load_engine` gives another engine, which loads on first use and may unload this one likewise.
    """

    deployment: Deployment
    datasets: Datasets
    fingerprints: Fingerprints
    cache: Path
    progress: TextIO
    load_oracle: Callable[[], AbstractContextManager[Oracle]] | None = None
    search_seconds: float = 0.0
    oracle_obstacle: Callable[[], str | None] | None = None
    load_engine: Callable[[LLMSpec], LLM] | None = None


@dataclass(frozen=True)
class Recording:
    """A reference's content as JSON values: one row a request, and `facts` about them all."""

    rows: Rows
    facts: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Measurements:
    """What an engine did, as plain values. Judging reads these, and never the engine.

    `output` is what `Task.measure` returned, or None if the task could not run. `info` has only
    the part of the engine's precision that the reference does not account for.
    `bits` is the width of the narrowest number format in use, if that is known.
    """

    info: EngineInfo
    shape: ModelShape
    bits: int | None
    output: Any = None

    @classmethod
    def of(cls, llm: LLM, inputs: JudgeInputs, output: Any) -> Measurements:
        """Return a task's output together with the facts about the engine that judging needs."""
        precision = uncovered_precision(inputs.reference, llm.info.precision)
        weights = Path(llm.deployment.weights_dir)
        bits = fewest_bits(precision, weights if weights.is_dir() else None)
        return cls(replace(llm.info, precision=precision), llm.deployment.shape, bits, output)


@dataclass(frozen=True)
class JudgeInputs:
    """What an engine is compared with. `alpha` is this check's allowed false-alarm probability.

    While `accepting`, the task should measure in full for a new baseline. The same measurements are
    then judged with no baseline, and against the one that is `replaced` if there is one.
    """

    reference: Reference
    baseline: Reference | None
    alpha: float
    accepting: bool = False
    replaced: Reference | None = None


@dataclass(frozen=True)
class BaselineCandidate(Recording):
    """A run in the form in which it would be stored as a baseline, with any objections to that."""

    objections: Sequence[Finding] = ()


class Task(ABC):
    """One kind of check: what to ask a model, and how to judge the answers.

    The checker calls, in this order: `prepare` (through `bind`), `identity`, `record` if the
    reference is missing, `obstacle`, `measure`, `judge`, and `candidate` when accepting.

    `name` appears in references' file names and in results, and `gate` names the set of rules in
    a verdict. `notices` tell the user of settings that they wrote and this task does not use.
    """

    name: str
    gate: str
    notices: Sequence[str] = ()
    # The kind of model that it tests: "embedding", "rerank", or None for one that generates text.
    model_kind: str | None = None
    # Whether nobody chose it, so that a model of another kind gets its own default task instead.
    is_default = False
    # Whether its reference stores the signatures of the probes, by which a fault can be named.
    probed = False
    # The indices of requests that the probes leave out, as they are judged by size alone.
    unprobed: Sequence[int] = ()
    # Whether its long prompts are there for faults that only a long context shows.
    of_length = False
    # If False, no engine loads, and `measure` gets a handle to the checkpoint's files.
    needs_engine = True
    # Whether `measure` loads the oracle, which may unload the engine. Such a task runs last.
    loads_oracle = False
    # Whether it measures what quantisation costs, and so must not use an export's own reference.
    against_original = False
    # The other engine, if the task compares two. `Context.load_engine` gives a handle to it.
    counterpart: LLMSpec | None = None
    # The log that its prompts come from. No file that we write may then contain their text.
    request_log: Path | None = None
    # The stream for progress bars, which `bind` sets.
    progress: TextIO | None = None

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """Return the engine configuration that this task needs, by default the user's `spec`.

        It is called while pytest collects the tests.
        """
        return spec

    def bind(self: _Self, context: Context) -> _Self:
        """Return a copy of the task that is prepared for one model, as rows may share a task."""
        bound = copy.copy(self)
        bound.progress = context.progress
        bound.prepare(context)
        return bound

    def prepare(self, context: Context) -> None:  # noqa: B027
        """Load the task's data, and fit its requests to the model. By default this does nothing."""

    def identity(self) -> Mapping[str, Any] | None:
        """Return the inputs that the reference depends on, by name, or None if the task needs none.

        A change in any of them makes a stored reference stale.
        """
        return None

    def first_requests(self, oracle: Oracle) -> Sequence[Request]:
        """Return the requests of the first `oracle.generate` call that `record` will make.

        The recorder decodes those of all a model's tasks in one batch, and the oracle remembers
        the outputs. This only saves time, so a task may return none. It must not generate.
        """
        return ()

    def record(self, oracle: Oracle) -> Recording:
        """Run the task on the oracle, and return the content of its reference.

        Only a task with an identity has to implement this.
        """
        raise NotImplementedError

    def record_floors(self, oracle: Oracle, reference: Reference) -> Recording:
        """Return a recording with the noise floors of the oracle's dtypes, to add to `reference`.

        Only the floors that the reference lacks are taken from it. By default all is recorded
        again.
        """
        return self.record(oracle)

    def planned(self, reference: Reference) -> Sequence[Request]:
        """Return the request behind each row of the reference, if its rows are greedy decodes.

        Any other task returns no requests.
        """
        return ()

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        """Return why this engine cannot run the task at all, or None if it can.

        With a reason, nothing is measured and the check is inconclusive.
        """
        return None

    @abstractmethod
    def measure(self, llm: LLM, inputs: JudgeInputs) -> Any:
        """Send the task's requests to the engine, and return what `judge` needs as one value.

        It makes any retries that a verdict needs, as `judge` may not call the engine. `judge` reads
        the value as `measured.output`.
        """

    @abstractmethod
    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        """Return what the task's rules find in the measurements. It must not call the engine."""

    def candidate(self, measured: Measurements, inputs: JudgeInputs) -> BaselineCandidate | None:
        """Return the measurements as a baseline to store, or None if this task has no baselines."""
        return None


def at_least(least: int) -> Any:
    """Return a validator for a whole number of at least `least`: `Annotated[int, at_least(2)]`."""
    return partial(check.whole, least=least)


def request_name(index: int, prompt: Prompt) -> str:
    """Return a name for a request in messages: its index and the start of its prompt, masked."""
    if is_token_ids(prompt):
        return f"request {index} ({len(prompt)} token ids)"
    last_message: Any = prompt[-1]
    text = prompt if isinstance(prompt, str) else str(last_message["content"])
    # Half a credential is no longer recognised, so mask well beyond the cut first.
    text = mask_credentials(text[:_MASKED_LENGTH])
    if len(text) > _QUOTED_LENGTH:
        text = f"{text[:_QUOTED_LENGTH]}..."
    return f"request {index} ({text!r})"


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the length of the longest prefix that two token sequences share."""
    return len(commonprefix([list(first), list(second)]))  # noqa: RUF071 - these are not paths


def ends_early(request: Request, output: GenerationOutput, end_ids: Sequence[int]) -> bool:
    """Return whether an output stops before the request's limit, and not at an end token."""
    tokens = output.token_ids
    has_ended = bool(tokens) and tokens[-1] in end_ids
    return len(tokens) < request.sampling.max_new_tokens and not has_ended
