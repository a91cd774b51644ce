"""The number formats of a configuration."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any

from . import validation as check

# From the finest to the coarsest.
DTYPES = ("float32", "float16", "bfloat16")
_SPELLINGS = {
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
}


def spelled(name: str) -> str:
    """Our spelling of a dtype or a quantisation's name."""
    plain = name.strip().lower().removeprefix("torch.")
    return _SPELLINGS.get(plain, plain)


def _format(name: str, value: Any) -> str:
    return spelled(check.checked(name, value, str))


def _dtype(name: str, value: Any) -> str:
    check.one_of("dtype", found := _format(name, value), ("auto", *DTYPES))
    return found


Format = Annotated[str, _format]
Dtype = Annotated[str, _dtype]


@dataclass(frozen=True)
class Precision:
    """What an engine really computes in. No `kv_cache_dtype` means the same as `dtype`."""

    dtype: str
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    tf32: bool = False

    def __post_init__(self) -> None:
        check.one_of("dtype", self.dtype, DTYPES)
        if self.kv_cache_dtype == self.dtype:
            object.__setattr__(self, "kv_cache_dtype", None)

    @property
    def lowest(self) -> str:
        """The coarsest float type in use, whose floor applies. TF32 has float16's mantissa."""
        used = (self.dtype, self.kv_cache_dtype, "float16" if self.tf32 else None)
        return max((name for name in used if name in DTYPES), key=DTYPES.index)

    @property
    def quantized(self) -> tuple[str, ...]:
        """The formats below 16 bits, for which no floor is recorded."""
        return tuple(n for n in (self.quantization, self.kv_cache_dtype) if n and n not in DTYPES)

    def __str__(self) -> str:
        kv = self.kv_cache_dtype and f"kv-{self.kv_cache_dtype}"
        parts = (self.dtype, self.quantization, kv, "tf32" if self.tf32 else None)
        return "-".join(filter(None, parts))
