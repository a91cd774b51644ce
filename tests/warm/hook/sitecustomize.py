"""Python runs this at start-up. In a worker, a rank or pytest, it has a warm server do the work."""

import os
import sys

# What each server's imports depend on, and what a fork would not take over from us.
_READ_AT_IMPORT = {
    "heavy": ("HF_", "HOME", "LANG", "LC_", "LD_", "MKL_", "OMP_", "TORCH", "TRANSFORMERS_"),
    "light": ("LANG", "LC_", "LD_", "OMP_", "PYTHON", "TZ"),
}
_HARMLESS = (
    "PYTHONPATH",  # Only where it finds the imported packages matters.
    "PYTHONUNBUFFERED",  # A fork is never buffered.
    # lm_eval and torch set these in the tests' own process, when a test first imports them.
    "HF_HUB_ENABLE_HF_TRANSFER",
    "HF_XET_HIGH_PERFORMANCE",
    "TORCHINDUCTOR_CACHE_DIR",
)
_IMPORTED = {
    "heavy": ("accelerate", "numpy", "peft", "torch", "transformers"),
    "light": ("jinja2", "numpy", "psutil", "pydantic", "pytest", "pytest_trtllm", "scipy", "yaml"),
}
_INHERITED = ("limits", "ns/mnt", "ns/net", "ns/pid", "ns/user", "ns/uts")
MOST_FILES = 200


def circumstances(kind):
    """A process whose own differ from those of the server of this kind starts by itself."""
    from importlib.util import find_spec
    from pathlib import Path

    facts = [Path("/proc/self", name) for name in _INHERITED]
    names = [name for name in os.environ if name.startswith(_READ_AT_IMPORT[kind])]
    return [
        sys.executable,
        os.getuid(),
        sorted(os.sched_getaffinity(0)),
        [str(fact.readlink()) if fact.is_symlink() else fact.read_text() for fact in facts],
        {name: os.environ[name] for name in names if name not in _HARMLESS},
        [getattr(find_spec(name), "origin", None) for name in _IMPORTED[kind]],
    ]


def _hand_over(address, first_path=None):
    """Have the server at `address` do this process's work, and return only if it will not.

    `first_path` is what Python is about to put at the start of its search path.
    """
    if not os.path.exists(address):  # noqa: PTH110
        return
    import json
    import signal
    import socket

    listed = map(int, os.listdir("/proc/self/fd"))  # noqa: PTH208
    files = [number for number in listed if os.path.lexists(f"/proc/self/fd/{number}")]
    own_path = sys.path
    sys.path = [first_path, *own_path] if first_path else own_path
    order = {
        "circumstances": circumstances(address.rpartition("/")[2]),
        "arguments": sys.orig_argv[1:],
        "environment": dict(os.environ),
        "folder": os.getcwd(),  # noqa: PTH109
        "path": sys.path,
        "files": files,
    }
    sys.path = own_path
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
_module = _words[:2] in (["-m", "pytest"], ["-m", "pytest_trtllm.cli"])
_script = any(word.endswith("/bin/pytest-trtllm") for word in _words[:1])
_reproduction = any(word.rpartition("/")[2].startswith("reproduce-") for word in _words[:1])
_address = os.environ.get("TRTLLM_WARM", "0")
if _address != "0" and (_worker or _rank or _reproduction):
    _hand_over(_address)
elif _address != "0" and (_module or _script):
    _first_path = os.getcwd() if _module else _words[0].rpartition("/")[0]  # noqa: PTH109
    _hand_over(f"{_address.rpartition('/')[0]}/light", _first_path)
