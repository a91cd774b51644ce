"""Members of users' archives, read into memory and within limits. Nothing is extracted."""

from __future__ import annotations

import io
import tarfile
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any

from . import contents, input_limits
from .errors import ConfigError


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
    """The file `name` at the top of a tar archive, which may be compressed."""
    contents.check_whole(path)
    room = _room(path.stat().st_size)

    class Bounded(tarfile.TarInfo):
        def _proc_member(self, archive: tarfile.TarFile) -> Any:
            """tarfile's hook for each header. It reads as long a name as a header tells it to."""
            _check_size(self.offset + self.size, room)
            return super()._proc_member(archive)  # type: ignore[misc]

    with contents.parsing(path, "tar"), tarfile.open(path, "r:*", tarinfo=Bounded) as archive:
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
    with contents.parsing(what, "zip"):
        if not data.startswith(contents.ZIP):
            raise ConfigError("it is not a whole zip file of torch's; save it again")
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _check_size(sum(member.file_size for member in archive.infolist()), _room(len(data)))
