"""Checking one task on one engine: find or record the reference, judge, and accept if asked."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

from ..core.errors import ConfigError, StaleReference
from ..core.frozen import thaw
from ..core.spec import short_name
from ..core.verdict import INCONCLUSIVE, PASSED, RECORDED, Result, Verdict
from ..runtime.conflicts import check_demand
from ..runtime.handles import PooledLLM
from ..store.references import Key, Reference
from ..tasks.task import Judgement, Standard, Task
from .session import Session, demand_of, provenance

FALSE_ALARMS_PER_RUN = 0.01
_NO_REFERENCE = Reference((), {}, {})


@dataclass(frozen=True)
class Checker:
    """`checks` share the run's false alarms. `run` is the same in all its xdist workers."""

    session: Session
    checks: int
    run: str
    record_command: str

    def check(self, llm: PooledLLM, task: Task) -> tuple[Verdict, Result]:
        if not isinstance(llm, PooledLLM) or not isinstance(task, Task):
            raise ConfigError(
                "check takes an LLM from the `llm` or `llm_factory` fixture, then a task such "
                "as Drift([...])"
            )
        task, key = self.session.bind(llm.deployment, task)
        reference = self._reference(llm, task, key) if key else _NO_REFERENCE
        if demand := demand_of(reference):
            check_demand(llm.spec, llm.deployment.shape, demand)
        info = llm.info
        tokens, started = llm.generated_tokens, time.monotonic()
        standard = Standard(reference, None, FALSE_ALARMS_PER_RUN / self.checks)
        verdict = (
            self._verdict(llm, task, key, standard) if key else task.judge(llm, standard).verdict
        )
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
            provenance={
                **provenance(info),
                "settings": thaw(info.settings),
                "alpha": standard.alpha,
            },
        )

    def _reference(self, llm: PooledLLM, task: Task, key: Key) -> Reference:
        references = self.session.references
        found = references.find(key)
        if not found and self.session.settings.record:
            self.session.record(llm.deployment, task, key)
            found = references.find(key)
        if not found:
            absence = references.absence(key)
            raise type(absence)(f"{absence}\nTo record it: {self.record_command}")
        return found

    def _verdict(self, llm: PooledLLM, task: Task, key: Key, standard: Standard) -> Verdict:
        references = self.session.references
        checkpoint = short_name(llm.spec.checkpoint or llm.spec.name)
        name = f"{llm.info.backend}-{checkpoint}-{llm.info.precision}"
        if self.session.settings.accept:
            # Layouts share a baseline: the first to come sets it, and the rest are judged by it.
            with references.guard(f"{key.stem}.{name}"):
                earlier = references.find(key, name)
                if not earlier or earlier.provenance.get("run") != self.run:
                    judgement = task.judge(llm, replace(standard, accepting=True))
                    return self._accept(llm, key, name, standard.reference, judgement)
        baseline = references.find(key, name)
        if baseline and baseline.facts["reference"] != standard.reference.checksum:
            raise StaleReference(
                f"the baseline {name} of {key.stem} was accepted against another recording of "
                "its reference; run a version that you trust with --trtllm-accept"
            )
        return task.judge(llm, replace(standard, baseline=baseline)).verdict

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
        made = provenance(llm.info) | {"run": self.run, "layout": llm.spec.label, "reason": reason}
        facts = thaw({**judgement.baseline.facts, "reference": reference.checksum})
        baseline = Reference(thaw(judgement.baseline.rows), facts, made)
        path = self.session.references.save(key, baseline, name)
        return replace(verdict, status=RECORDED, summary=f"accepted as the baseline in {path}")
