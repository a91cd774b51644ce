"""Install a CPU build of torch where there is no GPU. The default build is gigabytes of CUDA."""

import importlib.util
import platform
import shutil
import subprocess
import sys

PIP = [sys.executable, "-m", "pip", "install", "--quiet"]
VERSION = "2.13.0"
UV = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]


def has_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    return b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout


def main() -> None:
    if importlib.util.find_spec("torch") or platform.system() != "Linux" or has_gpu():
        return
    # pip's own sources first, as a mirror may hold the build. uv knows where PyTorch keeps it.
    if subprocess.run([*PIP, f"torch=={VERSION}+cpu"], capture_output=True).returncode == 0:
        return
    subprocess.run([*PIP, "uv>=0.7"], check=True)
    if subprocess.run([*UV, "--torch-backend", "cpu", "torch"]).returncode:
        sys.exit(
            "Found no CPU build of torch. Install any torch with "
            f"`{sys.executable} -m pip install torch`, and run this again."
        )


if __name__ == "__main__":
    main()
