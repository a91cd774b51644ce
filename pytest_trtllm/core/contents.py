"""A file's bytes, and what a clone or a download may have left in their place."""

from __future__ import annotations

import os
import select
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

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
            f"{source} is not valid {kind} ({reason:.400}); mend it, or fetch it again if it is "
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
def _opened(path: Path) -> Iterator[FileIO]:
    try:
        # Opening a pipe would wait for its writer.
        with FileIO(path, opener=lambda name, how: os.open(name, how | os.O_NONBLOCK)) as file:
            yield file
    except ConfigError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ConfigError(f"cannot read {path}: {reason}; check the path") from None


def _pieces(path: Path, file: FileIO) -> Iterator[bytes]:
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
