"""The `export` suite: is a checkpoint faithful to its original, and what did quantising cost?

Neither check loads an engine. In its place, `measure` gets a handle on the checkpoint's files.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...core import validation as check
from ...core.capabilities import EMBEDDED_BACKEND
from ...core.components import speculates_with_mtp
from ...core.errors import ConfigError, Unsupported
from ...core.quantization import Scope
from ...core.spec import LLMSpec
from ...core.validation import Checked, Count
from ...core.verdict import ADVICE, PASSED, Finding
from ...formats.text import read_text
from ...gates.paired import Budget, Metric
from ...gates.rules import apply, deciding_finding, fails
from ...store.datasets import checked_rows
from .. import prompted
from ..benchmarks.perplexity import passages_of
from ..task import DATA, Context, JudgeInputs, Measurements, Task
from . import cost_rules, rules
from .cost_rules import Cost
from .rules import ExportInspection

# The fields of a row that bear on its files. The others are only about its engine.
_FILE_FIELDS = (
    "revision", "checkpoint", "device", "quantization", "kv_cache_dtype", "no_weights", "layers",
    "trust_remote_code", "derived",
)  # fmt: skip
# A budget is for `export-cost` alone. It cannot excuse the cost where that stands in for values.
_ADVICE_BY_ALTERATION = {
    "rotated": (
        "export it again. If it is meant to be this far from the model, set `derived: true` in its "
        "row, or name the export itself as the model"
    ),
    "derived": (
        "export it again. If training took it this far from the model, name the trained and "
        "unquantised weights as the model, or else the export itself"
    ),
}
_SET_A_BUDGET = 'if this cost is expected, set a budget, as in suites: [{export: {budget: "10%"}}]'
_RULES_REPLACED_BY_BUDGET = ("over-rounding", "far-from-model", "gross")


@dataclass(eq=False)
class Export(Task, Checked):
    """Checks that a quantised checkpoint's tensors are faithful to the original model's.

    Where the tensors cannot settle that, both models run on `samples` passages of up to `tokens`
    tokens, from `file` or else from a bundled text.
    """

    name = gate = "export"
    needs_engine = False

    file: Path | None = None
    samples: Count = 4
    tokens: int = 256

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """Return a spec that all rows of one checkpoint share, so that it is checked once."""
        if not spec.checkpoint:
            raise ConfigError(
                "the export suite compares a checkpoint with its original; name the original as "
                "the model and the export as the checkpoint"
            )
        fields = {name: getattr(spec, name) for name in _FILE_FIELDS}
        if speculates_with_mtp(spec):
            # Only such a row needs the checkpoint's MTP head, so it gets a check of its own.
            fields["options"] = {"speculative_config": {"decoding_type": "MTP"}}
        return LLMSpec(spec.model, backend=EMBEDDED_BACKEND, **fields)

    def prepare(self, context: Context) -> None:
        """Read the passages of text, and note whether the checkpoint is derived or quantised."""
        self.derived = context.deployment.spec.derived
        self.is_export = context.deployment.is_export
        if self.file:
            name, text = self.file.name, read_text(self.file)
        else:
            rows = checked_rows(DATA / "summaries.jsonl", ["article"])
            name, text = "the bundled text", "\n\n".join(row["article"] for row in rows)
        named_passages = passages_of(name, text, self.samples, self.tokens)
        self.passages = [passage for _, passage in named_passages]

    def measure(self, llm: Any, inputs: JudgeInputs) -> ExportInspection:
        """Compare the tensors, and run the models only for what the tensors cannot settle.

        That is static activation or KV cache scales, and the values of a rotated or derived export.
        """
        weights = llm.deployment.weights
        matrices, faults = llm.tensors(self._scope)
        alteration = ""
        if self.derived:
            alteration = "derived"
        elif weights.stored.rotated:
            alteration = "rotated"
        inspection = ExportInspection(matrices, faults, alteration)
        has_static_scales = weights.kv_cache_dtype or any(
            recipe.inputs and recipe.inputs.static for recipe in weights.stored.recipes
        )
        if faults or not (has_static_scales or alteration):
            return inspection
        try:
            scale_faults, stretches = llm.on_text(self.passages, self.tokens)
        except Unsupported as error:
            return replace(inspection, run_error=str(error).splitlines()[0])
        return replace(inspection, faults=scale_faults, stretches=stretches)

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        """Return the findings on the export's tensors.

        If a rotated or derived export costs too much on the text, return those findings instead.
        """
        inspection: ExportInspection = measured.output
        findings = apply(rules.RULES, inspection)
        if fails(findings) or not (inspection.alteration and inspection.stretches):
            return findings
        cost_findings = cost_rules.judge(self._cost(inspection))
        if deciding_finding(cost_findings).kind == PASSED:
            return findings
        return [*cost_findings, Finding(_ADVICE_BY_ALTERATION[inspection.alteration], kind=ADVICE)]

    @property
    def _scope(self) -> Scope:
        """Return what to compare of the tensors: their values, or if derived their structure."""
        return "structure" if self.derived else "values"

    def _cost(self, inspection: ExportInspection) -> Cost:
        """Return what the checkpoint cost on the text, with no budget set."""
        return Cost(inspection.stretches, has_rounding=self.is_export, derived=self.derived)


@dataclass(eq=False)
class ExportCost(Export):
    """Measures what quantisation costs on a text, in perplexity and KL from the original model.

    `budget` is the rise of perplexity that is allowed, in points or as a percentage. Without one,
    the cost is compared with that of round-to-nearest quantisation to the same format.
    """

    name = gate = "export-cost"

    budget: Budget = None

    def measure(self, llm: Any, inputs: JudgeInputs) -> ExportInspection:
        """Run both models on the text, and compare their tensors if the checkpoint is quantised."""
        matrices, faults = llm.tensors(self._scope) if self.is_export else (0, ())
        scale_faults, stretches = llm.on_text(self.passages, self.tokens)
        return ExportInspection(matrices, faults or scale_faults, stretches=stretches)

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        """Return the findings on the cost, and on damaged tensors if the cost does not fail."""
        inspection: ExportInspection = measured.output
        cost = self._cost(inspection)
        if self.budget is not None:
            allowed_rise = Metric("perplexity").allowed(self.budget, cost.original_perplexity)
            cost = replace(cost, budget=100 * allowed_rise / cost.original_perplexity)
        findings = cost_rules.judge(cost)
        if deciding_finding(findings).rule in _RULES_REPLACED_BY_BUDGET:
            findings.append(Finding(_SET_A_BUDGET, kind=ADVICE))
        if inspection.faults and not fails(findings):
            # Some damage costs nothing in float32, such as a scale that only an engine reads.
            findings += apply(rules.RULES, inspection)
        return findings


def from_config(
    base: Path,
    *,
    file: str | None = None,
    samples: int = 4,
    max_prompt_tokens: int = 256,
    budget: Budget = None,
) -> list[Task]:
    """Return the `export` suite's two tasks: the check of the tensors, and that of the cost.

    Both use `samples` passages of the text in `file`, relative to the config's folder `base`.
    """
    check.whole("max_prompt_tokens", max_prompt_tokens, 2)
    path = prompted.optional_file_path(base, file)
    return [
        Export(path, samples, max_prompt_tokens),
        ExportCost(path, samples, max_prompt_tokens, budget),
    ]
