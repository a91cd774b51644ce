"""Text, JSON, JSON Lines and YAML as people save them. Every reader starts here."""

from __future__ import annotations

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from ..core.errors import ConfigError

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
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1) if not path.is_file() else _sized(path, file)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; check the path") from None
    if len(data) > MAX_BYTES:
        raise _too_large(path)
    if data.startswith(LFS_POINTER):
        raise ConfigError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{path}, line {line}: byte {data[error.start]:#04x} is not valid "
            f"{encoding.removesuffix('-sig').upper()}; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise ConfigError(f"{path} has NUL bytes, so it is not plain text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _sized(path: Path, file: Any) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise _too_large(path)
    return file.read()


def _too_large(path: Path) -> ConfigError:
    return ConfigError(f"{path} is larger than {MAX_BYTES >> 20} MiB; give a part of it")


def _structured(path: Path) -> str:
    text = read_text(path)
    if text.startswith("<<<<<<< ") or "\n<<<<<<< " in text:
        raise ConfigError(f"{path} has merge-conflict marks; finish the merge, keeping one side")
    return text


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ConfigError(f"the key {key!r} appears twice; keep one")
        found[key] = value
    return found


def _parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        with naming(path):
            return json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        ended = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        cause = "it ends too soon, as if cut off" if ended else error.msg
        raise ConfigError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({cause}); "
            "mend it or fetch it again"
        ) from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply; flatten it") from None


def read_json(path: Path) -> Any:
    return _parse_json(_structured(path), path)


def read_json_object(path: Path) -> dict[str, Any]:
    found = read_json(path)
    if not isinstance(found, dict):
        raise ConfigError(f"{path} holds {found!r:.40}; it should hold a JSON object")
    return found


def read_json_lines(path: Path) -> list[tuple[int, Any]]:
    """Each value with its line number."""
    lines = enumerate(_structured(path).split("\n"), 1)
    return [(number, _parse_json(line, path, number)) for number, line in lines if line.strip()]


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
    text = _structured(path)
    try:
        with naming(path):
            _check_expansion(text)
            return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        if isinstance(error, ConfigError):
            raise
        reason = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise ConfigError(f"{path} is not valid YAML: {reason}; mend that line") from None
