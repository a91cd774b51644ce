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

from ..core.errors import ConfigError
from ..core.frozen import freeze

MAX_BYTES = 512 << 20
MAX_YAML_NODES = 1_000_000
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
LFS_POINTER = b"version https://git-lfs"


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Put the file or place in front of any ConfigError raised inside."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None


def read_text(path: Path) -> str:
    """The file's text, with any line ending turned into a newline."""
    data = _read_bytes(path)
    if data.startswith(LFS_POINTER):
        raise ConfigError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{path}, line {line}: byte {data[error.start]:#04x} is not valid "
            f"{encoding.upper()}; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise ConfigError(f"{path} has NUL bytes, so it is not plain text; save it as UTF-8")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Files joined by `cat` have a byte-order mark at each seam.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n")
    if text.startswith("<<<<<<< ") or "\n<<<<<<< " in text:
        raise ConfigError(f"{path} has merge-conflict marks; finish the merge, keeping one side")
    return text


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            # A pipe has no size, so it is read up to the limit.
            size = path.stat().st_size if path.is_file() else MAX_BYTES
            data = file.read(size + 1) if size <= MAX_BYTES else b""
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ConfigError(f"cannot read {path}: {reason}; check the path") from None
    if max(size, len(data)) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_BYTES >> 20} MiB; give a part of it")
    return data


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ConfigError(f"the key {key!r} appears twice; keep one")
        found[key] = value
    return found


_JSON = json.JSONDecoder(object_pairs_hook=_unique)
_SPACE = re.compile(r"\s*")
_COMMA = re.compile(r"\s*,?\s*")


@contextmanager
def _json_errors(path: Path, line: int, offset: int = 0) -> Iterator[None]:
    """For the value that starts on `line`, in a text that has `offset` lines of the file above."""
    try:
        yield
    except json.JSONDecodeError as error:
        ended = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
        cause = "it ends too soon, as if cut off" if ended else error.msg.removesuffix(" at")
        at = offset + error.lineno
        start = f", in the value that starts on line {line}" if 1 < line < at else ""
        raise ConfigError(
            f"{path}, line {at}: not valid JSON ({cause}{start}); mend it or fetch it again"
        ) from None
    except RecursionError:
        raise ConfigError(f"{path}, line {line}: nested too deeply; flatten it") from None
    except ValueError as error:
        raise ConfigError(f"{path}, in the value from line {line}: {error}") from None


def read_json(path: Path) -> Any:
    text = read_text(path)
    with _json_errors(path, 1):
        return _JSON.decode(text)


def read_json_object(path: Path) -> dict[str, Any]:
    found = read_json(path)
    if not isinstance(found, dict):
        raise ConfigError(f"{path} holds {found!r:.40}; it should hold a JSON object")
    return found


def read_json_lines(path: Path) -> list[tuple[int, Any]]:
    """Each value with its line number."""
    found = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            with _json_errors(path, number, number - 1):
                found.append((number, _JSON.decode(line)))
    return found


def json_records(text: str, path: Path) -> list[tuple[int, Any]]:
    """The values of JSON Lines, or the items of one JSON array, each with its line number."""
    found = _json_run(text, path, 0, _SPACE)
    if len(found) == 1 and isinstance(found[0][1], list):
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
        found.append((line, value))
    return found


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise ConfigError(f"line {line}: the key {key.value!r} appears twice; keep one")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _check_expansion(text: str) -> None:
    """Aliases can make a small file stand for billions of values."""
    sizes: dict[str, int] = {}
    opened: list[tuple[str | None, int]] = []
    total = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor or "", MAX_YAML_NODES + 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor or ""] = total - before
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor or ""] = 1
            total += 1
        if total > MAX_YAML_NODES or len(opened) > 64:
            raise ConfigError(
                f"line {event.start_mark.line + 1}: an alias is undefined, or the file has over "  # type: ignore[union-attr]
                f"{MAX_YAML_NODES:,} values or 64 levels; simplify it"
            )


def read_yaml(path: Path) -> Any:
    text = read_text(path)
    try:
        with naming(path):
            _check_expansion(text)
            return yaml.load(text, _Loader)
    except ConfigError:
        raise
    # PyYAML lets Python's own errors through for a value that does not fit its tag.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise ConfigError(f"{path} is not valid YAML: {reason}; mend that line") from None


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
