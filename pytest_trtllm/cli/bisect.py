"""`pytest-trtllm bisect`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ..core.errors import ConfigError
from .queries import hand_over


def main(arguments: Sequence[str]) -> NoReturn:
    parser = argparse.ArgumentParser(
        prog="pytest-trtllm bisect",
        description="Switch a failing configuration's features off to find those that matter, and "
        "write a script that shows the failure with the engine alone. Takes the flags of `run`, "
        "and bisects the first selected test that is a regression.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--script", type=Path, metavar="FILE", help="where to write it (default: a new file here)"
    )
    own, flags = parser.parse_known_args(arguments)
    if own.script and own.script.is_dir():
        raise ConfigError(f"--script is the folder {own.script}; give a file's name")
    hand_over("bisect", [*flags, *([f"--trtllm-script={own.script}"] if own.script else [])])
