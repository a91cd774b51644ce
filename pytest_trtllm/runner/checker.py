"""Checking one task on one engine, from the checkpoint's files to the verdict."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core.errors import ConfigError
from ..core.frozen import thaw
from ..core.verdict import ADVICE, HARD_FAILURE, INCONCLUSIVE, NOTICE, Finding, Result, Verdict
from ..gates.rules import TRY_BISECT, decide, fails, note, of_kind
from ..pool.exports import ExportHandle
from ..pool.handles import PooledLLM
from ..store.references import Key, Reference
from ..tasks import logged_prompts
from ..tasks.drift import signatures
from ..tasks.drift.rules import CURED_BY_RECORDING
from ..tasks.task import JudgeInputs, Task
from . import acceptance, export_references
from .auditing import with_high_floor_audited
from .baselines import Layouts, engine_baseline_names, find_baseline
from .blind_spots import blind_spots_note
from .check import Check
from .checkpoint.components import component_findings
from .checkpoint.faults import file_faults
from .disclosures import with_disclosures
from .fault_search import with_fault_searched
from .flow import CheckRun, examine
from .load_rounding import confirm_rounding
from .provenance import describe_changes
from .recorder import Recorder
from .reference_check import with_reference_tested
from .reference_lookup import ReferenceLookup
from .session import CHECKPOINT_FILES, Session
from .tokenization import tokenization_faults

FALSE_ALARMS_PER_RUN = 0.01
_AUDIT_NEW_WEIGHTS = Finding(
    "the weights have changed since the baseline. If the audit suite passes on them, the engine is "
    "sound and the weights got worse",
    kind=ADVICE,
)
_IF_INTENDED = Finding(
    "if the change is intended, pass --trtllm-accept and --trtllm-accept-reason", kind=ADVICE
)
_SELF_COMPARISON = Finding(
    "the reference was just recorded from this engine, so agreeing with it is no verdict",
    ["Commit the reference. Later runs and other configurations are judged against it."],
    INCONCLUSIVE,
    "self-comparison",
)
_NO_SIGNATURES = Finding(
    "the reference lacks the signatures by which small faults are seen and named; --trtllm-record "
    "adds them and keeps its baselines",
    kind=NOTICE,
)


@dataclass(frozen=True)
class Checker:
    """Runs the checks of one session.

    `checks` is the number of checks that share the run's false-alarm budget. `record_command` is
    the command that messages suggest for recording a reference.
    """

    session: Session
    checks: int
    record_command: str
    layouts: Layouts = field(default_factory=Layouts)

    @property
    def alpha(self) -> float:
        """The probability of a false alarm that one check is allowed."""
        return FALSE_ALARMS_PER_RUN / self.checks

    @property
    def _lookup(self) -> ReferenceLookup:
        """The object that finds or records this session's references."""
        return ReferenceLookup(self.session, self.alpha, self.record_command)

    def check(
        self, llm: PooledLLM, task: Task, changes: Sequence[Finding] = ()
    ) -> tuple[Verdict, Result]:
        """Run a task on an engine, and return the verdict and its row for the reports.

        `changes` are notes on what the task's suite changed in the user's configuration.
        """
        _require_engine_and_task(llm, task)
        session = self.session

        # 1. Check the checkpoint's files. If they are faulty, no engine loads.
        components = component_findings(session.pool, llm.deployment)
        faults = file_faults(session, llm.deployment, task, self.alpha)
        faults = [*faults, *of_kind(components, HARD_FAILURE)]
        if faults:
            verdict = _verdict_on_files(faults)
            return verdict, _result(verdict, llm, task, backend=llm.spec.backend, device="none")

        # 2. Fit the task to the model, find or record its reference, and load the engine.
        check = self._prepare(llm, task)
        llm, info, provenance = check.llm, check.llm.info, self._provenance(check)
        tokens_before, started = llm.tokens, time.monotonic()
        early = session.early_runs.get(check.task)

        # 3. Have the task measure the engine and judge it, or accept the run as a baseline.
        findings = self._measure_and_judge(check)
        findings = self._with_export_findings(check, task, findings)
        tokens, seconds = llm.tokens - tokens_before, time.monotonic() - started
        if early:
            tokens, seconds = early.tokens, early.seconds

        # 4. If it failed, test the reference and search for the fault. These may unload the engine,
        # so nothing below uses it.
        findings = with_high_floor_audited(session, check, findings, self.alpha)
        findings = with_reference_tested(session, check, findings)
        findings = with_fault_searched(session, check, info.precision, findings)

        # 5. Add what users should know, and decide the verdict from all the findings.
        findings += self._remarks_on_reference(check, findings)
        findings = with_disclosures([*findings, *components, *changes], info, llm.spec)
        findings.append(
            blind_spots_note(check.task, llm.deployment, info, findings, llm.has_read_images)
        )
        just_recorded = check.key is not None and check.key.stem in session.recorded
        verdict = decide(check.task.gate, findings, new_reference=just_recorded)
        return verdict, _result(
            verdict,
            llm,
            check.task if task.is_default else task,
            backend=info.backend,
            device=info.device,
            tokens=tokens,
            seconds=round(seconds, 3),
            provenance=provenance,
        )

    def _prepare(self, llm: PooledLLM, task: Task) -> Check:
        """Fit the task to the model, find or record its reference, and load the engine.

        A task that needs no engine gets a handle to the checkpoint's files in its place.
        """
        if task.needs_engine:
            confirm_rounding(llm)
        else:
            llm = ExportHandle(self.session.pool, llm.deployment)
        task, key = self.session.bind(llm.deployment, task)
        return Check(llm, task, key, self._lookup.for_engine(llm, task, key))

    def _measure_and_judge(self, check: Check) -> list[Finding]:
        """Measure the engine, and return its findings against the reference and any baseline.

        Under --trtllm-accept the run is stored as the baseline instead. If another check of this
        pytest run has already set that baseline, this one is judged against it.
        """
        llm, task, key, reference = check.llm, check.task, check.key, check.reference
        if key and self.session.settings.accept:
            findings = acceptance.accept(self.session, self.layouts, check, self.alpha)
            if findings is not None:
                return findings
        baseline = self.baseline(key, reference, engine_baseline_names(llm)) if key else None
        if early := self.session.early_runs.pop(task, None):
            run = early.run
        else:
            run = examine(llm, task, JudgeInputs(reference, baseline, self.alpha))
        return [*self.findings_with_changes(llm, run), *tokenization_faults(llm, task, reference)]

    def _with_export_findings(
        self, check: Check, unbound_task: Task, findings: list[Finding]
    ) -> list[Finding]:
        """Return the findings, adjusted if the checkpoint is an export with two references.

        For any other checkpoint they are returned as they are.
        """
        llm, task = check.llm, check.task
        bound = self.session.plan.bound(llm.deployment, unbound_task)
        if not (bound.original_key and bound.export_key):
            if any(finding.rule == "no-floor" for finding in findings):
                # A server's notes say if its rounding at load could not be confirmed.
                return [*findings, note(*llm.info.notes)]
            return findings
        if check.key != bound.export_key:
            return export_references.with_advice_to_record(findings, self.record_command)

        def judge_against(key: Key) -> list[Finding]:
            """Measure the engine again, and return its findings against the reference of `key`."""
            reference = self._lookup.for_engine(llm, task, key)
            return self._measure_and_judge(Check(llm, task, key, reference))

        return export_references.with_original_baseline(
            self.session, check, findings, bound.original_key, judge_against
        )

    def _remarks_on_reference(self, check: Check, findings: Sequence[Finding]) -> list[Finding]:
        """Return further findings on where the check's reference came from and what it lacks.

        One of them is inconclusive if the engine was compared with its own recording of this run.
        """
        task, reference = check.task, check.reference
        remarks = []
        oracle = reference.provenance.get("oracle", "transformers")
        if oracle != "transformers":
            source = f"the reference was recorded from {oracle}, not float32 transformers"
            remarks.append(note(source))
        if Recorder(self.session).just_recorded_from(reference, check.llm.spec):
            remarks.append(_SELF_COMPARISON)
        if any(finding.rule in CURED_BY_RECORDING for finding in findings):
            remarks.append(Finding(self.record_command, kind=ADVICE))
        elif signatures.are_missing(task, reference, check.llm.deployment.shape):
            remarks.append(_NO_SIGNATURES)
        remarks += logged_prompts.notices(reference, task)
        if check.key:
            notices = self.session.recorded.get(check.key.stem, [])
            remarks += [Finding(notice, kind=NOTICE) for notice in notices]
        return remarks

    def _provenance(self, check: Check) -> dict[str, Any]:
        """Return what a result stores about the engine, its files, alpha and the reference used."""
        checksum = check.reference.checksum if check.key else None
        engine = self.session.provenance_with_files(check.llm)
        return engine | {"alpha": self.alpha, "reference": checksum}

    def reference(self, llm: PooledLLM, task: Task, key: Key | None) -> Reference:
        """Return the reference for a task and key from `Session.bind`, without loading the engine.

        This serves commands that do their own measuring, such as `bisect`. A missing reference is
        recorded under --trtllm-record, and is otherwise an error.
        """
        return self._lookup.find(llm.deployment, task, key)

    def baseline(self, key: Key, reference: Reference, names: Sequence[str]) -> Reference | None:
        """Return the reference's baseline under the first of `names` that has one, or None."""
        return find_baseline(self.session.references, key, reference, names)

    def findings_with_changes(self, llm: PooledLLM, run: CheckRun) -> list[Finding]:
        """Judge a run, and return its findings, with what changed and the next step if it failed.

        The changes are those of versions, devices and options since the baseline or the reference.
        """
        baseline = run.inputs.baseline
        earlier = (baseline or run.inputs.reference).provenance
        if not fails(run.findings) or not earlier:
            return list(run.findings)
        next_step = TRY_BISECT
        if baseline:
            now = self.session.provenance_with_files(llm)
            changes = describe_changes("baseline", earlier, now)
            if earlier.get(CHECKPOINT_FILES) != now.get(CHECKPOINT_FILES):
                next_step = _AUDIT_NEW_WEIGHTS
        else:
            changes = describe_changes(
                "reference", earlier, self.session.provenance(llm.info, llm.spec)
            )
        advice = [next_step] if of_kind(run.findings, HARD_FAILURE) else [next_step, _IF_INTENDED]
        return [*run.findings, note(*changes), *advice]


def _require_engine_and_task(llm: object, task: object) -> None:
    """Raise ConfigError unless a user's test passed an engine from a fixture, and then a task."""
    if not isinstance(llm, PooledLLM) or not isinstance(task, Task):
        raise ConfigError(
            "check takes an LLM from the `llm` or `llm_factory` fixture, then a task such "
            "as Drift([...])"
        )


def _verdict_on_files(faults: Sequence[Finding]) -> Verdict:
    """Return the verdict on a checkpoint with faulty files, with every fault in its details."""
    notes = [note(fault.summary, *fault.details) for fault in faults[1:]]
    return decide("checkpoint", [*faults, *notes])


def _result(verdict: Verdict, llm: PooledLLM, task: Task, **fields: Any) -> Result:
    """Return a verdict as a row for the reports, with the check's names and further `fields`."""
    spec = llm.spec
    names: dict[str, Any] = {"model": spec.name, "configuration": spec.label, "task": task.name}
    return Result(**thaw(verdict), **names, **fields)
