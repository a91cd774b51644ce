"""Runs side by side: for a terminal, as Markdown, and as a page with plots."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .escapes import one_line
from .page import rendered
from .run_status import Standing
from .summary import ICONS, code, section

WORSE, SAME, BETTER, UNKNOWN = "WORSE", "not worse", "better", "not compared"
DAMAGED = "DAMAGED"
TONES = {WORSE: "bad", DAMAGED: "bad", UNKNOWN: "neutral", SAME: "good", BETTER: "good"}


@dataclass(frozen=True)
class History:
    """One check. `status` and `text` are of the last run against the first that passed.

    `changes` lists all that differs between those two. `values` has a figure for each run, in
    `unit`. `moved` is the earliest run that differs significantly from the first, and `suspects`
    lists what was new in it. If the check `crept`, no single run made that difference.
    """

    name: str
    status: str
    text: str
    unit: str
    values: Sequence[float | None]
    moved: int | None = None
    crept: bool = False
    changes: Sequence[str] = ()
    suspects: Sequence[str] = ()

    @property
    def series(self) -> str:
        return " ".join("-" if value is None else f"{value:.4g}" for value in self.values)

    @property
    def points(self) -> list[tuple[int, float, float]]:
        """Each run's number, and its place in a square of side 1."""
        top, bottom = self.range
        known = ((at, value) for at, value in enumerate(self.values) if value is not None)
        return [(at, at / (len(self.values) - 1), (top - v) / (top - bottom)) for at, v in known]

    @property
    def range(self) -> tuple[float, float]:
        known = [value for value in self.values if value is not None] or [0.0]
        room = (max(known) - min(known)) / 10 + max(map(abs, known)) / 100 or 1.0
        return max(known) + room, min(known) - room


@dataclass(frozen=True)
class Comparison:
    """`dates` are the runs', in order. `shortfall` is the last run's standing if it is no pass."""

    dates: Sequence[str]
    checks: Sequence[History]
    shortfall: Standing | None = None

    @property
    def standing(self) -> Standing:
        """Return a good standing only if the last run is complete, passes and is no worse."""
        counts = Counter(check.status for check in self.checks)
        compared = counts[WORSE] + counts[SAME] + counts[BETTER]
        why = "The last run has no check that could be compared with an earlier run's."
        if compared:
            why = f"Checks that are significantly worse: {counts[WORSE]:,} of {compared:,}."
            if counts[UNKNOWN]:
                why += f" {counts[UNKNOWN]:,} more could not be compared."
        if counts[DAMAGED]:
            why += f" Checks whose stored figures are damaged: {counts[DAMAGED]:,}."
        if self.shortfall:
            why += f" The last run is no pass by itself. {self.shortfall.explanation}"
        if counts[WORSE]:
            return Standing("bad", WORSE, why)
        if self.shortfall:
            return Standing("bad", f"LAST RUN {self.shortfall.headline}", why)
        if counts[DAMAGED]:
            return Standing("bad", DAMAGED, why)
        if not compared:
            return Standing("bad", "NOTHING COMPARED", why)
        return Standing("good", "NOT WORSE", why)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        last = len(self.dates) - 1
        shown = sorted({round(last * step / 5) for step in range(6)})
        return [(at / last, f"{at + 1}: {self.dates[at][5:10]}") for at in shown]

    def details(self, check: History) -> Iterator[str]:
        if self.dates[2:] and check.unit:
            yield f"{check.unit} by date: {check.series}"
        if self.dates[2:] and check.moved:
            how = "crept, and first differed significantly" if check.crept else "moved"
            yield f"it {how} in run {check.moved + 1}, of {self.dates[check.moved]}"
            yield from (f"changed by then: {change}" for change in check.suspects)
        yield from (f"changed: {change}" for change in check.changes)

    def lines(self) -> Iterator[str]:
        yield one_line(f"{len(self.dates)} runs, from {self.dates[0]} to {self.dates[-1]}")
        for check in self.checks:
            yield one_line(f"{check.status}: {check.name}: {check.text}")
            yield from (one_line(f"  {line}") for line in self.details(check))
        yield f"{self.standing.headline}: {self.standing.explanation}"

    def markdown(self) -> str:
        stands = self.standing
        items = [
            f"- {ICONS[TONES[check.status]]} {check.status}: {code(check.name, 200)}: "
            + "\n  - ".join(code(line, 300) for line in (check.text, *self.details(check)))
            for check in self.checks
        ]
        title = f"## {ICONS[stands.tone]} Against earlier runs: {stands.headline}"
        return f"{title}\n\n{stands.explanation}\n{section('', items, 60_000)}"

    def page(self) -> str:
        return rendered("history.html", comparison=self, tones=TONES)
