"""Reading and writing tensor files without torch, which pytest's own process never imports.

We write the bytes ourselves, because references are keyed by a digest of them, and a library's
output may change between releases.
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
# numpy has no bfloat16, so those values are read as integers.
_NUMPY_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class StoredTensor:
    """The location and type of one tensor in a safetensors file.

    `dtype` is safetensors' name, such as "BF16", and `start` the byte offset of the data in the
    file.
    """

    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int

    def sample(self, count: int) -> NDArray[np.float32] | None:
        """Return about `count` evenly spaced values of the tensor as float32.

        Return None unless it is stored as float32, float16 or bfloat16, as for a quantised tensor.
        """
        if self.dtype not in _NUMPY_DTYPES:
            return None
        size = math.prod(self.shape)
        values = np.memmap(self.path, _NUMPY_DTYPES[self.dtype], "r", self.start, size)
        step = size // count
        if step % 2 == 0:
            step += 1  # An even step could stay in one column.
        sampled = np.array(values[::step])
        if self.dtype == "BF16":
            # A bfloat16 is the upper half of a float32.
            return (sampled.astype(np.uint32) << 16).view(np.float32)
        return sampled.astype(np.float32)


def check_weights(path: Path) -> None:
    """Raise a ConfigError if a weights file is an incomplete download, or is not valid safetensors
    though so named.
    """
    contents.check_complete(path)
    if path.suffix == ".safetensors":
        with contents.parser_errors(path, "safetensors"):
            safe_open(path, "numpy")


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Return the dtype, shape and location of each tensor in a safetensors file, by tensor name.

    We parse the header ourselves, as the safetensors library does not report where a tensor lies.
    """
    check_weights(path)
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))
        start = file.tell()
    return {
        name: StoredTensor(
            path, entry["dtype"], tuple(entry["shape"]), start + entry["data_offsets"][0]
        )
        for name, entry in header.items()
        if name != "__metadata__"
    }


def as_safetensors(matrices: Matrices) -> bytes:
    """Return the bytes of a safetensors file that contains these matrices in float16."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, matrix in matrices.items():
        start = end
        end += matrix.nbytes
        header[name] = {"dtype": "F16", "shape": matrix.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # The data is aligned to 8 bytes.
    return b"".join([struct.pack("<Q", len(text)), text, *map(_float16_bytes, matrices.values())])


def as_torch_file(matrices: Matrices) -> bytes:
    """Return the bytes that `torch.save` would write for a dict of these float16 matrices.

    That is a zip archive with a pickle of the dict, and a member for each tensor's data.
    """
    entries = [
        _pickled_string(name) + _pickled_tensor(str(number), *matrix.shape)
        for number, (name, matrix) in enumerate(matrices.items())
    ]
    opcodes = [pickle.PROTO, b"\2", pickle.EMPTY_DICT, pickle.MARK, *entries, pickle.SETITEMS]
    members = {
        "data.pkl": b"".join(opcodes) + pickle.STOP,
        "byteorder": b"little",
        **{
            f"data/{number}": _float16_bytes(matrix)
            for number, matrix in enumerate(matrices.values())
        },
        "version": b"3\n",
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
    return buffer.getvalue()


def _float16_bytes(matrix: NDArray[np.float16]) -> bytes:
    """Return a matrix's values as little-endian float16 bytes, row by row."""
    return matrix.astype("<f2").tobytes()


def _pickled_tensor(key: str, rows: int, columns: int) -> bytes:
    """Return the pickle opcodes that rebuild a float16 torch matrix from the archive's member
    `data/KEY`.
    """
    storage_class = _pickled_global("torch", "HalfStorage")
    storage = _pickled_tuple(
        _pickled_string("storage"),
        storage_class,
        _pickled_string(key),
        _pickled_string("cpu"),
        _pickled_int(rows * columns),
    )
    arguments = _pickled_tuple(
        storage + pickle.BINPERSID,
        _pickled_int(0),  # the offset in the storage
        _pickled_tuple(_pickled_int(rows), _pickled_int(columns)),  # the shape
        _pickled_tuple(_pickled_int(columns), _pickled_int(1)),  # the strides
        pickle.NEWFALSE,  # requires_grad
        _pickled_global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE,
    )
    return _pickled_global("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


def _pickled_global(module: str, name: str) -> bytes:
    """Return the pickle opcode that refers to the class or function `module.name`."""
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _pickled_string(text: str) -> bytes:
    """Return the pickle opcode for a string."""
    return pickle.BINUNICODE + struct.pack("<I", len(text.encode())) + text.encode()


def _pickled_int(number: int) -> bytes:
    """Return the pickle opcode for a 32-bit integer."""
    return pickle.BININT + struct.pack("<i", number)


def _pickled_tuple(*items: bytes) -> bytes:
    """Return the pickle opcodes for a tuple of items that are already pickled."""
    return b"".join([pickle.MARK, *items, pickle.TUPLE])
