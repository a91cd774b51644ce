"""Environments with an earlier release of transformers, for tests of that release's real bugs."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .. import warm
from . import environments, models

FOLDER = models.ROOT / ".tox" / "transformers"


def python_with_transformers(version: str) -> Path:
    """Return a Python that has this release of transformers, installing it on first use."""
    return environments.python_with(FOLDER / version, f"transformers=={version}")


@contextmanager
def launcher_with_transformers(version: str) -> Iterator[str]:
    """Give a launcher whose workers have this release, and start warm if our own do."""
    python = str(python_with_transformers(version))
    if not Path(os.environ.get(warm.VARIABLE, "0")).is_socket():
        yield shlex.quote(python)
        return
    with warm.server_for(python) as address:
        yield shlex.join(["env", f"{warm.VARIABLE}={address}", python])
