"""A stand-alone script that shows a failure: our own source, and everything else as literals."""

from __future__ import annotations

import ast
import pprint
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .results import plain

_PACKAGE = Path(__file__).parent.parent
_HEAD = '''"""Reproduces the accuracy regression in ABOUT with the engine alone.

    python {{this file}} [{argument}]

Exits with 1 while the fault is there, 0 once it is mended, and 2 if it could not tell.
CALLS are the batches to send, in order. Expected logprobs are by token id, the best first.
"""
'''
_MAIN = """
def main() -> int:
    settings = {{**ENGINE, **dict(zip([{argument!r}], sys.argv[1:], strict=False))}}
    try:
        with engine(settings) as generate:
            pairs = [pair for call in CALLS for pair in zip(call, generate(call), strict=True)]
        status, text = verdict(CHECK, pairs)
    except Exception:
        traceback.print_exc()
        return 2
    print(text.encode("ascii", "backslashreplace").decode())
    return status


if __name__ == "__main__":
    sys.exit(main())
"""


@dataclass(frozen=True)
class Script:
    """`runner` names a module of backends/standalone; gates/replay.py reads `check` and `calls`."""

    about: Sequence[str]
    runner: str
    engine: Mapping[str, Any]
    check: Mapping[str, Any]
    calls: Sequence[Sequence[Mapping[str, Any]]]

    def __str__(self) -> str:
        files = (f"backends/standalone/{self.runner}.py", "gates/distance.py", "gates/replay.py")
        parts = [_split(_PACKAGE / name) for name in files]
        imports = {"import sys", "import traceback"}.union(*(found for found, _ in parts))
        argument = "url" if "url" in self.engine else "model"
        values = {"ABOUT": self.about, "ENGINE": self.engine, "CHECK": self.check}
        calls = "".join(
            "    [\n" + "".join(f"        {request!r},\n" for request in call) + "    ],\n"
            for call in self.calls
        )
        return "\n".join(
            (
                _HEAD.format(argument=argument.upper()),
                # So `from __future__` comes first.
                *sorted(imports),
                "",
                *(f"{name} = {_literal(value)}\n" for name, value in values.items()),
                *(body for _, body in parts),
                f"CALLS = [\n{calls}]\n",
                _MAIN.format(argument=argument),
            )
        )


def _literal(value: Any) -> str:
    return pprint.pformat(plain(value), width=100, sort_dicts=False)


def _split(path: Path) -> tuple[set[str], str]:
    """A module's imports from outside our package, and what follows its imports."""
    source = path.read_text(encoding="utf-8")
    found = [n for n in ast.parse(source).body if isinstance(n, ast.Import | ast.ImportFrom)]
    outside = {ast.unparse(node) for node in found if not getattr(node, "level", 0)}
    return outside, "\n".join(source.split("\n")[found[-1].end_lineno :])
