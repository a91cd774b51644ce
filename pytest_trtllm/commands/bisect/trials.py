"""Runs one case again under other configurations.

Every trial gets the failing case's own requests and reference, even if its options would lead to a
different workload.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...core.errors import ConfigError
from ...core.frozen import thaw
from ...core.load_rounding import LoadRounding
from ...core.precision import Precision
from ...core.spec import LLMSpec
from ...core.verdict import ADVICE, PASSED, REGRESSION
from ...gates.rules import decide
from ...pool.handles import PooledLLM
from ...pool.pool import LoadedWorker
from ...runner.baselines import engine_baseline_names
from ...runner.checker import Checker
from ...runner.flow import examine
from ...runner.load_rounding import confirm_rounding
from ...store.references import Reference
from ...tasks.drift.prompts import STEPS, Drift
from ...tasks.logged_prompts import with_prompts
from ...tasks.precision import uncovered_precision
from ...tasks.task import JudgeInputs, Task
from .evidence import Evidence, RecordingLLM, collect_evidence
from .narrowing import FAILS, NO_VERDICT, PASSES

_MAX_DRIFT_PROMPTS = 24


@dataclass(frozen=True)
class Trial:
    """The outcome of running the case under one configuration.

    Attributes:
        outcome: FAILS, PASSES or NO_VERDICT. The last three fields are set only for FAILS.
        message: The verdict or the error, as text.
        recording: The requests that the engine was sent, and its replies.
        loaded: The engine as it was loaded.
        evidence: What a script needs to show the failure, or None if a script could not see it.
    """

    outcome: str
    message: str
    recording: RecordingLLM | None = None
    loaded: LoadedWorker | None = None
    evidence: Evidence | None = None


def _weights(llm: PooledLLM) -> tuple[str, LoadRounding | None]:
    """Return the folder of an engine's weights, and how it rounds them at load."""
    return llm.deployment.weights_dir, llm.deployment.rounding


class TrialRunner:
    """Runs one task against one reference, on the failing configuration and on variants of it."""

    def __init__(self, checker: Checker, spec: LLMSpec, task: Task) -> None:
        self.checker = checker
        self.session = checker.session
        self.llm = self.session.llm(spec)
        differences = self.session.checkpoints.differences(self.llm.deployment)
        if differences:
            raise ConfigError(differences[0].summary)
        confirm_rounding(self.llm)
        self._unbound_task = task
        self.task, self.key = self.session.bind(self.llm.deployment, task)
        self.reference = checker.reference(self.llm, self.task, self.key)
        if self.key:
            self.reference = with_prompts(self.reference, self.key, self.task, self.llm)
        # Those of the first trial, which is the configuration that fails.
        self._first_precision: Precision | None = None
        self._first_baseline: Reference | None = None

    def run(self, spec: LLMSpec | None = None) -> Trial:
        """Run the task on a newly loaded engine with this spec, or by default on the original."""
        llm = self.llm
        if spec:
            self.session.release()
            llm = self.session.variant(self.llm, spec)
            confirm_rounding(llm)
        if self.key and self.key.is_dequantised and _weights(llm) != _weights(self.llm):
            # A healthy engine would fail against the reference of other weights than its own.
            return TrialRunner(self.checker, llm.spec, self._unbound_task).run()
        return self._run_task(llm, self.task, self._judge_inputs(llm))

    def _judge_inputs(self, llm: PooledLLM) -> JudgeInputs:
        """Return the reference and the baseline to judge a trial's engine against.

        An engine of the first trial's precision gets that trial's baseline, as it could otherwise
        pass just because its own is looser.
        """
        precision = llm.info.precision
        if precision == self._first_precision:
            return JudgeInputs(self.reference, self._first_baseline, self.checker.alpha)
        names = engine_baseline_names(llm)
        baseline = self.checker.baseline(self.key, self.reference, names) if self.key else None
        if self._first_precision is None:
            self._first_precision, self._first_baseline = precision, baseline
        if uncovered_precision(self.reference, precision).quantized and not baseline:
            # It is less quantised than the failing engine, so it should meet that one's baseline.
            baseline = self._first_baseline
        return JudgeInputs(self.reference, baseline, self.checker.alpha)

    def _run_task(self, llm: PooledLLM, task: Task, inputs: JudgeInputs) -> Trial:
        """Measure and judge a task on an engine, and collect a script's evidence if it fails."""
        recording = RecordingLLM(llm)
        check_run = examine(recording, task, inputs)
        findings = self.checker.findings_with_changes(llm, check_run)
        # A verdict's next steps are for a test run, and one of them is this very command.
        verdict = decide(task.gate, [finding for finding in findings if finding.kind != ADVICE])
        if verdict.status == PASSED:
            return Trial(PASSES, verdict.summary)
        if verdict.status != REGRESSION:
            return Trial(NO_VERDICT, f"{verdict.status}: {verdict.summary}")
        evidence = collect_evidence(recording, task, inputs, verdict)
        return Trial(FAILS, str(verdict), recording, self.session.pool.running(llm.spec), evidence)

    def run_as_drift(self, failed: Trial) -> Trial | None:
        """Run a drift check on the prompts of a failed trial whose reference has no logprobs.

        This loads the oracle and then the engine. Returns None if there are no usable prompts, or
        if drift cannot be judged, as for a quantised engine or one without token ids.
        """
        if not failed.recording or not failed.loaded:
            return None
        llm, info = failed.recording.llm, failed.loaded.info
        exchanges = [
            exchange
            for call in failed.recording.calls
            for exchange in call
            if not exchange.request.adapter
        ]
        can_judge = "token_ids" in info.features and not info.precision.quantized
        if not exchanges or not can_judge or llm.spec.oracle != "transformers":
            return None
        prompts = list(dict.fromkeys(tuple(exchange.prompt_ids) for exchange in exchanges))
        steps = min(STEPS, *(exchange.request.sampling.max_new_tokens for exchange in exchanges))
        drift = Drift(prompts[:_MAX_DRIFT_PROMPTS], max_new_tokens=steps)
        task, _ = self.session.bind(llm.deployment, drift)
        self.session.release()
        with self.session.oracle(llm.deployment) as oracle:
            recorded = task.record(oracle)
        reference = replace(self.reference, rows=thaw(recorded.rows), facts={}, provenance={})
        return self._run_task(llm, task, JudgeInputs(reference, None, self.checker.alpha))
