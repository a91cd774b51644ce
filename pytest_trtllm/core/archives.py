"""Members of users' archives, read into memory and within limits. Nothing is extracted."""

from __future__ import annotations

import gzip
import io
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

from . import contents, input_limits
from .errors import ConfigError

_GZIP = b"\x1f\x8b"
_DAMAGE = (
    OSError, EOFError, ValueError, LookupError, OverflowError, RecursionError, zlib.error,
    tarfile.TarError,
)  # fmt: skip


def _room(packed: int) -> int:
    return min(
        input_limits.ADAPTER_BYTES,
        max(input_limits.SETTINGS_BYTES, input_limits.COMPRESSION * packed),
    )


def _check_size(what: object, size: int, room: int) -> None:
    if size > room:
        raise ConfigError(
            f"{what} unpacks to over {room // input_limits.MIB:,} MiB; export the adapter alone, "
            "uncompressed"
        )


class _Bounded:
    """tarfile reads or skips as much as any header tells it to."""

    def __init__(self, path: Path, stream: Any, room: int) -> None:
        self._path, self._stream, self._room = path, stream, room
        self.tell, self.seekable = stream.tell, stream.seekable

    def read(self, size: int) -> bytes:
        _check_size(self._path, self.tell() + size if size >= 0 else self._room + 1, self._room)
        return self._stream.read(size)

    def seek(self, offset: int) -> int:
        _check_size(self._path, offset, self._room)
        return self._stream.seek(offset)


def tar_member(path: Path, name: str, limit: int) -> bytes:
    """The file `name` at the top of a tar archive, which may be gzipped."""
    contents.check_whole(path)
    room = _room(path.stat().st_size)
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP) else file
            bounded: Any = _Bounded(path, stream, room)
            with tarfile.open(fileobj=bounded, mode="r:") as archive:
                member = _find(path, archive, name)
                _check_size(f"{name} in {path}", member.size, min(limit, room))
                return archive.extractfile(member).read()  # type: ignore[union-attr]
    except ConfigError:
        raise
    except _DAMAGE as error:
        if isinstance(error, EOFError) or "end of data" in str(error) or "truncated" in str(error):
            raise contents.cut_off(path, "the archive ends too soon") from None
        raise ConfigError(
            f"{path} is not a sound tar archive, plain or gzipped ({error!s:.100}); "
            "fetch or export it again"
        ) from None


def _find(path: Path, archive: tarfile.TarFile, name: str) -> tarfile.TarInfo:
    """Looks at all members, so that an archive that is cut off after this one is noticed."""
    found = None
    for count, member in enumerate(archive, 1):
        if count > input_limits.ARCHIVE_MEMBERS:
            raise ConfigError(
                f"{path} has over {input_limits.ARCHIVE_MEMBERS:,} members; "
                "export the adapter alone"
            )
        if not found and member.isfile() and PurePosixPath(member.name) == PurePosixPath(name):
            found = member
    if not found:
        raise ConfigError(f"{path} has no file {name} at its top; export it unsharded")
    return found


def check_zip(what: object, data: bytes) -> None:
    """torch sets aside as much as each member says that it holds."""
    try:
        if not data.startswith(contents.ZIP):
            raise zipfile.BadZipFile
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            size = sum(member.file_size for member in archive.infolist())
    except (zipfile.BadZipFile, NotImplementedError, *_DAMAGE):
        raise ConfigError(f"{what} is not a whole zip file of torch's; save it again") from None
    _check_size(what, size, _room(len(data)))
