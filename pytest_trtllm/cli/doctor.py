"""`pytest-trtllm doctor`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from .queries import command


def main(arguments: Sequence[str]) -> NoReturn:
    parser = argparse.ArgumentParser(
        prog="pytest-trtllm doctor",
        description="Print versions, GPUs and folders for a bug report. With --trtllm-model or "
        "--trtllm-config, and any other flag of `run`, also load the engine and try its features.",
        allow_abbrev=False,
    )
    _, flags = parser.parse_known_args(arguments)
    # Its requests are tiny, so an engine that takes longer than this hangs.
    os.execv(sys.executable, command("doctor", ["--trtllm-generate-timeout=120", *flags]))
