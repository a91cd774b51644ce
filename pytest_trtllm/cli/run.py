"""`pytest-trtllm run`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from .queries import joined


def main(arguments: Sequence[str]) -> NoReturn:
    # In place of this process, so that signals and the exit status are pytest's own.
    os.execv(
        sys.executable, [sys.executable, "-m", "pytest", "--trtllm-bundled", *joined(arguments)]
    )
