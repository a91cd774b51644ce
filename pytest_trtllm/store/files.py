"""Writes whose errors say what to do, and file locks that the kernel frees when a process dies."""

from __future__ import annotations

import errno
import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import ClassVar

from ..core import atomic
from ..core.errors import ConfigError

# In characters.
LONGEST_NAME = 100
_ADVICE_BY_ERRNO = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "make room there"),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "make its folder writable"),
}


def safe_name(name: str) -> str:
    """Return any text as one harmless path component, of at most `LONGEST_NAME` characters.

    Slashes, spaces and the like become underscores, so different texts may give the same name.
    """
    return re.sub(r"[^\w.+-]+", "_", name).strip(".")[:LONGEST_NAME] or "_"


@contextmanager
def explaining_write_errors(path: Path) -> Iterator[None]:
    """Turn an OSError inside the block into a ConfigError that names `path` and what to do."""
    try:
        yield
    except OSError as error:
        advice = _ADVICE_BY_ERRNO.get(error.errno or 0, "correct that")
        raise ConfigError(
            f"cannot write {path}: {error.strerror}; {advice}, or choose another folder"
        ) from None


def write_atomically(path: Path, text: str) -> None:
    """Create or replace a UTF-8 file in one step, and make its folder if that is missing.

    Raise ConfigError if that fails, in which case an existing file is unchanged.
    """
    with explaining_write_errors(path):
        atomic.write_bytes(path, text.encode(errors="backslashreplace"))


@contextmanager
def temporary_path_for(path: Path) -> Iterator[Path]:
    """Yield a temporary path, at which to make a file or folder and then rename it to `path`.

    Whatever is not renamed is removed. An OSError inside the block becomes a ConfigError.
    """
    with explaining_write_errors(path), atomic.temporary_path_for(path) as temporary:
        yield temporary


class Lock(AbstractContextManager["Lock"]):
    """An acquired flock, which a `with` block releases at its end.

    It lasts until every process that has `descriptor` closes it or dies, so a child process can
    inherit it. The descriptor is -1 once this process has released it.
    """

    _unreleased: ClassVar[set[Lock]] = set()

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._unreleased.add(self)

    @classmethod
    def _release_all(cls) -> None:
        """Close this process's descriptor of every lock. After a fork, the parent keeps its own."""
        for inherited in list(cls._unreleased):
            inherited.release()

    def release(self) -> None:
        """Close this process's descriptor of the lock. A second call does nothing."""
        if self.descriptor >= 0:
            self._unreleased.discard(self)
            os.close(self.descriptor)
            self.descriptor = -1

    def __exit__(self, *_: object) -> None:
        self.release()


# A process pool that a test forks would otherwise keep our GPUs for as long as it lives.
os.register_at_fork(after_in_child=Lock._release_all)


def lock(path: Path, *, shared: bool = False) -> Lock:
    """Wait for the lock on a file and return it. It is exclusive unless `shared` is set."""
    return _acquire(path, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)


def try_lock(path: Path) -> Lock | None:
    """Return an exclusive lock on a file without waiting, or None if it is already locked."""
    try:
        return _acquire(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return None


def _acquire(path: Path, operation: int) -> Lock:
    """Open or create a lock file, call flock on it with these flags, and return the lock.

    Raise BlockingIOError if a non-blocking call finds it locked, and ConfigError if the file
    cannot be opened or its file system has no flock.
    """
    with explaining_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            file_lock = Lock(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666))
        except PermissionError:
            # Another user's lock file can still be locked through a read-only descriptor.
            if not path.exists():
                raise
            file_lock = Lock(os.open(path, os.O_RDONLY | os.O_NOFOLLOW))
    try:
        fcntl.flock(file_lock.descriptor, operation)
    except BaseException as error:
        file_lock.release()
        if isinstance(error, OSError) and not isinstance(error, BlockingIOError):
            raise ConfigError(
                f"cannot lock {path}: {error.strerror}; choose a folder on a file system with flock"
            ) from None
        raise
    return file_lock
