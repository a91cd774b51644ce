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
    "drift": "drift:configured",
    "similarity": "similarity:configured",
    "summarization": "summarization:configured",
    "cnn_dailymail": "summarization:cnn_dailymail",
    "long": "workloads.long:configured",
    "ragged": "workloads.ragged:configured",
    "reuse": "workloads.reuse:configured",
    "pressure": "workloads.pressure:configured",
    "text": "workloads.text:configured",
    "sampler": "workloads.sampler:configured",
    "lora": "lora.suite:configured",
    "beams": "beams:configured",
    "mmlu": "benchmarks.mmlu:configured",
    "gsm8k": "benchmarks.gsm8k:configured",
    "passkey": "benchmarks.passkey:configured",
    "json_schema": "benchmarks.json_schema:configured",
    "perplexity": "benchmarks.perplexity:configured",
    "custom": "benchmarks.custom:configured",
    "aggregate": "benchmarks.aggregate:configured",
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
