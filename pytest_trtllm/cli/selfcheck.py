"""`pytest-trtllm selfcheck`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import NoReturn

from .queries import hand_over


def main(arguments: Sequence[str]) -> NoReturn:
    parser = argparse.ArgumentParser(
        prog="pytest-trtllm selfcheck",
        description="Plant faults in your model, and show which of them the selected suites "
        "would catch. Takes the flags of `run`.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--faults", metavar="A,B", help="plant only these, and fail unless each is caught"
    )
    given, flags = parser.parse_known_args(arguments)
    if given.faults is not None and not given.faults.strip(", "):
        parser.error("--faults is empty; name some, or leave it out")
    hand_over("selfcheck", [*([f"--trtllm-faults={given.faults}"] if given.faults else []), *flags])
