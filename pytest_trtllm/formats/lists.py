"""Test lists and waives files, in TensorRT-LLM's line format."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from ..core import input_limits
from ..core.errors import ConfigError
from .text import naming, read_text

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
class Line:
    """`target` is a test, class, file or folder. `keywords` and `marks` are its -k and -m."""

    place: str
    target: str
    platform: str | None = None
    keywords: str | None = None
    marks: str | None = None
    marker: str | None = None
    reason: str | None = None
    expires: date | None = None
    minutes: int | None = None


def read_list(path: Path) -> list[Line]:
    lines = []
    written = read_text(path, input_limits.SETTINGS_BYTES).removesuffix("\n").split("\n")
    input_limits.at_most(len(written), input_limits.TESTS, "lines", path)
    for number, text in enumerate(map(str.strip, written), 1):
        if text and not text.startswith("#"):
            place = f"{path}, line {number}"
            with naming(place):
                lines.append(_line(place, text))
    return lines


def _line(place: str, text: str) -> Line:
    if len(text) > input_limits.LIST_LINE:
        raise ConfigError(
            f"the line has over {input_limits.LIST_LINE:,} characters; give one test a line"
        )
    if _TEMPLATE.match(text):
        raise ConfigError(f"{text!r:.120} is template code, which is never run; render the file")
    found = _LINE.fullmatch(text)
    if not found:
        raise ConfigError(f"cannot read {text!r:.200}; write {_GRAMMAR}")
    filters = _filters(found["filters"])
    marker, said = found["marker"] and found["marker"].upper(), (found["text"] or "").strip()
    if marker in WAIVERS and not said:
        raise ConfigError(f"{marker} has no reason; write {marker} (why, or a link to the bug)")
    if marker == "TIMEOUT" and not (re.fullmatch(r"[0-9]{1,6}", said) and int(said)):
        raise ConfigError(f"TIMEOUT is {said!r}; give whole minutes, as in TIMEOUT (90)")
    return Line(
        place=place,
        target=found["target"].removeprefix("./").rstrip("/"),
        platform=found["platform"],
        keywords=filters.get("k"),
        marks=filters.get("m"),
        marker=marker,
        reason=said if marker in WAIVERS else None,
        expires=_expiry(said) if marker in WAIVERS else None,
        minutes=int(said) if marker == "TIMEOUT" else None,
    )


def _filters(text: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for flag, *spellings in re.findall(_FILTER, text):
        if flag in found:
            raise ConfigError(f"-{flag} is given twice; join the two with `and`")
        found[flag] = "".join(spellings).strip()
        if not found[flag]:
            raise ConfigError(f"-{flag} is empty; give it an expression or leave it out")
    return found


def _expiry(reason: str) -> date | None:
    if not (announced := _EXPIRY.search(reason)):
        return None
    if written := _DATE.match(announced[1]):
        with suppress(ValueError):
            return date.fromisoformat(written[1])
    raise ConfigError(f"{announced[0]!r} is not a date; write it as in `expires 2030-01-31`")
