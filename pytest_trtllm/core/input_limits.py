"""Limits on how large, deep and slow an input may be. docs/limits.md lists them for users."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .errors import ConfigError
from .timers import time_limit

MIB = 1 << 20

TEXT_BYTES = 256 * MIB  # of a file of prompts, data or JSON
SETTINGS_BYTES = 8 * MIB  # of a YAML file or a test list
LINES = 5_000_000
ROWS = 1_000_000
VALUES = 30_000_000  # JSON values or CSV cells in one file
YAML_VALUES = 1_000_000
DEPTH = 64  # levels of nesting
DIGITS = 100  # of one number in YAML
LIST_LINE = 4_096  # characters in a line of a test list
TESTS = 100_000  # tests of a config, or lines of a test list
FRAGMENTS = 100  # files that a Hydra config includes
PIPE_SECONDS = 60
PATTERN_SECONDS = 5

MEDIA_BYTES = 64 * MIB  # of an image or audio file
MEDIA_FILES = 64  # images, or audio files, in one request
PIXELS = 64_000_000  # of one image
AUDIO_SECONDS = 30  # of one clip
CHANNELS = 8
SAMPLE_RATES = (4_000, 192_000)  # the lowest and the highest, in hertz

ADAPTER_BYTES = 8192 * MIB
ARCHIVE_MEMBERS = 10_000
# An archive may unpack to this many times its size, or to SETTINGS_BYTES if that is more.
COMPRESSION = 100

REPLY_BYTES = 512 * MIB  # of a server's unfinished replies
LOG_LINE = 100_000  # characters kept of a line of a server's log
MESSAGE_BYTES = 16384 * MIB  # of one message to or from a worker


def at_most(count: int, limit: int, things: str, source: object = "it") -> None:
    """Raise a ConfigError if `count` exceeds `limit`, saying that `source` has too many things."""
    if count > limit:
        raise ConfigError(f"{source} has over {limit:,} {things}; give a part of it")


def check_values(text: str, source: object = "it", marks: str = ",[{") -> None:
    """Raise a ConfigError if unparsed text would give too many values.

    Each occurrence of a character of `marks` counts as one value. This runs before parsing, as a
    parsed value can take twenty times the memory of its text.
    """
    if len(text) > VALUES:
        at_most(sum(text.count(mark) for mark in marks), VALUES, "values", source)


def too_deep() -> ConfigError:
    """Return the error for input that is nested more deeply than the limit allows."""
    return ConfigError(f"it is nested over {DEPTH} levels deep; flatten it")


def check_depth(value: Any) -> None:
    """Raise a ConfigError if parsed JSON is nested more deeply than the limit allows.

    The JSON parser accepts more levels than the code that later recurses over its result.
    """
    containers = [value] if isinstance(value, dict | list) else []
    for _ in range(DEPTH):
        containers = [
            child
            for parent in containers
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is list or type(child) is dict
        ]
        if not containers:
            return
    raise too_deep()


def bounded_json(text: str, **hooks: Any) -> Any:
    """Parse JSON, raising a ConfigError if it has too many values or is nested too deeply.

    `hooks` are passed to `json.loads`, whose syntax errors are not caught.
    """
    check_values(text)
    try:
        value = json.loads(text, **hooks)
    except RecursionError:
        raise too_deep() from None
    check_depth(value)
    return value


@dataclass(frozen=True)
class _NodeSize:
    """The size of a YAML node with its aliases expanded. `depth` is 0 for a scalar."""

    values: int
    characters: int
    depth: int


@dataclass
class _OpenCollection:
    """A YAML mapping or list whose end has not been reached.

    It keeps the document's totals from where it began, and its own depth so far.
    """

    anchor: str | None
    values_before: int
    characters_before: int
    depth: int = 1


def check_yaml(events: Iterable[Any]) -> None:
    """Raise a ConfigError if a YAML document, given as PyYAML's events, is too large or too deep.

    Sizes are counted as if each alias were written out, since a few aliases can stand for billions
    of values. An alias without an anchor is an error too.
    """
    anchors: dict[str | None, _NodeSize] = {}
    open_collections: list[_OpenCollection] = []
    values = characters = 0
    for event in events:
        kind = type(event).__name__
        node_depth = 0  # of the node that this event completes
        if kind == "AliasEvent":
            if event.anchor not in anchors:
                raise ConfigError(
                    f"line {event.start_mark.line + 1}: the alias *{event.anchor:.40} is undefined "
                    "here; define it above, or put the text in quotes"
                )
            size = anchors[event.anchor]
            values += size.values
            characters += size.characters
            node_depth = size.depth
        elif kind == "ScalarEvent":
            anchors[event.anchor] = _NodeSize(1, len(event.value), 0)
            values += 1
            characters += len(event.value)
        elif kind in ("MappingStartEvent", "SequenceStartEvent"):
            open_collections.append(_OpenCollection(event.anchor, values, characters))
            values += 1
        elif kind in ("MappingEndEvent", "SequenceEndEvent"):
            closed = open_collections.pop()
            node_depth = closed.depth
            anchors[closed.anchor] = _NodeSize(
                values - closed.values_before, characters - closed.characters_before, node_depth
            )
        if node_depth and open_collections:
            parent = open_collections[-1]
            parent.depth = max(parent.depth, node_depth + 1)
        if len(open_collections) + node_depth > DEPTH:
            raise too_deep()
        at_most(values, YAML_VALUES, "values with its aliases written out")
        at_most(characters, SETTINGS_BYTES, "characters with its aliases written out")


@contextmanager
def pattern_time_limit(what: str) -> Iterator[None]:
    """Limit the CPU time of a block that matches a user's regular expression.

    A pattern can backtrack for years, so at the limit the block is interrupted with a ConfigError
    that names `what`. Counting CPU time spares a busy machine, and leaves SIGALRM to test timeouts.
    Outside the main thread, where no signal arrives, there is no limit.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    too_slow = ConfigError(
        f"{what} took over {PATTERN_SECONDS} s to match; simplify it, above all any "
        "repetition inside a repetition"
    )
    with time_limit(PATTERN_SECONDS, too_slow, cpu_time=True):
        yield
