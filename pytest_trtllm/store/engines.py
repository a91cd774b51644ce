"""The cache of built engines and prepared checkpoints.

An entry is built in a temporary folder and then renamed, manifest included, so an entry under its
final name is complete. Whoever uses an entry has a shared lock on it. Eviction needs the same lock
exclusively, so it never removes an entry that is in use.

A build may take hours, so the age of its temporary folder does not show whether it was abandoned.
The locks decide that too.
"""

from __future__ import annotations

import json
import secrets
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core import atomic
from ..core.errors import EngineError
from ..core.frozen import digest, thaw
from .files import Lock, explaining_write_errors, lock, safe_name, try_lock, write_atomically

FORMAT = 1
MANIFEST = "pytest-trtllm.json"
_DIGEST_LENGTH = 24
# Nothing else in the cache's folder is ours to remove.
_ENTRY_GLOB = f"*-{'[0-9a-f]' * _DIGEST_LENGTH}"


@dataclass(frozen=True)
class CacheEntry:
    """One complete engine or checkpoint in the cache.

    `size` is in bytes, `last_used` is a Unix time, and `recipe` has all that its build depended on.
    """

    folder: Path
    size: int
    last_used: float
    recipe: Mapping[str, Any]


@dataclass(frozen=True)
class LockedEntry:
    """A cache entry that cannot be evicted until `lock` is released.

    `built` is true if it had to be built for this use, and false if it was already there.
    """

    folder: Path
    lock: Lock
    built: bool


class EngineCache:
    """The folder of built engines, which processes share. `cap` is its size limit in bytes."""

    def __init__(self, cache: Path, cap_gib: float) -> None:
        self.folder = cache / "engines"
        self.cap = int(cap_gib * 2**30)
        # Each folder in here is named `ENTRY.RANDOM`, and is being built or deleted.
        self._temporary = self.folder / ".drafts"

    def hold(
        self, label: str, recipe: Mapping[str, Any], build: Callable[[Path], None]
    ) -> LockedEntry:
        """Return the entry for a recipe, locked against eviction. Build it first if it is missing.

        `label` starts the name of the entry's folder. `build` fills the empty folder that it is
        given, and runs once however many processes ask. After a build, the cache is pruned.
        """
        folder = self.folder / f"{safe_name(label)}-{digest([FORMAT, recipe], _DIGEST_LENGTH)}"
        use_lock = lock(self._lock_path(folder.name, "use"), shared=True)
        try:
            with lock(self._lock_path(folder.name, "build")):
                needs_build = _read_entry(folder) is None
                if needs_build:
                    self._build(folder, recipe, build)
            # The manifest's modification time is the entry's last use.
            with suppress(OSError):
                (folder / MANIFEST).touch()
            if needs_build:
                self.prune(self.cap)
        except BaseException:
            use_lock.release()
            raise
        return LockedEntry(folder, use_lock, needs_build)

    def _lock_path(self, name: str, purpose: str) -> Path:
        """Return the path of the named entry's lock file for a purpose: "use" or "build"."""
        return self.folder / ".locks" / f"{name}.{purpose}"

    def _build(
        self, folder: Path, recipe: Mapping[str, Any], build: Callable[[Path], None]
    ) -> None:
        """Run `build` in a temporary folder, add the manifest, and rename the result to `folder`.

        A damaged entry at `folder`, and the remains of its killed builds, are removed first.
        """
        with ExitStack() as cleanup:
            with explaining_write_errors(self._temporary):
                self._remove(folder)
                for abandoned in self._temporary.glob(f"{folder.name}.*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
                # The name is new each time, as a killed run's builder may write for a moment more.
                temporary = cleanup.enter_context(
                    atomic.temporary_folder(self._temporary, f"{folder.name}.")
                )
            build(temporary)
            files = [path for path in temporary.rglob("*") if path.is_file()]
            if not files:
                raise EngineError(
                    f"the build of {folder.name} reported no error, but wrote no file"
                )
            sizes = {str(path.relative_to(temporary)): path.stat().st_size for path in files}
            manifest = {"format": FORMAT, "recipe": thaw(recipe), "files": sizes}
            write_atomically(temporary / MANIFEST, json.dumps(manifest, indent=1, sort_keys=True))
            with explaining_write_errors(folder):
                temporary.rename(folder)

    def _remove(self, folder: Path) -> None:
        """Delete an entry's folder if it exists. It is renamed first, so no part stays in view."""
        if folder.exists():
            # This makes no new folder for it, so that it works on a full disk.
            self._temporary.mkdir(exist_ok=True)
            renamed = folder.rename(self._temporary / f"{folder.name}.{secrets.token_hex(4)}")
            shutil.rmtree(renamed, ignore_errors=True)

    def entries(self) -> list[CacheEntry]:
        """Return the cache's complete entries, least recently used first."""
        entries = filter(None, map(_read_entry, self.folder.glob(_ENTRY_GLOB)))
        return sorted(entries, key=lambda entry: entry.last_used)

    def _lock_if_unused(self, name: str) -> Lock | None:
        """Return an exclusive lock on the named entry, or None if a process uses or builds it."""
        return try_lock(self._lock_path(name, "use"))

    def in_use(self, entry: CacheEntry) -> bool:
        """Return whether any process, this one included, has the entry locked right now."""
        exclusive = self._lock_if_unused(entry.folder.name)
        if exclusive:
            exclusive.release()
        return exclusive is None

    def prune(self, cap: int) -> list[CacheEntry]:
        """Evict unused entries, least recently used first, until at most `cap` bytes remain.

        Return the evicted entries. Damaged entries and abandoned builds are removed in any case.
        """
        self._remove_damaged_entries()
        self._remove_abandoned_builds()
        entries = self.entries()
        total = sum(entry.size for entry in entries)
        evicted = []
        for entry in entries:
            if total <= cap:
                break
            if exclusive := self._lock_if_unused(entry.folder.name):
                # Another user's entry may not be ours to remove.
                with exclusive, suppress(PermissionError):
                    self._remove(entry.folder)
                    total -= entry.size
                    evicted.append(entry)
        return evicted

    def _remove_damaged_entries(self) -> None:
        """Delete each unused entry whose files do not match its manifest."""
        for folder in list(self.folder.glob(_ENTRY_GLOB)):
            if _read_entry(folder) is not None:
                continue
            if exclusive := self._lock_if_unused(folder.name):
                with exclusive, suppress(OSError):
                    # It may have been rebuilt before we got the lock.
                    if _read_entry(folder) is None:
                        self._remove(folder)

    def _remove_abandoned_builds(self) -> None:
        """Delete the temporary folders of all entries that no process is using or building."""
        for temporary in list(self._temporary.glob("*")):
            entry_name, _, _ = temporary.name.rpartition(".")
            if exclusive := self._lock_if_unused(entry_name):
                with exclusive:
                    shutil.rmtree(temporary, ignore_errors=True)


def _read_entry(folder: Path) -> CacheEntry | None:
    """Return the cache entry in a folder, or None if it is absent or damaged.

    It is damaged if its manifest cannot be read, or a listed file is missing or has another size.
    """
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        manifest = json.loads((folder / MANIFEST).read_text())
        sizes = manifest["files"]
        if all((folder / name).stat().st_size == size for name, size in sizes.items()):
            last_used = (folder / MANIFEST).stat().st_mtime
            return CacheEntry(folder, sum(sizes.values()), last_used, manifest["recipe"])
    return None
