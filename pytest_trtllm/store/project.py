"""What else in a project may use its references: configs, and tests of its own."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..core.errors import ConfigError
from ..formats.text import read_yaml

_LARGEST = 1 << 20
_FOREIGN = ("node_modules", "site-packages", "__pycache__")
_ENVIRONMENTS = {"pyvenv.cfg", "conda-meta"}


def configs_in(root: Path) -> list[Path]:
    return [
        path
        for path in _files(root)
        if path.suffix in (".yaml", ".yml", ".json") and _has(path, b"models") and _is_config(path)
    ]


def own_tests_in(root: Path, patterns: Sequence[str]) -> list[Path]:
    """The test files that name the fixture. `patterns` are pytest's `python_files`."""
    return [
        path
        for path in _files(root)
        if any(map(path.match, patterns)) and _has(path, b"llm_reference")
    ]


def _files(root: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(root):
        if Path(folder) != root and _ENVIRONMENTS & {*inner, *names}:
            inner.clear()
            continue
        inner[:] = sorted(name for name in inner if name not in (".git", *_FOREIGN))
        yield from (Path(folder, name) for name in sorted(names))


def _has(path: Path, word: bytes) -> bool:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= _LARGEST:
            # Without the zeros of UTF-16.
            return word in path.read_bytes().replace(b"\0", b"").lower()
    return False


def _is_config(path: Path) -> bool:
    """Even one with a mistake in a row, which is still meant to be run."""
    with suppress(ConfigError):
        top = read_yaml(path)
        if isinstance(top, dict):
            keys = {str(key).lower() for key in top}
            return "models" in keys and keys <= {"version", "backend", "models"}
    return False
