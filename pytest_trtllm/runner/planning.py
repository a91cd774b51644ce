"""What the selected tests will ask of each engine, worked out before any engine loads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import add
from pathlib import Path

from ..core.deployment import Deployment, RequiredLengths
from ..core.errors import TrtllmError
from ..core.frozen import digest
from ..core.pooling import wrong_kind
from ..core.spec import LLMSpec
from ..store.fingerprints import Fingerprints
from ..store.references import Key, Reference, References
from ..tasks import suites
from ..tasks.drift.prompts import Drift
from ..tasks.prompted import Prompted
from ..tasks.task import Context, Task

# The name of a reference's fact that has its `RequiredLengths`. It is part of the checksum.
LENGTHS_FACT = "demand"


@dataclass(frozen=True)
class BoundTask:
    """A task that has been fitted to one deployment, with the keys of its possible references.

    `original_key` names the reference from the original model's weights, and is None if the task
    needs no reference. `export_key` names the one from a quantised export's dequantised weights,
    or from the weights as the engine rounds them at load, and is None if there can be neither. An
    unquantised derived checkpoint is the original of its own reference.
    """

    task: Task
    original_key: Key | None
    export_key: Key | None = None

    @property
    def keys(self) -> list[Key]:
        """The keys of the references that this task can have, the original model's first."""
        return [key for key in (self.original_key, self.export_key) if key]


class Plan:
    """The selected tests of one pytest process, and the references that their tasks need.

    Knowing them beforehand lets an engine be sized for all its tests, and lets one load of the
    oracle record all of a model's references. `context_for` gives what a task needs to prepare
    itself for a deployment, and `recording` says whether this run records missing references.
    """

    def __init__(
        self,
        references: References,
        context_for: Callable[[Deployment], Context],
        *,
        recording: bool,
    ) -> None:
        self._references = references
        self._context_for = context_for
        self._recording = recording
        self._specs: dict[str, LLMSpec] = {}
        self._tasks_by_spec: dict[str, list[Task | None]] = {}
        self._bound_tasks: dict[tuple[Task, str, str], BoundTask] = {}

    @property
    def specs(self) -> list[LLMSpec]:
        """The distinct engine configurations of the selected tests."""
        return list(self._specs.values())

    def add(self, spec: LLMSpec, task: Task | None) -> None:
        """Add a selected test. `task` is None for a test whose work is only known as it runs."""
        self._tasks_by_spec.setdefault(spec.key, []).append(task)
        self._specs[spec.key] = spec

    def add_alias(self, written: LLMSpec, resolved: LLMSpec) -> None:
        """Make the tasks that were added under a spec as written known under its resolved form."""
        self._tasks_by_spec.setdefault(resolved.key, self._tasks_by_spec.get(written.key, []))

    def tasks(self, spec: LLMSpec) -> list[Task]:
        """Return the tasks of the selected tests of an engine, as far as they are known."""
        return list(filter(None, self._tasks_by_spec.get(spec.key, [])))

    def bound(self, deployment: Deployment, task: Task) -> BoundTask:
        """Return the task fitted to the deployment, preparing it only the first time."""
        cache_key = task, deployment.spec.key, digest(deployment.rounding)
        if cache_key not in self._bound_tasks:
            context = self._context_for(deployment)
            bound = _bind(context, task)
            self._bound_tasks[cache_key] = self._smaller_instead(context, task, bound) or bound
        return self._bound_tasks[cache_key]

    def _smaller_instead(self, context: Context, task: Task, bound: BoundTask) -> BoundTask | None:
        """Return the task bound without default images or long prompts, if only that is recorded.

        A run that records gets them all, and any other says what was not tested.
        """
        if not isinstance(bound.task, Drift) or not isinstance(task, Drift) or self._recording:
            return None
        smaller_tasks = list(task.with_fewer_additions(bound.task))
        if not smaller_tasks or self._is_recorded(bound):
            return None
        candidates = (_bind(context, smaller) for smaller in smaller_tasks)
        return next(filter(self._is_recorded, candidates), None)

    def _is_recorded(self, bound: BoundTask) -> bool:
        """Return whether any of a bound task's references is stored."""
        return any(readable_reference(self._references, key) for key in bound.keys)

    def key_in_force(self, bound: BoundTask) -> Key | None:
        """Return the key of the reference that the task is judged against, or None if it has none.

        An export's own reference is preferred, if it is recorded or about to be.
        """
        if bound.export_key and (self._recording or self._references.find(bound.export_key)):
            return bound.export_key
        return bound.original_key

    def tasks_with_references(
        self, deployment: Deployment, spec: LLMSpec
    ) -> Iterator[tuple[Task, Key]]:
        """Yield each selected task of `spec` that needs a reference, bound, with that one's key.

        A task that cannot be bound is left out, as it will fail in its own test.
        """
        for task in self.tasks(spec):
            with suppress(TrtllmError):
                bound = self.bound(deployment, task)
                if key := self.key_in_force(bound):
                    yield bound.task, key

    def lengths(self, deployment: Deployment) -> RequiredLengths | None:
        """Return the request lengths to size an engine for, from its tasks' stored references.

        None means that they are unknown, as when one of its tests chooses its work as it runs.
        """
        if None in self._tasks_by_spec.get(deployment.spec.key, [None]):
            return None
        known_lengths = []
        for _, key in self.tasks_with_references(deployment, deployment.spec):
            if lengths := required_lengths(readable_reference(self._references, key)):
                known_lengths.append(lengths)
        return reduce(add, known_lengths) if known_lengths else None


def _bind(context: Context, task: Task) -> BoundTask:
    """Prepare a copy of the task for the context's deployment, and compute its references' keys."""
    deployment, fingerprints = context.deployment, context.fingerprints
    if task.is_default and deployment.pooling:
        # The kind of a model on the hub was not known when its test was collected.
        [task] = suites.tasks(deployment.pooling.kind, {}, Path())
    if deployment.shape.takes_audio and isinstance(task, Prompted) and task.on_clips:
        task = task.on_clips()
    if task.model_kind != deployment.model_kind:
        raise wrong_kind(deployment.spec.name, deployment.model_kind, task.model_kind)
    bound = task.bind(context)
    spec = deployment.spec
    key = key_of(spec.name, Path(deployment.model_dir), bound, fingerprints, spec.oracle)
    if not key or not deployment.oracle_can_simulate or bound.against_original:
        return BoundTask(bound, key)
    # The oracle always uses the model's tokenizer, so the export's is no part of the key.
    export = fingerprints.model(Path(deployment.weights_dir)) | {"tokenizer": ""}
    weights: object = export
    if deployment.rounding:
        weights = [deployment.rounding, export] if spec.derived else deployment.rounding
    own_key = key.dequantised(digest([weights, deployment.cache]))
    if deployment.is_plain_derived:
        # Against the original's reference, the training would count as the engine's drift.
        return BoundTask(bound, own_key)
    return BoundTask(bound, key, own_key)


def key_of(
    name: str, folder: Path, task: Task, fingerprints: Fingerprints, oracle: str = "transformers"
) -> Key | None:
    """Return the key of a bound task's reference for the model in `folder`, called `name`.

    None means that the task needs no reference.
    """
    identity = task.identity()
    if identity is None:
        return None
    parts = {part: digest(value) for part, value in identity.items()}
    if oracle != "transformers":
        parts["oracle"] = oracle
    secret = digest(["secret", identity], 64)
    logged = task.request_log is not None
    return Key(name, task.name, fingerprints.model(folder) | parts, secret, logged)


def readable_reference(references: References, key: Key) -> Reference | None:
    """Return the stored reference for `key`, or None if it is missing or cannot be read."""
    with suppress(TrtllmError):
        return references.find(key)
    return None


def required_lengths(reference: Reference | None) -> RequiredLengths | None:
    """Return the lengths of the requests that a reference was recorded from, if it stores them."""
    stored = reference.facts.get(LENGTHS_FACT) if reference else None
    return RequiredLengths(**stored) if stored else None
