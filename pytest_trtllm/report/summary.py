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
# In code, Markdown shows every character as it is. Bots and workflow templates read a comment's
# source, though, so a backslash is put into a mention and into an expression.
_BOT_COMMAND = re.compile(r"(?<![\w/.-])@(?=\w)|\$(?=\{\{)")
# Words and numbers, which Markdown leaves alone. A metric's name can be anything else.
_PLAIN_FIGURE = re.compile(r"(?:[A-Za-z0-9 ,%+()-]|\.(?=\d))+")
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
    """Return a code span with the start of the text, which no backtick in it can end."""
    if not (text := _inert(cut(text, most)).strip()):
        return "-"
    backticks = max(map(len, re.findall("`+", text)), default=0)
    fence, padding = "`" * (backticks + 1), " " if backticks else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def _inert(text: str) -> str:
    return _BOT_COMMAND.sub(r"\g<0>\\", one_line(text))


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
    text = "".join(f"    {_inert(line)}\n" for line in block)
    names = code(some([one.case or one.test for one in alike], 3), 400)
    return f"**{_verdict(result)}** in {names}\n\n{text}"


def _row(result: Result) -> str:
    verdict = f"{ICONS[run_status.tone(result.status)]} {_verdict(result)}"
    figures = (
        text if _PLAIN_FIGURE.fullmatch(text) else code(text) for text in run_status.figures(result)
    )
    cells = (verdict, *map(code, run_status.names(result)), *figures)
    # A pipe ends a table's cell even in a code span.
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
