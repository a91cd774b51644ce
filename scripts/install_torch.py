"""Install a CPU build of torch where there is no GPU. The default build is gigabytes of CUDA."""

import importlib.util
import platform
import shutil
import subprocess
import sys

PIP = [sys.executable, "-m", "pip", "install", "--quiet"]
VERSION = "2.13.0"
# pip's own sources first, as a mirror may hold the build; then PyTorch's index.
SOURCES = ([], ["--extra-index-url", "https://download.pytorch.org/whl/cpu"])


def has_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    return b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout


def main() -> None:
    if importlib.util.find_spec("torch") or platform.system() != "Linux" or has_gpu():
        return
    for source in SOURCES:
        done = subprocess.run([*PIP, f"torch=={VERSION}+cpu", *source], capture_output=True)
        if done.returncode == 0:
            return
    sys.exit(
        f"{done.stderr.decode()[-2000:]}\nFound no CPU build of torch {VERSION}. Install any "
        f"torch with `{sys.executable} -m pip install torch`, and run this again."
    )


if __name__ == "__main__":
    main()
