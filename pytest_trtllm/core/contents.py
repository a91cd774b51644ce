"""Bounded reads of users' files and archives, which a clone or a download may have spoilt."""

from __future__ import annotations

import hashlib
import io
import os
import select
import tarfile
import time
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from . import input_limits
from .errors import ConfigError

ZIP = b"PK\x03\x04"
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def parsing(source: object, kind: str) -> Iterator[None]:
    """Around a library's parser, to name the file in its error."""
    try:
        yield
    except RecursionError:
        raise ConfigError(f"{source}: {input_limits.too_deep()}") from None
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None
    except Exception as error:  # parsers let errors of any type through
        reason = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise ConfigError(
            f"{source} is not valid {kind} ({reason:.400}); fix it, or fetch it again if it is "
            "cut off"
        ) from None


def read_bytes(path: Path, limit: int) -> bytes:
    """A pipe or a device is read too, up to `limit` and a deadline."""
    with _opened(path) as file:
        stated, data = os.fstat(file.fileno()).st_size, bytearray()
        for piece in _pieces(path, file):
            data += piece
            if max(stated, len(data)) > limit:
                raise ConfigError(
                    f"{path} is larger than {limit // input_limits.MIB:,} MiB; give a part of it"
                )
    _refuse_pointer(path, data)
    return bytes(data)


@contextmanager
def _opened(path: Path) -> Iterator[io.FileIO]:
    try:
        # Opening a pipe would wait for its writer.
        with io.FileIO(path, opener=lambda name, how: os.open(name, how | os.O_NONBLOCK)) as file:
            yield file
    except ConfigError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ConfigError(f"cannot read {path}: {reason}; check the path") from None


def _pieces(path: Path, file: io.FileIO) -> Iterator[bytes]:
    deadline = None if path.is_file() else time.monotonic() + input_limits.PIPE_SECONDS
    ready = select.poll()
    ready.register(file, select.POLLIN)
    while True:
        if deadline and not ((left := deadline - time.monotonic()) > 0 and ready.poll(1000 * left)):
            raise ConfigError(
                f"{path} is a stream that did not end in {input_limits.PIPE_SECONDS} s; "
                "write it to a file first"
            )
        if (piece := file.read(input_limits.MIB)) == b"":
            return
        yield piece or b""


def _refuse_pointer(path: Path, start: bytes | bytearray) -> None:
    if start.startswith(_LFS_POINTER):
        raise ConfigError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")


def check_pointer(path: Path) -> None:
    with _opened(path) as file:
        _refuse_pointer(path, file.read(len(_LFS_POINTER)) or b"")


def check_whole(path: Path) -> None:
    """For weights and other binary files, of which this reads only the ends."""
    with _opened(path) as file:
        if not path.is_file():
            raise ConfigError(f"{path} is a stream; write it to a file first")
        start = file.read(64)
        file.seek(-len(start), os.SEEK_END)
        end = file.read()
    _refuse_pointer(path, start)
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise ConfigError(f"{path} is a web page, not the file; download the raw file, logged in")
    short_zip = start.startswith(ZIP) and not zipfile.is_zipfile(path)
    short_parquet = start.startswith(b"PAR1") and not end.endswith(b"PAR1")
    if not start or short_zip or short_parquet:
        raise ConfigError(f"{path} is cut off; fetch it again")


def sha256(paths: Iterable[Path]) -> str:
    hashed = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(4 * input_limits.MIB):
                hashed.update(block)
    return hashed.hexdigest()


def _room(packed: int) -> int:
    allowed = max(input_limits.SETTINGS_BYTES, input_limits.COMPRESSION * packed)
    return min(allowed, input_limits.ADAPTER_BYTES)


def _check_size(size: int, room: int, what: str = "it") -> None:
    if not 0 <= size <= room:
        raise ConfigError(
            f"{what} unpacks to over {room // input_limits.MIB:,} MiB; export the adapter alone, "
            "uncompressed"
        )


def tar_member(path: Path, name: str, limit: int) -> bytes:
    """The file `name` at the top of a tar archive, compressed or not. Nothing is extracted."""
    check_whole(path)
    room = _room(path.stat().st_size)

    class Bounded(tarfile.TarInfo):
        def _proc_member(self, archive: tarfile.TarFile) -> Any:
            """tarfile's hook for each header. It reads as long a name as a header tells it to."""
            _check_size(self.offset + self.size, room)
            return super()._proc_member(archive)  # type: ignore[misc]

    with parsing(path, "tar"), tarfile.open(path, "r:*", tarinfo=Bounded) as archive:
        found = None
        # All members, so that an archive that is cut off after this one is noticed.
        for count, member in enumerate(archive, 1):
            input_limits.at_most(count, input_limits.ARCHIVE_MEMBERS, "members")
            _check_size(member.offset + member.size, room)
            if not found and member.isfile() and PurePosixPath(member.name) == PurePosixPath(name):
                found = member
        if not found:
            raise ConfigError(f"it has no file {name} at its top; export it unsharded")
        _check_size(found.size, limit, name)
        return archive.extractfile(found).read()  # type: ignore[union-attr]


def check_zip(what: object, data: bytes) -> None:
    """torch sets aside as much as each member says that it holds."""
    with parsing(what, "zip"):
        if not data.startswith(ZIP):
            raise ConfigError("it is not a whole zip file; save it again with torch.save")
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _check_size(sum(member.file_size for member in archive.infolist()), _room(len(data)))
