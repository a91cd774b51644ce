"""Checking one task on one engine: find or record the reference, judge, and accept if asked."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..core.errors import ConfigError, Inconclusive, StaleReference
from ..core.frozen import digest, thaw
from ..core.verdict import (
    ACCEPTED,
    HARD_FAILURE,
    INCONCLUSIVE,
    NOTICE,
    PASSED,
    RECORDED,
    REGRESSION,
    Finding,
    Result,
    Verdict,
)
from ..gates import accepting
from ..gates.rules import decide, deciding, fails, note, of_kind
from ..runtime.conflicts import check_lengths
from ..runtime.exports import ExportHandle
from ..runtime.handles import PooledLLM
from ..store.references import Key, Reference
from ..tasks import signatures
from ..tasks.export import Export
from ..tasks.task import JudgeInputs, Task
from .baselines import Layouts, baseline_name
from .checkpoint_text import text_differences
from .flow import Examination, examine
from .provenance import since
from .session import Session, required_lengths

FALSE_ALARMS_PER_RUN = 0.01
_NO_REFERENCE = Reference((), {}, {})
_EXPORT = Export()
_WORST = (REGRESSION, INCONCLUSIVE, RECORDED, PASSED)
_UNSIGNED = Finding(
    "the reference has no signatures, which show smaller faults; --trtllm-record adds them and "
    "keeps its baselines",
    kind=NOTICE,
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

    def check(self, llm: PooledLLM, task: Task) -> tuple[Verdict, Result]:
        if not isinstance(llm, PooledLLM) or not isinstance(task, Task):
            raise ConfigError(
                "check takes an LLM from the `llm` or `llm_factory` fixture, then a task such "
                "as Drift([...])"
            )
        names = {"model": llm.spec.name, "configuration": llm.spec.label, "task": task.name}
        if differences := text_differences(self.session.pool, llm.deployment):
            verdict = decide("checkpoint text", [Finding(*differences, HARD_FAILURE, "differs")])
            return verdict, Result(**thaw(verdict) | names, backend=llm.spec.backend, device="none")
        if not task.needs_engine:
            llm = ExportHandle(self.session.pool, llm.deployment)
        keys = self.session.keys(llm.deployment, task)
        task, key = self.session.bind(llm.deployment, task)
        reference = self.reference(llm, task, key)
        if lengths := required_lengths(reference):
            check_lengths(llm.spec, llm.deployment.shape, lengths)
        info = llm.info
        tokens, started = llm.generated_tokens, time.monotonic()
        findings = self._findings(llm, task, key, JudgeInputs(reference, None, self.alpha))
        if keys[1:] and key == keys[1]:
            findings = self._with_original(llm, task, keys[0], [*findings, _own(reference)])
        elif keys[1:]:
            advice = (
                f"this export has no oracle of its own yet; to record it: {self.record_command}"
            )
            findings = [replace(f, summary=advice) if f.rule == "no-floor" else f for f in findings]
        if (oracle := reference.provenance.get("oracle", "transformers")) != "transformers":
            findings.append(note(f"the oracle is {oracle}, not float32 transformers"))
        if signatures.lacking(task, reference, llm.deployment.shape):
            findings.append(_UNSIGNED)
        recorded = self.session.recorded.get(key.stem) if key else None
        findings += [Finding(notice, kind=NOTICE) for notice in recorded or ()]
        verdict = decide(task.gate, findings, new_reference=recorded is not None)
        return verdict, Result(
            **thaw(verdict) | names,
            backend=info.backend,
            device=info.device,
            tokens=llm.generated_tokens - tokens,
            seconds=round(time.monotonic() - started, 3),
            provenance=self.session.provenance(info, llm.spec)
            | {"alpha": self.alpha, "reference": key and reference.checksum},
        )

    def reference(self, llm: PooledLLM, task: Task, key: Key | None) -> Reference:
        """For a task and key from `Session.bind`."""
        if key is None:
            return _NO_REFERENCE
        references = self.session.references
        found = references.find(key)
        due = not found or signatures.lacking(task, found, llm.deployment.shape)
        if due and self.session.settings.record:
            if key.is_dequantised and not found:
                self._refuse_damage(llm, "Its own oracle was not recorded")
            self.session.record(llm.deployment, task, key)
            found = references.find(key)
        if not found:
            absence = references.absence(key)
            raise type(absence)(f"{absence}\nTo record it: {self.record_command}")
        return found

    def baseline(self, llm: PooledLLM, key: Key, reference: Reference) -> Reference | None:
        info = llm.info
        name = baseline_name(self.session.references, key, llm.spec, info.backend, info.precision)
        baseline = self.session.references.find(key, name)
        if baseline and baseline.facts.get("reference") != reference.checksum:
            raise StaleReference(
                f"the baseline {name} of {key.stem} was accepted against another recording of "
                "its reference; run a version that you trust with --trtllm-accept"
            )
        return baseline

    def _findings(
        self, llm: PooledLLM, task: Task, key: Key | None, inputs: JudgeInputs
    ) -> list[Finding]:
        references, info = self.session.references, llm.info
        if key and self.session.settings.accept:
            self._refuse_damage(llm, "It was not accepted")
            name = baseline_name(
                references, key, llm.spec, info.backend, info.precision, accepting=True
            )
            # Layouts share a baseline: the narrowest sets it, and the rest are judged by it.
            with references.guard(f"{key.stem}.{name}", f"accepting {name}"):
                earlier = references.find(key, name)
                accepted = bool(earlier and earlier.provenance.get("run") == self.run)
                self.layouts.admit(self.session, llm.deployment, key, name, accepted=accepted)
                if not accepted:
                    inputs = replace(inputs, accepting=True, replaced=earlier)
                    return self._accept(llm, key, name, examine(llm, task, inputs))
        baseline = self.baseline(llm, key, inputs.reference) if key else None
        return self.with_changes(llm, examine(llm, task, replace(inputs, baseline=baseline)))

    def _with_original(
        self, llm: PooledLLM, task: Task, key: Key, findings: list[Finding]
    ) -> list[Finding]:
        """A baseline from the original's oracle, which exports may share, is judged too.

        The worse of the two stands.
        """
        info, references, named = llm.info, self.session.references, llm.spec.baseline
        name = baseline_name(references, key, llm.spec, info.backend, info.precision)
        if not references.find(key, name) and not (named and self.session.settings.accept):
            lacking = Finding(f"the baseline {named} is not accepted yet", kind=NOTICE)
            return [*findings, lacking] if named else findings
        inputs = JudgeInputs(self.reference(llm, task, key), None, self.alpha)
        other = [*self._findings(llm, task, key, inputs), note(f"judged by the baseline {name}")]
        worse, better = sorted(
            (findings, other), key=lambda found: _WORST.index(decide("", found).status)
        )
        return [*worse, *of_kind(better, NOTICE), note(f"also: {decide('', better).summary}")]

    def _refuse_damage(self, llm: PooledLLM, consequence: str) -> None:
        """An engine runs a damaged export as faithfully as a sound one."""
        if llm.deployment.is_export and not self.session.settings.accept_reason:
            files = ExportHandle(self.session.pool, llm.deployment)
            task, _ = self.session.bind(llm.deployment, _EXPORT)
            verdict = examine(files, task, JudgeInputs(_NO_REFERENCE, None, self.alpha)).verdict()
            if verdict.status != PASSED:
                raise Inconclusive(
                    f"the export is damaged: {verdict.summary}\n{consequence}. Export it again; "
                    "or, if it is meant so, use --trtllm-accept and --trtllm-accept-reason"
                )

    def with_changes(self, llm: PooledLLM, run: Examination) -> list[Finding]:
        """Its findings. A regression's say what differs from the run that it was held against."""
        baseline = run.inputs.baseline
        then = (baseline or run.inputs.reference).provenance
        if not fails(run.findings) or not then:
            return [*run.findings]
        now = self.session.provenance(llm.info, llm.spec) | (
            self._checkpoint(llm) if baseline else {}
        )
        return [*run.findings, note(*since("baseline" if baseline else "reference", then, now))]

    def _checkpoint(self, llm: PooledLLM) -> dict[str, str]:
        """A baseline goes by its checkpoint's name, under which the files may be replaced."""
        if not llm.spec.checkpoint:
            return {}
        prints, place = self.session.pool.fingerprints, Path(llm.deployment.weights_dir)
        files = prints.model(place) if place.is_dir() else prints.file(place)
        return {"checkpoint files": digest(files, 8)}

    def _accept(self, llm: PooledLLM, key: Key, name: str, run: Examination) -> list[Finding]:
        candidate, reason = run.candidate(), self.session.settings.accept_reason
        findings = [
            *run.findings,
            *(candidate.objections if candidate else ()),
            note(accepting=True),
        ]
        refusals = accepting.refusals(findings, reason)
        if refusals or not candidate:
            return findings + refusals
        made = self.session.provenance(llm.info, llm.spec) | self._checkpoint(llm)
        made |= {"run": self.run, "layout": llm.spec.label, "reason": reason}
        facts = thaw({**candidate.facts, "reference": run.inputs.reference.checksum})
        path = self.session.references.save(key, Reference(thaw(candidate.rows), facts, made), name)
        summary = f"accepted as the baseline in {path}"
        accepted = replace(deciding(findings), kind=ACCEPTED, rule="accepted", summary=summary)
        return [accepted, *findings, *_replacing(name, run)]


def _own(reference: Reference) -> Finding:
    simulated = ", and the floor simulates its activations and KV cache"
    own = "the oracle is the export's own dequantised weights"
    return note(own + simulated * reference.facts["simulated"])


def _replacing(name: str, run: Examination) -> list[Finding]:
    """The same measurements, judged against the baseline that they take the place of."""
    if not (old := run.inputs.replaced):
        return []
    against = "which was of another recording of the reference"
    if old.facts.get("reference") == run.inputs.reference.checksum:
        verdict = replace(run, inputs=replace(run.inputs, baseline=old)).verdict()
        against = f"against which this run's verdict is {verdict.status}: {verdict.summary}"
    date = old.provenance.get("date", "an unknown date")
    return [
        Finding(f"{run.task.name} replaced the baseline {name} of {date}, {against}", kind=NOTICE)
    ]
