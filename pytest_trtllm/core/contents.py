"""Size-limited reads of users' files and archives, which a clone or a download may have damaged."""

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
_PARQUET = b"PAR1"
_LFS_POINTER = b"version https://git-lfs"
# How many bytes at each end of a binary file are enough to recognise its kind.
_MAGIC_BYTES = 64


@contextmanager
def parser_errors(source: object, kind: str) -> Iterator[None]:
    """Turn any error that a parser raises in the block into a ConfigError that names `source`.

    `kind` is the format that was expected, such as "JSON".
    """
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
    """Return the contents of a file, or raise a ConfigError if it has more than `limit` bytes.

    A pipe or a device is read too, but must end within a deadline. A Git LFS pointer is refused.
    """
    with _opened(path) as file:
        size_on_disk = os.fstat(file.fileno()).st_size
        data = bytearray()
        for chunk in _read_chunks(path, file):
            data += chunk
            if max(size_on_disk, len(data)) > limit:
                raise ConfigError(
                    f"{path} is larger than {limit // input_limits.MIB:,} MiB; give a part of it"
                )
    _refuse_pointer(path, data)
    return bytes(data)


@contextmanager
def _opened(path: Path) -> Iterator[io.FileIO]:
    """Open a file for non-blocking binary reads, and turn I/O errors in the block into
    ConfigErrors.
    """
    try:
        # A blocking open of a pipe would wait for its writer.
        with io.FileIO(path, opener=lambda name, mode: os.open(name, mode | os.O_NONBLOCK)) as file:
            yield file
    except ConfigError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ConfigError(f"cannot read {path}: {reason}; check the path") from None


def _read_chunks(path: Path, file: io.FileIO) -> Iterator[bytes]:
    """Yield the contents of an open file in chunks of up to 1 MiB.

    A pipe or a device that does not end within the time limit is a ConfigError.
    """
    is_stream = not path.is_file()
    deadline = time.monotonic() + input_limits.PIPE_SECONDS
    poller = select.poll()
    poller.register(file, select.POLLIN)
    while True:
        if is_stream:
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0 or not poller.poll(1000 * seconds_left):
                raise ConfigError(
                    f"{path} is a stream that did not end in {input_limits.PIPE_SECONDS} s; "
                    "write it to a file first"
                )
        chunk = file.read(input_limits.MIB)
        if chunk == b"":
            return
        # A non-blocking read gives None when no data is ready yet.
        yield chunk or b""


def _refuse_pointer(path: Path, start: bytes | bytearray) -> None:
    """Raise a ConfigError if `start`, the first bytes of the file, are those of a Git LFS
    pointer.
    """
    if start.startswith(_LFS_POINTER):
        raise ConfigError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")


def check_pointer(path: Path) -> None:
    """Raise a ConfigError if the file is a Git LFS pointer instead of the real file, or cannot be
    read.
    """
    with _opened(path) as file:
        _refuse_pointer(path, file.read(len(_LFS_POINTER)) or b"")


def check_complete(path: Path) -> None:
    """Raise a ConfigError if a binary file, such as weights, is plainly not a complete download.

    Only its two ends are read. That finds an empty file, a Git LFS pointer, a web page, a stream,
    and a truncated zip or Parquet file.
    """
    with _opened(path) as file:
        if not path.is_file():
            raise ConfigError(f"{path} is a stream; write it to a file first")
        start = file.read(_MAGIC_BYTES)
        file.seek(-len(start), os.SEEK_END)
        end = file.read()
    _refuse_pointer(path, start)
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise ConfigError(f"{path} is a web page, not the file; download the raw file, logged in")
    is_truncated_zip = start.startswith(ZIP) and not zipfile.is_zipfile(path)
    is_truncated_parquet = start.startswith(_PARQUET) and not end.endswith(_PARQUET)
    if not start or is_truncated_zip or is_truncated_parquet:
        raise ConfigError(f"{path} is cut off; fetch it again")


def sha256(paths: Iterable[Path]) -> str:
    """Return the SHA-256 of the files' contents, concatenated in order, as hexadecimal digits."""
    hasher = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(4 * input_limits.MIB):
                hasher.update(block)
    return hasher.hexdigest()


def _unpacked_size_limit(packed_bytes: int) -> int:
    """Return the most bytes to which an archive of `packed_bytes` bytes may unpack."""
    allowed = max(input_limits.SETTINGS_BYTES, input_limits.COMPRESSION * packed_bytes)
    return min(allowed, input_limits.ADAPTER_BYTES)


def _check_unpacked_size(size: int, limit: int, what: str = "it") -> None:
    """Raise a ConfigError that names `what` if its unpacked size is negative or over
    `limit` bytes.
    """
    if not 0 <= size <= limit:
        raise ConfigError(
            f"{what} unpacks to over {limit // input_limits.MIB:,} MiB; export the adapter alone, "
            "uncompressed"
        )


def tar_member(path: Path, name: str, limit: int) -> bytes:
    """Return the contents of the file `name` at the top level of a tar archive.

    The archive may be compressed, and nothing is extracted to disk. It is a ConfigError if the file
    is absent or over `limit` bytes, or if the archive is damaged or unpacks to too much.
    """
    check_complete(path)
    archive_limit = _unpacked_size_limit(path.stat().st_size)

    class BoundedTarInfo(tarfile.TarInfo):
        """A tar header whose stated size is checked before tarfile acts on it."""

        def _proc_member(self, archive: tarfile.TarFile) -> Any:
            """Refuse a header that reaches past the size limit, and else process it as usual.

            This is tarfile's hook for each header. Unchecked, tarfile would read a file name of
            whatever length the header states.
            """
            _check_unpacked_size(self.offset + self.size, archive_limit)
            return super()._proc_member(archive)  # type: ignore[misc]

    with parser_errors(path, "tar"), tarfile.open(path, "r:*", tarinfo=BoundedTarInfo) as archive:
        match = None
        # Visit every member, so that an archive that is truncated after the match is noticed.
        for count, member in enumerate(archive, 1):
            input_limits.at_most(count, input_limits.ARCHIVE_MEMBERS, "members")
            _check_unpacked_size(member.offset + member.size, archive_limit)
            if not match and member.isfile() and PurePosixPath(member.name) == PurePosixPath(name):
                match = member
        if not match:
            raise ConfigError(f"it has no file {name} at its top; export it unsharded")
        _check_unpacked_size(match.size, limit, name)
        return archive.extractfile(match).read()  # type: ignore[union-attr]


def check_zip(what: object, data: bytes) -> None:
    """Raise a ConfigError that names `what` unless `data` is a zip file that unpacks to a safe
    size.

    Call this before `torch.load`, which allocates as much memory as each member claims to need.
    """
    with parser_errors(what, "zip"):
        if not data.startswith(ZIP):
            raise ConfigError("it is not a whole zip file; save it again with torch.save")
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            unpacked_bytes = sum(member.file_size for member in archive.infolist())
        _check_unpacked_size(unpacked_bytes, _unpacked_size_limit(len(data)))
