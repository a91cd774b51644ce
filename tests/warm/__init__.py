"""Processes for our own tests that start with their libraries already imported.

The tests start processes by the hundred. A worker's imports take eight seconds, and those of pytest
or one of our commands take one. So such a process hands its arguments, environment and open files
to a fork of a server that has done them once, and stands in for that fork until it ends.

There are two servers. The `heavy` one serves workers, ranks and the scripts that `bisect` writes.
It has torch and transformers, and nothing of pytest_trtllm. The `light` one serves pytest, our
commands and the fake backend's workers. It has most of pytest_trtllm, and no torch.

These start as users' do: the tests in tests/pool, tests with the fixture `cold`, all tests with
TRTLLM_WARM=0 or on a machine with a GPU, and `./run accuracy`.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
VARIABLE = "TRTLLM_WARM"


@contextmanager
def serving():
    """Run the servers, each of which imports nothing until its first caller."""
    # CUDA does not survive a fork.
    if os.environ.get(VARIABLE) == "0" or Path("/dev/nvidiactl").exists():
        yield
        return
    paths = filter(None, (str(FOLDER / "hook"), os.environ.get("PYTHONPATH")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(paths))
        with server_for(sys.executable, kinds=("heavy", "light")) as address:
            patch.setenv(VARIABLE, address)
            yield


@contextmanager
def server_for(python, kinds=("heavy",)):
    """Run servers of these kinds for this Python, and give the value of VARIABLE for them."""
    # Not under pytest's own folder, whose path may be too long for a socket's.
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        for kind in kinds:
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(f"{folder}/{kind}")
                listener.listen()
                command = [python, "-u", FOLDER / "server.py", kind, str(listener.fileno())]
                # It ends when its input closes.
                servers.enter_context(
                    subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
                )
        yield f"{folder}/heavy"


def without_torch():
    """Return the value of VARIABLE under which workers come from the light server too."""
    address = Path(os.environ.get(VARIABLE, "0"))
    return str(address.with_name("light")) if address.is_socket() else "0"
