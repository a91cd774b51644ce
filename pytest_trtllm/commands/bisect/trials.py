"""One case, run again under other configurations.

Every trial gets the failing case's own requests and reference, whatever its options would make of
the workload.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...core.errors import ConfigError
from ...core.frozen import thaw
from ...core.precision import Precision
from ...core.spec import LLMSpec
from ...core.verdict import PASSED, REGRESSION
from ...gates.rules import decide
from ...pool.handles import PooledLLM
from ...pool.pool import Loaded
from ...runner.checker import Checker, names_of
from ...runner.flow import examine
from ...store.references import Reference
from ...tasks.drift.prompts import STEPS, Drift
from ...tasks.logged_prompts import with_prompts
from ...tasks.precision import uncovered_precision
from ...tasks.task import JudgeInputs, Task
from .evidence import Evidence, Witness, evidence_of
from .narrowing import FAILS, NO_VERDICT, PASSES

_MOST_PROMPTS = 24


@dataclass(frozen=True)
class Trial:
    """`said` is the verdict or the error. The rest is kept of a failure only."""

    outcome: str
    said: str
    witness: Witness | None = None
    loaded: Loaded | None = None
    evidence: Evidence | None = None


class Trials:
    def __init__(self, checker: Checker, spec: LLMSpec, task: Task) -> None:
        self.checker, self.session = checker, checker.session
        self.llm = self.session.llm(spec)
        if differences := self.session.checkpoints.differences(self.llm.deployment):
            raise ConfigError(differences[0].summary)
        self.task, self.key = self.session.bind(self.llm.deployment, task)
        self.reference = checker.reference(self.llm, self.task, self.key)
        if self.key:
            self.reference = with_prompts(self.reference, self.key, self.task, self.llm)
        self._first: tuple[Precision, Reference | None] | None = None

    def under(self, spec: LLMSpec | None = None) -> Trial:
        """Another spec, or else its own."""
        if spec:
            self.session.release()
        llm = self.session.variant(self.llm, spec) if spec else self.llm
        return self._judged(llm, self.task, self._inputs(llm))

    def _inputs(self, llm: PooledLLM) -> JudgeInputs:
        """The failing run's own floor where that applies, or else a looser one could pass."""
        precision = llm.info.precision
        if self._first and self._first[0] == precision:
            return JudgeInputs(self.reference, self._first[1], self.checker.alpha)
        key, names = self.key, names_of(llm)
        baseline = self.checker.baseline(key, self.reference, names) if key else None
        self._first = self._first or (precision, baseline)
        if uncovered_precision(self.reference, precision).quantized and not baseline:
            # Less quantised than the failing run, so it should be no worse than that one's.
            baseline = self._first[1]
        return JudgeInputs(self.reference, baseline, self.checker.alpha)

    def _judged(self, llm: PooledLLM, task: Task, inputs: JudgeInputs) -> Trial:
        witness = Witness(llm)
        run = examine(witness, task, inputs)
        verdict = decide(task.gate, self.checker.with_changes(llm, run))
        if verdict.status == PASSED:
            return Trial(PASSES, verdict.summary)
        if verdict.status != REGRESSION:
            return Trial(NO_VERDICT, f"{verdict.status}: {verdict.summary}")
        evidence = evidence_of(witness, task, inputs, verdict)
        return Trial(FAILS, str(verdict), witness, self.session.pool.running(llm.spec), evidence)

    def as_drift(self, failed: Trial) -> Trial | None:
        """The drift on the prompts of a task whose reference has no logprobs. Takes two loads."""
        if not failed.witness or not failed.loaded:
            return None
        llm, info = failed.witness.llm, failed.loaded.info
        sent = [e for call in failed.witness.calls for e in call if not e.request.adapter]
        judgeable = "token_ids" in info.features and not info.precision.quantized
        if not sent or not judgeable or llm.spec.oracle != "transformers":
            return None
        prompts = list(dict.fromkeys(tuple(exchange.read) for exchange in sent))[:_MOST_PROMPTS]
        steps = min(STEPS, *(exchange.request.sampling.max_new_tokens for exchange in sent))
        task, _ = self.session.bind(llm.deployment, Drift(prompts, max_new_tokens=steps))
        self.session.release()
        with self.session.oracle(llm.deployment) as oracle:
            recording = task.record(oracle)
        reference = replace(self.reference, rows=thaw(recording.rows), facts={}, provenance={})
        return self._judged(llm, task, JudgeInputs(reference, None, self.checker.alpha))
