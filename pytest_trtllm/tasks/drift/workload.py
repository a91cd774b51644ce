"""Plans whose prompts are cut from the filler text, each to an exact length."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ...core.frozen import thaw
from ...core.generation import Request
from ...core.llm import EngineInfo, Oracle
from ...core.measurements import Measurements
from ...core.verdict import Finding
from ...gates.distance import LEVELS
from ...gates.rules import note
from ...store.references import Reference
from .. import oracle_paths
from ..task import JudgeInputs, Recording
from . import filler, length_boundaries
from .driver import DriftTask, Stage
from .filler import Filler, Item


class Workload(DriftTask):
    """A subclass sets `items` in `prepare`."""

    items: Sequence[Item] = ()
    levels: Sequence[str] = LEVELS

    def identity(self) -> Mapping[str, Any]:
        return filler.identity_of(self.items)

    def record(self, oracle: Oracle) -> Recording:
        text = Filler.of(oracle)
        requests = oracle_paths.within_features(oracle.info, map(text.request, self.items))
        recording = oracle_paths.record(oracle, requests, self.levels)
        return Recording(recording.rows, {**recording.facts, "filler": thaw(text)})

    def planned(self, reference: Reference) -> list[Request]:
        return list(map(Filler.stored(reference).request, self.items))

    def labels(self, stage: Stage, index: int) -> tuple[str, str]:
        return f"request {index} ({self.items[index].length + stage.given} tokens)", ""

    def fits(self, info: EngineInfo, index: int) -> bool:
        return length_boundaries.fits(info, self.items[index].total)

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        if not {"token_ids", "prefix"} <= set(info.features):
            return "the engine does not take and give token ids; use the similarity suite"
        return super().obstacle(info, inputs)

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        unfit = sum(not length_boundaries.fits(measured.info, item.total) for item in self.items)
        line = f"{unfit} of {len(self.items)} requests are too long for the engine, and not sent"
        return [*super().judge(measured, inputs), note(line if unfit else "")]
