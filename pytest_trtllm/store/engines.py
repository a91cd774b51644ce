"""The cache of built engines and prepared checkpoints.

An entry is built in a hidden folder and renamed, manifest included, so one that has a name is
whole. Users of an entry hold a shared lock, which eviction must be able to take for itself.
"""

from __future__ import annotations

import json
import secrets
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import EngineError
from ..core.frozen import digest, thaw
from .files import Lock, lock, safe_name, try_lock, write_atomically, writing

FORMAT = 1
MANIFEST = "pytest-trtllm.json"
_DIGITS = 24
# Nothing else in the folder is ours to remove.
_NAMED = f"*-{'[0-9a-f]' * _DIGITS}"


@dataclass(frozen=True)
class Entry:
    folder: Path
    size: int
    last_used: float
    recipe: Mapping[str, Any]


@dataclass(frozen=True)
class Held:
    """An entry that cannot be evicted until `lock` is released."""

    folder: Path
    lock: Lock
    built: bool


class EngineCache:
    def __init__(self, cache: Path, cap_gib: float) -> None:
        self.folder = cache / "engines"
        self.cap = int(cap_gib * 2**30)

    def hold(self, label: str, recipe: Mapping[str, Any], build: Callable[[Path], None]) -> Held:
        """`build` fills a folder, and runs once however many processes ask."""
        folder = self.folder / f"{safe_name(label)}-{digest([FORMAT, recipe], _DIGITS)}"
        in_use = lock(self._lock_path(folder.name, "use"), shared=True)
        try:
            with lock(self._lock_path(folder.name, "build")):
                built = _entry(folder) is None
                if built:
                    self._build(folder, recipe, build)
            with suppress(OSError):
                (folder / MANIFEST).touch()
            if built:
                self.prune(self.cap)
        except BaseException:
            in_use.release()
            raise
        return Held(folder, in_use, built)

    def _lock_path(self, name: str, purpose: str) -> Path:
        return self.folder / ".locks" / f"{name}.{purpose}"

    def _draft(self, name: str) -> Path:
        # Never reused: a killed run's builder may go on writing for a moment.
        return self.folder / ".drafts" / f"{name}.{secrets.token_hex(4)}"

    def _build(
        self, folder: Path, recipe: Mapping[str, Any], build: Callable[[Path], None]
    ) -> None:
        draft = self._draft(folder.name)
        with writing(draft):
            self._remove(folder)
            for left in draft.parent.glob(f"{folder.name}.*"):
                shutil.rmtree(left, ignore_errors=True)
            draft.mkdir(parents=True)
        try:
            build(draft)
            found = [path for path in draft.rglob("*") if path.is_file()]
            if not found:
                raise EngineError(
                    f"the build of {folder.name} reported no error, but wrote no file"
                )
            sizes = {str(path.relative_to(draft)): path.stat().st_size for path in found}
            manifest = {"format": FORMAT, "recipe": thaw(recipe), "files": sizes}
            write_atomically(draft / MANIFEST, json.dumps(manifest, indent=1, sort_keys=True))
            with writing(folder):
                draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _remove(self, folder: Path) -> None:
        if folder.exists():
            doomed = self._draft(folder.name)
            doomed.parent.mkdir(exist_ok=True)
            shutil.rmtree(folder.rename(doomed), ignore_errors=True)

    def entries(self) -> list[Entry]:
        """Least recently used first."""
        found = filter(None, map(_entry, self.folder.glob(_NAMED)))
        return sorted(found, key=lambda entry: entry.last_used)

    def _claim(self, name: str) -> Lock | None:
        return try_lock(self._lock_path(name, "use"))

    def in_use(self, entry: Entry) -> bool:
        claim = self._claim(entry.folder.name)
        if claim:
            claim.release()
        return claim is None

    def prune(self, cap: int) -> list[Entry]:
        """Remove what is unfinished or damaged, then unused entries until `cap` bytes remain."""
        for folder in list(self.folder.glob(_NAMED)):
            if _entry(folder) is None and (claim := self._claim(folder.name)):
                with claim, suppress(OSError):
                    # Looked at again, since it may have been rebuilt before the claim.
                    if _entry(folder) is None:
                        self._remove(folder)
        for draft in list(self.folder.glob(".drafts/*")):
            if claim := self._claim(draft.name.rpartition(".")[0]):
                with claim:
                    shutil.rmtree(draft, ignore_errors=True)
        entries = self.entries()
        total = sum(entry.size for entry in entries)
        removed = []
        for entry in entries:
            if total > cap and (claim := self._claim(entry.folder.name)):
                # Another user's entry may not be ours to remove.
                with claim, suppress(PermissionError):
                    self._remove(entry.folder)
                    total -= entry.size
                    removed.append(entry)
        return removed


def _entry(folder: Path) -> Entry | None:
    """The entry in `folder`, unless a file of it is lost or has another size."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        manifest = json.loads((folder / MANIFEST).read_text())
        sizes = manifest["files"]
        if all((folder / name).stat().st_size == size for name, size in sizes.items()):
            used = (folder / MANIFEST).stat().st_mtime
            return Entry(folder, sum(sizes.values()), used, manifest["recipe"])
    return None
