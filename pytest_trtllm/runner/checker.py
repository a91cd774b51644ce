"""Checking one task on one engine: find or record the reference, judge, and accept if asked."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..core import verdict as kinds
from ..core.deployment import Deployment
from ..core.errors import ConfigError, Inconclusive, MissingReference, StaleReference
from ..core.frozen import digest, thaw
from ..core.verdict import Finding, Result, Verdict
from ..gates import accepting
from ..gates.rules import decide, deciding, fails, note, of_kind
from ..pool.conflicts import check_lengths
from ..pool.exports import ExportHandle
from ..pool.handles import PooledLLM
from ..store.references import Key, Reference
from ..tasks import logged_prompts
from ..tasks.drift import floors, original_weights, signatures
from ..tasks.drift.rules import CURED_BY_RECORDING
from ..tasks.precision import uncovered_precision
from ..tasks.task import JudgeInputs, Task
from .baselines import Layouts, baseline_name, baseline_names
from .checkpoint.components import component_findings
from .checkpoint.export import export_fault
from .disclosures import with_disclosures
from .flow import Examination, examine
from .provenance import since
from .recording import Need
from .reference_check import refuse_known_bug, with_reference_tested
from .session import Session, required_lengths
from .tokenization import tokenization_faults

FALSE_ALARMS_PER_RUN = 0.01
_notice = partial(Finding, kind=kinds.NOTICE)
_NO_REFERENCE = Reference((), {}, {})
_BISECT = "undo what changed, or find the option at fault with: pytest-trtllm bisect"
_IF_INTENDED = ". If it is intended, pass --trtllm-accept and --trtllm-accept-reason"
_WORST = (kinds.REGRESSION, kinds.INCONCLUSIVE, kinds.RECORDED, kinds.PASSED)
_SELF_COMPARISON = Finding(
    "the reference was just recorded from this engine, so agreeing with it is no verdict",
    ["Commit the reference. Later runs and other configurations are judged against it."],
    kinds.INCONCLUSIVE,
    "self-comparison",
)
_UNSIGNED = _notice(
    "the reference lacks the signatures by which small faults are seen and named; --trtllm-record "
    "adds them and keeps its baselines"
)


@dataclass(frozen=True)
class Checker:
    """`checks` share the run's false alarms. `run` is the same in all its xdist workers."""

    session: Session
    checks: int
    run: str
    record_command: str
    layouts: Layouts = field(default_factory=Layouts)

    @property
    def alpha(self) -> float:
        return FALSE_ALARMS_PER_RUN / self.checks

    def check(
        self, llm: PooledLLM, task: Task, changes: Sequence[Finding] = ()
    ) -> tuple[Verdict, Result]:
        """Judge the engine. `changes` say what a suite changed in the user's configuration."""
        if not isinstance(llm, PooledLLM) or not isinstance(task, Task):
            raise ConfigError(
                "check takes an LLM from the `llm` or `llm_factory` fixture, then a task such "
                "as Drift([...])"
            )
        names = {"model": llm.spec.name, "configuration": llm.spec.label, "task": task.name}
        of_components = component_findings(self.session.pool, llm.deployment)
        faults = self._file_faults(llm.deployment, task) + of_kind(
            of_components, kinds.HARD_FAILURE
        )
        if faults:
            also = [note(other.summary, *other.details) for other in faults[1:]]
            verdict = decide("checkpoint", [*faults, *also])
            return verdict, Result(**thaw(verdict) | names, backend=llm.spec.backend, device="none")
        if not task.needs_engine:
            llm = ExportHandle(self.session.pool, llm.deployment)
        keys = self.session.keys(llm.deployment, task)
        task, key = self.session.bind(llm.deployment, task)
        reference = self._for_engine(llm, task, key)
        info, provenance = llm.info, self._provenance(llm)
        tokens, started = llm.generated_tokens, time.monotonic()
        findings = self._findings(llm, task, key, JudgeInputs(reference, None, self.alpha))
        if keys[1:] and key == keys[1]:
            findings = self._with_original(llm, task, keys[0], [*findings, _own(reference)])
        elif keys[1:]:
            advice = (
                f"this export has no reference of its own yet; to record it: {self.record_command}"
            )
            findings = [replace(f, summary=advice) if f.rule == "no-floor" else f for f in findings]
        # This may unload the engine, so nothing below asks it for anything.
        findings = with_reference_tested(
            self.session, llm.deployment, task, key, reference, findings
        )
        if (oracle := reference.provenance.get("oracle", "transformers")) != "transformers":
            findings.append(
                note(f"the reference was recorded from {oracle}, not float32 transformers")
            )
        if self.session.recorded_from(reference, llm.spec):
            findings.append(_SELF_COMPARISON)
        if any(finding.rule in CURED_BY_RECORDING for finding in findings):
            findings.append(Finding(self.record_command, kind=kinds.ADVICE))
        elif signatures.lacking(task, reference, llm.deployment.shape):
            findings.append(_UNSIGNED)
        findings += logged_prompts.notices(reference, task)
        recorded = self.session.recorded.get(key.stem) if key else None
        findings += map(_notice, recorded or ())
        findings = with_disclosures([*findings, *of_components, *changes], info, llm.spec)
        verdict = decide(task.gate, findings, new_reference=recorded is not None)
        return verdict, Result(
            **thaw(verdict) | names,
            backend=info.backend,
            device=info.device,
            tokens=llm.generated_tokens - tokens,
            seconds=round(time.monotonic() - started, 3),
            provenance=provenance | {"alpha": self.alpha, "reference": key and reference.checksum},
        )

    def _file_faults(self, deployment: Deployment, task: Task) -> list[Finding]:
        """Return what is wrong with the checkpoint's files, so that no engine need be loaded."""
        differences = self.session.checkpoints.differences(deployment)
        # The export suite's own tasks need no engine, and report the damage themselves.
        if differences or not task.needs_engine:
            return differences
        fault = export_fault(self.session, deployment, self.alpha)
        return [fault] if fault else []

    def reference(self, llm: PooledLLM, task: Task, key: Key | None, dtype: str = "") -> Reference:
        """For a task and key from `Session.bind`. It must have the floor of `dtype`, if given."""
        if key is None:
            return _NO_REFERENCE
        references = self.session.references
        found = references.find(key)
        if found:
            refuse_known_bug(self.session, llm.deployment, key, found)
        need = Need.of(llm.deployment, task, key)
        need = replace(need, dtypes=[dtype]) if dtype else need
        if not need.is_met(found) and self.session.settings.record:
            # Commands such as `bisect` record too, and do not come through `check`.
            if faults := self._file_faults(llm.deployment, task):
                raise Inconclusive(f"{faults[0].summary}\nIts reference was not recorded")
            self.session.record(need)
            found = references.find(key)
        lacks_original = found and original_weights.are_missing(task, found, llm.deployment)
        if lacks_original and self.session.settings.record:
            self.session.record_original(need)
            found = references.find(key)
        if not found:
            if change := self.session.model_change(llm.deployment, key):
                raise change.error()
            absence = references.absence(key)
            raise type(absence)(f"{absence}\nTo record it: {self.record_command}")
        if floors.lacking(found, [dtype]):
            raise MissingReference(
                f"the reference of {key.model} for {key.task} has no floor for {dtype} yet: "
                "how far a healthy run drifts\n"
                f"To add it, which keeps its baselines: {self.record_command}"
            )
        return found

    def _for_engine(self, llm: PooledLLM, task: Task, key: Key | None) -> Reference:
        """Only the loaded engine knows its dtype for sure."""
        found = self.reference(llm, task, key)
        if lengths := required_lengths(found):
            check_lengths(llm.spec, llm.deployment.shape, lengths)
        dtype = uncovered_precision(found, llm.info.precision).lowest
        if floors.lacking(found, [dtype]):
            found = self.reference(llm, task, key, dtype)
        return logged_prompts.with_prompts(found, key, task, llm) if key else found

    def baseline(self, key: Key, reference: Reference, names: Sequence[str]) -> Reference | None:
        name = baseline_name(self.session.references, key, names)
        baseline = self.session.references.find(key, name)
        if baseline and baseline.facts.get("reference") not in reference.checksums:
            raise StaleReference(
                f"the baseline {name} of {key.stem} was accepted against another recording of "
                "its reference; run a version that you trust with --trtllm-accept"
            )
        return baseline

    def _findings(
        self, llm: PooledLLM, task: Task, key: Key | None, inputs: JudgeInputs
    ) -> list[Finding]:
        references, names = self.session.references, names_of(llm)
        if key and self.session.settings.accept:
            # A lone server accepts into the shared one, so that its address is free to change.
            name = names[0] if llm.spec.server_id else baseline_name(references, key, names)
            # Layouts share a baseline: the narrowest sets it, and the rest are judged by it.
            with references.guard(f"{key.stem}.{name}", f"accepting {name}"):
                earlier = references.find(key, name)
                accepted = bool(earlier and earlier.provenance.get("run") == self.run)
                self.layouts.admit(self.session, llm.deployment, key, name, accepted=accepted)
                if not accepted:
                    inputs = replace(inputs, accepting=True, replaced=earlier)
                    return self._accept(llm, key, name, examine(llm, task, inputs))
        baseline = self.baseline(key, inputs.reference, names) if key else None
        findings = self.with_changes(llm, examine(llm, task, replace(inputs, baseline=baseline)))
        return [*findings, *tokenization_faults(llm, task, inputs.reference)]

    def _with_original(
        self, llm: PooledLLM, task: Task, key: Key, findings: list[Finding]
    ) -> list[Finding]:
        """A baseline from the original's oracle, which exports may share, is judged too.

        The worse of the two stands.
        """
        references, named = self.session.references, llm.spec.baseline
        name = baseline_name(references, key, names_of(llm))
        if not references.find(key, name) and not (named and self.session.settings.accept):
            lacking = _notice(f"the baseline {named} is not accepted yet")
            return [*findings, lacking] if named else findings
        inputs = JudgeInputs(self._for_engine(llm, task, key), None, self.alpha)
        other = [*self._findings(llm, task, key, inputs), note(f"judged by the baseline {name}")]
        worse, better = sorted(
            (findings, other), key=lambda found: _WORST.index(decide("", found).status)
        )
        return [*worse, *of_kind(better, kinds.NOTICE), note(f"also: {decide('', better).summary}")]

    def with_changes(self, llm: PooledLLM, run: Examination) -> list[Finding]:
        """Its findings. A regression's say what differs from the run that it was held against."""
        baseline = run.inputs.baseline
        then = (baseline or run.inputs.reference).provenance
        if not fails(run.findings) or not then:
            return [*run.findings]
        curable = "" if of_kind(run.findings, kinds.HARD_FAILURE) else _IF_INTENDED
        now = self._provenance(llm) if baseline else self.session.provenance(llm.info, llm.spec)
        changed = note(*since("baseline" if baseline else "reference", then, now))
        return [*run.findings, changed, Finding(_BISECT + curable, kind=kinds.ADVICE)]

    def _provenance(self, llm: PooledLLM) -> dict[str, Any]:
        """Return the engine's provenance, with digests of files that may change under one name."""
        made = self.session.provenance(llm.info, llm.spec)
        prints = self.session.pool.fingerprints
        made["model files"] = digest(prints.model(Path(llm.deployment.model_dir)), 8)
        if llm.spec.checkpoint:
            place = Path(llm.deployment.weights_dir)
            files = prints.model(place) if place.is_dir() else prints.file(place)
            made["checkpoint files"] = digest(files, 8)
        return made

    def _accept(self, llm: PooledLLM, key: Key, name: str, run: Examination) -> list[Finding]:
        candidate, reason = run.candidate(), self.session.settings.accept_reason
        objections = candidate.objections if candidate else ()
        misread = tokenization_faults(llm, run.task, run.inputs.reference)
        findings = [*run.findings, *misread, *objections, note(accepting=True)]
        refusals = accepting.refusals(findings, reason)
        if refusals or not candidate:
            return findings + refusals
        made = self._provenance(llm) | {"run": self.run, "layout": llm.spec.label, "reason": reason}
        facts = thaw({**candidate.facts, "reference": run.inputs.reference.checksum})
        path = self.session.references.save(key, Reference(thaw(candidate.rows), facts, made), name)
        said = f"accepted as the baseline in {path}"
        accepted = replace(deciding(findings), kind=kinds.ACCEPTED, rule="accepted", summary=said)
        return [accepted, *findings, *_replacing(name, run)]


def names_of(llm: PooledLLM) -> list[str]:
    """Of its baselines."""
    return baseline_names(llm.spec, llm.info.backend, llm.info.precision)


def _own(reference: Reference) -> Finding:
    simulated = ", and the floor simulates its activations and KV cache"
    own = "the reference is of the export's own dequantised weights"
    return note(own + simulated * reference.facts["simulated"])


def _replacing(name: str, run: Examination) -> list[Finding]:
    """The same measurements, judged against the baseline that they take the place of."""
    if not (old := run.inputs.replaced):
        return []
    against = "which was of another recording of the reference"
    if old.facts.get("reference") in run.inputs.reference.checksums:
        verdict = replace(run, inputs=replace(run.inputs, baseline=old)).verdict()
        against = f"against which this run's verdict is {verdict.status}: {verdict.summary}"
    date = old.provenance.get("date", "an unknown date")
    return [_notice(f"{run.task.name} replaced the baseline {name} of {date}, {against}")]
