"""A file's bytes, and what a clone or a download may have left in their place."""

from __future__ import annotations

import json
import os
import select
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

from . import input_limits
from .errors import ConfigError

LFS_POINTER = b"version https://git-lfs"
ZIP = b"PK\x03\x04"
_PARQUET = b"PAR1"


def cut_off(path: Path, sign: str) -> ConfigError:
    return ConfigError(f"{path} is cut off ({sign}); fetch it again")


def read_bytes(path: Path, limit: int) -> bytes:
    """A pipe or a device is read too, up to `limit` and a deadline."""
    with _opened(path) as file:
        size, pieces = os.fstat(file.fileno()).st_size, []
        if size <= limit:
            size = 0
            for piece in _pieces(path, file):
                pieces.append(piece)
                if (size := size + len(piece)) > limit:
                    break
    if size > limit:
        raise ConfigError(
            f"{path} is larger than {limit // input_limits.MIB:,} MiB; give a part of it"
        )
    data = b"".join(pieces)
    _refuse_pointer(path, data)
    return data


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


def _refuse_pointer(path: Path, start: bytes) -> None:
    if start.startswith(LFS_POINTER):
        raise ConfigError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")


def check_pointer(path: Path) -> None:
    with _opened(path) as file:
        _refuse_pointer(path, file.read(len(LFS_POINTER)) or b"")


def check_whole(path: Path) -> None:
    """For weights and other binary files, of which this reads only the ends."""
    start = _start(path)
    if path.suffix == ".safetensors":
        safetensors_header(path)
    elif start.startswith(ZIP) and not zipfile.is_zipfile(path):
        raise cut_off(path, "its zip directory is missing")
    elif start.startswith(_PARQUET):
        with _opened(path) as file:
            file.seek(-len(_PARQUET), os.SEEK_END)
            if file.read() != _PARQUET:
                raise cut_off(path, "its Parquet footer is missing")


def _start(path: Path) -> bytes:
    with _opened(path) as file:
        if not path.is_file():
            raise ConfigError(f"{path} is a stream; write it to a file first")
        start = file.read(64)
    _refuse_pointer(path, start)
    if not start:
        raise cut_off(path, "it is empty")
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise ConfigError(f"{path} is a web page, not the file; download the raw file, logged in")
    return start


def safetensors_header(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and each tensor's `dtype`, `shape` and `data_offsets`."""
    length = int.from_bytes(_start(path)[:8], "little")
    start, size = 8 + length, path.stat().st_size
    if length > input_limits.HEADER_BYTES:
        raise ConfigError(
            f"{path} states a header of over {input_limits.HEADER_BYTES:,} bytes, so it is no "
            "safetensors file; fetch or export it again"
        )
    if start > size:
        raise cut_off(path, "it ends inside its header")
    with _opened(path) as file:
        file.seek(8)
        data = file.read(length)
    try:
        input_limits.check_values(text := data.decode())
        header = json.loads(text)
        header.pop("__metadata__", None)
        end = start + max(map(_end, header.values()), default=0)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ConfigError(f"{path} has a damaged header; fetch or export it again") from None
    if end > size:
        raise cut_off(path, f"it has {size:,} of {end:,} bytes")
    return start, header


def _end(entry: Any) -> int:
    first, end = entry["data_offsets"]
    sound = all(type(n) is int and 0 <= n < 2**63 for n in (first, end, *entry["shape"]))
    if not sound or not isinstance(entry["dtype"], str):
        raise ValueError
    return end
