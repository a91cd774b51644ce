"""How large, deep and slow an input may be. docs/limits.md lists these for users."""

from __future__ import annotations

import json
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .errors import ConfigError

MIB = 1 << 20

TEXT_BYTES = 256 * MIB
SETTINGS_BYTES = 8 * MIB
LINES = 5_000_000
ROWS = 1_000_000
VALUES = 30_000_000
YAML_VALUES = 1_000_000
DEPTH = 64
DIGITS = 100
LIST_LINE = 4_096
TESTS = 100_000
FRAGMENTS = 100
PIPE_SECONDS = 60
PATTERN_SECONDS = 5

ADAPTER_BYTES = 8192 * MIB
ARCHIVE_MEMBERS = 10_000
# An archive may unpack to this many times its size, or to SETTINGS_BYTES if that is more.
COMPRESSION = 100

REPLY_BYTES = 512 * MIB
LOG_LINE = 100_000
MESSAGE_BYTES = 16384 * MIB


def at_most(count: int, limit: int, things: str, source: object = "it") -> None:
    if count > limit:
        raise ConfigError(f"{source} has over {limit:,} {things}; give a part of it")


def check_values(text: str, source: object = "it", marks: str = ",[{") -> None:
    """Before parsing, as a value takes twenty times the room of its shortest text."""
    if len(text) > VALUES:
        at_most(sum(map(text.count, marks)), VALUES, "values", source)


def too_deep() -> ConfigError:
    return ConfigError(f"it is nested over {DEPTH} levels deep; flatten it")


def check_depth(value: Any) -> None:
    """For parsed JSON. The parser takes more levels than code that recurses on its result."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(DEPTH):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if type(outer) is dict else outer)
            if type(inner) is list or type(inner) is dict
        ]
        if not level:
            return
    raise too_deep()


def bounded_json(text: str, **hooks: Any) -> Any:
    check_values(text)
    try:
        check_depth(value := json.loads(text, **hooks))
    except RecursionError:
        raise too_deep() from None
    return value


def check_yaml(events: Iterable[Any]) -> None:
    """PyYAML's events, counted as if each alias were written out: a few can stand for billions."""
    anchors: dict[str | None, tuple[int, int, int]] = {}
    opened: list[list[Any]] = []
    values = letters = 0
    for event in events:
        kind, height = type(event).__name__, 0
        if kind == "AliasEvent":
            if event.anchor not in anchors:
                raise ConfigError(
                    f"line {event.start_mark.line + 1}: the alias *{event.anchor:.40} is undefined "
                    "here; define it above, or put the text in quotes"
                )
            more_values, more_letters, height = anchors[event.anchor]
            values, letters = values + more_values, letters + more_letters
        elif kind == "ScalarEvent":
            anchors[event.anchor] = (1, len(event.value), 0)
            values, letters = values + 1, letters + len(event.value)
        elif kind in ("MappingStartEvent", "SequenceStartEvent"):
            opened.append([event.anchor, values, letters, 1])
            values += 1
        elif kind in ("MappingEndEvent", "SequenceEndEvent"):
            anchor, values_before, letters_before, height = opened.pop()
            anchors[anchor] = (values - values_before, letters - letters_before, height)
        if height and opened:
            opened[-1][-1] = max(opened[-1][-1], height + 1)
        if len(opened) + height > DEPTH:
            raise too_deep()
        at_most(values, YAML_VALUES, "values with its aliases written out")
        at_most(letters, SETTINGS_BYTES, "characters with its aliases written out")


class _Overdue(BaseException):
    """Not an Exception, which the interrupted library might swallow."""


def _interrupt(*_: Any) -> None:
    raise _Overdue


@contextmanager
def matching(what: str) -> Iterator[None]:
    """Around the use of a user's pattern, which may backtrack for years.

    The timer counts CPU time, so it spares a busy machine and leaves SIGALRM to timeouts.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGVTALRM, _interrupt)
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, PATTERN_SECONDS)
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except _Overdue:
        raise ConfigError(
            f"{what} took over {PATTERN_SECONDS} s to match; simplify it, above all any "
            "repetition inside a repetition"
        ) from None
    finally:
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL if before is None else before)
