"""`install_sglang.py FOLDER` makes a venv there with SGLang, which serves our tests alone."""

import shutil
import sys
import venv
from pathlib import Path

from install import has_gpu
from install_vllm import install

# The recorded replies are from this release, so the tests use its flags.
RELEASE = "sglang==0.5.16"


def main(folder: Path) -> None:
    """Install SGLang unless the venv already has it, and exit if this machine could not run it."""
    if not has_gpu():
        sys.exit(
            "./run sglang needs an NVIDIA GPU, and nvidia-smi lists none; "
            "./run test replays SGLang's recorded replies without one"
        )
    if not shutil.which("nvcc"):
        sys.exit("SGLang compiles kernels as it starts; put nvcc from the CUDA 13 toolkit on PATH")
    venv.create(folder, with_pip=True, symlinks=True)
    install(folder, RELEASE)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
