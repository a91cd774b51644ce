"""Text, JSON, JSON Lines and YAML as people save them. Every reader starts here."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from ..core import contents, input_limits
from ..core.errors import ConfigError
from ..core.frozen import freeze

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"\x1f\x8b": "compressed with gzip; unpack it",
    contents.ZIP: "a zip archive or an Excel workbook; unpack it, or save it as CSV",
    b"PAR1\x15": "Parquet; export it as JSON Lines",
}
_CONFLICT_MARKS = ("<<<<<<< ", ">>>>>>> ")
_CUT_OFF = "it ends too soon, as if cut off"
# Parsers say what they expected. These say what people wrote there instead.
_SLIPS = {
    r"```": "it has a Markdown fence",
    r"(?i:<!doctype html|<html)": "it is a web page",
    r"[“”‘’]": "it has curly quotes",
}
_JSON_SLIPS = {
    **_SLIPS,
    r"//|/\*|#": "JSON has no comments",
    r"'": "JSON takes double quotes",
    r"True|False|None": "JSON has true, false and null",
}
_YAML_SLIPS = {**_SLIPS, r"\t": "it has a tab where YAML takes spaces"}


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Put the file or place in front of any ConfigError raised inside."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None


def read_text(path: Path, limit: int | None = None) -> str:
    """The file's text, with any line ending turned into a newline."""
    return decoded(contents.read_bytes(path, limit or input_limits.TEXT_BYTES), path)


def decoded(data: bytes, path: Path) -> str:
    for start, kind in _NOT_TEXT.items():
        if data.startswith(start):
            raise ConfigError(f"{path} is {kind}")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        ended = error.reason in ("unexpected end of data", "truncated data")
        raise ConfigError(
            f"{path}, line {line}: byte {data[error.start]:#04x} is not valid {encoding.upper()}; "
            + "the file may be cut off, so fetch it again, or else " * ended
            + "save the file as UTF-8"
        ) from None
    if text.endswith("\0" * 8):
        raise contents.cut_off(path, "it ends in NUL bytes")
    if "\0" in text:
        raise ConfigError(f"{path} has NUL bytes, so it is not plain text; save it as UTF-8")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Files joined by `cat` have a byte-order mark at each seam.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n")
    for mark in _CONFLICT_MARKS:
        if (at := 0 if text.startswith(mark) else text.find(f"\n{mark}")) >= 0:
            line = text.count("\n", 0, at + 1) + 1
            raise ConfigError(
                f"{path} has merge-conflict marks at line {line}; finish the merge, keeping one "
                "side"
            )
    with naming(path):
        input_limits.at_most(text.count("\n"), input_limits.LINES, "lines")
    return text


def _slip(slips: dict[str, str], rest: str) -> str | None:
    return next((said for sign, said in slips.items() if re.match(sign, rest)), None)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ConfigError(f"the key {key!r:.80} appears twice; keep one")
        found[key] = value
    return found


_JSON = json.JSONDecoder(object_pairs_hook=_unique)
_SPACE = re.compile(r"\s*")
_COMMA = re.compile(r"\s*,?\s*")


@contextmanager
def _json_errors(source: object, line: int) -> Iterator[None]:
    """For the value that starts on `line`."""
    try:
        yield
    except json.JSONDecodeError as error:
        start = f", in the value that starts on line {line}" if 1 < line < error.lineno else ""
        raise ConfigError(
            f"{source}, line {error.lineno}: not valid JSON ({_json_cause(error)}{start}); "
            "mend it or fetch it again"
        ) from None
    except (RecursionError, ValueError) as error:
        cause = input_limits.too_deep() if isinstance(error, RecursionError) else error
        raise ConfigError(f"{source}, in the value from line {line}: {cause}") from None


def _json_cause(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :].rstrip()
    # The parser points at the start of a word, an escape or a fraction that is not finished.
    unfinished = re.fullmatch(r"-|[.eE][-+]?|\\?u[0-9a-fA-F]{0,4}", rest) or any(
        word.startswith(rest) for word in ("true", "false", "null")
    )
    if unfinished or error.msg.startswith("Unterminated"):
        return _CUT_OFF
    if before.endswith(",") and rest.startswith(("]", "}")):
        return "a comma follows the last item"
    return _slip(_JSON_SLIPS, rest) or error.msg.removesuffix(" at")


def parse_json(text: str, source: object) -> Any:
    with _json_errors(source, 1):
        input_limits.check_values(text)
        input_limits.check_depth(value := _JSON.decode(text))
    return value


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def read_json_object(path: Path) -> dict[str, Any]:
    found = read_json(path)
    if not isinstance(found, dict):
        raise ConfigError(f"{path} holds {found!r:.40}; it should hold a JSON object")
    return found


def read_json_lines(path: Path) -> list[tuple[int, Any]]:
    return json_records(read_text(path), path)


def json_records(text: str, path: Path) -> list[tuple[int, Any]]:
    """The values of JSON Lines, or the items of one JSON array, each with its line number."""
    with naming(path):
        input_limits.check_values(text)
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
        with _json_errors(path, line):
            if found and gap is _SPACE and "\n" not in between[0]:
                raise json.JSONDecodeError("more follows the value on its line", text, counted)
            value, end = _JSON.raw_decode(text, counted)
            input_limits.check_depth(value)
            if isinstance(value, list) and not found and gap is _SPACE:
                input_limits.at_most(len(value), input_limits.ROWS, "rows")
            input_limits.at_most(len(found) + 1, input_limits.ROWS, "rows")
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
    # Text copied from a web page has these, and YAML would make them part of the key or value.
    if found := re.search(r"^ *(?:- +)?(?:[\w./-]+: ?|-)?\xa0", text, re.MULTILINE):
        line = text.count("\n", 0, found.end()) + 1
        raise ConfigError(f"{source}, line {line}: a no-break space; type a plain space there")
    try:
        with naming(source):
            input_limits.check_yaml(yaml.parse(text, _Loader))
            return yaml.load(text, _Loader)
    except ConfigError:
        raise
    # PyYAML lets Python's own errors through for a value that does not fit its tag.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        if mark := getattr(error, "problem_mark", None):
            below = text.split("\n", mark.line)[mark.line :]
            rest = "".join(below)[mark.column :]
            if cause := _slip(_YAML_SLIPS, rest) if rest.strip() else _CUT_OFF:
                reason = f"{cause} ({reason})"
        raise ConfigError(f"{source} is not valid YAML: {reason:.400}; mend that line") from None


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
