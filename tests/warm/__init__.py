"""Workers for our own tests that start with torch and transformers already imported.

The imports take eight seconds, and the tests start workers by the hundred. So a worker's or a
rank's process hands its arguments, environment and open files to a fork of a server that has done
them once, and stands in for that fork until it ends. Nothing of pytest_trtllm is imported ahead.

These start as users' do: the tests in tests/pool, tests with the fixture `cold`, all tests with
TRTLLM_WARM=0 or on a machine with a GPU, and `./run accuracy`.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
VARIABLE = "TRTLLM_WARM"


@contextmanager
def serving():
    """The server imports nothing until the first worker starts."""
    # CUDA does not survive a fork.
    if os.environ.get(VARIABLE) == "0" or Path("/dev/nvidiactl").exists():
        yield
        return
    paths = filter(None, (str(FOLDER / "hook"), os.environ.get("PYTHONPATH")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(paths))
        with server_for(sys.executable) as address:
            patch.setenv(VARIABLE, address)
            yield


@contextmanager
def server_for(python):
    """Run a server for the workers of this Python, and give the value of VARIABLE for them."""
    # Not under pytest's own folder, whose path may be too long for a socket's.
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        address = f"{folder}/warm"
        listener.bind(address)
        listener.listen()
        command = [python, "-u", FOLDER / "server.py", str(listener.fileno())]
        # It ends when its input closes.
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]):
            listener.close()
            yield address
