"""The number formats in which an engine computes, and the spellings of their names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any

from . import validation as check

# The unquantised float types, from the most precise to the least.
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


def canonical_format_name(name: str) -> str:
    """Return the canonical spelling of a dtype or quantisation name, such as "float16" for "FP16".

    A name without a known alias is only stripped, put in lower case and rid of a "torch." prefix.
    """
    lower_case = name.strip().lower().removeprefix("torch.")
    return _SPELLINGS.get(lower_case, lower_case)


def _validate_format(name: str, value: Any) -> str:
    """Return the canonical spelling of a number format, or raise a ConfigError if it is not a
    non-empty string.
    """
    return canonical_format_name(check.checked(name, value, str))


def _validate_dtype(name: str, value: Any) -> str:
    """Return the canonical spelling of "auto" or a float dtype. Any other is a ConfigError."""
    dtype = _validate_format(name, value)
    check.one_of("dtype", dtype, ("auto", *DTYPES))
    return dtype


# Annotations for the fields of a Checked dataclass, which stores the canonical spelling.
Format = Annotated[str, _validate_format]
Dtype = Annotated[str, _validate_dtype]


@dataclass(frozen=True)
class Precision:
    """The number formats in which an engine really computes.

    `dtype` is that of the activations, and `quantization` names the weights' format, or is None if
    they are not quantised. `kv_cache_dtype` is None if the KV cache is in `dtype`. `tf32` says that
    float32 matrix multiplications use TF32. As a string it reads like "float16-fp8-kv-fp8".
    """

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
        """The least precise unquantised float type in use, whose noise floor applies.

        TF32 counts as float16, whose mantissa it has.
        """
        formats = (self.dtype, self.kv_cache_dtype, "float16" if self.tf32 else None)
        return max((name for name in formats if name in DTYPES), key=DTYPES.index)

    @property
    def quantized(self) -> tuple[str, ...]:
        """The formats below 16 bits that the weights and KV cache use; they have no noise floor."""
        formats = (self.quantization, self.kv_cache_dtype)
        return tuple(name for name in formats if name and name not in DTYPES)

    def __str__(self) -> str:
        parts = [self.dtype]
        if self.quantization:
            parts.append(self.quantization)
        if self.kv_cache_dtype:
            parts.append(f"kv-{self.kv_cache_dtype}")
        if self.tf32:
            parts.append("tf32")
        return "-".join(parts)
