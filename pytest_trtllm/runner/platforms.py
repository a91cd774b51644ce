"""Whether a line that starts with `full:PLATFORM/` is meant for this machine."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ..core.deployment import Gpu


def is_among(platform: str, names: Iterable[str]) -> bool:
    """As in TensorRT-LLM, the machine `DGX_H100-4_GPUs` is also the platform `DGX_H100`."""
    known = {"".join(_words(part)) for name in names for part in (name, name.partition("-")[0])}
    return "".join(_words(platform)) in known


def names_of(gpus: Iterable[Gpu]) -> set[str]:
    """`sm90`, and each run of whole words in a GPU's name, so that an H200 is no H20."""
    names = set()
    for gpu in gpus:
        words = _words(gpu.name)
        names.add(f"sm{gpu.sm}")
        names |= {"".join(words[a:b]) for b in range(len(words) + 1) for a in range(b)}
    return names


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())
