"""Environments with an earlier release of transformers, for tests of that release's real bugs.

Each is a venv under .tox that sees this environment's packages through a .pth file. So pip installs
only that transformers and the few packages that it pins, and torch is shared.
"""

import os
import shlex
import subprocess
import sysconfig
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pytest_trtllm.store.files import lock

from .. import warm
from . import models

FOLDER = models.ROOT / ".tox" / "transformers"
# The newest transformers installs a `kernels` on which earlier releases fail as they are imported.
_HIDE_KERNELS = 'import sys; sys.modules["kernels"] = None'


def python_with_transformers(version: str) -> Path:
    """Return a Python that has this release of transformers, installing it on first use."""
    environment = FOLDER / version
    python, stamp = environment / "bin" / "python", environment / "shares"
    shared_paths = f"{sysconfig.get_path('purelib')}\n{_HIDE_KERNELS}\n"
    with lock(FOLDER / f"{version}.lock"):
        if not stamp.exists() or stamp.read_text() != shared_paths:
            venv.create(environment, clear=True, symlinks=True)
            [its_packages] = environment.glob("lib/python*/site-packages")
            (its_packages / "shared.pth").write_text(shared_paths)
            _install(python, f"transformers=={version}")
            stamp.write_text(shared_paths)
    return python


@contextmanager
def launcher_with_transformers(version: str) -> Iterator[str]:
    """Give a launcher whose workers have this release, and start warm if our own do."""
    python = str(python_with_transformers(version))
    if not Path(os.environ.get(warm.VARIABLE, "0")).is_socket():
        yield shlex.quote(python)
        return
    with warm.server_for(python) as address:
        yield shlex.join(["env", f"{warm.VARIABLE}={address}", python])


def _install(python: Path, requirement: str) -> None:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [python, "-m", "pip", "install", "--quiet", "--no-compile", requirement]
    pip = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert pip.returncode == 0, pip.stdout[-2000:] + pip.stderr[-4000:]
