"""The settings of one run, whether they came from flags, pytest's config or the environment."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import validation as check
from .errors import ConfigError


def default_cache() -> Path:
    """Return the cache folder: $TRTLLM_TEST_CACHE, or else pytest-trtllm in the user's cache
    folder.
    """
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TRTLLM_TEST_CACHE") or cache_home / "pytest-trtllm").absolute()


def default_models_root() -> Path | None:
    """Return the folder of local models that $LLM_MODELS_ROOT names, or None if it is not set."""
    root = os.environ.get("LLM_MODELS_ROOT")
    return Path(root).absolute() if root else None


def default_search_timeout() -> float:
    """Return the seconds in $TRTLLM_TEST_SEARCH_TIMEOUT, or else 120."""
    written = os.environ.get("TRTLLM_TEST_SEARCH_TIMEOUT") or "120"
    try:
        return float(written)
    except ValueError:
        raise ConfigError(f"TRTLLM_TEST_SEARCH_TIMEOUT is {written!r}; give a number") from None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of one run. docs/configuration.md describes the flag for each.

    - `models_root` and `datasets` are the folders of local models and datasets, if there are any.
    - `references` are folders that are searched in order. New references are written to the first.
    - `cache` is the cache folder, and `cache_size` the most GiB that built engines may take in it.
    - `oracle_memory` is the most GiB of a device that recording may use, or None for all of it.
    - `convert_script` is TensorRT-LLM's script that converts encoder-decoder checkpoints.
    - `launcher` and `oracle_launcher` are prefixes of the commands that start the engine's and the
      oracle's workers.
    - `address` is this host's address, for workers on other hosts.
    - `load_timeout` and `generate_timeout` are in seconds.
    - `search_timeout` is the most seconds of a search for the fault behind a failure. 0 is none.
    - `record` records missing references, and `update` also those of a model whose files changed.
    - `accept` stores the run as a baseline, and `accept_reason` says why it may be far from the
      reference.
    - `strict` fails the tests that this machine cannot run, instead of skipping them.
    - `own_checks` is how many checks the user's own tests make, for the run's false-alarm budget.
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
    search_timeout: float = field(default_factory=default_search_timeout)
    record: bool = False
    update: bool = False
    accept: bool = False
    accept_reason: str | None = None
    strict: bool = False
    own_checks: float = 10

    def __post_init__(self) -> None:
        check.number("--trtllm-own-checks", self.own_checks, 1)
        check.number("--trtllm-oracle-memory", self.oracle_memory, 0, above=True, optional=True)
        check.number("--trtllm-search-timeout", self.search_timeout, 0)
        for name in ("cache_size", "load_timeout", "generate_timeout"):
            check.number(f"--trtllm-{name.replace('_', '-')}", getattr(self, name), 0, above=True)
