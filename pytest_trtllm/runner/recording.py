"""Recording what references lack, for all of a model's tasks with one load of the oracle."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ..core.deployment import Deployment, RequiredLengths
from ..core.errors import ConfigError, StaleReference, TrtllmError, Unsupported
from ..core.frozen import thaw
from ..core.generation import Request
from ..pool.handles import WorkerOracle
from ..store.references import Key, Reference
from ..tasks.drift import floors, signatures
from ..tasks.precision import covered_by_own_oracle, uncovered_precision
from ..tasks.task import Task
from . import reference_agreement as agreement


@dataclass(frozen=True)
class Need:
    """A bound task's reference, with the floors of `dtypes`."""

    deployment: Deployment
    task: Task
    key: Key
    dtypes: Collection[str]

    @classmethod
    def of(cls, deployment: Deployment, task: Task, key: Key) -> Need:
        """By the spec alone."""
        reference = Reference((), _covered(deployment, key), {})
        return cls(
            deployment,
            task,
            key,
            [uncovered_precision(reference, deployment.declared_precision).lowest],
        )

    def is_met(self, found: Reference | None) -> bool:
        if not found or floors.lacking(found, self.dtypes):
            return False
        return not signatures.lacking(self.task, found, self.deployment.shape)


def _covered(deployment: Deployment, key: Key) -> dict[str, Any]:
    return covered_by_own_oracle(deployment) if key.is_dequantised else {}


class _Asked(Exception):
    """Ends a task's recording at its first requests."""


class _Listener:
    def __init__(self, oracle: WorkerOracle) -> None:
        self._oracle = oracle

    def __getattr__(self, name: str) -> Any:
        return getattr(self._oracle, name)

    def generate(self, requests: Sequence[Request], dtype: str = "float32") -> Any:
        raise _Asked(*requests)


def find_paths(oracle: WorkerOracle, needs: Sequence[Need]) -> None:
    """The tasks' first requests decode together. The oracle remembers them for each task."""
    asked: list[Request] = []
    listener: Any = _Listener(oracle)
    # An error is left for the task whose own it is.
    for need in needs if needs[1:] and needs[0].deployment.spec.oracle != "engine" else ():
        try:
            with suppress(TrtllmError):
                need.task.record(listener)
        except _Asked as first:
            asked += [request for request in first.args if _is_path(request)]
    with suppress(ConfigError, Unsupported):
        if asked:
            oracle.generate(asked)


def _is_path(request: Request) -> bool:
    """An adapter would keep the others from sharing a streamed layer."""
    return (
        bool(request.output.logprobs) and request.sampling.beam_width == 1 and not request.adapter
    )


def completed(
    oracle: WorkerOracle, need: Need, old: Reference | None, made: dict[str, Any]
) -> Reference:
    """With whatever it lacks: everything, a floor, or its signatures."""
    task, shape = need.task, need.deployment.shape
    wanted = floors.lacking(old, need.dtypes) if old else need.dtypes
    if old:
        _require_agreement(oracle, need, old)
    oracle.begin(wanted)
    found = old or _first(oracle, need, made)
    if old and wanted:
        found = floors.added(oracle, task, old)
    if oracle.gave_floors:
        tried = [*found.provenance.get("floors", ()), *wanted]
        found = replace(found, provenance={**found.provenance, "floors": tried})
    return (
        signatures.record(oracle, task, found, shape)
        if signatures.lacking(task, found, shape)
        else found
    )


def _require_agreement(oracle: WorkerOracle, need: Need, old: Reference) -> None:
    """Refuse to add to a reference that this oracle does not reproduce.

    A floor is the distance of the oracle's runs from the stored logprobs. It would take the gap
    between two releases for rounding, and pass a broken engine and a healthy one alike.
    """
    recorded, installed = agreement.recorded_version(old), oracle.info.versions.get("transformers")
    if recorded in (None, installed) or not agreement.can_be_tested(need.task, old):
        return
    drift = agreement.drift_from(oracle, need.task, old)
    if drift > agreement.TOLERANCE:
        raise StaleReference(
            f"nothing was added to the reference {need.key.stem}.json, as transformers {installed} "
            f"is {drift:.2%} from it in float32, and it is from {recorded}. One of these releases "
            f"computes this model wrongly. Run the oracle on {recorded} with "
            "--trtllm-oracle-launcher, or remove the reference and record it again"
        )


def _first(oracle: WorkerOracle, need: Need, provenance: dict[str, Any]) -> Reference:
    recording = need.task.record(oracle)
    lengths = {"demand": RequiredLengths.of(oracle.lengths)} if oracle.lengths else {}
    spec, trusted = need.deployment.spec, need.deployment.spec.oracle == "engine"
    source = "a trusted engine" if trusted else "transformers"
    made = provenance | {"oracle": source, "revision": spec.revision}
    covered = _covered(need.deployment, need.key)
    facts = thaw({**recording.facts, **lengths, **covered})
    reference = Reference(thaw(recording.rows), facts, made)
    if trusted:
        return reference
    # No oracle's worker starts without checking itself. Earlier references lack this mark.
    checked = {"self-checked": True, **agreement.witness(oracle, need.task, reference)}
    return replace(reference, provenance=made | checked)
