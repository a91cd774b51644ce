"""Finding what in a user's project may need its references: configs, and hand-written tests."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..core.errors import ConfigError
from ..formats.text import read_yaml

_MAX_FILE_BYTES = 1 << 20
_SKIPPED_FOLDERS = (".git", "node_modules", "site-packages", "__pycache__")
# A folder that has one of these is a virtual or conda environment.
_ENVIRONMENT_MARKERS = {"pyvenv.cfg", "conda-meta"}
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_CONFIG_KEYS = {"version", "backend", "models"}


def configs_in(root: Path) -> list[Path]:
    """Return the YAML and JSON files anywhere in a project that look like pytest-trtllm configs."""
    return [
        path
        for path in _project_files(root)
        if path.suffix in _CONFIG_SUFFIXES and _mentions(path, b"models") and _is_config(path)
    ]


def tests_using_references(root: Path, patterns: Sequence[str]) -> list[Path]:
    """Return the project's test files that mention the `llm_reference` fixture.

    `patterns` are the globs of test files' names, as in pytest's `python_files`.
    """
    return [
        path
        for path in _project_files(root)
        if any(map(path.match, patterns)) and _mentions(path, b"llm_reference")
    ]


def _project_files(root: Path) -> Iterator[Path]:
    """Yield each file under `root`, except in Git's folder, environments and installed packages."""
    for folder, subfolders, names in os.walk(root):
        if Path(folder) != root and _ENVIRONMENT_MARKERS & {*subfolders, *names}:
            subfolders.clear()
            continue
        subfolders[:] = sorted(name for name in subfolders if name not in _SKIPPED_FOLDERS)
        yield from (Path(folder, name) for name in sorted(names))


def _mentions(path: Path, word: bytes) -> bool:
    """Return whether a readable file of at most 1 MiB contains a lower-case word, in any case."""
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES:
            # Dropping the zero bytes finds the word in UTF-16 too.
            return word in path.read_bytes().replace(b"\0", b"").lower()
    return False


def _is_config(path: Path) -> bool:
    """Return whether a YAML or JSON file has the top-level keys of a pytest-trtllm config.

    Its rows are not validated, as a config with a mistake in a row is still meant to be run.
    """
    with suppress(ConfigError):
        document = read_yaml(path)
        if isinstance(document, dict):
            keys = {str(key).lower() for key in document}
            return "models" in keys and keys <= _CONFIG_KEYS
    return False
