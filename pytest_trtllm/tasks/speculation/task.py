"""The `speculation` suite: drift, and how many tokens each step of the same run gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...core import validation as check
from ...core.llm import LLM
from ...core.verdict import Finding
from ...formats.prompts import read_prompts
from .. import prompted
from ..drift.anchoring import decode_with_reanchoring
from ..drift.check import DriftCheck
from ..drift.compare import baseline_requests
from ..drift.comparison import StageComparison
from ..drift.plan import Stage
from ..drift.prompts import Drift
from ..drift.reference import DriftBaseline
from ..drift.steps import DriftRun, MeasuredRequest
from ..task import JudgeInputs, Measurements, Rows
from . import rules

STEPS = 32


class Speculation(Drift):
    """Checks that speculative decoding keeps the output, and the baseline's acceptance rate.

    `tolerance` is the share of the baseline's accepted draft tokens that may be lost.
    """

    needs_crossings = False
    # Probes bring teacher forcing, and forced tokens would take the place of the drafts.
    probed = False
    # The rules on the acceptance rate have the rest.
    drift_alpha_share = 0.5

    def __init__(
        self,
        base: Path,
        *,
        prompts: str | None = None,
        samples: prompted.Samples = None,
        max_new_tokens: int = STEPS,
        tolerance: float = 0.1,
    ) -> None:
        check.number("tolerance", tolerance, 0, 0.9)
        path = prompted.prompts_path(base, prompts, samples, "repeats.jsonl")
        name = f"speculation-{path.stem}" if prompts else "speculation"
        super().__init__(read_prompts(path, samples), max_new_tokens=max_new_tokens, name=name)
        self.tolerance = tolerance

    def send(self, llm: LLM, check: DriftCheck, stage: Stage) -> Sequence[MeasuredRequest]:
        """Send the prompts in one batch, and return their steps and their tokens per step.

        Some servers count accepted drafts only in total. So if the batch gives no tokens per step,
        each prompt is sent once more, alone, to get those.
        """
        batch = super().send(llm, check, stage)
        if any(measured.tokens_per_step for measured in batch):
            return batch
        with_rates = []
        for measured, request, path in zip(
            batch, check.requests, check.reference.paths, strict=True
        ):
            [alone] = decode_with_reanchoring(llm, [request], [path], rounds=1)
            # A gap in the rates would be judged as a request without any accepted draft.
            if alone.tokens_per_step is None:
                return batch
            with_rates.append(replace(measured, tokens_per_step=alone.tokens_per_step))
        return with_rates

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        """Return the findings on the acceptance rate, followed by those on the run's drift."""
        run: DriftRun = measured.output
        accepted = DriftBaseline.parse(inputs.baseline).requests if inputs.baseline else ()
        acceptance = rules.Acceptance(
            rates=[request.tokens_per_step for request in run.stages[""]],
            baseline=[request.tokens_per_step for request in accepted if request.tokens_per_step],
            tolerance=self.tolerance,
            alpha=inputs.alpha * (1 - self.drift_alpha_share),
            flag=measured.info.flag("speculation"),
        )
        return [*rules.judge(acceptance), *super().judge(measured, inputs)]

    def baseline_rows(self, check: DriftCheck, stage: Stage, comparison: StageComparison) -> Rows:
        """Return a baseline's rows: each request's drift by step, and its tokens per step."""
        requests = zip(
            baseline_requests(check, stage, comparison), comparison.requests, strict=True
        )
        return [
            replace(stored, tokens_per_step=round(measured.tokens_per_step or 1, 4)).to_row()
            for stored, measured in requests
        ]
