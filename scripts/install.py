"""`install.py PIP ARGUMENTS`: pip install, with a CPU build of torch where there is no GPU.

It does nothing if it has already done the same, so that a second run needs no network.
"""

import hashlib
import importlib.util
import platform
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent / "pyproject.toml"
STAMP = Path(sys.prefix, "installed.sha256")
# Compiling every module takes longer than installing it, and few are ever imported.
PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
UV = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable]
TORCH = "2.13.0"


def has_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    return b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout


def succeeds(*command: str, quietly: bool = False) -> bool:
    return subprocess.run(command, capture_output=quietly).returncode == 0


def install_cpu_torch() -> None:
    """The default build is gigabytes of CUDA."""
    # pip's own sources first, as a mirror may hold the build. uv knows where PyTorch keeps it.
    if succeeds(*PIP, f"torch=={TORCH}+cpu", quietly=True):
        return
    if not (succeeds(*PIP, "uv>=0.7") and succeeds(*UV, "--torch-backend", "cpu", "torch")):
        print("Found no CPU build of torch. Taking the default one, which is several GB.")


def main(arguments: list[str]) -> None:
    wanted = hashlib.sha256(repr((arguments, PROJECT, PROJECT.read_bytes())).encode()).hexdigest()
    if STAMP.exists() and STAMP.read_text() == wanted:
        return
    if platform.system() == "Linux" and not importlib.util.find_spec("torch") and not has_gpu():
        install_cpu_torch()
    if not succeeds(*PIP, *arguments):
        sys.exit(1)
    STAMP.write_text(wanted)


if __name__ == "__main__":
    main(sys.argv[1:])
