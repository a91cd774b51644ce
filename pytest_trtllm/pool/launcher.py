"""The command and environment that start a worker. A launcher is the user's prefix to it."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from ..core.deployment import Gpu
from ..core.settings import Settings
from ..store.bundled import PACKAGE

BOOT = str(PACKAGE / "worker" / "boot.py")
# These make MPI take a worker, or the server that it starts, for a rank of pytest's own job.
# Slurm's other variables stay: an srun finds its allocation by them.
_INHERITED_RANK = ("OMPI_COMM_", "OMPI_UNIVERSE", "PMIX_", "PMI_", "SLURM_PROCID", "SLURM_STEP_ID")
# Programs that only change how a command runs on this host.
_LOCAL_PROGRAMS = {
    "chrt", "env", "ionice", "nice", "nohup", "numactl", "prlimit", "setsid", "stdbuf", "taskset",
    "time", "timeout",
}  # fmt: skip
# What those take besides a command: options, assignments, variables' names, numbers and CPU lists.
_ARGUMENT = re.compile(r"-.*|\w+=.*|[A-Z_][A-Z_\d]*|\d.*", re.DOTALL)
_SETS_PYTHON_PACKAGES = re.compile(r"\bPYTHON(PATH|HOME|USERBASE)=")


def names_interpreter(launcher: Sequence[str]) -> bool:
    """Return whether the launcher's last word is a Python interpreter."""
    return bool(launcher and re.fullmatch(r"python[\d.]*", Path(launcher[-1]).name))


def may_leave_host(launcher: Sequence[str]) -> bool:
    """Return whether the launcher may run the worker on another host, or in a container."""
    words = launcher[:-1] if names_interpreter(launcher) else launcher
    return not all(
        Path(word).name in _LOCAL_PROGRAMS or _ARGUMENT.fullmatch(word) for word in words
    )


def changes_python(launcher: Sequence[str]) -> bool:
    """Return whether the launcher gives the worker another Python, or other packages."""
    return names_interpreter(launcher) or any(map(_SETS_PYTHON_PACKAGES.search, launcher))


def oracle_launcher(settings: Settings) -> Sequence[str]:
    """Return the launcher of the oracle, and of every other worker that is not the engine.

    The build under test must not supply its own ground truth. So the engine's launcher serves the
    oracle only if it merely places the process, as `srun` does.
    """
    if settings.oracle_launcher:
        return settings.oracle_launcher
    return () if changes_python(settings.launcher) else settings.launcher


def command(launcher: Sequence[str], ranks: int, ticket: Path) -> list[str]:
    """Return the command that starts a worker of `ranks` ranks through the launcher.

    `ticket` is the file from which the worker learns how to connect to its parent.
    """
    words = [word.replace("{ranks}", str(ranks)) for word in launcher]
    interpreter = [] if names_interpreter(launcher) else [sys.executable]
    return [*words, *interpreter, BOOT, "serve", str(ticket)]


def environment(gpus: Sequence[Gpu], leased: bool) -> dict[str, str]:
    """Return a worker's environment variables: ours, without those of an enclosing MPI rank.

    If its GPUs are `leased` by us, the worker sees only `gpus`, which may be none. Under xdist it
    gets only its share of the CPU threads.
    """
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(_INHERITED_RANK)
    }
    variables["PYTHONUNBUFFERED"] = "1"
    if leased:
        if "CUDA_VISIBLE_DEVICES" not in variables:
            variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # the order of nvidia-smi's indices
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.id for gpu in gpus)
    xdist_workers = int(variables.get("PYTEST_XDIST_WORKER_COUNT", 1))
    if xdist_workers > 1:
        variables.setdefault(
            "OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // xdist_workers))
        )
    return variables
