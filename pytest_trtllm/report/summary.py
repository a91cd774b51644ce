"""summary.md, for a pull request's comment or a job's summary."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from ..core.verdict import Result
from . import run_status
from .escapes import one_line
from .results import HARMLESS, Run

# In bytes. Together they stay under the 65,536 characters that GitHub takes in a comment.
_ROOM = {"list": 2_000, "notices": 14_000, "notes": 6_000, "reasons": 16_000, "table": 22_000}
_ICONS = {"good": "✅", "bad": "❌", "neutral": "⚪"}
# A code span stops markup, links and mentions. These would end it or its table cell, or reach the
# bots and templates that read a comment's source, so their full-width twins stand in.
_TWINS = str.maketrans("`|@$<", "｀｜＠＄＜")
_HEADING = (
    "| Verdict | Model | Configuration | Task | Measured | Limit |\n|---|---|---|---|--:|--:|"
)


def summary(run: Run) -> str:
    stands = run_status.standing(run)
    counts = (f"{count:,} {_status(status)}" for status, count in sorted(run.counts.items()))
    engines = _within("list", map(_code, run_status.engines(run)))
    facts = [
        f"Results: {', '.join(_within('list', counts)) or 'none'}",
        f"Engines: {', '.join(engines) or 'none was judged'}",
        run.started and f"Started: {_code(run.started)}",
        run.limits and f"Judged again with {_code(run_status.limits_text(run))}",
    ]
    shown = [result for result in run_status.worst_first(run.results) if result.status != "ran"]
    reasons = _within("reasons", (_reason(r) for r in shown if r.status not in HARMLESS))
    notices = _within("notices", (_code(text, 2_000) for text in run_status.notices(run)))
    notes = _within("notes", (_code(note, 600) for note in run.notes))
    blocks = [
        f"## {_ICONS[stands.tone]} Accuracy: {stands.headline}",
        stands.explanation,
        _bullets([fact for fact in facts if isinstance(fact, str) and fact]),
        reasons and f"### What went wrong\n\n{_bullets(reasons)}",
        (notices or notes) and f"### Notes\n\n{_bullets([*notices, *notes])}",
        shown and "### Checks\n\n" + "\n".join((_HEADING, *_within("table", map(_row, shown)))),
    ]
    return "\n\n".join(block for block in blocks if isinstance(block, str)) + "\n"


def _code(text: str, most: int = 100) -> str:
    text = one_line(text[:most] + "..." * (len(text) > most)).translate(_TWINS).strip()
    return f"`{text}`" if text else "-"


def _status(status: str) -> str:
    """A file may hold any status."""
    word = run_status.status_word(status)
    return word if re.fullmatch("[a-z][a-z ]{0,30}", status) else _code(word)


def _reason(result: Result) -> str:
    first = result.summary.partition("\n")[0]
    return f"{_status(result.status)} in {_code(result.case or result.test)}: {_code(first, 300)}"


def _row(result: Result) -> str:
    cells = (
        f"{_ICONS[run_status.tone(result.status)]} {_status(result.status)}"
        + run_status.caveat(result),
        *map(_code, (result.model or result.test, result.configuration, result.task)),
        *(run_status.figure(result, value) for value in (result.measured, result.limit)),
    )
    return f"| {' | '.join(cells)} |"


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _within(part: str, lines: Iterable[str]) -> list[str]:
    """As many of the lines as fit in that part's room, and how many do not."""
    kept, room = list[str](), _ROOM[part]
    rest: Iterator[str] = iter(lines)
    for line in rest:
        room -= len(line.encode()) + len("\n- ")
        if room < 0:
            return [*kept, f"and {1 + sum(1 for _ in rest):,} more in the report's page"]
        kept.append(line)
    return kept
