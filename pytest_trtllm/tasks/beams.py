"""The `beams` suite: for each width, drift and ROUGE on an engine loaded for that width."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.llm import EngineInfo
from ..core.spec import LLMSpec
from ..gates.paired import Budget
from .beam_drift import BeamDrift, without_beams
from .drift.prompts import Drift
from .summarization import FIRST_ARTICLES, Summarization, articles
from .task import JudgeInputs, Task


class BeamSummarization(Summarization):
    """The best beam is the summary."""

    def __init__(
        self, rows: Sequence[Mapping[str, Any]], width: int, length_penalty: float, **settings: Any
    ) -> None:
        super().__init__(rows, **settings)
        self.sampling = replace(self.sampling, beam_width=width, length_penalty=length_penalty)

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        return replace(spec, max_beam_width=self.sampling.beam_width)

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        more = ["length_penalty"] if self.sampling.length_penalty else []
        return without_beams(info, *more)


def from_config(
    base: Path,
    *,
    widths: Sequence[int] = (1, 2, 4),
    file: str | None = None,
    samples: int | None = None,
    searches: int | None = None,
    template: str | None = None,
    max_new_tokens: int = 40,
    length_penalty: float = 0.0,
    budget: Budget = None,
) -> list[Task]:
    if not isinstance(widths, list | tuple) or not widths:
        raise ConfigError(f"widths is {widths!r}; give a list such as [1, 2, 4]")
    for width in widths:
        check.whole("a beam width", width, 1)
    check.whole("samples", samples, 2, optional=True)
    check.whole("searches", searches, 2, optional=True)
    rows, own = articles(base, file)
    if len(rows) < (samples or 0):
        raise ConfigError(f"there are {len(rows)} articles; lower samples ({samples})")
    rows, ours = rows[:samples], not own and not samples
    if len(rows) < (searches or 0):
        raise ConfigError(f"{len(rows)} articles are taken; lower searches ({searches})")
    settings: dict[str, Any]
    settings = {"template": template, "max_new_tokens": max_new_tokens, "budget": budget}
    greedy = Summarization(rows, name=f"summarization{own}", **settings)
    searched = Summarization(
        rows[: searches or (FIRST_ARTICLES if ours else None)], template=template
    )
    tasks: list[Task] = []
    for width in dict.fromkeys(widths):
        if width == 1:
            # The tasks of the drift and summarization suites, so that they share references.
            tasks += [Drift.short(), greedy]
            continue
        name = f"beams-{width}{own}"
        tasks += [
            BeamDrift(searched, width, f"{name}-drift"),
            BeamSummarization(rows, width, length_penalty, name=f"{name}-rouge", **settings),
        ]
    return [t.with_earlier() if ours and isinstance(t, Summarization) else t for t in tasks]
