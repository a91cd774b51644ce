"""Asking pytest, in a process of its own, for the settings or the tests (plugin/queries.py)."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from ..core.errors import ConfigError

_USAGE_ERROR, _NO_TESTS = 4, 5


def command(query: str, arguments: Sequence[str]) -> list[str]:
    plugins = ["-p", "pytest_trtllm.plugin", "-p", "pytest_trtllm.plugin.queries"]
    return [sys.executable, "-m", "pytest", *plugins, f"--trtllm-query={query}", *arguments]


def joined(arguments: Sequence[str]) -> list[str]:
    """pytest looks for its config file before it knows our flags, and would start from a value."""
    words: list[str] = []
    for word in arguments:
        if words and re.fullmatch("--trtllm-[a-z-]+", words[-1]) and not word.startswith("-"):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def hand_over(verb: str, arguments: Sequence[str]) -> NoReturn:
    """Become the pytest that gives `verb` the tests that `run` would select (plugin/verbs.py)."""
    os.execv(sys.executable, command(verb, ["--trtllm-bundled", *joined(arguments)]))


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
        if done.returncode == _USAGE_ERROR and done.stdout.startswith("ERROR: "):
            raise ConfigError(done.stdout.removeprefix("ERROR: ").strip())
        if done.returncode not in (0, _NO_TESTS) or not answer.exists():
            raise ConfigError(f"pytest could not give the {query}:\n{done.stdout.strip()}")
        return json.loads(answer.read_text())
