"""The `pytest-trtllm` command. Each subcommand is a module with `main(arguments)`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from ..core.errors import TrtllmError

COMMANDS = {
    "run": "run the bundled suites from any folder; takes pytest's arguments",
    "doctor": "describe this machine for a bug report, and try a model's engine",
    "selfcheck": "plant faults in your model, and show which your suites would catch",
    "bisect": "find the features that a regression needs, and write a script that shows it",
    "references": "list or prune the references, or show what an accept would change",
    "matrix": "print CI jobs that together run each selected test once",
    "report": "merge the results of jobs, and fail if any is missing or failed",
    "cache": "list or prune the built engines",
}
_USAGE_ERROR = 4  # as pytest's


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="pytest-trtllm",
        description="\n".join(f"  {name:12}{text}" for name, text in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS)
    words = list(sys.argv[1:] if arguments is None else arguments)
    command = parser.parse_args(words[:1]).command
    try:
        return import_module(f"{__name__}.{command}").main(words[1:])
    except TrtllmError as error:
        print(f"pytest-trtllm: {error}", file=sys.stderr)
        return _USAGE_ERROR
