"""Long work shows a bar on a terminal, and a plain line now and then in a log."""

from __future__ import annotations

import io
import math
from contextlib import AbstractContextManager, redirect_stderr
from typing import Any, TextIO

from tqdm import tqdm

LINE_SECONDS = 30.0


class _Lines:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=self.stream, flush=True)


def progress_bar(stream: TextIO | None, title: str, total: int, done: int = 0) -> tqdm[Any]:
    text = "{desc}: {percentage:.0f}% after {elapsed}, about {remaining} left"
    how: dict[str, Any] = {"file": stream, "delay": 2, "bar_format": text + " |{bar}|"}
    if stream and not stream.isatty():
        how = {"file": _Lines(stream), "bar_format": text, "maxinterval": math.inf}
        how |= {"delay": LINE_SECONDS, "mininterval": LINE_SECONDS}
    shared = {"leave": False, "disable": stream is None, "miniters": 0, "smoothing": 0}
    # A bar below another would move the cursor, in a log too.
    shared["position"] = 0
    return tqdm(desc=title, total=total, initial=done, **how | shared)


def downloading(stream: TextIO | None, name: str) -> AbstractContextManager[Any]:
    """One line, in place of the hub's bars for each file."""
    if stream:
        print(f"\nfetching {name}", file=stream, flush=True)
    return redirect_stderr(io.StringIO())
