"""Reading the quantisation of a GGUF file from its header.

The `gguf` package's reader builds an array for each entry of the vocabulary, which takes seconds,
and this runs whenever tests are collected. So we parse the header ourselves, and our tests compare
the tables below with that package's.
"""

from __future__ import annotations

import math
import os
import struct
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from ..core import input_limits
from ..core.errors import ConfigError
from ..core.precision import DTYPES, Precision
from ..core.spec import LLMSpec
from .quant_config import fewest_bits
from .text import prefix_errors

# ggml's tensor types that are not quantised: floats, and the integers of routing tables.
PLAIN_TYPES = frozenset({0, 1, 24, 25, 26, 27, 28, 30})
TENSOR_TYPES = {
    2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 9: "q8_1", 10: "q2_k", 11: "q3_k",
    12: "q4_k", 13: "q5_k", 14: "q6_k", 15: "q8_k", 16: "iq2_xxs", 17: "iq2_xs", 18: "iq3_xxs",
    19: "iq1_s", 20: "iq4_nl", 21: "iq3_s", 22: "iq2_s", 23: "iq4_xs", 29: "iq1_m", 34: "tq1_0",
    35: "tq2_0", 39: "mxfp4", 40: "nvfp4", 41: "q1_0",
}  # fmt: skip
# The quantised values of `general.file_type`: llama-quantize's recipes, which mix tensor types.
FILE_TYPES = {
    2: "q4_0", 3: "q4_1", 7: "q8_0", 8: "q5_0", 9: "q5_1", 10: "q2_k", 11: "q3_k_s", 12: "q3_k_m",
    13: "q3_k_l", 14: "q4_k_s", 15: "q4_k_m", 16: "q5_k_s", 17: "q5_k_m", 18: "q6_k",
    19: "iq2_xxs", 20: "iq2_xs", 21: "q2_k_s", 22: "iq3_xs", 23: "iq3_xxs", 24: "iq1_s",
    25: "iq4_nl", 26: "iq3_s", 27: "iq3_m", 28: "iq2_s", 29: "iq2_m", 30: "iq4_xs", 31: "iq1_m",
    36: "tq1_0", 37: "tq2_0", 38: "mxfp4", 39: "nvfp4", 40: "q1_0",
}  # fmt: skip
# The struct format of each type of number in the metadata.
_NUMBERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_STRING, _ARRAY = 8, 9
_UINT32, _UINT64 = "I", "Q"
_MAGIC = b"GGUF"
_LONGEST_KEY = 65_535
_MOST_DIMENSIONS = 8


@dataclass(frozen=True)
class GgufWeights:
    """How the weights of a GGUF file are stored.

    `quantization` is llama.cpp's name for the recipe, such as "q4_k_m", or None if nothing is
    quantised. `tensor_types` are the quantised tensor types that occur in the file.
    """

    quantization: str | None
    tensor_types: frozenset[str]


def with_gguf(spec: LLMSpec, path: Path) -> LLMSpec:
    """Return the spec with its quantisation filled in from a GGUF file. Any other file changes
    nothing.

    A quantisation that the spec already names is kept, unless its bit width is known and is that of
    neither the file's recipe nor any of its tensors. That is a ConfigError.
    """
    weights = read_gguf(path)
    if weights is None:
        return spec
    if spec.quantization is None:
        return replace(spec, quantization=weights.quantization)
    declared_bits = _bit_width(spec.quantization)
    stored_bits = {_bit_width(name) for name in (weights.quantization, *weights.tensor_types)}
    if weights.quantization is None:
        agrees = spec.quantization in DTYPES
    else:
        agrees = declared_bits is None or declared_bits in stored_bits
    if not agrees:
        raise ConfigError(
            f"the configuration says quantization={spec.quantization}, but {path} has "
            f"quantization={weights.quantization or 'none'}; leave quantization out, or give a "
            "file that was made with it"
        )
    return spec


def _bit_width(name: str | None) -> int | None:
    """Return the bit width of a quantisation format: 16 for None or a float dtype, and None if
    unknown.
    """
    return fewest_bits(Precision("float16", name), None)


def read_gguf(path: Path) -> GgufWeights | None:
    """Return how the file's tensors are stored, or None if it is not a GGUF file."""
    try:
        with prefix_errors(path), path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                return None
            return _parse_header(_HeaderReader(file))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; check the checkpoint") from None


def _parse_header(header: _HeaderReader) -> GgufWeights:
    """Read a GGUF header from just after its magic bytes, and return how the weights are stored.

    If the metadata names no recipe, the quantised tensor type with the most elements stands for it.
    """
    version = header.read_number(_UINT32)
    if version not in (2, 3):
        raise ConfigError(f"GGUF version {version} is not known; convert the model again")
    tensor_count = header.read_count()
    key_count = header.read_count()
    metadata = {}
    for _ in range(key_count):
        key = header.read_name()
        value_type = header.read_number(_UINT32)
        metadata[key] = header.read_value(value_type)
    elements_by_type = Counter[str]()
    for _ in range(tensor_count):
        header.read_name()
        dimensions = header.read_count(_UINT32, _MOST_DIMENSIONS)
        elements = math.prod(header.read_number(_UINT64) for _ in range(dimensions))
        tensor_type = header.read_number(_UINT32)
        header.read_number(_UINT64)  # the offset of the tensor's data
        if tensor_type not in PLAIN_TYPES:
            elements_by_type[TENSOR_TYPES.get(tensor_type, f"ggml_type_{tensor_type}")] += elements
    recipe = FILE_TYPES.get(metadata.get(b"general.file_type") or 0)
    if elements_by_type:
        [(commonest_type, _)] = elements_by_type.most_common(1)
        return GgufWeights(recipe or commonest_type, frozenset(elements_by_type))
    # The first file of a split model may contain none of its quantised tensors.
    is_split = (metadata.get(b"split.count") or 1) > 1
    return GgufWeights(recipe if is_split else None, frozenset())


class _HeaderReader:
    """Reads little-endian values from a GGUF header. An impossible size is a ConfigError."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        self._items_left = input_limits.LINES

    def read_number(self, code: str) -> int:
        """Read and return one number of the type that this `struct` format character names."""
        size = struct.calcsize(f"<{code}")
        data = self._file.read(size)
        if len(data) < size:
            raise _damaged()
        return struct.unpack(f"<{code}", data)[0]

    def read_count(self, code: str = _UINT64, limit: int = input_limits.LINES) -> int:
        """Read and return the number of items that follow, refusing one over `limit`.

        All counts of a header also share one budget, as each item takes time to read.
        """
        count = self.read_number(code)
        self._items_left -= count
        if count > limit or self._items_left < 0:
            raise _damaged()
        return count

    def read_name(self) -> bytes:
        """Read and return a length-prefixed string, such as a metadata key or a tensor's name."""
        length = self.read_number(_UINT64)
        if length > _LONGEST_KEY:
            raise _damaged()
        return self._file.read(length)

    def read_value(self, value_type: int) -> int | None:
        """Read a metadata value and return it if it is a number. Skip any other and return None."""
        if value_type in _NUMBERS:
            return self.read_number(_NUMBERS[value_type])
        if value_type == _STRING:
            self._skip(self.read_number(_UINT64))
        elif value_type == _ARRAY:
            self._skip_array(self.read_number(_UINT32))
        else:
            raise _damaged()
        return None

    def _skip_array(self, item_type: int) -> None:
        """Move past the length and items of a metadata array of numbers or strings."""
        if item_type in _NUMBERS:
            self._skip(self.read_number(_UINT64) * struct.calcsize(f"<{_NUMBERS[item_type]}"))
        elif item_type == _STRING:
            for _ in range(self.read_count()):
                self._skip(self.read_number(_UINT64))
        else:
            # llama.cpp does not load arrays of arrays either.
            raise _damaged()

    def _skip(self, length: int) -> None:
        """Move forward by `length` bytes, refusing a length that exceeds the file's size."""
        if length > self._size:
            raise _damaged()
        self._file.seek(length, os.SEEK_CUR)


def _damaged() -> ConfigError:
    """Return the error for a GGUF header that is corrupt or truncated."""
    return ConfigError("its GGUF header is damaged or cut short; download or convert it again")
