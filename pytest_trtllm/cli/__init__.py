"""The `pytest-trtllm` command. Each subcommand is a function of its arguments."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pkgutil import resolve_name

from ..core.errors import TrtllmError
from ..report.redaction import redacted

COMMANDS = {
    "run": "run the bundled suites from any folder; takes pytest's arguments",
    "doctor": "describe this machine for a bug report, and try a model's engine",
    "selfcheck": "plant faults in your model, and show which your suites would catch",
    "bisect": "find the features that a regression needs, and write a script that shows it",
    "locate": "find the head or matrix that explains a run's drift; needs no engine",
    "references": "list or prune the references, or show what an accept would change",
    "matrix": "print CI jobs that together run each selected test once",
    "report": "merge the results of jobs, and fail if any is missing or failed",
    "compare": "say what changed between runs, and which checks got worse; needs no engine",
    "cache": "list or prune the built engines",
}
_OF_ENGINES = ("run", "doctor", "selfcheck", "bisect")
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
    home = f"engines:{command}" if command in _OF_ENGINES else f"{command}:main"
    try:
        return int(resolve_name(f"{__name__}.{home}")(words[1:]))
    except TrtllmError as error:
        print(f"pytest-trtllm: {redacted(str(error))}", file=sys.stderr)
        return _USAGE_ERROR
    except BrokenPipeError:
        # As into `head`. Python would complain again when it flushes at its exit.
        sys.stdout = None
        return 1


def parser_of(command: str, description: str) -> argparse.ArgumentParser:
    """With no abbreviations, as the flags that it does not know are pytest's."""
    return argparse.ArgumentParser(
        f"pytest-trtllm {command}", None, description, allow_abbrev=False
    )
