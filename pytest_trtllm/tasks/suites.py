"""The suites that a config can name. Each has a test in suites/ and a function here.

The function takes the config's folder and the suite's settings, and gives one task or several.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core import validation as check

if TYPE_CHECKING:
    from .task import Task

# By name, so that pytest can learn the markers without importing any task.
SUITES = {
    "drift": "drift.prompts:from_config",
    "similarity": "similarity:from_config",
    "summarization": "summarization:from_config",
    "cnn_dailymail": "summarization:cnn_dailymail",
    "long": "drift.long:from_config",
    "ragged": "drift.ragged:from_config",
    "reuse": "drift.reuse:from_config",
    "pressure": "drift.pressure:from_config",
    "text": "text.suite:from_config",
    "sampler": "sampler.suite:from_config",
    "lora": "lora.suite:from_config",
    "beams": "beams:from_config",
    "mmlu": "benchmarks.mmlu:from_config",
    "gsm8k": "benchmarks.gsm8k:from_config",
    "passkey": "benchmarks.passkey:from_config",
    "json_schema": "benchmarks.json_schema:from_config",
    "perplexity": "benchmarks.perplexity:from_config",
    "custom": "benchmarks.custom:from_config",
    "aggregate": "benchmarks.aggregate:from_config",
}
ALIASES = {"short": "drift"}


def canonical(name: Any) -> str:
    check.one_of("suite", name, {*SUITES, *ALIASES})
    return ALIASES.get(name, name)


def _function(suite: str) -> Callable[..., Task | list[Task]]:
    module, _, name = SUITES[suite].partition(":")
    return getattr(import_module(f"{__package__}.{module}"), name)


def settings_of(suite: str) -> list[str]:
    return list(inspect.signature(_function(suite)).parameters)[1:]


def tasks(suite: str, settings: Mapping[str, Any], base: Path) -> list[Task]:
    check.known_keys(settings, settings_of(suite), f"setting of {suite}")
    made = _function(suite)(base, **settings)
    return made if isinstance(made, list) else [made]
