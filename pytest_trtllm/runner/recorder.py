"""Loading the oracle to record references, once for all the selected tests of a model."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..core.deployment import Deployment
from ..core.errors import TrtllmError
from ..core.spec import LLMSpec
from ..pool.handles import WorkerOracle
from ..store.references import Key, Reference
from ..tasks.drift import original_weights
from .model_changes import ModelChange, model_change
from .planning import readable_reference
from .recording import NeededReference, completed_reference, prefetch_first_requests
from .session import Session


@dataclass(frozen=True)
class Recorder:
    """Records and saves the references that a session's tests lack."""

    session: Session

    def record(self, need: NeededReference) -> None:
        """Record a reference, and also those that the model's other selected tests lack.

        So the oracle loads only once. An error in another test's recording is ignored here, as it
        will come up again in that test.
        """
        session, model = self.session, need.key.model
        if not self._stored(need):
            self._permit_new_reference(need)
        first, *others = self._needs_of_same_oracle(need)
        # Never wait for another run's lock while keeping GPUs that it may be waiting for.
        session.pool.release_gpus()
        with session.references.guard(model, f"recording {model}"):
            if need.is_met(self._stored(need)):
                return
            unmet = [other for other in others if not other.is_met(self._stored(other))]
            stems = sorted(member.key.stem for member in (first, *others))
            with session.oracle(need.deployment, need.key) as oracle:
                journal = session.journal([stems, oracle.info.device, oracle.info.versions])
                with oracle.resuming(journal, session.progress, model):
                    self._record_all(oracle, [first, *unmet])

    def _record_all(self, oracle: WorkerOracle, needs: list[NeededReference]) -> None:
        """Record each of `needs` on a loaded oracle, and raise only for an error in the first."""
        prefetch_first_requests(oracle, [need for need in needs if not self._stored(need)])
        self._record_one(oracle, needs[0], f"1 of {len(needs)}")
        for number, need in enumerate(needs[1:], 2):
            with suppress(TrtllmError):
                self._record_one(oracle, need, f"{number} of {len(needs)}")

    def _record_one(self, oracle: WorkerOracle, need: NeededReference, position: str) -> None:
        """Record or complete one reference and save it. `position` is "2 of 5" for the progress."""
        session, key, spec = self.session, need.key, need.deployment.spec
        stored = session.references.find(key)
        notices = [] if stored else self._permit_new_reference(need)
        print(f"\nrecording {key.model} {key.check}", file=session.progress, flush=True)
        if spec.oracle == "engine":
            source = {"run": session.run, "spec": spec.key}
            provenance = session.provenance(oracle.info, spec) | source
        else:
            provenance = session.provenance(oracle.info)
        journal = session.journal([key.stem, oracle.info.device, oracle.info.versions])
        with oracle.resuming(journal, session.progress, f"{key.check} ({position})"):
            session.references.save(key, completed_reference(oracle, need, stored, provenance))
        session.recorded[key.stem] = notices

    def record_original(self, need: NeededReference) -> None:
        """Add the original model's logprobs to those of an export's own references that lack them.

        The export's oracle has ended by now, so the two models are never in memory together.
        """
        session, model = self.session, need.key.model
        session.pool.release_gpus()
        with session.references.guard(model, f"recording {model}"):
            if not self._lacks_original(need):
                return
            with session.oracle(need.deployment) as oracle:
                for unmet in filter(self._lacks_original, self._needs_of_same_oracle(need)):
                    reference = session.references.find(unmet.key)
                    assert reference
                    title = (
                        f"the original {unmet.key.model} too, to tell which weights the engine has"
                    )
                    print(f"\nrecording {title}", file=session.progress, flush=True)
                    complete = original_weights.record(oracle, unmet.task, reference)
                    session.references.save(unmet.key, complete)
                    session.recorded.setdefault(unmet.key.stem, [])

    def _lacks_original(self, need: NeededReference) -> bool:
        """Return whether an export's reference is stored without the original model's logprobs."""
        reference = self._stored(need)
        if reference is None:
            return False
        return original_weights.are_missing(need.task, reference, need.deployment)

    def _stored(self, need: NeededReference) -> Reference | None:
        """Return what is stored of a needed reference, or None if it is missing or unreadable."""
        return readable_reference(self.session.references, need.key)

    def _needs_of_same_oracle(self, first: NeededReference) -> list[NeededReference]:
        """Return `first`, then the other selected tests' references that its oracle can record.

        Tests that share a reference give one need, for the noise floors of all their dtypes.
        """
        plan, oracle = self.session.plan, _OracleIdentity.of(first.deployment.spec, first.key)
        needs = {first.key.stem: first}
        for spec in plan.specs:
            if (spec.model, spec.checkpoint) != (oracle.model, oracle.checkpoint):
                continue
            with suppress(TrtllmError):
                deployment = self.session.resolver.deployment(spec)
                if deployment.spec == first.deployment.spec:
                    # Only this one has the rounding that its server has confirmed.
                    deployment = first.deployment
                for task, key in plan.tasks_with_references(deployment, spec):
                    if _OracleIdentity.of(deployment.spec, key) != oracle:
                        continue
                    need = NeededReference.of(deployment, task, key)
                    earlier = needs.setdefault(key.stem, need)
                    dtypes = sorted({*earlier.dtypes, *need.dtypes})
                    needs[key.stem] = replace(earlier, dtypes=dtypes)
        return list(needs.values())

    def model_change(self, deployment: Deployment, key: Key) -> ModelChange | None:
        """Return how the model's files changed since its references were recorded, if they did."""
        session, spec = self.session, deployment.spec
        fingerprint_of = session.pool.fingerprints.model
        namesakes = []
        for other in session.plan.specs:
            if other.name == spec.name and other.model_id != spec.model_id:
                # A model that cannot be found fails in its own test.
                with suppress(TrtllmError):
                    namesakes.append(fingerprint_of(session.resolver.model_dir(other)))
        fingerprint = fingerprint_of(Path(deployment.model_dir))
        return model_change(session.references, key, fingerprint, namesakes)

    def _permit_new_reference(self, need: NeededReference) -> list[str]:
        """Raise StaleReference if the model's files have changed and --trtllm-update is not given.

        Return the notices that users must see about the new reference, which is one if they have.
        """
        change = self.model_change(need.deployment, need.key)
        if not change:
            return []
        if not self.session.settings.update:
            raise change.error()
        return [change.notice()]

    def just_recorded_from(self, reference: Reference, spec: LLMSpec) -> bool:
        """Return whether this very run recorded the reference from the engine of `spec`."""
        source = reference.provenance.get("run"), reference.provenance.get("spec")
        return source == (self.session.run, spec.key)


@dataclass(frozen=True)
class _OracleIdentity:
    """A value that is equal for the references that one loaded oracle can record.

    `engine` is the key of the spec that stands in for the oracle, under `oracle: engine`. `export`
    is the digest of the export whose dequantised weights the oracle runs, if it runs any.
    """

    model: str
    checkpoint: str | None
    revision: str | None
    name: str
    engine: str | None
    export: str | None

    @classmethod
    def of(cls, spec: LLMSpec, key: Key) -> _OracleIdentity:
        """Return the identity of the oracle that records the reference of `key` for `spec`."""
        engine = spec.key if spec.oracle == "engine" else None
        export = key.fingerprint.get("export")
        return cls(spec.model, spec.checkpoint, spec.revision, spec.name, engine, export)
