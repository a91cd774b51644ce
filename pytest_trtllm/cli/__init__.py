"""The `pytest-trtllm` command.

Each subcommand is a function of the same name that takes a parser and its arguments, and returns
the exit status. Its docstring is its `--help` text.
"""

from __future__ import annotations

import argparse
import gc
import sys
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

from ..core.errors import TrtllmError
from ..report.redaction import redacted

COMMANDS = {
    "run": "test an engine on the models of a config, or on one model",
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
# Only the module of the chosen subcommand is imported.
_COMMANDS_BY_MODULE = {
    "running": ("run",),
    "engines": ("doctor", "selfcheck", "bisect", "locate"),
    "stores": ("references", "cache"),
    "results": ("report", "compare"),
    "matrix": ("matrix",),
}
_FIRST_STEP = """to try it on a small model, with no GPU and no engine of your own:
  pytest-trtllm run --trtllm-model EleutherAI/pythia-14m --trtllm-backend transformers

`pytest-trtllm COMMAND --help` lists a command's flags."""
# The same exit status as pytest's.
USAGE_ERROR = 4


def _imported(name: str) -> Any:
    """Import the function `name`, and spare its modules' objects from garbage collection.

    They stay for good, and visiting them takes a twentieth of a quick run.
    """
    gc.disable()
    try:
        return resolve_name(name)
    finally:
        gc.freeze()
        gc.enable()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the subcommand that the arguments name, and return its exit status.

    The arguments default to the process's own. An error of ours is printed without a traceback, and
    gives the status 4.
    """
    commands = "\n".join(f"  {name:12}{text}" for name, text in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="pytest-trtllm",
        usage="%(prog)s COMMAND [FLAG ...]",
        description=f"Check that an inference engine computes a model correctly.\n\n{commands}",
        epilog=_FIRST_STEP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, help=argparse.SUPPRESS)
    words = list(sys.argv[1:] if arguments is None else arguments)
    if not words:
        parser.print_help(sys.stderr)
        return USAGE_ERROR
    name = parser.parse_args(words[:1]).command
    module = next(module for module, names in _COMMANDS_BY_MODULE.items() if name in names)
    subcommand = _imported(f"{__name__}.{module}:{name}")
    # Most subcommands pass unknown flags on to pytest, so none may be taken for an abbreviation.
    subparser = argparse.ArgumentParser(
        f"pytest-trtllm {name}", description=subcommand.__doc__, allow_abbrev=False
    )
    try:
        return int(subcommand(subparser, words[1:]))
    except TrtllmError as error:
        print(f"pytest-trtllm: {redacted(str(error))}", file=sys.stderr)
        return USAGE_ERROR
    except BrokenPipeError:
        # The output went into a command such as `head`. Python would complain again when it
        # flushes at its exit.
        sys.stdout = None
        return 1
