"""Renders the outcome of `compare` for a terminal, as Markdown, and as a page with plots."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from .escapes import one_line
from .page import render_template
from .run_status import RunStatus
from .summary import ICONS, code_span, section
from .wording import counted

# How a check in the last run compares with an earlier run.
WORSE = "WORSE"
DAMAGED = "DAMAGED"
UNKNOWN = "not compared"
SAME = "not worse"
BETTER = "better"
# The tone of each status, in the order in which checks are listed.
TONES = {WORSE: "bad", DAMAGED: "bad", UNKNOWN: "neutral", SAME: "good", BETTER: "good"}
# A mark on a plot's axis keeps so many characters from the end of a run's name.
_MAX_TICK_LENGTH = 12


@dataclass(frozen=True)
class CheckHistory:
    """One check over all runs. The last run is compared with the first in which the check passed.

    Attributes:
        status: One of the keys of TONES.
        text: The difference between those two runs, in words.
        unit: The name of the metric in `values`.
        values: The metric in each run, or None where a run lacks it.
        moved: The index of the earliest run that differs significantly from the first, or None.
        crept: Whether that difference built up gradually, so that no single run made it.
        changes: The versions and settings that differ between the first run and the last.
        suspects: The versions and settings that were new in the run `moved`, or up to that run if
            the check crept.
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
    def values_text(self) -> str:
        """The metric in each run, separated by spaces, with "-" for a run that lacks it."""
        return " ".join("-" if value is None else f"{value:.4g}" for value in self.values)

    @property
    def points(self) -> list[tuple[int, float, float]]:
        """For each run that has a value, its index and its x and y in a plot of side 1."""
        top, bottom = self.axis_range
        last_index = len(self.values) - 1
        return [
            (index, index / last_index, (top - value) / (top - bottom))
            for index, value in enumerate(self.values)
            if value is not None
        ]

    @property
    def axis_range(self) -> tuple[float, float]:
        """The values at the top and at the bottom of the plot, with some padding."""
        values = [value for value in self.values if value is not None] or [0.0]
        padding = (max(values) - min(values)) / 10 + max(map(abs, values)) / 100
        padding = padding or 1.0
        return max(values) + padding, min(values) - padding


@dataclass(frozen=True)
class RunComparison:
    """The history of every check over several runs.

    `names` and `dates` have the name and the start of each run, in order. `last_run_problem` is the
    status of the last run if that failed or was partial, and otherwise None.
    """

    names: Sequence[str]
    dates: Sequence[str]
    checks: Sequence[CheckHistory]
    last_run_problem: RunStatus | None = None

    @property
    def status(self) -> RunStatus:
        """The overall outcome: good only if the last run is complete, passes and is no worse."""
        counts = Counter(check.status for check in self.checks)
        compared = counts[WORSE] + counts[SAME] + counts[BETTER]
        if compared:
            worse = counted(counts[WORSE], "check")
            text = f"{worse} got significantly worse, of {compared:,} compared."
            if counts[UNKNOWN]:
                text += f" {counts[UNKNOWN]:,} more could not be compared."
        else:
            text = "The last run has no check that could be compared with an earlier run's."
        if counts[DAMAGED]:
            text += f" Checks whose stored figures are damaged: {counts[DAMAGED]:,}."
        if self.last_run_problem:
            text += f" The last run's own verdict is {self.last_run_problem.headline}."

        if counts[WORSE]:
            return RunStatus("bad", WORSE, text)
        if self.last_run_problem:
            return RunStatus("bad", f"LAST RUN {self.last_run_problem.headline}", text)
        if counts[DAMAGED]:
            return RunStatus("bad", DAMAGED, text)
        if not compared:
            return RunStatus("bad", "NOTHING COMPARED", text)
        return RunStatus("good", "NOT WORSE", text)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Up to six marks for a plot's x axis: a place from 0 to 1, and a run's short name."""
        last_index = len(self.dates) - 1
        indices = sorted({round(last_index * step / 5) for step in range(6)})
        labels = [PurePath(name).name[-_MAX_TICK_LENGTH:] for name in self.names]
        return [(index / last_index, labels[index]) for index in indices]

    @property
    def overview(self) -> str:
        """A line that names the first run and the last, with their dates."""
        first, last = (f"{self.names[index]} ({self.dates[index]})" for index in (0, -1))
        return f"{len(self.names)} runs, from {first} to {last}"

    def details(self, check: CheckHistory) -> Iterator[str]:
        """Yield lines that list what changed for a check and, over three or more runs, when."""
        if len(self.dates) > 2:
            if check.unit:
                yield f"{check.unit} by run: {check.values_text}"
            if check.moved:
                verb = "crept, and first differed significantly" if check.crept else "moved"
                yield f"it {verb} in {self.names[check.moved]} ({self.dates[check.moved]})"
                yield from (f"changed by then: {change}" for change in check.suspects)
        yield from (f"changed: {change}" for change in check.changes)

    def lines(self) -> Iterator[str]:
        """Yield the lines of the comparison for a terminal, ending with the overall outcome."""
        yield one_line(self.overview)
        for check in self.checks:
            yield one_line(f"{check.status}: {check.name}: {check.text}")
            yield from (one_line(f"  {line}") for line in self.details(check))
        yield f"{self.status.headline}: {self.status.explanation}"

    def markdown(self) -> str:
        """Return the comparison as Markdown, short enough to post as a comment on GitHub."""
        status = self.status
        items = [
            f"- {ICONS[TONES[check.status]]} {check.status}: {code_span(check.name, 200)}: "
            + "\n  - ".join(code_span(line, 300) for line in (check.text, *self.details(check)))
            for check in self.checks
        ]
        title = f"## {ICONS[status.tone]} Against earlier runs: {status.headline}"
        overview = code_span(self.overview, 600)
        return f"{title}\n\n{overview}\n\n{status.explanation}\n{section('', items, 60_000)}"

    def page(self) -> str:
        """Return the comparison as an HTML page, with a plot of each check's history."""
        return render_template("history.html", comparison=self, status=self.status, tones=TONES)
