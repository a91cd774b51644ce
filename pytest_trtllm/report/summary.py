"""Renders summary.md, for a pull request's comment or a CI job's summary."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from ..core.verdict import Result
from . import blind_spots, run_status
from .escapes import one_line
from .results import NON_FAILING_STATUSES, RunResults
from .wording import short_list, truncate

ICONS = {"good": "✅", "bad": "❌", "neutral": "⚪"}
# In code, Markdown shows every character as it is. Bots and workflow templates read a comment's
# source, though, so a backslash is put into a mention and into an expression.
_BOT_COMMAND = re.compile(r"(?<![\w/.-])@(?=\w)|\$(?=\{\{)")
# Words and numbers, which Markdown leaves alone. A metric's name can be anything else.
_PLAIN_FIGURE = re.compile(r"(?:[A-Za-z0-9 ,%+()-]|\.(?=\d))+")
_MAX_REASON_LINES = 24


def summary(run: RunResults) -> str:
    """Return the run's report as Markdown, short enough to post as a comment on GitHub."""
    status = run_status.overall_status(run)
    results = run_status.worst_first(run.results)
    failures = run_status.group_by_reason(
        result for result in results if result.status not in NON_FAILING_STATUSES
    )
    notices = [f"- {code_span(notice, 2_000)}" for notice in run_status.notices(run)]
    notes = [f"- {code_span(note, 600)}" for note in run.shown_notes]
    unseen = [f"- {code_span(line, 1_000)}" for line in blind_spots.lines(run)]
    headings = run_status.headings(results)
    rows = [_table_row(result, headings) for result in results]
    overview = [
        f"- {label}: {code_span(text, 400)}"
        for label, text in run_status.overview(run).items()
        if text
    ]
    # Together, the sections stay under the 65,536 characters that GitHub takes in a comment.
    return (
        f"## {ICONS[status.tone]} Accuracy: {status.headline}\n\n{status.explanation}\n"
        + section("### What went wrong\n\n", list(map(_failure_block, failures)), 22_000)
        + section("### Notices\n\n", notices, 10_000)
        + section("### Notes\n\n", notes, 6_000)
        + section(f"### Checks\n\n{_table_heading(headings)}\n", rows, 18_000)
        + section("### What could have passed unseen\n\n", unseen, 2_000)
        + section("", overview, 4_000)
    )


def section(heading: str, lines: Sequence[str], max_bytes: int) -> str:
    """Return the heading, as many of the lines as fit in `max_bytes`, and a count of the rest.

    Without any lines it returns "".
    """
    if not lines:
        return ""
    running_sizes = list(accumulate(len(line.encode()) + 1 for line in lines))
    shown = list(lines[: bisect_right(running_sizes, max_bytes)])
    if len(shown) < len(lines):
        shown.append(f"\nand {len(lines) - len(shown):,} more in the report's page")
    return f"\n{heading}" + "\n".join(shown) + "\n"


def code_span(text: str, max_length: int = 100) -> str:
    """Return the start of the text as a Markdown code span that no backtick in it can end.

    For a blank text it returns "-".
    """
    text = _escape_for_bots(truncate(text, max_length)).strip()
    if not text:
        return "-"
    longest_backticks = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest_backticks + 1)
    padding = " " if longest_backticks else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def _escape_for_bots(text: str) -> str:
    """Return the text on one line, with @mentions and workflow expressions escaped."""
    return _BOT_COMMAND.sub(r"\g<0>\\", one_line(text))


def _status_markdown(result: Result) -> str:
    """Return the result's status as Markdown, in a code span unless it is plain lower-case words.

    An edited results.json may have any text as a status.
    """
    text = run_status.status_text(result)
    return text if re.fullmatch("[a-z][a-z ]{0,30}", result.status) else code_span(text)


def _failure_block(group: Sequence[Result]) -> str:
    """Return Markdown that names tests that failed alike, and gives their message once.

    The message is an indented code block, which no text in it can end.
    """
    first = group[0]
    lines = [*first.summary.splitlines(), *first.details]
    if len(lines) > _MAX_REASON_LINES:
        # The middle is dropped, as what changed and the next step come last.
        half = _MAX_REASON_LINES // 2
        lines = [*lines[:half], "...", *lines[-half:]]
    lines = [truncate(line, 300) for line in lines]
    rerun_command = run_status.report_texts(first).rerun
    if rerun_command:
        lines.append(truncate(f"To run it again: {rerun_command}", 2_000))
    block = "".join(f"    {_escape_for_bots(line)}\n" for line in lines)
    names = short_list(list(map(run_status.check_name, group)), 3)
    return f"**{_status_markdown(first)}** in {code_span(names, 400)}\n\n{block}"


def _table_heading(headings: Sequence[str]) -> str:
    """Return the first two lines of the Markdown table of checks, whose last column is a number."""
    titles = " | ".join(heading.capitalize() for heading in headings)
    return f"| {titles} |\n|{'---|' * (len(headings) - 1)}--:|"


def _table_row(result: Result, headings: Sequence[str]) -> str:
    """Return one result's row in the Markdown table of checks, which has these columns."""
    texts = run_status.cells(result)
    cells = {heading: code_span(text) for heading, text in texts.items()}
    cells["verdict"] = f"{ICONS[run_status.tone(result.status)]} {_status_markdown(result)}"
    for heading in ("measured", "limit"):
        if _PLAIN_FIGURE.fullmatch(texts[heading]):
            cells[heading] = texts[heading]
    # A pipe ends a table's cell even in a code span.
    return "| " + " | ".join(cells[heading].replace("|", r"\|") for heading in headings) + " |"
