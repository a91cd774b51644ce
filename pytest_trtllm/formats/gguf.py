"""The quantisation of a GGUF file, read from its header.

The `gguf` package's reader builds an array for each entry of the vocabulary, which takes seconds,
and this runs whenever tests are collected. So the header is walked here, and the tests compare the
tables with that package's.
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
from .text import naming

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
_LONGEST_KEY = 65_535
_MOST_DIMENSIONS = 8


@dataclass(frozen=True)
class GgufWeights:
    """`quantization` is None for a file of floats. `tensor_types` are the quantised ones in it."""

    quantization: str | None
    tensor_types: frozenset[str]


def with_gguf(spec: LLMSpec, path: Path) -> LLMSpec:
    """Return the spec with the file's quantisation. A file that is not GGUF changes nothing.

    A declared name is kept if it has the bit width of the file's recipe or of one of its tensors.
    """
    weights = read_gguf(path)
    if weights is None:
        return spec
    if spec.quantization is None:
        return replace(spec, quantization=weights.quantization)
    declared = _bits(spec.quantization)
    stored = {_bits(name) for name in (weights.quantization, *weights.tensor_types)}
    if weights.quantization is None:
        agrees = spec.quantization in DTYPES
    else:
        agrees = declared is None or declared in stored
    if not agrees:
        raise ConfigError(
            f"the configuration says quantization={spec.quantization}, but {path} has "
            f"quantization={weights.quantization or 'none'}; leave quantization out, or give a "
            "file that was made with it"
        )
    return spec


def _bits(name: str | None) -> int | None:
    return fewest_bits(Precision("float16", name), None)


def read_gguf(path: Path) -> GgufWeights | None:
    """Return how the file's tensors are stored, or None if it is not a GGUF file."""
    try:
        with naming(path), path.open("rb") as file:
            return _read_header(_Header(file)) if file.read(4) == b"GGUF" else None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; check the checkpoint") from None


def _read_header(header: _Header) -> GgufWeights:
    if (version := header.number("I")) not in (2, 3):
        raise ConfigError(f"GGUF version {version} is not known; convert the model again")
    tensor_count, key_count = header.count(), header.count()
    metadata = {}
    for _ in range(key_count):
        key = header.name()
        metadata[key] = header.value(header.number("I"))
    elements = Counter[str]()
    for _ in range(tensor_count):
        header.name()
        size = math.prod(header.number("Q") for _ in range(header.count("I", _MOST_DIMENSIONS)))
        kind, _offset = header.number("I"), header.number("Q")
        if kind not in PLAIN_TYPES:
            elements[TENSOR_TYPES.get(kind, f"ggml_type_{kind}")] += size
    recipe = FILE_TYPES.get(metadata.get(b"general.file_type") or 0)
    if elements:
        return GgufWeights(recipe or max(elements, key=elements.__getitem__), frozenset(elements))
    # The first file of a split model may hold none of its quantised tensors.
    is_split = (metadata.get(b"split.count") or 1) > 1
    return GgufWeights(recipe if is_split else None, frozenset())


class _Header:
    """Reads little-endian values from a GGUF header, and refuses sizes that cannot be true."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        self._items_left = input_limits.LINES

    def number(self, code: str) -> int:
        data = self._file.read(size := struct.calcsize(f"<{code}"))
        if len(data) < size:
            raise _damaged()
        return struct.unpack(f"<{code}", data)[0]

    def count(self, code: str = "Q", most: int = input_limits.LINES) -> int:
        """Return the number of items that follow, each of which will be read in turn."""
        count = self.number(code)
        self._items_left -= count
        if count > most or self._items_left < 0:
            raise _damaged()
        return count

    def name(self) -> bytes:
        if (length := self.number("Q")) > _LONGEST_KEY:
            raise _damaged()
        return self._file.read(length)

    def value(self, kind: int) -> int | None:
        """Return a number. Strings and arrays are skipped."""
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            self._skip(self.number("Q"))
        elif kind == _ARRAY:
            self._skip_array(self.number("I"))
        else:
            raise _damaged()
        return None

    def _skip_array(self, kind: int) -> None:
        if kind in _NUMBERS:
            self._skip(self.number("Q") * struct.calcsize(f"<{_NUMBERS[kind]}"))
        elif kind == _STRING:
            for _ in range(self.count()):
                self._skip(self.number("Q"))
        else:
            # llama.cpp does not load arrays of arrays either.
            raise _damaged()

    def _skip(self, length: int) -> None:
        if length > self._size:
            raise _damaged()
        self._file.seek(length, os.SEEK_CUR)


def _damaged() -> ConfigError:
    return ConfigError("its GGUF header is damaged or cut short; download or convert it again")
