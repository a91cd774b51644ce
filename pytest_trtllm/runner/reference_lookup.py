"""Getting the reference that a check is judged against: from disk, or by recording it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..core.deployment import Deployment
from ..core.errors import Inconclusive, MissingReference, StaleReference, TrtllmError
from ..core.validation import listed
from ..pool.conflicts import check_lengths
from ..pool.handles import PooledLLM
from ..report.wording import counted
from ..store.references import Key, Reference, References, baselines_of, read
from ..tasks import logged_prompts
from ..tasks.drift import floors, original_weights
from ..tasks.precision import uncovered_precision
from ..tasks.prompted import Prompted
from ..tasks.task import Task
from .checkpoint.faults import file_faults
from .planning import required_lengths
from .recorder import Recorder
from .recording import NeededReference
from .reference_check import refuse_known_bug
from .session import Session

_NO_REFERENCE = Reference((), {}, {})
# The entries of a fingerprint that have a value for each prompt, and so change with their number.
_PER_PROMPT = {"prompts", "sampling", "adapters", "adapter"}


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
            raise self._absence_error(deployment, task, key)
        if floors.missing_dtypes(reference, [dtype]):
            raise MissingReference(
                f"the reference of {key.model} for {key.check} has no noise floor for {dtype} yet\n"
                f"To add one (your baselines stay valid): {self.record_command}"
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

    def _absence_error(self, deployment: Deployment, task: Task, key: Key) -> TrtllmError:
        """Return the error that says why there is no reference for `key`, and what to do next."""
        if change := Recorder(self.session).model_change(deployment, key):
            return change.error()
        references = self.session.references
        absence = _prompts_change(references, task, key) or references.absence(key)
        return type(absence)(f"{absence}\nTo record it: {self.record_command}")


def _prompts_change(references: References, task: Task, key: Key) -> StaleReference | None:
    """Return the error for a reference that differs from `key` only in its prompts, or None."""
    paths = [
        path
        for path, changed in references.others(key).items()
        if "prompts" in changed and _PER_PROMPT.issuperset(changed)
    ]
    if not paths or not isinstance(task, Prompted):
        return None
    count = len(task.requests)
    # Earlier lists of prompts keep their references, and the last is likely the nearest in size.
    sizes = {path: len(read(path).reference.rows) for path in paths}
    path = min(sizes, key=lambda path: abs(sizes[path] - count))
    change = (
        f"it was recorded for {counted(sizes[path], 'prompt')}, and the check now has {count:,}"
    )
    if sizes[path] == count:
        change = "the prompts changed since it was recorded"
    message = f"{path} is stale: {change}. The model has not changed, so recording again is safe"
    if baselines := baselines_of(path):
        message += f". Afterwards, accept these baselines again: {listed(baselines)}"
    return StaleReference(message)
