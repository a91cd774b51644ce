"""summary.md, for a pull request's comment or a job's summary."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from ..core.verdict import Result
from . import run_status
from .escapes import one_line
from .results import HARMLESS, Run
from .wording import cut, some

ICONS = {"good": "✅", "bad": "❌", "neutral": "⚪"}
# A code span stops markup, links and mentions. These would end it or its table cell, or reach the
# bots and templates that read a comment's source, so their full-width twins stand in.
_TWINS = str.maketrans("`|@$<", "｀｜＠＄＜")
_MOST_LINES = 24
_HEADING = (
    "| Verdict | Model | Configuration | Task | Measured | Limit |\n|---|---|---|---|---|--:|"
)


def summary(run: Run) -> str:
    stands = run_status.standing(run)
    facts = [f"- {name}: {code(text, 400)}" for name, text in run_status.facts(run).items() if text]
    shown = run_status.worst_first(run.results)
    reasons = list(map(_reason, run_status.by_reason(r for r in shown if r.status not in HARMLESS)))
    notices = [f"- {code(text, 2_000)}" for text in run_status.notices(run)]
    # Together, the sections stay under the 65,536 characters that GitHub takes in a comment.
    return (
        f"## {ICONS[stands.tone]} Accuracy: {stands.headline}\n\n{stands.explanation}\n"
        + section("### What went wrong\n\n", reasons, 22_000)
        + section("### Notices\n\n", notices, 10_000)
        + section("### Notes\n\n", [f"- {code(note, 600)}" for note in run.notes], 6_000)
        + section(f"### Checks\n\n{_HEADING}\n", list(map(_row, shown)), 20_000)
        + section("", facts, 4_000)
    )


def section(heading: str, lines: Sequence[str], room: int) -> str:
    """As many of the lines as fit in `room` bytes, and how many do not."""
    kept = bisect_right(list(accumulate(len(line.encode()) + 1 for line in lines)), room)
    more = [f"\nand {len(lines) - kept:,} more in the report's page"] if lines[kept:] else []
    return f"\n{heading}" + "\n".join((*lines[:kept], *more, "")) if lines else ""


def code(text: str, most: int = 100) -> str:
    text = one_line(cut(text, most)).translate(_TWINS).strip()
    return f"`{text}`" if text else "-"


def _verdict(result: Result) -> str:
    """A file may hold any status."""
    words = run_status.verdict(result)
    return words if re.fullmatch("[a-z][a-z ]{0,30}", result.status) else code(words)


def _reason(alike: Sequence[Result]) -> str:
    """In an indented block, which no text can end."""
    result = alike[0]
    lines = [*result.summary.splitlines(), *result.details]
    if lines[_MOST_LINES:]:
        # What changed and the next step come last.
        lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = ["..."]
    rerun = [f"To run it again: {command}"] if (command := result.data.get("rerun")) else []
    block = [*(cut(line, 300) for line in lines), *(cut(line, 2_000) for line in rerun)]
    text = "".join(f"    {one_line(line).translate(_TWINS)}\n" for line in block)
    names = code(some([one.case or one.test for one in alike], 3), 400)
    return f"**{_verdict(result)}** in {names}\n\n{text}"


def _row(result: Result) -> str:
    verdict = f"{ICONS[run_status.tone(result.status)]} {_verdict(result)}"
    names = map(code, run_status.names(result))
    return f"| {' | '.join((verdict, *names, *run_status.figures(result)))} |"
