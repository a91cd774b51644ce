"""Showing the progress of long work: a bar on a terminal, and an occasional line in a log."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stderr
from typing import Any, TextIO

from tqdm import tqdm

# The time between two lines in a log.
LINE_SECONDS = 30.0
_BAR_DELAY_SECONDS = 2
_LINE_FORMAT = "{desc}: {percentage:.0f}% after {elapsed}, about {remaining} left"


class _LineWriter:
    """A file for tqdm that puts each update on a line of its own, as a log cannot be redrawn."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> None:
        """Print the text as one whole line of the stream, unless it is only white space."""
        if line := text.strip():
            print(line, file=self.stream, flush=True)


def progress_bar(stream: TextIO | None, title: str, total: int, done: int = 0) -> tqdm[Any]:
    """Return a tqdm that counts from `done` to `total`, and stays silent while the work is brief.

    It draws a bar if the stream is a terminal, prints lines if not, and shows nothing for None.
    """
    style: dict[str, Any]
    if stream and not stream.isatty():
        style = {
            "file": _LineWriter(stream),
            "bar_format": _LINE_FORMAT,
            "delay": LINE_SECONDS,
            "mininterval": LINE_SECONDS,
            "maxinterval": math.inf,
        }
    else:
        style = {
            "file": stream,
            "bar_format": _LINE_FORMAT + " |{bar}|",
            "delay": _BAR_DELAY_SECONDS,
        }
    return tqdm(
        desc=title,
        total=total,
        initial=done,
        leave=False,
        disable=stream is None,
        miniters=0,
        smoothing=0,
        # A bar below another would move the cursor, in a log too.
        position=0,
        **style,
    )


@contextmanager
def passes(stream: TextIO | None, title: str) -> Iterator[Callable[[int, int], None]]:
    """Give a function `show(done, total)` for work that counts up to a total once in each pass.

    Each pass gets a bar of its own, as the time of the earlier ones would spoil its estimate.
    """
    bars: list[tqdm[Any]] = []

    def show(done: int, total: int) -> None:
        """Move the bar of the present pass, or start the next one if the count has begun again."""
        if bars and total == bars[-1].total and done > bars[-1].n:
            bars[-1].update(done - bars[-1].n)
            return
        closing.close()
        name = f"{title}, pass {len(bars) + 1}" if bars else title
        bars.append(closing.enter_context(progress_bar(stream, name, total, done)))

    with ExitStack() as closing:
        yield show


def downloading(stream: TextIO | None, name: str) -> AbstractContextManager[Any]:
    """Print that `name` is being fetched, and return a context that discards standard error.

    That one line replaces the hub's bar for each file. With no stream, nothing is printed.
    """
    if stream:
        print(f"\nfetching {name}", file=stream, flush=True)
    return redirect_stderr(io.StringIO())
