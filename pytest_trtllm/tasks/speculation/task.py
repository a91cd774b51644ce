"""The `speculation` suite: drift, and how many tokens each step of the same run gives."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ...core import validation as check
from ...core.verdict import Finding
from ...formats.prompts import read_prompts
from .. import prompted
from ..drift.comparison import Comparison
from ..drift.driver import Stage
from ..drift.prompts import Drift
from ..task import JudgeInputs, Measurements, Rows
from . import rules as acceptance

STEPS = 32


class Speculation(Drift):
    """`tolerance` is the share of the baseline's accepted draft tokens that may be lost."""

    # Forced tokens would take the place of the drafts.
    needs_crossings = probed = False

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
        path = prompted.chosen(base, prompts, samples, "repeats.jsonl")
        name = f"speculation-{path.stem}" if prompts else "speculation"
        super().__init__(read_prompts(path, samples), max_new_tokens=max_new_tokens, name=name)
        self.tolerance = tolerance

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        inputs = replace(inputs, alpha=inputs.alpha / 2)
        run = acceptance.Acceptance(
            [one.tokens_per_step for one in measured.first.stages[""]],
            [row["tokens_per_step"] for row in inputs.baseline.rows] if inputs.baseline else (),
            self.tolerance,
            inputs.alpha,
            measured.info.flag("speculation"),
        )
        return [*acceptance.judge(run), *super().judge(measured, inputs)]

    def baseline_rows(self, stage: Stage, run: Comparison, inputs: JudgeInputs) -> Rows:
        pairs = zip(super().baseline_rows(stage, run, inputs), run.requests, strict=True)
        return [dict(row, tokens_per_step=round(one.tokens_per_step or 1, 4)) for row, one in pairs]
