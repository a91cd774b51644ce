"""Text, JSON, JSON Lines and YAML as people save them. Every reader starts here."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import charset_normalizer
import yaml

from ..core import input_limits
from ..core.contents import parsing, read_bytes
from ..core.errors import ConfigError
from ..core.frozen import freeze

_ENCODINGS = ["utf_8", "utf_16", "utf_32"]
# The parsers would take these for content: the second for part of a key or a value.
_CONFLICT_MARK = re.compile(r"^(<{7}|>{7}) ", re.MULTILINE)
_NO_BREAK_SPACE = re.compile(r"^ *(?:- +)?(?:[\w./-]+: ?|-)?\xa0", re.MULTILINE)
# What a download gives in place of the file: a sign-in page, or an object store's error.
_WEB_PAGE = re.compile(
    r"\s*(?:<\?xml[^>]{0,200}>\s*)?(?:<!--[^>]{0,1000}-->\s*){0,10}"
    r"<(?:!doctype\s+html|html[\s>]|head>|error>\s*<code>)",
    re.IGNORECASE,
)
_SPACE = re.compile(r"\s*")
_COMMA = re.compile(r"\s*,?\s*")


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Put the file or place, if any, in front of any ConfigError raised inside."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}" if source else str(error)) from None


def read_text(path: Path, limit: int | None = None) -> str:
    """The file's text, with any line ending turned into a newline."""
    return decoded(read_bytes(path, limit or input_limits.TEXT_BYTES), path)


def decoded(data: bytes, path: Path) -> str:
    # No threshold, as a prompt may be any text, however odd it looks.
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1e9).best()
    if match is None or "\0" in (text := str(match)):
        raise ConfigError(
            f"{path} is not plain text in UTF-8, or in UTF-16 or UTF-32 with a byte-order mark; "
            "save it as UTF-8 text, or unpack it"
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Files joined by `cat` have a byte-order mark at each seam.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n")
    input_limits.at_most(text.count("\n"), input_limits.LINES, "lines", path)
    if _WEB_PAGE.match(text):
        raise ConfigError(
            f"{path} is a web page, not the file; download the raw file, logged in. If HTML is "
            "the text to test, give it as a string in JSON"
        )
    if line := _line_of(_CONFLICT_MARK, text):
        raise ConfigError(f"{path} has merge-conflict marks at line {line}; finish the merge")
    return text


def _line_of(pattern: re.Pattern[str], text: str) -> int | None:
    found = pattern.search(text)
    return text.count("\n", 0, found.start()) + 1 if found else None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ConfigError(f"the key {key!r:.80} appears twice; keep one")
    return found


_JSON = json.JSONDecoder(object_pairs_hook=_unique)


def parse_json(text: str, source: object) -> Any:
    with parsing(source, "JSON"):
        return input_limits.bounded_json(text, object_pairs_hook=_unique)


def read_json_object(path: Path) -> dict[str, Any]:
    return _json_object(read_bytes(path, input_limits.TEXT_BYTES), path)


def read_json_config(path: Path) -> dict[str, Any]:
    """For a checkpoint's files, which many readers share and none may change. Empty if absent."""
    return _json_config(read_bytes(path, input_limits.TEXT_BYTES), path) if path.is_file() else {}


def _json_object(data: bytes, path: Path) -> dict[str, Any]:
    found = parse_json(decoded(data, path), path)
    if not isinstance(found, dict):
        raise ConfigError(f"{path} holds {found!r:.40}; it should hold a JSON object")
    return found


_json_config = lru_cache(maxsize=256)(_json_object)


def read_json_lines(path: Path) -> list[tuple[int, Any]]:
    return json_records(read_text(path), path)


def json_records(text: str, path: Path) -> list[tuple[int, Any]]:
    """The values of JSON Lines, or the items of one JSON array, each with its line number."""
    input_limits.check_values(text, path)
    found = _json_run(text, path, 0, _SPACE)
    if len(found) == 1 and isinstance(found[0][1], list):
        found.clear()
        return _json_run(text[: text.rindex("]")], path, text.index("[") + 1, _COMMA)
    return found


def _json_run(text: str, path: Path, start: int, gap: re.Pattern[str]) -> list[tuple[int, Any]]:
    found: list[tuple[int, Any]] = []
    line, counted, end = 1, 0, start
    while (between := gap.match(text, end)) and between.end() < len(text):
        line += text.count("\n", counted, between.end())
        counted = between.end()
        with parsing(f"{path}, line {line}", "JSON"):
            if found and gap is _SPACE and "\n" not in between[0]:
                raise ConfigError("more follows the value; put one on each line")
            value, end = _JSON.raw_decode(text, counted)
            input_limits.check_depth(value)
            array = isinstance(value, list) and not found and gap is _SPACE
            input_limits.at_most(len(value) if array else len(found) + 1, input_limits.ROWS, "rows")
        found.append((line, value))
    return found


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def construct_document(self, node: yaml.Node) -> Any:
        _check_nodes(node, set())
        return super().construct_document(node)


# As in YAML 1.2 and JSON, where 1e-5 is a number. The sign keeps a commit such as 12e4567 text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9]+[eE][-+][0-9]+$"), list("-+0123456789")
)


def _check_nodes(node: yaml.Node, done: set[int]) -> None:
    """Before anything is built, which copies the keys of each `<<` among a mapping's own."""
    if isinstance(node, yaml.ScalarNode):
        if node.tag.endswith((":int", ":float")) and len(node.value) > input_limits.DIGITS:
            raise ConfigError(
                f"line {node.start_mark.line + 1}: a number has over {input_limits.DIGITS} digits; "
                "put it in quotes if it is text"
            )
    elif id(node) not in done:
        done.add(id(node))
        keys = set()
        for item in node.value:
            if isinstance(item, tuple) and isinstance(key := item[0], yaml.ScalarNode):
                if key.value in keys:
                    raise ConfigError(
                        f"line {key.start_mark.line + 1}: the key {key.value!r:.80} appears twice; "
                        "keep one"
                    )
                keys.add(key.value)
            for inner in item if isinstance(item, tuple) else (item,):
                _check_nodes(inner, done)


def read_yaml(path: Path) -> Any:
    return parse_yaml(read_text(path, input_limits.SETTINGS_BYTES), path)


def parse_yaml(text: str, source: object) -> Any:
    if line := _line_of(_NO_BREAK_SPACE, text):
        raise ConfigError(f"{source}, line {line}: a no-break space; type a plain space there")
    with parsing(source, "YAML"):
        input_limits.check_yaml(yaml.parse(text, _Loader))
        return yaml.load(text, _Loader)


def blank_keys(text: str) -> Iterator[tuple[int, list[str]]]:
    """In YAML that parses, each key with nothing after it: its line, and the keys down to it."""
    nodes: list[tuple[yaml.Node | None, list[str]]] = [(yaml.compose(text, _Loader), [])]
    for node, keys in nodes:
        if isinstance(node, yaml.MappingNode):
            nodes += [(value, [*keys, key.value]) for key, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            nodes += [(item, keys) for item in node.value]
        elif keys and node and node.value == "" and node.tag.endswith(":null"):
            yield node.start_mark.line + 1, keys


def read_yaml_frozen(path: Path) -> Any:
    """For a file that many configurations name: parsed again only when it has changed."""
    try:
        stat = path.stat()
    except (OSError, ValueError):
        return freeze(read_yaml(path))
    return _remembered(path, (stat.st_ino, stat.st_mtime_ns, stat.st_size))


@lru_cache(maxsize=1024)
def _remembered(path: Path, _version: tuple[int, int, int]) -> Any:
    return freeze(read_yaml(path))
