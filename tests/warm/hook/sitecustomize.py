"""Python runs this at start-up. In a worker or a rank, it has the warm server do the work."""

import os
import sys

# What the imports depend on, and what a fork would not take over from us.
_READ_AT_IMPORT = ("HF_", "HOME", "LANG", "LC_", "LD_", "MKL_", "OMP_", "TORCH", "TRANSFORMERS_")
_INHERITED = ("limits", "ns/mnt", "ns/net", "ns/pid", "ns/user", "ns/uts")
_IMPORTED = ("accelerate", "numpy", "peft", "torch", "transformers")
MOST_FILES = 200


def circumstances():
    """A process whose own differ from the server's starts by itself."""
    from importlib.util import find_spec
    from pathlib import Path

    facts = [Path("/proc/self", name) for name in _INHERITED]
    return [
        sys.executable,
        os.getuid(),
        sorted(os.sched_getaffinity(0)),
        [str(fact.readlink()) if fact.is_symlink() else fact.read_text() for fact in facts],
        {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_IMPORT)},
        [getattr(find_spec(name), "origin", None) for name in _IMPORTED],
    ]


def _hand_over(address):
    import json
    import signal
    import socket

    listed = map(int, os.listdir("/proc/self/fd"))  # noqa: PTH208
    files = [number for number in listed if os.path.lexists(f"/proc/self/fd/{number}")]
    order = {
        "circumstances": circumstances(),
        "arguments": sys.orig_argv[1:],
        "environment": dict(os.environ),
        "folder": os.getcwd(),  # noqa: PTH109
        "path": sys.path,
        "files": files,
    }
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"\n"], files)
        server.sendall(json.dumps(order).encode() + b"\n")
        # Told to end, we still wait for the fork and its children to be gone.
        before = signal.signal(signal.SIGTERM, lambda *_: server.shutdown(socket.SHUT_WR))
        answer = server.recv(16)
        signal.signal(signal.SIGTERM, before)
    if answer != b"refused":
        os._exit(int(answer or 1))


_words = sys.orig_argv[1:]
_worker = _words[1:2] == ["serve"] and _words[0].endswith("boot.py")
_rank = _words[:1] == ["-c"] and _words[-1] == "--multiprocessing-fork"
if (_worker or _rank) and os.path.exists(os.environ.get("TRTLLM_WARM", "")):  # noqa: PTH110
    _hand_over(os.environ["TRTLLM_WARM"])
