"""Checking one task on one engine: find or record the reference, judge, and accept if asked."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..core.errors import ConfigError, StaleReference
from ..core.frozen import digest, thaw
from ..core.verdict import INCONCLUSIVE, PASSED, RECORDED, REGRESSION, Result, Verdict
from ..runtime.conflicts import check_lengths
from ..runtime.handles import PooledLLM
from ..store.references import Key, Reference
from ..tasks.task import JudgeInputs, Judgement, Task
from .baselines import Layouts, baseline_name
from .checkpoint_text import text_differences
from .provenance import since
from .session import Session, required_lengths

FALSE_ALARMS_PER_RUN = 0.01
_NO_REFERENCE = Reference((), {}, {})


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
        if differences := text_differences(self.session.pool, llm.deployment):
            verdict = Verdict(REGRESSION, "checkpoint text", differences[0], details=differences[1])
            names = {"model": llm.spec.name, "configuration": llm.spec.label, "task": task.name}
            return verdict, Result(**thaw(verdict) | names, backend=llm.spec.backend, device="none")
        task, key = self.session.bind(llm.deployment, task)
        reference = self.reference(llm, task, key)
        if lengths := required_lengths(reference):
            check_lengths(llm.spec, llm.deployment.shape, lengths)
        info = llm.info
        tokens, started = llm.generated_tokens, time.monotonic()
        inputs = JudgeInputs(reference, None, self.alpha)
        verdict = self._verdict(llm, task, key, inputs) if key else task.judge(llm, inputs).verdict
        if reference.provenance.get("oracle", "transformers") != "transformers":
            label = f"the oracle is {reference.provenance['oracle']}, not float32 transformers"
            verdict = replace(verdict, details=(*verdict.details, label))
        if key and key.stem in self.session.recorded and verdict.status == PASSED:
            verdict = replace(verdict, status=RECORDED)
        return verdict, Result(
            **thaw(verdict),
            model=llm.spec.name,
            configuration=llm.spec.label,
            task=task.name,
            backend=info.backend,
            device=info.device,
            tokens=llm.generated_tokens - tokens,
            seconds=round(time.monotonic() - started, 3),
            provenance={**self.session.provenance(info, llm.spec), "alpha": self.alpha},
        )

    def reference(self, llm: PooledLLM, task: Task, key: Key | None) -> Reference:
        """For a task and key from `Session.bind`."""
        if key is None:
            return _NO_REFERENCE
        references = self.session.references
        found = references.find(key)
        if not found and self.session.settings.record:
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

    def _verdict(self, llm: PooledLLM, task: Task, key: Key, inputs: JudgeInputs) -> Verdict:
        references, info = self.session.references, llm.info
        if self.session.settings.accept:
            name = baseline_name(
                references, key, llm.spec, info.backend, info.precision, accepting=True
            )
            # Layouts share a baseline: the narrowest sets it, and the rest are judged by it.
            with references.guard(f"{key.stem}.{name}", f"accepting {name}"):
                earlier = references.find(key, name)
                accepted = bool(earlier and earlier.provenance.get("run") == self.run)
                self.layouts.admit(self.session, llm.deployment, key, name, accepted=accepted)
                if not accepted:
                    judgement = task.judge(llm, replace(inputs, accepting=True))
                    return self._accept(llm, key, name, inputs.reference, judgement)
        inputs = replace(inputs, baseline=self.baseline(llm, key, inputs.reference))
        return self.with_changes(task.judge(llm, inputs).verdict, llm, inputs)

    def with_changes(self, verdict: Verdict, llm: PooledLLM, inputs: JudgeInputs) -> Verdict:
        """A regression, with what differs from the run that it was held against."""
        then = (inputs.baseline or inputs.reference).provenance
        if verdict.status != REGRESSION or not then:
            return verdict
        now = self.session.provenance(llm.info, llm.spec)
        if inputs.baseline:
            now |= self._checkpoint(llm)
        lines = since("baseline" if inputs.baseline else "reference", then, now)
        return replace(verdict, details=(*verdict.details, *lines))

    def _checkpoint(self, llm: PooledLLM) -> dict[str, str]:
        """A baseline goes by its checkpoint's name, under which the files may be replaced."""
        if not llm.spec.checkpoint:
            return {}
        prints, place = self.session.pool.fingerprints, Path(llm.deployment.weights_dir)
        files = prints.model(place) if place.is_dir() else prints.file(place)
        return {"checkpoint files": digest(files, 8)}

    def _accept(
        self, llm: PooledLLM, key: Key, name: str, reference: Reference, judgement: Judgement
    ) -> Verdict:
        verdict, reason = judgement.verdict, self.session.settings.accept_reason
        if judgement.baseline is None:
            return verdict
        if judgement.excess and not reason:
            refusal = (
                f"Not accepted: {judgement.excess}. If that is intended, say why with "
                "--trtllm-accept-reason"
            )
            status = INCONCLUSIVE if verdict.status == PASSED else verdict.status
            return replace(verdict, status=status, details=(*verdict.details, refusal))
        made = self.session.provenance(llm.info, llm.spec) | self._checkpoint(llm)
        made |= {"run": self.run, "layout": llm.spec.label, "reason": reason}
        facts = thaw({**judgement.baseline.facts, "reference": reference.checksum})
        baseline = Reference(thaw(judgement.baseline.rows), facts, made)
        path = self.session.references.save(key, baseline, name)
        return replace(verdict, status=RECORDED, summary=f"accepted as the baseline in {path}")
