"""The `pytest-trtllm` command. A subcommand is a function, and its docstring is its help."""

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
_HOMES = {
    "engines": ("run", "doctor", "selfcheck", "bisect", "locate"),
    "stores": ("references", "cache"),
    "results": ("report", "compare"),
    "matrix": ("matrix",),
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
    [act] = (resolve_name(f"{__name__}.{m}:{command}") for m in _HOMES if command in _HOMES[m])
    own = argparse.ArgumentParser(f"pytest-trtllm {command}", description=act.__doc__)
    # The others hand the flags that they do not know to pytest.
    own.allow_abbrev = command in _HOMES["results"]
    try:
        return int(act(own, words[1:]))
    except TrtllmError as error:
        print(f"pytest-trtllm: {redacted(str(error))}", file=sys.stderr)
        return _USAGE_ERROR
    except BrokenPipeError:
        # As into `head`. Python would complain again when it flushes at its exit.
        sys.stdout = None
        return 1
