"""Getting the reference that a check is judged against: from disk, or by recording it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..core.deployment import Deployment
from ..core.errors import Inconclusive, MissingReference, TrtllmError
from ..pool.conflicts import check_lengths
from ..pool.handles import PooledLLM
from ..store.references import Key, Reference
from ..tasks import logged_prompts
from ..tasks.drift import floors, original_weights
from ..tasks.precision import uncovered_precision
from ..tasks.task import Task
from .checkpoint.faults import file_faults
from .planning import required_lengths
from .recorder import Recorder
from .recording import NeededReference
from .reference_check import refuse_known_bug
from .session import Session

_NO_REFERENCE = Reference((), {}, {})


@dataclass(frozen=True)
class ReferenceLookup:
    """Finds references, and records the missing ones if the run has --trtllm-record.

    `alpha` is the false-alarm probability for the check of an export's files, which precedes any
    recording. `record_command` is the command that errors suggest for recording.
    """

    session: Session
    alpha: float
    record_command: str

    def for_engine(self, llm: PooledLLM, task: Task, key: Key | None) -> Reference:
        """Load the engine, and return the task's reference with the noise floor of its real dtype.

        The reference is looked up first, so that a missing one is reported before a long load.
        """
        reference = self.find(llm.deployment, task, key)
        if lengths := required_lengths(reference):
            check_lengths(llm.spec, llm.deployment.shape, lengths)
        # Only the loaded engine knows its dtype for certain.
        dtype = uncovered_precision(reference, llm.info.precision).lowest
        if floors.missing_dtypes(reference, [dtype]):
            reference = self.find(llm.deployment, task, key, dtype)
        return logged_prompts.with_prompts(reference, key, task, llm) if key else reference

    def find(
        self, deployment: Deployment, task: Task, key: Key | None, dtype: str = ""
    ) -> Reference:
        """Return a bound task's reference, or an empty one if `key` is None. No engine is needed.

        It must have the noise floor of `dtype`, if that is given. Raise MissingReference or
        StaleReference if there is no such reference and this run does not record.
        """
        if key is None:
            return _NO_REFERENCE
        reference = self.session.references.find(key)
        if reference:
            refuse_known_bug(self.session, deployment, key, reference)
        if self.session.settings.record:
            need = NeededReference.of(deployment, task, key)
            if dtype:
                need = replace(need, dtypes=[dtype])
            reference = self._record_what_is_lacking(need, reference)
        if not reference:
            raise self._absence_error(deployment, key)
        if floors.missing_dtypes(reference, [dtype]):
            raise MissingReference(
                f"the reference of {key.model} for {key.task} has no floor for {dtype} yet: "
                "how far a healthy run drifts\n"
                f"To add it, which keeps its baselines: {self.record_command}"
            )
        return reference

    def _record_what_is_lacking(
        self, need: NeededReference, stored: Reference | None
    ) -> Reference | None:
        """Record whatever the stored reference lacks, and return it as it is stored afterwards."""
        recorder, references = Recorder(self.session), self.session.references
        if not need.is_met(stored):
            # Commands such as `bisect` record too, and have not had the files checked.
            if faults := file_faults(self.session, need.deployment, need.task, self.alpha):
                raise Inconclusive(f"{faults[0].summary}\nIts reference was not recorded")
            recorder.record(need)
            stored = references.find(need.key)
        if stored and original_weights.are_missing(need.task, stored, need.deployment):
            recorder.record_original(need)
            stored = references.find(need.key)
        return stored

    def _absence_error(self, deployment: Deployment, key: Key) -> TrtllmError:
        """Return the error that says why there is no reference for `key`, and what to do next."""
        if change := Recorder(self.session).model_change(deployment, key):
            return change.error()
        absence = self.session.references.absence(key)
        return type(absence)(f"{absence}\nTo record it: {self.record_command}")
