"""What every stored benchmark row says about its origin: the commit, versions and hardware."""

import json
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from pytest_trtllm.pool.devices import visible_gpus

KEY = "made with"


@cache
def _commit():
    """Return the checkout's commit. A copy without git must name it in the variable COMMIT."""
    if commit := os.environ.get("COMMIT"):
        return commit
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(command, cwd=Path(__file__).parent, text=True).strip()
    sys.exit("this copy has no git history, so name its commit, as with: export COMMIT=3d9172c")


@cache
def _hardware():
    """Return the names of this host's GPUs and processor, with the number of its cores."""
    processor = platform.machine()
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            processor = match[1]
    return ", ".join([*(gpu.name for gpu in visible_gpus()), f"{os.cpu_count()} x {processor}"])


def made_with(**engine_versions):
    """Return the entry to add to a row, as in `row | made_with(vllm="0.26.0")`.

    It has the versions of Python, torch and transformers in this process. `engine_versions` are
    those of whatever else took part, and replace them where the name is the same.
    """
    versions = {"python": platform.python_version()}
    for package in ("torch", "transformers"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    origin = {"commit": _commit(), "versions": versions | engine_versions, "hardware": _hardware()}
    return {KEY: origin}


def append_row(path, row, **engine_versions):
    """Add a row to a file of JSON lines, with what it was made with."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row | made_with(**engine_versions)) + "\n")
