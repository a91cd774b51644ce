"""Reading test lists and waives files, which are in TensorRT-LLM's format of one test on
each line.
"""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from ..core import input_limits
from ..core.errors import ConfigError
from .text import prefix_errors, read_text

# The markers that turn a test into an expected failure.
WAIVERS = ("SKIP", "XFAIL", "UNSTABLE")
_GRAMMAR = (
    "[full:PLATFORM/]TEST [-k EXPR] [-m EXPR] [SKIP|XFAIL|UNSTABLE (reason)|TIMEOUT (minutes)]"
)
_FILTER = r"""\s+-([km])\s+(?:"([^"]*)"|'([^']*)'|([^\s"'#]+))"""
_LINE = re.compile(
    r"(?:full:(?P<platform>[^/\s]+)/)?"
    r"(?P<target>[^\s\[#]+(?:\[.*?\])?)"
    rf"(?P<filters>(?:{_FILTER})*)"
    r"(?:\s+(?P<marker>(?i:SKIP|XFAIL|UNSTABLE|TIMEOUT))"
    r"(?:\s*\((?P<text>(?:[^()]|\([^()]*\))*)\))?)?"
    r"\s*(?:#.*)?"
)
_TEMPLATE = re.compile(r"%|</?%|[^#(]*\$\{")
# The date stands inside the reason, so that TensorRT-LLM's own parser still reads the file.
_EXPIRY = re.compile(r"\b(?:expir(?:es?|y)\b(?=[^;]*\d)|until(?=\W+\d+[-/]\d+[-/]\d))(.*)", re.I)
_DATE = re.compile(r"[\s:=]*(?:on\s+)?(\d{4}-\d\d-\d\d)\b")


@dataclass(frozen=True, kw_only=True)
class ListLine:
    """One line of a test list or a waives file.

    - `place` is its file and line number, for messages.
    - `target` names a test, class, file or folder.
    - `platform` limits the line to one kind of machine, or is None for all.
    - `keywords` and `marks` are its -k and -m expressions, if any.
    - `marker` is SKIP, XFAIL, UNSTABLE or TIMEOUT, or None if the line only names tests.
    - `reason` is a waiver's reason, and `expires` the last day on which it applies, if it gives
      one.
    - `minutes` is the limit of a TIMEOUT.
    """

    place: str
    target: str
    platform: str | None = None
    keywords: str | None = None
    marks: str | None = None
    marker: str | None = None
    reason: str | None = None
    expires: date | None = None
    minutes: int | None = None


def read_list(path: Path) -> list[ListLine]:
    """Return the parsed lines of a test list or a waives file, without comments and blank lines."""
    lines = []
    raw_lines = read_text(path, input_limits.SETTINGS_BYTES).removesuffix("\n").split("\n")
    input_limits.at_most(len(raw_lines), input_limits.TESTS, "lines", path)
    for number, text in enumerate(map(str.strip, raw_lines), 1):
        if text and not text.startswith("#"):
            place = f"{path}, line {number}"
            with prefix_errors(place):
                lines.append(_parse_line(place, text))
    return lines


def _parse_line(place: str, text: str) -> ListLine:
    """Parse one line of a list that is neither blank nor a comment. `place` is stored in the
    result.
    """
    if len(text) > input_limits.LIST_LINE:
        raise ConfigError(
            f"the line has over {input_limits.LIST_LINE:,} characters; give one test a line"
        )
    if _TEMPLATE.match(text):
        raise ConfigError(f"{text!r:.120} is template code, which is never run; render the file")
    match = _LINE.fullmatch(text)
    if not match:
        raise ConfigError(f"cannot read {text!r:.200}; write {_GRAMMAR}")
    filters = _parse_filters(match["filters"])
    marker = match["marker"].upper() if match["marker"] else None
    argument = (match["text"] or "").strip()
    if marker in WAIVERS and not argument:
        raise ConfigError(f"{marker} has no reason; write {marker} (why, or a link to the bug)")
    if marker == "TIMEOUT" and not (re.fullmatch(r"[0-9]{1,6}", argument) and int(argument) > 0):
        raise ConfigError(f"TIMEOUT is {argument!r}; give whole minutes, as in TIMEOUT (90)")
    return ListLine(
        place=place,
        target=match["target"].removeprefix("./").rstrip("/"),
        platform=match["platform"],
        keywords=filters.get("k"),
        marks=filters.get("m"),
        marker=marker,
        reason=argument if marker in WAIVERS else None,
        expires=_parse_expiry(argument) if marker in WAIVERS else None,
        minutes=int(argument) if marker == "TIMEOUT" else None,
    )


def _parse_filters(text: str) -> dict[str, str]:
    """Return the expressions of a line's -k and -m options, under the keys "k" and "m" where
    present.
    """
    expressions: dict[str, str] = {}
    for flag, *quoting_styles in re.findall(_FILTER, text):
        if flag in expressions:
            raise ConfigError(f"-{flag} is given twice; join the two with `and`")
        expressions[flag] = "".join(quoting_styles).strip()
        if not expressions[flag]:
            raise ConfigError(f"-{flag} is empty; give it an expression or leave it out")
    return expressions


def _parse_expiry(reason: str) -> date | None:
    """Return the date of `expires YYYY-MM-DD` in a waiver's reason, or None if it has no expiry.

    An expiry whose date cannot be read is a ConfigError, as the waiver would never end.
    """
    expiry = _EXPIRY.search(reason)
    if not expiry:
        return None
    if date_match := _DATE.match(expiry[1]):
        with suppress(ValueError):
            return date.fromisoformat(date_match[1])
    raise ConfigError(f"{expiry[0]!r} is not a date; write it as in `expires 2030-01-31`")
