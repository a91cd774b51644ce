"""Atomic writes, and locks that the kernel frees when their holder dies."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from ..core.errors import ConfigError

LONGEST_NAME = 100
_DRAFTS = f".*.{'[0-9a-f]' * 8}.tmp"
_STEPS = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "make room there"),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "make its folder writable"),
}


def safe_name(name: str) -> str:
    """One path component, whatever `name` holds."""
    return re.sub(r"[^\w.+-]+", "_", name).strip(".")[:LONGEST_NAME] or "_"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        step = _STEPS.get(error.errno or 0, "correct that")
        raise ConfigError(
            f"cannot write {path}: {error.strerror}; {step}, or choose another folder"
        ) from None


def write_atomically(path: Path, text: str) -> None:
    with drafting(path) as draft:
        write_durably(draft, text.encode(errors="backslashreplace"))
        draft.replace(path)


def write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """A name for a file or folder that is to become `path`, of which nothing is left behind.

    A locked file beside it tells it from the drafts of killed runs, which are removed.
    """
    with writing(path), _uninterrupted():
        path.parent.mkdir(parents=True, exist_ok=True)
        for left in path.parent.glob(_DRAFTS):
            with suppress(OSError), left.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _discard(left)
        while True:
            mark = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
            with mark.open("xb") as file:
                # Where nothing can be locked, no other run removes it either.
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
                # Another run may have removed it before it was locked.
                if mark.exists():
                    try:
                        yield mark.with_suffix(".new")
                    finally:
                        _discard(mark)
                    return


def _discard(mark: Path) -> None:
    with suppress(OSError):
        draft = mark.with_suffix(".new")
        shutil.rmtree(draft, ignore_errors=True)
        draft.unlink(missing_ok=True)
        mark.unlink()


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """A signal that would end the process with no clean-up ends it afterwards."""
    main = threading.current_thread() is threading.main_thread()
    ours = (signal.SIGTERM, signal.SIGHUP) if main else ()
    fatal = [number for number in ours if signal.getsignal(number) is signal.SIG_DFL]
    caught = []
    for number in fatal:
        signal.signal(number, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        for received in caught:
            signal.raise_signal(received)


class Lock(AbstractContextManager["Lock"]):
    """A held flock. It lasts until every process that has `descriptor` closes it or dies."""

    _open: ClassVar[set[Lock]] = set()

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._open.add(self)

    @classmethod
    def _disown(cls) -> None:
        for held in list(cls._open):
            held.release()

    def release(self) -> None:
        if self.descriptor >= 0:
            self._open.discard(self)
            os.close(self.descriptor)
            self.descriptor = -1

    def __exit__(self, *_: object) -> None:
        self.release()


# A process pool that a test forks would otherwise keep our GPUs for as long as it lives.
os.register_at_fork(after_in_child=Lock._disown)


def lock(path: Path, *, shared: bool = False) -> Lock:
    return _take(path, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)


def try_lock(path: Path) -> Lock | None:
    try:
        return _take(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return None


def _take(path: Path, how: int) -> Lock:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = Lock(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666))
        except PermissionError:
            # Another user's lock file, which can still be locked through a reader.
            if not path.exists():
                raise
            held = Lock(os.open(path, os.O_RDONLY | os.O_NOFOLLOW))
    try:
        fcntl.flock(held.descriptor, how)
    except BaseException as error:
        held.release()
        if isinstance(error, OSError) and not isinstance(error, BlockingIOError):
            raise ConfigError(
                f"cannot lock {path}: {error.strerror}; choose a folder on a file system with flock"
            ) from None
        raise
    return held
