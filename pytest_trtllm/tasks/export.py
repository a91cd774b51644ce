"""The `export` suite: is a checkpoint faithful to its original, and what did quantising cost?"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.capabilities import EMBEDDED_BACKEND
from ..core.errors import ConfigError
from ..core.spec import LLMSpec
from ..core.validation import Checked, Count
from ..core.verdict import Finding
from ..formats.text import read_text
from ..gates import export
from ..gates.paired import Budget, Metric
from ..gates.rules import apply
from ..store.datasets import checked_rows
from . import prompted
from .benchmarks.perplexity import passages_of
from .task import DATA, Context, JudgeInputs, Measurements, Task

_KEPT = (
    "revision", "checkpoint", "device", "quantization", "kv_cache_dtype", "no_weights", "layers",
    "trust_remote_code",
)  # fmt: skip


@dataclass(eq=False)
class Export(Task, Checked):
    name = gate = "export"
    needs_engine = False

    file: Path | None = None
    samples: Count = 4
    tokens: int = 256

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """All rows of one checkpoint ask the same."""
        if not spec.checkpoint:
            raise ConfigError(
                "the export suite holds a checkpoint against its original; name the original as "
                "the model and the export as the checkpoint"
            )
        kept = {name: getattr(spec, name) for name in _KEPT}
        return LLMSpec(spec.model, backend=EMBEDDED_BACKEND, **kept)

    def prepare(self, context: Context) -> None:
        if self.file:
            name, text = self.file.name, read_text(self.file)
        else:
            rows = checked_rows(DATA / "summaries.jsonl", ["article"])
            name, text = "the bundled text", "\n\n".join(row["article"] for row in rows)
        self.passages = [one for _, one in passages_of(name, text, self.samples, self.tokens)]

    def measure(self, llm: Any, inputs: JudgeInputs, repeat: str) -> Any:
        """The models only run where the tensors cannot settle it."""
        stored = llm.deployment.weights.stored
        matrices, faults = llm.tensors()
        found = export.Examined(matrices, faults, stored.rotated)
        scaled = llm.deployment.weights.kv_cache_dtype or any(
            recipe.inputs and recipe.inputs.static for recipe in stored.recipes
        )
        if found.damage or not (scaled or found.incomparable):
            return found
        scales, rows = llm.on_text(self.passages, self.tokens)
        return export.Examined(matrices, [*faults, *scales], stored.rotated, export.Cost.of(rows))

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        return apply(export.RULES, measured.first)


@dataclass(eq=False)
class ExportCost(Export):
    name = gate = "export-cost"

    budget: Budget = None

    def measure(self, llm: Any, inputs: JudgeInputs, repeat: str) -> export.Cost:
        return export.Cost.of(llm.on_text(self.passages, self.tokens)[1])

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        cost, budget = measured.first, self.budget
        rise = None if budget is None else Metric("perplexity").allowed(budget, cost.before)
        return export.judge_cost(cost, rise and 100 * rise / cost.before)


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
