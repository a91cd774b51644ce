"""A time limit on a block of code, enforced with a signal."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


class _Expired(BaseException):
    """Interrupts a block whose time is up.

    It is not an Exception, so that the interrupted code cannot swallow it and carry on.
    """


@contextmanager
def time_limit(seconds: float, error: Exception, *, cpu_time: bool = False) -> Iterator[None]:
    """Interrupt the block and raise `error` if it runs for longer than `seconds`.

    The limit is on wall-clock time (SIGALRM), or with `cpu_time` on the process's user CPU time
    (SIGVTALRM). An earlier timer of the same kind is suspended during the block. This works only in
    the main thread.
    """
    if cpu_time:
        timer, signal_number = signal.ITIMER_VIRTUAL, signal.SIGVTALRM
    else:
        timer, signal_number = signal.ITIMER_REAL, signal.SIGALRM
    expiry = _Expired()

    def interrupt(*_: object) -> NoReturn:
        """Handle the timer's signal by raising inside whatever code is running."""
        raise expiry

    previous_timer = signal.getitimer(timer)
    previous_handler = signal.signal(signal_number, interrupt)
    try:
        try:
            signal.setitimer(timer, seconds)
            yield
        finally:
            signal.setitimer(timer, 0)
    except _Expired as interruption:
        if interruption is not expiry:
            raise  # The limit of an enclosing block has expired, and that block reports it.
        raise error from None
    finally:
        # A handler that was installed from C is reported as None, and cannot be put back.
        if previous_handler is None:
            previous_handler = signal.SIG_DFL
        signal.signal(signal_number, previous_handler)
        signal.setitimer(timer, *previous_timer)
