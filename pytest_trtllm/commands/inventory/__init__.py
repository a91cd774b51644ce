"""`pytest-trtllm references`: what is stored, what an accept would change, and what may go."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Stock:
    """What in a project may read references. `config` is in force, among all its `configs`."""

    root: Path
    folders: Sequence[Path]
    config: Path | None
    configs: Sequence[Path]
    own_tests: Sequence[Path]


def left_out(found: Iterable[Path], covered: Iterable[Path | str | None]) -> list[str]:
    known = {Path(path).resolve() for path in covered if path}
    return list(dict.fromkeys(str(path) for path in found if path.resolve() not in known))
