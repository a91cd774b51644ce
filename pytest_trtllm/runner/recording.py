"""Computing the content of a reference on a loaded oracle: its rows, floors and signatures."""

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
from ..tasks.drift import finer_floors, floors, signatures
from ..tasks.precision import covered_by_own_oracle, uncovered_precision
from ..tasks.task import Task
from . import reference_agreement
from .planning import LENGTHS_FACT


@dataclass(frozen=True)
class NeededReference:
    """A reference that a test needs: that of a bound task, with the noise floors of `dtypes`."""

    deployment: Deployment
    task: Task
    key: Key
    dtypes: Collection[str]

    @classmethod
    def of(cls, deployment: Deployment, task: Task, key: Key) -> NeededReference:
        """Return what a task needs for the precision that is declared, before any engine loads."""
        empty_reference = Reference((), _covered_formats(deployment, key), {})
        precision = uncovered_precision(empty_reference, deployment.declared_precision)
        return cls(deployment, task, key, [precision.lowest])

    def is_met(self, reference: Reference | None) -> bool:
        """Return whether a reference exists and has the needed noise floors and signatures."""
        if not reference or floors.missing_dtypes(reference, self.dtypes):
            return False
        if finer_floors.are_missing(self.task, reference):
            return False
        return not signatures.are_missing(self.task, reference, self.deployment.shape)


def _covered_formats(deployment: Deployment, key: Key) -> dict[str, Any]:
    """Return the facts that name the quantisation which the reference of `key` accounts for.

    Only an export's own reference has any.
    """
    return covered_by_own_oracle(deployment) if key.is_dequantised else {}


def prefetch_first_requests(oracle: WorkerOracle, needs: Sequence[NeededReference]) -> None:
    """Decode the first requests of several tasks in one batch, to make recording them quicker.

    The oracle remembers the outputs, and returns them when each task asks. Errors are ignored, as
    each comes up again when the task that caused it is recorded.
    """
    # An engine that stands in for the oracle remembers nothing.
    if len(needs) < 2 or needs[0].deployment.spec.oracle == "engine":
        return
    requests: list[Request] = []
    for need in needs:
        with suppress(TrtllmError):
            requests += filter(_can_share_batch, need.task.first_requests(oracle))
    if requests:
        with suppress(ConfigError, Unsupported):
            oracle.generate(requests)


def _can_share_batch(request: Request) -> bool:
    """Return whether a request is a single-beam decode with logprobs and no LoRA adapter.

    An adapter would keep the other requests from sharing a layer that is streamed to the device.
    """
    is_single_beam = request.sampling.beam_width == 1
    return bool(request.output.logprobs) and is_single_beam and not request.adapter


def completed_reference(
    oracle: WorkerOracle,
    need: NeededReference,
    stored: Reference | None,
    provenance: dict[str, Any],
) -> Reference:
    """Return the stored reference with the noise floors and signatures that it lacks.

    If `stored` is None, a whole new reference is recorded, with the given `provenance`.
    """
    if stored:
        dtypes: Collection[str] = floors.missing_dtypes(stored, need.dtypes)
        _require_agreement(oracle, need, stored)
        oracle.begin(dtypes)
        reference = floors.with_added_floors(oracle, need.task, stored) if dtypes else stored
    else:
        dtypes = need.dtypes
        oracle.begin(dtypes)
        reference = _new_reference(oracle, need, provenance)
    if oracle.gave_floors:
        tried_dtypes = [*reference.provenance.get("floors", ()), *dtypes]
        reference = replace(reference, provenance={**reference.provenance, "floors": tried_dtypes})
    shape = need.deployment.shape
    if signatures.are_missing(need.task, reference, shape):
        reference = signatures.record(oracle, need.task, reference, shape)
    if finer_floors.are_missing(need.task, reference):
        reference = finer_floors.record(oracle, need.task, reference, need.deployment)
    return reference


def _require_agreement(oracle: WorkerOracle, need: NeededReference, stored: Reference) -> None:
    """Raise StaleReference if this oracle does not reproduce the reference that it is to add to.

    A noise floor is the distance of the oracle's runs from the stored logprobs. It would take the
    gap between two releases for rounding, and pass a broken engine and a healthy one alike.
    """
    recorded = reference_agreement.recorded_version(stored)
    installed = oracle.info.versions.get("transformers")
    if recorded in (None, installed) or not reference_agreement.can_be_tested(need.task, stored):
        return
    drift = reference_agreement.drift_from(oracle, need.task, stored)
    if drift > reference_agreement.TOLERANCE:
        raise StaleReference(
            f"nothing was added to the reference {need.key.stem}.json, as transformers {installed} "
            f"is {drift:.2%} from it in float32, and it is from {recorded}. One of these releases "
            f"computes this model wrongly. Run the oracle on {recorded} with "
            "--trtllm-oracle-launcher, or remove the reference and record it again"
        )


def _new_reference(
    oracle: WorkerOracle, need: NeededReference, provenance: dict[str, Any]
) -> Reference:
    """Have the task record on the oracle, and return that as a reference without signatures."""
    recording = need.task.record(oracle)
    facts = dict(recording.facts)
    if oracle.lengths:
        facts[LENGTHS_FACT] = RequiredLengths.of(oracle.lengths)
    facts |= _covered_formats(need.deployment, need.key)
    spec = need.deployment.spec
    source = "a trusted engine" if spec.oracle == "engine" else "transformers"
    provenance = provenance | {"oracle": source, "revision": spec.revision}
    reference = Reference(thaw(recording.rows), thaw(facts), provenance)
    if spec.oracle == "engine":
        return reference
    # Every oracle worker checks itself as it starts. A reference without this mark is trusted less.
    witness = reference_agreement.witness(oracle, need.task, reference)
    return replace(reference, provenance=provenance | {"self-checked": True, **witness})
