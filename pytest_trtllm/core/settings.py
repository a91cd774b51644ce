"""The settings of one run, however they were given."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import validation as check


def default_cache() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TRTLLM_TEST_CACHE") or home / "pytest-trtllm").absolute()


def default_models_root() -> Path | None:
    root = os.environ.get("LLM_MODELS_ROOT")
    return Path(root).absolute() if root else None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """docs/configuration.md describes each. Sizes are in GiB and times in seconds.

    References are read from each folder of `references` in turn, and written to the first.
    """

    models_root: Path | None = field(default_factory=default_models_root)
    datasets: Path | None = None
    references: Sequence[Path] = ()
    cache: Path = field(default_factory=default_cache)
    cache_size: float = 200.0
    oracle_memory: float | None = None
    convert_script: Path | None = None
    launcher: Sequence[str] = ()
    oracle_launcher: Sequence[str] = ()
    address: str | None = None
    load_timeout: float = 3600.0
    generate_timeout: float = 1800.0
    record: bool = False
    update: bool = False
    accept: bool = False
    accept_reason: str | None = None
    strict: bool = False
    own_checks: float = 10

    def __post_init__(self) -> None:
        check.number("--trtllm-own-checks", self.own_checks, 1)
        check.number("--trtllm-oracle-memory", self.oracle_memory, 0, above=True, optional=True)
        for name in ("cache_size", "load_timeout", "generate_timeout"):
            check.number(f"--trtllm-{name.replace('_', '-')}", getattr(self, name), 0, above=True)
