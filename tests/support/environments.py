"""Further Python environments under .tox, for packages that would conflict with our own.

Each is a venv that sees this environment's packages through a .pth file. So pip installs only what
is missing or needs another release, and torch and its bytecode are shared.
"""

import os
import subprocess
import sysconfig
import venv
from pathlib import Path

from pytest_trtllm.store.files import lock

# The newest transformers installs a `kernels` on which earlier releases fail as they are imported.
_HIDE_KERNELS = 'import sys; sys.modules["kernels"] = None'


def python_with(environment: Path, *requirements: str) -> Path:
    """Return the Python of the venv in this folder, which is made on first use.

    Other requirements need a folder of another name.
    """
    python, stamp = environment / "bin" / "python", environment / "shares"
    shared_paths = f"{sysconfig.get_path('purelib')}\n{_HIDE_KERNELS}\n"
    with lock(environment.with_name(f"{environment.name}.lock")):
        if not stamp.exists() or stamp.read_text() != shared_paths:
            venv.create(environment, clear=True, symlinks=True)
            [its_packages] = environment.glob("lib/python*/site-packages")
            (its_packages / "shared.pth").write_text(shared_paths)
            run(python, "-m", "pip", "install", "--quiet", "--no-compile", *requirements)
            stamp.write_text(shared_paths)
    return python


def run(*command, cwd=None) -> None:
    """Run a command without our PYTHONPATH, and show the end of its output if it fails."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    process = subprocess.run(command, env=variables, cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]
