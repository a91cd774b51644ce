"""`pytest-trtllm run`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn


def main(arguments: Sequence[str]) -> NoReturn:
    # pytest looks for its config file before it knows our flags, and would start from their values.
    words: list[str] = []
    for word in arguments:
        if words and re.fullmatch("--trtllm-[a-z-]+", words[-1]) and not word.startswith("-"):
            words[-1] += f"={word}"
        else:
            words.append(word)
    # In place of this process, so that signals and the exit status are pytest's own.
    os.execv(sys.executable, [sys.executable, "-m", "pytest", "--trtllm-bundled", *words])
