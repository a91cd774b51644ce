"""References and baselines on disk.

A file's name ends in a digest of its fingerprint. So recording only ever adds a file, and two
models or tasks that share a name do not take each other's place.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO

from ..core.errors import ConfigError, MissingReference, StaleReference
from ..core.frozen import digest, thaw
from ..core.validation import listed
from ..formats.text import read_json_object
from . import sealed_rows
from .bundled import PACKAGE
from .files import LONGEST_NAME, Lock, lock, safe_name, try_lock, write_atomically

FORMAT = 3
# In bytes. A file's name has 255, of which its draft's needs 14.
_LONGEST_FOLDER, _LONGEST_FILE, _LONGEST_TASK = 255, 241, 227
_BASELINE = ".baseline.json"
_OURS = re.compile(r".+\.[0-9a-f]{8}(\..+\.baseline)?\.json")


@dataclass(frozen=True)
class Key:
    """`fingerprint` has a digest for each thing that the reference depends on.

    `secret` is derived from the task's inputs and is never stored. It seals the rows that hold
    private text, which all of them do if the prompts are `logged`.
    """

    model: str
    task: str
    fingerprint: Mapping[str, str]
    secret: str = field(default="", compare=False, repr=False)
    logged: bool = field(default=False, compare=False)

    @property
    def stem(self) -> str:
        folder, task = _fitted(self.model, _LONGEST_FOLDER), _fitted(self.task, _LONGEST_TASK)
        return f"{folder}/{task}.{digest(self.fingerprint, 8)}"

    def dequantised(self, export: str) -> Key:
        """For the oracle of an export, by a digest of its content."""
        fingerprint = {**self.fingerprint, "export": export}
        return replace(self, task=f"{self.task}-dequantised", fingerprint=fingerprint)

    @property
    def is_dequantised(self) -> bool:
        return "export" in self.fingerprint


@dataclass(frozen=True)
class Reference:
    """One row a request, in the task's own terms. `facts` hold for all of them.

    Baselines name the `checksum`, which leaves out the `signatures` so that they can be added.
    """

    rows: Sequence[Mapping[str, Any]]
    facts: Mapping[str, Any]
    provenance: Mapping[str, Any]
    signatures: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def checksum(self) -> str:
        return digest([self.facts, list(map(sealed_rows.as_stored, self.rows))])

    @property
    def checksums(self) -> list[str]:
        """Also those that it had before floors were added."""
        return [*self.provenance.get("earlier checksums", ()), self.checksum]


@dataclass(frozen=True)
class Stored:
    """A file's content. `baseline` is the part of its name that says whose baseline it is."""

    path: Path
    key: Key
    reference: Reference
    baseline: str | None


class References:
    """`used` gathers the files that were found."""

    def __init__(self, folders: Sequence[Path], progress: TextIO | None = None) -> None:
        self.folders = folders
        self.progress = progress
        self.used: set[Path] = set()

    def find(self, key: Key, baseline: str | None = None) -> Reference | None:
        for folder in self.folders:
            if _exists(path := folder / file_name(key, baseline)):
                stored = read(path)
                if stored.key.fingerprint != key.fingerprint:
                    raise ConfigError(f"{path} was renamed or edited; restore or delete it")
                self.used.add(path)
                rows = [sealed_rows.opened(row, key.secret) for row in stored.reference.rows]
                return replace(stored.reference, rows=rows)
        return None

    def others(self, key: Key) -> dict[Path, list[str]]:
        """The task's other references, each with the parts of its fingerprint that differ."""
        pattern = f"{key.stem[:-8]}{'[0-9a-f]' * 8}.json"
        paths = [path for folder in self.folders for path in sorted(folder.glob(pattern))]
        new, olds = key.fingerprint, {path: read(path).key.fingerprint for path in paths}
        return {
            path: sorted(part for part in {**old, **new} if old.get(part) != new.get(part))
            for path, old in olds.items()
        }

    def keys_of(self, model: str) -> dict[Path, Key]:
        """Return the key of each of a model's references, whatever its task, by its path."""
        pattern = f"{_fitted(model, _LONGEST_FOLDER)}/*.{'[0-9a-f]' * 8}.json"
        paths = [path for folder in self.folders for path in sorted(folder.glob(pattern))]
        return {path: read(path).key for path in paths}

    def absence(self, key: Key) -> MissingReference | StaleReference:
        """Why `find` found nothing."""
        if not (changes := self.others(key)):
            places = " or ".join(map(str, self.folders))
            return MissingReference(f"{key.model} has no reference for {key.task} in {places}")
        nearest = min(changes, key=lambda path: len(changes[path]))
        parts = listed(changes[nearest] or ["file's name"])
        return StaleReference(f"{nearest} is stale: the {parts} changed since it was recorded")

    def guard(self, name: str, doing: str) -> Lock:
        """Held around a look and a write, so that several runs write once."""
        locks = self._writable() / ".locks"
        path = locks / digest(name)
        # Each time, to learn of a full or read-only folder before an hour's recording.
        write_atomically(locks / ".gitignore", "*\n")
        if held := try_lock(path):
            return held
        if self.progress:
            print(f"\nwaiting for another run that is {doing}", file=self.progress, flush=True)
        return lock(path)

    def save(self, key: Key, reference: Reference, baseline: str | None = None) -> Path:
        reference = _sealed(reference, key)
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
        if signatures := reference.signatures:
            header |= {"signatures": signatures, "signatures_checksum": digest(signatures)}
        lines = [f'"{name}": {_compact(value)},' for name, value in header.items()]
        rows = ",\n".join(_compact(sealed_rows.as_stored(row)) for row in reference.rows)
        path = self._writable() / file_name(key, baseline)
        write_atomically(path, "\n".join(("{", *lines, '"rows": [', rows, "]", "}\n")))
        return path

    def _writable(self) -> Path:
        folder = self.folders[0]
        resolved = folder.resolve()
        installed = {"site-packages", "dist-packages"} & set(resolved.parts)
        if installed or resolved.is_relative_to(PACKAGE):
            raise ConfigError(
                f"{folder} is inside an installed package, where an upgrade would lose it; "
                "pass --trtllm-references with a folder of your own"
            )
        return folder


def _sealed(reference: Reference, key: Key) -> Reference:
    """Return the reference with its private rows sealed. Baselines of its plain rows still hold."""
    rows = [sealed_rows.sealed(row, key.secret, logged=key.logged) for row in reference.rows]
    if rows == list(reference.rows):
        return reference
    provenance = {**reference.provenance, "earlier checksums": reference.checksums}
    return replace(reference, rows=rows, provenance=provenance)


def files_in(folder: Path) -> list[Path]:
    """Those named as we name ours. The folder may hold others, such as TensorRT-LLM's YAML."""
    return sorted(p for p in folder.glob("*/*.json") if _OURS.fullmatch(p.name) and p.is_file())


def baselines_of(reference: Path) -> list[str]:
    """The names of the baselines that lie beside a reference."""
    start = f"{reference.stem}."
    names = (path.name for path in sorted(reference.parent.glob(f"*{_BASELINE}")))
    return [name[len(start) : -len(_BASELINE)] for name in names if name.startswith(start)]


def file_name(key: Key, baseline: str | None = None) -> str:
    if not baseline:
        return f"{key.stem}.json"
    name = safe_name(baseline)
    whole = f"{key.stem}.{name}{_BASELINE}"
    folder, _, file = whole.partition("/")
    # What safe_name cuts off is the precision, and each precision needs a file of its own.
    if len(file.encode()) <= _LONGEST_FILE and not len(baseline) > len(name) >= LONGEST_NAME:
        return whole
    return f"{folder}/{_cut(key.task)}.{digest(key.fingerprint, 8)}.{_cut(baseline)}{_BASELINE}"


def _fitted(name: str, room: int) -> str:
    return safe_name(name) if len(safe_name(name).encode()) <= room else _cut(name)


def _cut(name: str) -> str:
    start = safe_name(name).encode()[: LONGEST_NAME - 9].decode(errors="ignore")
    return f"{start}-{digest(name, 8)}"


def _exists(path: Path) -> bool:
    try:
        path.stat()
    except PermissionError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; make it readable") from None
    except OSError:
        return False
    return True


def _compact(value: Any) -> str:
    return json.dumps(
        thaw(value), separators=(",", ":"), sort_keys=True, ensure_ascii=False, allow_nan=False
    )


def read(path: Path) -> Stored:
    stored = read_json_object(path)
    version = stored.get("format")
    if type(version) is int and version > FORMAT:
        raise ConfigError(
            f"{path} has format {version}, and this release reads up to {FORMAT}; "
            "upgrade pytest-trtllm"
        )
    reference = Reference(
        stored.get("rows", ()),
        *(stored.get(key, {}) for key in ("facts", "provenance", "signatures")),
    )
    signed = stored.get("signatures_checksum", digest({})) == digest(reference.signatures)
    mappings = all(isinstance(stored.get(n), dict) for n in ("fingerprint", "facts", "provenance"))
    whole = version in range(1, FORMAT + 1) and signed and mappings
    if not whole or reference.checksum != stored.get("checksum"):
        raise ConfigError(
            f"{path} does not match its checksum, so it was edited or badly merged; "
            "restore it, or delete it and record it again"
        )
    key = Key(str(stored.get("model")), str(stored.get("task")), stored["fingerprint"])
    whose = path.name.rpartition(f".{digest(key.fingerprint, 8)}.")[2].removesuffix(_BASELINE)
    return Stored(path, key, reference, whose if path.name.endswith(_BASELINE) else None)
