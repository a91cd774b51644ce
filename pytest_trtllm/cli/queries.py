"""Asking pytest, in a process of its own, for the settings or the tests (plugin/queries.py)."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..core.errors import ConfigError

_NO_TESTS = 5


def command(query: str, arguments: Sequence[str]) -> list[str]:
    plugins = ["-p", "pytest_trtllm.plugin", "-p", "pytest_trtllm.plugin.queries"]
    return [sys.executable, "-m", "pytest", *plugins, f"--trtllm-query={query}", *arguments]


def ask(query: str, arguments: Sequence[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder) / "answer.json"
        done = subprocess.run(
            command(query, [f"--trtllm-answer={answer}", *arguments]),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode not in (0, _NO_TESTS) or not answer.exists():
            raise ConfigError(f"pytest could not give the {query}:\n{done.stdout.strip()}")
        return json.loads(answer.read_text())
