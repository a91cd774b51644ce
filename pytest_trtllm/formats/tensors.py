"""Tensor files without torch, which pytest's own process never imports.

We write the bytes ourselves because references are keyed by them, and a library's may change.
"""

from __future__ import annotations

import io
import json
import math
import pickle
import struct
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from ..core import contents

Matrices = Mapping[str, NDArray[np.float16]]
_LAYOUTS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class Stored:
    """One tensor in a safetensors file."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int

    def sample(self, count: int) -> NDArray[np.float32] | None:
        """About `count` evenly spaced values; None for a quantised tensor."""
        if self.dtype not in _LAYOUTS:
            return None
        size = math.prod(self.shape)
        values = np.memmap(self.path, _LAYOUTS[self.dtype], "r", self.start, size)
        # An odd step does not stay in one column.
        some = np.array(values[:: size // count | 1])
        if self.dtype == "BF16":
            return (some.astype(np.uint32) << 16).view(np.float32)
        return some.astype(np.float32)


def check_weights(path: Path) -> None:
    contents.check_whole(path)
    if path.suffix == ".safetensors":
        with contents.parsing(path, "safetensors"):
            safe_open(path, "numpy")


def read_header(path: Path) -> dict[str, Stored]:
    """The library tells no tensor's place in the file."""
    check_weights(path)
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    return {
        name: Stored(path, entry["dtype"], tuple(entry["shape"]), start + entry["data_offsets"][0])
        for name, entry in header.items()
        if name != "__metadata__"
    }


def as_safetensors(matrices: Matrices) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, matrix in matrices.items():
        span = [end, end := end + matrix.nbytes]
        header[name] = {"dtype": "F16", "shape": matrix.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return b"".join([struct.pack("<Q", len(text)), text, *map(_data, matrices.values())])


def as_torch_file(matrices: Matrices) -> bytes:
    """What `torch.save` would make of a dict of these: a zip of a pickle and their data."""
    entries = [
        _text(name) + _tensor(str(number), *matrix.shape)
        for number, (name, matrix) in enumerate(matrices.items())
    ]
    state = [pickle.PROTO, b"\2", pickle.EMPTY_DICT, pickle.MARK, *entries, pickle.SETITEMS]
    members = {
        "data.pkl": b"".join(state) + pickle.STOP,
        "byteorder": b"little",
        **{f"data/{number}": _data(matrix) for number, matrix in enumerate(matrices.values())},
        "version": b"3\n",
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
    return buffer.getvalue()


def _data(matrix: NDArray[np.float16]) -> bytes:
    return matrix.astype("<f2").tobytes()


def _tensor(key: str, rows: int, columns: int) -> bytes:
    kind = _name("torch", "HalfStorage")
    storage = _tuple(_text("storage"), kind, _text(key), _text("cpu"), _whole(rows * columns))
    arguments = _tuple(
        storage + pickle.BINPERSID,
        _whole(0),
        _tuple(_whole(rows), _whole(columns)),
        _tuple(_whole(columns), _whole(1)),
        pickle.NEWFALSE,
        _name("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE,
    )
    return _name("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _text(text: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(text.encode())) + text.encode()


def _whole(number: int) -> bytes:
    return pickle.BININT + struct.pack("<i", number)


def _tuple(*items: bytes) -> bytes:
    return b"".join([pickle.MARK, *items, pickle.TUPLE])
