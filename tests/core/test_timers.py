"""The time limit that stops both slow patterns and tests with a TIMEOUT."""

import signal
import time
from contextlib import suppress

import pytest

from pytest_trtllm.core.timers import time_limit


def spin(seconds=20):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        with suppress(Exception):
            sum(range(10_000))


@pytest.mark.parametrize("cpu_time", [False, True])
def test_a_block_that_swallows_errors_is_stopped(cpu_time):
    with pytest.raises(TimeoutError), time_limit(0.05, TimeoutError(), cpu_time=cpu_time):
        spin()


def test_waiting_does_not_count_as_cpu_time():
    with time_limit(0.2, TimeoutError(), cpu_time=True):
        time.sleep(0.3)


def test_an_outer_limit_is_not_reported_as_the_inner_one():
    outer = time_limit(0.05, TimeoutError())
    with pytest.raises(TimeoutError), outer, time_limit(60, KeyError(), cpu_time=True):
        spin()


def test_an_earlier_timer_and_its_handler_come_back():
    with time_limit(600, TimeoutError()):
        handler = signal.getsignal(signal.SIGALRM)
        with time_limit(5, KeyError()):
            pass
        assert signal.getsignal(signal.SIGALRM) is handler
        assert signal.getitimer(signal.ITIMER_REAL)[0] > 500
