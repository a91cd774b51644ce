"""The suites that a config can name. Each has a test in suites/.

A suite is a function or class that gives one task or several. Its keywords are its settings, but
for `base`, which is the config's folder.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from ..core import validation as check

if TYPE_CHECKING:
    from .task import Task

# By name, so that pytest can learn the markers without importing any task.
_BUNDLED = {
    "drift": "drift.prompts:from_config",
    "audit": "audit.task:from_config",
    "similarity": "similarity.task:from_config",
    "summarization": "benchmarks.summarization:from_config",
    "cnn_dailymail": "benchmarks.summarization:CnnDailyMail",
    "long": "workloads.long:from_config",
    "ragged": "workloads.ragged:Ragged",
    "reuse": "workloads.reuse:Reuse",
    "pressure": "workloads.pressure:Pressure",
    "text": "text.task:Text",
    "sampler": "sampler.task:Sampling",
    "lora": "lora.suite:from_config",
    "chat": "chat.task:Chat",
    "parity": "parity.task:from_config",
    "embedding": "pooling.task:Embedding",
    "rerank": "pooling.task:Rerank",
    "speculation": "speculation.task:Speculation",
    "beams": "beams.task:from_config",
    "export": "export.task:from_config",
    "mmlu": "benchmarks.mmlu:Mmlu",
    "gsm8k": "benchmarks.gsm8k:Gsm8k",
    "passkey": "benchmarks.passkey:Passkey",
    "json_schema": "benchmarks.json_schema:JsonSchema",
    "perplexity": "benchmarks.perplexity:Perplexity",
    "custom": "benchmarks.custom:from_config",
    "lm_eval": "benchmarks.harness:from_config",
    "aggregate": "benchmarks.aggregate:Aggregate",
}
# The suites that other packages add.
INSTALLED = {entry.name: entry.value for entry in entry_points(group="pytest_trtllm.suites")}
SUITES = INSTALLED | {name: f"{__package__}.{target}" for name, target in _BUNDLED.items()}
ALIASES = {"short": "drift"}


def canonical(name: Any) -> str:
    """Return the suite that a name or alias stands for. Raise ConfigError if there is none."""
    check.one_of("suite", name, {*SUITES, *ALIASES})
    return ALIASES.get(name, name)


def _parameters(suite: str) -> Mapping[str, Any]:
    """Import the function or class that makes a suite's tasks, and return its parameters."""
    return inspect.signature(resolve_name(SUITES[suite])).parameters


def settings_of(suite: str) -> list[str]:
    """Return the names of the settings that a config may give a suite."""
    return [name for name in _parameters(suite) if name != "base"]


def tasks(suite: str, settings: Mapping[str, Any], base: Path) -> list[Task]:
    """Return a suite's tasks for `settings`, in which paths are relative to the folder `base`."""
    check.known_keys(settings, settings_of(suite), f"setting of {suite}")
    keywords = dict(settings)
    if "base" in _parameters(suite):
        keywords["base"] = base
    task_or_tasks = resolve_name(SUITES[suite])(**keywords)
    return task_or_tasks if isinstance(task_or_tasks, list) else [task_or_tasks]
