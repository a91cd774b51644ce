"""Reading text, JSON, JSON Lines and YAML as people save them. Every other reader builds on
these.
"""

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
from ..core.contents import parser_errors, read_bytes
from ..core.errors import ConfigError
from ..core.frozen import freeze

_ENCODINGS = ["utf_8", "utf_16", "utf_32"]
# The parsers would take a merge-conflict mark for content, and a no-break space in YAML's
# indentation for part of a key or a value.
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
def prefix_errors(source: object) -> Iterator[None]:
    """Put `source`, such as a file and line, in front of the message of any ConfigError raised in
    the block.

    An empty `source` leaves the message as it is.
    """
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}" if source else str(error)) from None


def read_text(path: Path, limit: int | None = None) -> str:
    """Return a text file's contents, decoded and with every line ending turned into a newline.

    `limit` is the most bytes to accept, and None means the general limit for text files.
    """
    return decode_text(read_bytes(path, limit or input_limits.TEXT_BYTES), path)


def decode_text(data: bytes, path: Path) -> str:
    """Return a file's bytes as text, with newlines for all line endings and no byte-order marks.

    The encoding may be UTF-8, UTF-16 or UTF-32. Binary data, a web page, merge-conflict marks or
    too many lines are a ConfigError that names `path`.
    """
    # The threshold for garbled text is out of reach, as a prompt may be any text, however odd.
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1e9).best()
    text = None if match is None else str(match)
    if text is None or "\0" in text:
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
    if line := _first_line_matching(_CONFLICT_MARK, text):
        raise ConfigError(f"{path} has merge-conflict marks at line {line}; finish the merge")
    return text


def _first_line_matching(pattern: re.Pattern[str], text: str) -> int | None:
    """Return the number, from 1, of the line where the pattern first matches, or None if it never
    does.
    """
    match = pattern.search(text)
    return text.count("\n", 0, match.start()) + 1 if match else None


def _dict_of_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object's keys and values as a dict. A repeated key is a ConfigError."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ConfigError(f"the key {key!r:.80} appears twice; keep one")
    return mapping


_JSON = json.JSONDecoder(object_pairs_hook=_dict_of_unique_keys)


def parse_json(text: str, source: object) -> Any:
    """Parse one JSON value. Bad syntax, a repeated key or excessive size is a ConfigError that
    names `source`.
    """
    with parser_errors(source, "JSON"):
        return input_limits.bounded_json(text, object_pairs_hook=_dict_of_unique_keys)


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file. A missing file, or any other content, is a ConfigError."""
    return _parse_json_object(read_bytes(path, input_limits.TEXT_BYTES), path)


def read_json_config(path: Path) -> dict[str, Any]:
    """Return the JSON object in one of a checkpoint's files, or an empty dict if there is no file.

    The result is cached by the file's contents and shared between callers, so none may modify it.
    """
    if not path.is_file():
        return {}
    return _cached_json_object(read_bytes(path, input_limits.TEXT_BYTES), path)


def _parse_json_object(data: bytes, path: Path) -> dict[str, Any]:
    """Decode and parse a file's bytes as a JSON object. Anything else is a ConfigError that names
    `path`.
    """
    value = parse_json(decode_text(data, path), path)
    if not isinstance(value, dict):
        raise ConfigError(f"{path} contains {value!r:.40}; it should contain a JSON object")
    return value


_cached_json_object = lru_cache(maxsize=256)(_parse_json_object)


def read_json_lines(path: Path) -> list[tuple[int, Any]]:
    """Return the line number and value of each record in a file of JSON Lines, or of one JSON
    array.
    """
    return json_records(read_text(path), path)


def json_records(text: str, path: Path) -> list[tuple[int, Any]]:
    """Return the line number and value of each record of JSON Lines, or each item of one array."""
    input_limits.check_values(text, path)
    records = _parse_json_values(text, path, 0, _SPACE)
    is_one_array = len(records) == 1 and isinstance(records[0][1], list)
    if not is_one_array:
        return records
    # Parse the array again item by item, to learn their lines. Free the first copy beforehand.
    records.clear()
    return _parse_json_values(text[: text.rindex("]")], path, text.index("[") + 1, _COMMA)


def _parse_json_values(
    text: str, path: Path, start: int, separator: re.Pattern[str]
) -> list[tuple[int, Any]]:
    """Parse consecutive JSON values from the offset `start`, and return each with its line number.

    `separator` matches what lies between them: white space in JSON Lines, where each value must
    begin a new line, or a comma in an array.
    """
    is_json_lines = separator is _SPACE
    records: list[tuple[int, Any]] = []
    line = 1
    value_start, value_end = 0, start
    while True:
        gap = separator.match(text, value_end)
        if not gap or gap.end() == len(text):
            return records
        line += text.count("\n", value_start, gap.end())
        value_start = gap.end()
        with parser_errors(f"{path}, line {line}", "JSON"):
            if is_json_lines and records and "\n" not in gap[0]:
                raise ConfigError("more follows the value; put one on each line")
            value, value_end = _JSON.raw_decode(text, value_start)
            input_limits.check_depth(value)
            may_be_all_rows = is_json_lines and not records and isinstance(value, list)
            row_count = len(value) if may_be_all_rows else len(records) + 1
            input_limits.at_most(row_count, input_limits.ROWS, "rows")
        records.append((line, value))


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """PyYAML's safe loader, made to refuse repeated keys and overlong numbers."""

    def construct_document(self, node: yaml.Node) -> Any:
        """Check the document's nodes for repeated keys and overlong numbers, and then build its
        value.
        """
        _check_nodes(node, set())
        return super().construct_document(node)


# As in YAML 1.2 and JSON, where 1e-5 is a number. The sign keeps a commit such as 12e4567 text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9]+[eE][-+][0-9]+$"), list("-+0123456789")
)


def _check_nodes(node: yaml.Node, visited_ids: set[int]) -> None:
    """Raise a ConfigError if a YAML node contains a repeated key or an overlong number.

    This must run before values are built, as that copies the keys of each `<<` among the mapping's
    own. `visited_ids` keeps an aliased node from being checked again.
    """
    if isinstance(node, yaml.ScalarNode):
        if node.tag.endswith((":int", ":float")) and len(node.value) > input_limits.DIGITS:
            raise ConfigError(
                f"line {node.start_mark.line + 1}: a number has over {input_limits.DIGITS} digits; "
                "put it in quotes if it is text"
            )
        return
    if id(node) in visited_ids:
        return
    visited_ids.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_nodes(item, visited_ids)
        return
    seen_keys = set()
    for key, value in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen_keys:
                raise ConfigError(
                    f"line {key.start_mark.line + 1}: the key {key.value!r:.80} appears twice; "
                    "keep one"
                )
            seen_keys.add(key.value)
        _check_nodes(key, visited_ids)
        _check_nodes(value, visited_ids)


def read_yaml(path: Path) -> Any:
    """Return the value of the YAML document in a file, within the size limit for settings."""
    return parse_yaml(read_text(path, input_limits.SETTINGS_BYTES), path)


def parse_yaml(text: str, source: object) -> Any:
    """Parse one YAML document safely. Bad syntax, a repeated key or excessive size is a ConfigError
    that names `source`.
    """
    if line := _first_line_matching(_NO_BREAK_SPACE, text):
        raise ConfigError(f"{source}, line {line}: a no-break space; type a plain space there")
    with parser_errors(source, "YAML"):
        input_limits.check_yaml(yaml.parse(text, _Loader))
        return yaml.load(text, _Loader)


def blank_keys(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each key of valid YAML that has nothing after its colon, as its line and the path of
    keys to it.

    An explicit `null` does not count.
    """
    nodes: list[tuple[yaml.Node | None, list[str]]] = [(yaml.compose(text, _Loader), [])]
    # The loop also visits the nodes that it appends.
    for node, keys in nodes:
        if isinstance(node, yaml.MappingNode):
            nodes += [(value, [*keys, key.value]) for key, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            nodes += [(item, keys) for item in node.value]
        elif keys and node and node.value == "" and node.tag.endswith(":null"):
            yield node.start_mark.line + 1, keys


def read_yaml_frozen(path: Path) -> Any:
    """Return a YAML file's value in immutable form, parsing it again only if the file has changed.

    This is for a file of options that many configurations name.
    """
    try:
        stat = path.stat()
    except (OSError, ValueError):
        return freeze(read_yaml(path))
    return _cached_yaml(path, (stat.st_ino, stat.st_mtime_ns, stat.st_size))


@lru_cache(maxsize=1024)
def _cached_yaml(path: Path, _version: tuple[int, int, int]) -> Any:
    """Return a YAML file's immutable value, cached by its path and `_version`: its inode, mtime and
    size.
    """
    return freeze(read_yaml(path))
