"""Finding, reading and writing the files of references and baselines.

A reference is `MODEL/TASK.DIGEST.json`, and its baselines lie beside it. The digest is of the
reference's fingerprint. So recording only ever adds a file, and two models or tasks that share a
name do not take each other's place.

Files of earlier formats pass through `upgrade` as they are read, so no other code sees a format.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO

from ..core.check_names import task_label
from ..core.errors import ConfigError, MissingReference, StaleReference
from ..core.frozen import digest, thaw
from ..core.precision import DTYPES
from ..core.validation import listed
from ..formats.text import read_json_object
from . import sealed_rows
from .bundled import PACKAGE
from .files import LONGEST_NAME, Lock, lock, safe_name, try_lock, write_atomically

FORMAT = 3
# The longest names, in bytes. A file system allows 255. These decide the names of stored files, so
# they must not change.
_LONGEST_FOLDER, _LONGEST_FILE, _LONGEST_TASK = 255, 241, 227
_DIGEST_LENGTH = 8
_DIGEST_GLOB = "[0-9a-f]" * _DIGEST_LENGTH
_BASELINE_SUFFIX = ".baseline.json"
_FILE_NAME = re.compile(r".+\.[0-9a-f]{8}(\..+\.baseline)?\.json")


@dataclass(frozen=True)
class Key:
    """What identifies one reference: a model, a task, and everything that the result depends on.

    `fingerprint` has a digest for each such input, by name: weights, config, prompts and so on.
    `secret` is derived from the task's inputs and is never stored. It encrypts the rows that
    contain private text. `logged` says that the prompts come from a request log, which makes
    every row private.
    """

    model: str
    task: str
    fingerprint: Mapping[str, str]
    secret: str = field(default="", compare=False, repr=False)
    logged: bool = field(default=False, compare=False)

    @property
    def check(self) -> str:
        """Return the task's name as reports and messages show it."""
        return task_label(self.task)

    @property
    def stem(self) -> str:
        """Return the reference's relative path without its extension: `MODEL/TASK.DIGEST`."""
        folder = _name_within(self.model, _LONGEST_FOLDER)
        task = _name_within(self.task, _LONGEST_TASK)
        return f"{folder}/{task}.{digest(self.fingerprint, _DIGEST_LENGTH)}"

    def dequantised(self, export: str) -> Key:
        """Return the key of this task's reference from a quantised export's dequantised weights.

        `export` is a digest of the export's content.
        """
        fingerprint = {**self.fingerprint, "export": export}
        return replace(self, task=f"{self.task}-dequantised", fingerprint=fingerprint)

    @property
    def is_dequantised(self) -> bool:
        """Return whether the reference is recorded from an export's dequantised weights."""
        return "export" in self.fingerprint


@dataclass(frozen=True)
class Reference:
    """The content of a reference or a baseline as plain JSON values, which each task parses.

    `rows` has one entry for each request, and `facts` has what is true of them all. `provenance`
    says when and with what it was recorded. `signatures` has how each probe moves the logprobs,
    and is empty where none were recorded.
    """

    rows: Sequence[Mapping[str, Any]]
    facts: Mapping[str, Any]
    provenance: Mapping[str, Any]
    signatures: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def checksum(self) -> str:
        """Return the digest of the facts and rows, by which a baseline names its reference.

        It leaves out the signatures, so that they can be added without outdating a baseline.
        """
        return digest([self.facts, [sealed_rows.as_stored(row) for row in self.rows]])

    @property
    def checksums(self) -> list[str]:
        """Return every checksum by which a valid baseline may name this reference, newest last.

        The earlier ones are from before noise floors were added or rows were encrypted.
        """
        return [*self.provenance.get("earlier checksums", ()), self.checksum]


@dataclass(frozen=True)
class ReferenceFile:
    """A reference or baseline file as it was read, with its private rows still encrypted.

    `baseline` is the part of the file's name that says which engine's baseline it is, and None if
    the file is a reference.
    """

    path: Path
    key: Key
    reference: Reference
    baseline: str | None


class References:
    """The folders that contain references and baselines.

    All of `folders` are searched, in order, and only the first is written to. `used` collects the
    paths of the files that `find` has returned, so that pruning can keep them.
    """

    def __init__(self, folders: Sequence[Path], progress: TextIO | None = None) -> None:
        self.folders = folders
        self.progress = progress
        self.used: set[Path] = set()

    def find(self, key: Key, baseline: str | None = None) -> Reference | None:
        """Return the key's reference, or its baseline of the given name, with rows decrypted.

        Return None if no folder has that file. Raise ConfigError if the file is damaged.
        """
        for folder in self.folders:
            path = folder / file_name(key, baseline)
            if not _exists(path):
                continue
            stored = read(path)
            if stored.key.fingerprint != key.fingerprint:
                raise ConfigError(f"{path} was renamed or edited; restore or delete it")
            self.used.add(path)
            rows = [sealed_rows.decrypted(row, key.secret) for row in stored.reference.rows]
            return replace(stored.reference, rows=rows)
        return None

    def others(self, key: Key) -> dict[Path, list[str]]:
        """Return how each stored reference of the key's model and task differs from the key.

        Each path maps to the names of the fingerprint's entries that differ, such as "weights".
        """
        model_and_task = key.stem[:-_DIGEST_LENGTH]
        differences = {}
        for path in self._glob(f"{model_and_task}{_DIGEST_GLOB}.json"):
            stored, wanted = read(path).key.fingerprint, key.fingerprint
            names = sorted({*stored, *wanted})
            differences[path] = [name for name in names if stored.get(name) != wanted.get(name)]
        return differences

    def keys_of(self, model: str) -> dict[Path, Key]:
        """Return the key of each of a model's references, whatever its task, by its path."""
        paths = self._glob(f"{_name_within(model, _LONGEST_FOLDER)}/*.{_DIGEST_GLOB}.json")
        return {path: read(path).key for path in paths}

    def _glob(self, pattern: str) -> list[Path]:
        """Return the paths that match a pattern in any of the folders, in order of search."""
        return [path for folder in self.folders for path in sorted(folder.glob(pattern))]

    def absence(self, key: Key) -> MissingReference | StaleReference:
        """Return, without raising it, the error that explains why the key has no reference.

        If the task has a reference with another fingerprint, the error says what has changed.
        """
        differences = self.others(key)
        if not differences:
            places = " or ".join(map(str, self.folders))
            return MissingReference(f"{key.model} has no reference for {key.check} in {places}")
        nearest = min(differences, key=lambda path: len(differences[path]))
        changed = listed(differences[nearest] or ["file's name"])
        return StaleReference(f"{nearest} is stale: the {changed} changed since it was recorded")

    def guard(self, name: str, doing: str) -> Lock:
        """Wait for the exclusive lock of the given name, which runs that share the folder respect.

        Take it before looking for a file and keep it until the file is written, so that concurrent
        runs write it only once. `doing` completes the message "waiting for another run that is".
        """
        locks = self._folder_to_write() / ".locks"
        path = locks / digest(name)
        # Written every time, to learn of a full or read-only folder before an hour's recording.
        write_atomically(locks / ".gitignore", "*\n")
        if acquired := try_lock(path):
            return acquired
        if self.progress:
            print(f"\nwaiting for another run that is {doing}", file=self.progress, flush=True)
        return lock(path)

    def save(self, key: Key, reference: Reference, baseline: str | None = None) -> Path:
        """Write the key's reference, or its baseline of the given name, and return the path.

        Private rows are encrypted. The file is JSON with one row a line, to keep diffs readable.
        """
        reference = _with_private_rows_sealed(reference, key)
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
        if reference.signatures:
            header["signatures"] = reference.signatures
            header["signatures_checksum"] = digest(reference.signatures)
        lines = [f'"{name}": {_compact_json(value)},' for name, value in header.items()]
        rows = ",\n".join(_compact_json(sealed_rows.as_stored(row)) for row in reference.rows)
        path = self._folder_to_write() / file_name(key, baseline)
        write_atomically(path, "\n".join(("{", *lines, '"rows": [', rows, "]", "}\n")))
        return path

    def _folder_to_write(self) -> Path:
        """Return the folder for new files. Raise ConfigError if it is in an installed package."""
        folder = self.folders[0]
        resolved = folder.resolve()
        installed = {"site-packages", "dist-packages"} & set(resolved.parts)
        if installed or resolved.is_relative_to(PACKAGE):
            raise ConfigError(
                f"{folder} is inside an installed package, where an upgrade would lose it; "
                "pass --trtllm-references with a folder of your own"
            )
        return folder


def read(path: Path) -> ReferenceFile:
    """Return the content of a reference or baseline file of any format, in the current one.

    The file is not changed. Raise ConfigError if it is damaged, or is of a later release.
    """
    document = read_json_object(path)
    version = document.get("format")
    if type(version) is int and version > FORMAT:
        raise ConfigError(
            f"{path} has format {version}, and this release reads up to {FORMAT}; "
            "upgrade pytest-trtllm"
        )
    if not _is_intact(document):
        raise ConfigError(
            f"{path} does not match its checksum, so it was edited or badly merged; "
            "restore it, or delete it and record it again"
        )
    document = upgrade(document)
    key = Key(str(document.get("model")), str(document.get("task")), document["fingerprint"])
    signatures = document.get("signatures", {})
    reference = Reference(document["rows"], document["facts"], document["provenance"], signatures)
    return ReferenceFile(path, key, reference, _baseline_name(path, key))


def upgrade(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parsed JSON of a reference or baseline of any format, in the current format.

    Baselines name their reference by the checksum of its rows and facts. A step that changes
    either must therefore add the old checksum to the provenance's "earlier checksums".
    """
    upgraded = dict(document)
    if upgraded["format"] == 1:
        # Format 2 records noise floors only for the dtypes in use, and lists those. Format 1 had
        # tried them all. Signatures and a baseline's residuals are new too, but only a run can
        # supply them, and they are optional in every format.
        if upgraded.get("kind") == "oracle":
            upgraded["provenance"] = {"floors": list(DTYPES), **upgraded["provenance"]}
        upgraded["format"] = 2
    if upgraded["format"] == 2:
        # Format 3 may have encrypted rows, which earlier releases cannot read. Plain rows are as
        # they were, and a private one is encrypted when its file is next saved.
        upgraded["format"] = 3
    return upgraded


def _is_intact(document: Mapping[str, Any]) -> bool:
    """Return whether a file's parsed JSON has a known format, its fields, and valid checksums."""
    if document.get("format") not in range(1, FORMAT + 1):
        return False
    rows = document.get("rows")
    if not isinstance(rows, list):
        return False
    mappings = [document.get(name) for name in ("fingerprint", "facts", "provenance")]
    if not all(isinstance(value, dict) for value in (*mappings, *rows)):
        return False
    if document.get("signatures_checksum", digest({})) != digest(document.get("signatures", {})):
        return False
    return document.get("checksum") == Reference(rows, document["facts"], {}).checksum


def _baseline_name(path: Path, key: Key) -> str | None:
    """Return the baseline's name within a file's name, or None if the file is a reference."""
    if not path.name.endswith(_BASELINE_SUFFIX):
        return None
    _, _, after_digest = path.name.rpartition(f".{digest(key.fingerprint, _DIGEST_LENGTH)}.")
    return after_digest.removesuffix(_BASELINE_SUFFIX)


def _with_private_rows_sealed(reference: Reference, key: Key) -> Reference:
    """Return the reference with its private rows encrypted under the key's secret.

    That changes its checksum, so the old one is noted, and existing baselines stay valid.
    """
    rows = [sealed_rows.sealed(row, key.secret, logged=key.logged) for row in reference.rows]
    if rows == list(reference.rows):
        return reference
    provenance = {**reference.provenance, "earlier checksums": reference.checksums}
    return replace(reference, rows=rows, provenance=provenance)


def files_in(folder: Path) -> list[Path]:
    """Return the paths of all reference and baseline files in a references folder.

    They are recognised by name, as the folder may have other files, such as TensorRT-LLM's YAML.
    """
    paths = folder.glob("*/*.json")
    return sorted(path for path in paths if _FILE_NAME.fullmatch(path.name) and path.is_file())


def baselines_of(reference: Path) -> list[str]:
    """Return the names of the baselines that are stored beside a reference's file."""
    prefix = f"{reference.stem}."
    return [
        path.name[len(prefix) : -len(_BASELINE_SUFFIX)]
        for path in sorted(reference.parent.glob(f"*{_BASELINE_SUFFIX}"))
        if path.name.startswith(prefix)
    ]


def file_name(key: Key, baseline: str | None = None) -> str:
    """Return the path of the key's reference, or of its named baseline, in a references folder."""
    if not baseline:
        return f"{key.stem}.json"
    name = safe_name(baseline)
    path = f"{key.stem}.{name}{_BASELINE_SUFFIX}"
    folder, _, file = path.partition("/")
    # A baseline's name ends in its precision. Each precision needs a file of its own, so a name
    # that has lost its end gets a digest.
    was_truncated = len(baseline) > len(name) >= LONGEST_NAME
    if len(file.encode()) <= _LONGEST_FILE and not was_truncated:
        return path
    fingerprint = digest(key.fingerprint, _DIGEST_LENGTH)
    return f"{folder}/{_shortened(key.task)}.{fingerprint}.{_shortened(baseline)}{_BASELINE_SUFFIX}"


def _name_within(name: str, max_bytes: int) -> str:
    """Return a name as a safe path component, shortened with a digest if it is over `max_bytes`."""
    component = safe_name(name)
    return component if len(component.encode()) <= max_bytes else _shortened(name)


def _shortened(name: str) -> str:
    """Return the start of a name and a digest of all of it, in at most `LONGEST_NAME` bytes."""
    ending = f"-{digest(name, _DIGEST_LENGTH)}"
    start = safe_name(name).encode()[: LONGEST_NAME - len(ending)]
    return start.decode(errors="ignore") + ending


def _exists(path: Path) -> bool:
    """Return whether a file exists. Raise ConfigError if permissions make that unknowable."""
    try:
        path.stat()
    except PermissionError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; make it readable") from None
    except OSError:
        return False
    return True


def _compact_json(value: Any) -> str:
    """Return a value as one line of JSON, with sorted keys and no spaces. NaN is an error."""
    return json.dumps(
        thaw(value), separators=(",", ":"), sort_keys=True, ensure_ascii=False, allow_nan=False
    )
