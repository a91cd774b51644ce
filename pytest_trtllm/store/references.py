"""References and baselines on disk.

A file's name ends in a digest of its fingerprint. So recording only ever adds a file, and two
models or tasks that share a name do not take each other's place.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..core.errors import ConfigError, MissingReference, StaleReference
from ..core.frozen import digest, thaw
from ..formats.text import read_json_object
from .bundled import PACKAGE
from .files import Lock, lock, safe_name, write_atomically

FORMAT = 1


@dataclass(frozen=True)
class Key:
    """`fingerprint` has a digest for each thing that the reference depends on."""

    model: str
    task: str
    fingerprint: Mapping[str, str]

    @property
    def stem(self) -> str:
        return f"{safe_name(self.model)}/{safe_name(self.task)}.{digest(self.fingerprint, 8)}"


@dataclass(frozen=True)
class Reference:
    """One row a request, in the task's own terms. `facts` hold for all of them."""

    rows: Sequence[Mapping[str, Any]]
    facts: Mapping[str, Any]
    provenance: Mapping[str, Any]

    @cached_property
    def checksum(self) -> str:
        return digest([self.facts, self.rows])


class References:
    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = folders

    def find(self, key: Key, baseline: str | None = None) -> Reference | None:
        for folder in self.folders:
            if (path := folder / _file_name(key, baseline)).exists():
                fingerprint, reference = _read(path)
                if fingerprint != key.fingerprint:
                    raise ConfigError(f"{path} was renamed or edited; restore or delete it")
                return reference
        return None

    def absence(self, key: Key) -> MissingReference | StaleReference:
        """Why `find` found nothing."""
        others = [
            (path, _read(path)[0])
            for folder in self.folders
            for path in sorted(folder.glob(f"{key.stem[:-8]}{'[0-9a-f]' * 8}.json"))
        ]
        if not others:
            places = " or ".join(map(str, self.folders))
            return MissingReference(f"{key.model} has no reference for {key.task} in {places}")
        changes = {
            path: [
                part
                for part in {**old, **key.fingerprint}
                if old.get(part) != key.fingerprint.get(part)
            ]
            for path, old in others
        }
        nearest = min(changes, key=lambda path: len(changes[path]))
        *some, last = sorted(changes[nearest]) or ["file's name"]
        parts = f"{', '.join(some)} and {last}" if some else last
        return StaleReference(
            f"{nearest} is stale: the {parts} changed since it was "
            "recorded. If that is a surprise, find out why first; to test changed weights "
            "against the old ones, name them as the checkpoint"
        )

    def guard(self, name: str) -> Lock:
        """Held around a look and a write, so that several runs write once."""
        locks = self._writable() / ".locks"
        if not (locks / ".gitignore").exists():
            write_atomically(locks / ".gitignore", "*\n")
        return lock(locks / digest(name))

    def save(self, key: Key, reference: Reference, baseline: str | None = None) -> Path:
        header = {
            "format": FORMAT,
            "kind": "baseline" if baseline else "oracle",
            "model": key.model,
            "task": key.task,
            "fingerprint": key.fingerprint,
            "provenance": reference.provenance,
            "facts": reference.facts,
            "checksum": reference.checksum,
        }
        lines = [f'"{name}": {_compact(value)},' for name, value in header.items()]
        rows = ",\n".join(map(_compact, reference.rows))
        path = self._writable() / _file_name(key, baseline)
        write_atomically(path, "\n".join(("{", *lines, '"rows": [', rows, "]", "}\n")))
        return path

    def _writable(self) -> Path:
        folder = self.folders[0]
        resolved = folder.resolve()
        if resolved.is_relative_to(PACKAGE) or {"site-packages", "dist-packages"} & {
            *resolved.parts
        }:
            raise ConfigError(
                f"{folder} is inside an installed package, where an upgrade would lose it; "
                "pass --trtllm-references with a folder of your own"
            )
        return folder


def _file_name(key: Key, baseline: str | None) -> str:
    return f"{key.stem}.{safe_name(baseline)}.baseline.json" if baseline else f"{key.stem}.json"


def _compact(value: Any) -> str:
    return json.dumps(
        thaw(value), separators=(",", ":"), sort_keys=True, ensure_ascii=False, allow_nan=False
    )


def _read(path: Path) -> tuple[Mapping[str, str], Reference]:
    stored = read_json_object(path)
    version = stored.get("format")
    if type(version) is int and version > FORMAT:
        raise ConfigError(
            f"{path} has format {version}, and this release reads up to {FORMAT}; "
            "upgrade pytest-trtllm"
        )
    reference = Reference(
        stored.get("rows", ()), stored.get("facts", {}), stored.get("provenance", {})
    )
    whole = version == FORMAT and isinstance(stored.get("fingerprint"), dict)
    if not whole or reference.checksum != stored.get("checksum"):
        raise ConfigError(
            f"{path} does not match its checksum, so it was edited or badly merged; "
            "restore it, or delete it and record it again"
        )
    return stored["fingerprint"], reference
