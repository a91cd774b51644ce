"""The `export` suite: is a checkpoint faithful to its original, and what did quantising cost?"""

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
from ...gates.rules import apply, deciding, fails
from ...store.datasets import checked_rows
from .. import prompted
from ..benchmarks.perplexity import passages_of
from ..task import DATA, Context, JudgeInputs, Measurements, Task
from . import cost_rules as export_cost
from . import rules as export

_KEPT = (
    "revision", "checkpoint", "device", "quantization", "kv_cache_dtype", "no_weights", "layers",
    "trust_remote_code", "derived",
)  # fmt: skip
# A budget is for `export-cost` alone. It cannot excuse the cost where that stands in for values.
_IF_SOUND = {
    "rotated": (
        "export it again. If it is meant to be this far from the model, set `derived: true` in its "
        "row, or name the export itself as the model"
    ),
    "derived": (
        "export it again. If training took it this far from the model, name the trained and "
        "unquantised weights as the model, or else the export itself"
    ),
}
_IF_EXPECTED = 'if this cost is expected, set a budget, as in suites: [{export: {budget: "10%"}}]'


@dataclass(eq=False)
class Export(Task, Checked):
    name = gate = "export"
    needs_engine = False

    file: Path | None = None
    samples: Count = 4
    tokens: int = 256

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """Return a spec that all rows of one checkpoint share, so that it is checked once."""
        if not spec.checkpoint:
            raise ConfigError(
                "the export suite holds a checkpoint against its original; name the original as "
                "the model and the export as the checkpoint"
            )
        kept = {name: getattr(spec, name) for name in _KEPT}
        if speculates_with_mtp(spec):
            # Only such a row needs the checkpoint's MTP head, so it gets a check of its own.
            kept["options"] = {"speculative_config": {"decoding_type": "MTP"}}
        return LLMSpec(spec.model, backend=EMBEDDED_BACKEND, **kept)

    def prepare(self, context: Context) -> None:
        self.derived = context.deployment.spec.derived
        self.is_export = context.deployment.is_export
        if self.file:
            name, text = self.file.name, read_text(self.file)
        else:
            rows = checked_rows(DATA / "summaries.jsonl", ["article"])
            name, text = "the bundled text", "\n\n".join(row["article"] for row in rows)
        self.passages = [one for _, one in passages_of(name, text, self.samples, self.tokens)]

    def measure(self, llm: Any, inputs: JudgeInputs, repeat: str) -> Any:
        """Compare the tensors, and run the models only for what the tensors cannot settle."""
        weights = llm.deployment.weights
        matrices, faults = llm.tensors(self._scope)
        altered = "derived" if self.derived else "rotated" if weights.stored.rotated else ""
        examined = export.Examined(matrices, faults, altered)
        has_static_scales = weights.kv_cache_dtype or any(
            recipe.inputs and recipe.inputs.static for recipe in weights.stored.recipes
        )
        if faults or not (has_static_scales or altered):
            return examined
        try:
            scale_faults, stretches = llm.on_text(self.passages, self.tokens)
        except Unsupported as error:
            return replace(examined, not_run=str(error).splitlines()[0])
        return replace(examined, faults=scale_faults, stretches=stretches)

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        examined: export.Examined = measured.first
        findings = apply(export.RULES, examined)
        if fails(findings) or not (examined.altered and examined.stretches):
            return findings
        cost_findings = export_cost.judge(self._cost(examined))
        if deciding(cost_findings).kind == PASSED:
            return findings
        return [*cost_findings, Finding(_IF_SOUND[examined.altered], kind=ADVICE)]

    @property
    def _scope(self) -> Scope:
        return "structure" if self.derived else "values"

    def _cost(self, examined: export.Examined) -> export_cost.Cost:
        return export_cost.Cost(examined.stretches, self.is_export, self.derived)


@dataclass(eq=False)
class ExportCost(Export):
    name = gate = "export-cost"

    budget: Budget = None

    def measure(self, llm: Any, inputs: JudgeInputs, repeat: str) -> Any:
        matrices, faults = llm.tensors(self._scope) if self.is_export else (0, ())
        scale_faults, stretches = llm.on_text(self.passages, self.tokens)
        return export.Examined(matrices, faults or scale_faults, stretches=stretches)

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        examined: export.Examined = measured.first
        cost = self._cost(examined)
        if self.budget is not None:
            before = cost.perplexity("before")
            points = Metric("perplexity").allowed(self.budget, before)
            cost = replace(cost, budget=100 * points / before)
        findings = export_cost.judge(cost)
        if deciding(findings).rule in ("over-rounding", "far-from-model", "gross"):
            findings.append(Finding(_IF_EXPECTED, kind=ADVICE))
        if examined.faults and not fails(findings):
            # Some damage costs nothing in float32, such as a scale that only an engine reads.
            findings += apply(export.RULES, examined)
        return findings


def from_config(
    base: Path,
    *,
    file: str | None = None,
    samples: int = 4,
    max_prompt_tokens: int = 256,
    budget: Budget = None,
) -> list[Task]:
    check.whole("max_prompt_tokens", max_prompt_tokens, 2)
    text = prompted.own_file(base, file), samples, max_prompt_tokens
    return [Export(*text), ExportCost(*text, budget)]
