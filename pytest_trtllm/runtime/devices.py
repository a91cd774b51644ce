"""The GPUs that this run may use. Asking creates no CUDA context."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

from ..core.deployment import Gpu
from ..core.errors import ConfigError, EngineError

_QUERY = "--query-gpu=index,uuid,name,memory.total,compute_cap,driver_version"
_NO_GPU = re.compile(r"|-\d+|NoDevFiles|none|void")
# Warnings are printed among the rows.
_ROW = re.compile(r"\d+, GPU-")
# The exit status for a damaged record of the board's history, with which a GPU still works.
_CORRUPT_INFOROM = 14
_MIG = re.compile(r"MIG (\S*?(\d+)gb\S*)\s+Device\s+\d+: \(UUID: (MIG-[^)]+)\)")


def visible_gpus() -> list[Gpu]:
    """The node's GPUs, or those in CUDA_VISIBLE_DEVICES under the caller's own names for them."""
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in (allowed or "").split(",")]
    # To CUDA, an empty or negative entry ends the list.
    ends = [at for at, name in enumerate(names) if _NO_GPU.fullmatch(name)]
    names = names[: min(ends, default=None)]
    if (allowed is not None and not names) or not shutil.which("nvidia-smi"):
        return []
    rows = _nvidia_smi(_QUERY, "--format=csv,noheader,nounits")
    whole = [_gpu(row) for row in rows if _ROW.match(row)]
    slices = _mig_slices(whole) if whole else {}
    if allowed is None:
        return [part for gpu in whole for part in slices.get(gpu.uuid, [gpu])]
    known = [*whole, *(part for parts in slices.values() for part in parts)]
    named = [_named(name, known) for name in names]
    # Given a GPU that is sliced, CUDA uses its first slice.
    used = [slices.get(gpu.uuid, [gpu])[0] for gpu in named]
    return list({gpu.uuid: gpu for gpu in used}.values())


def is_slice(gpu: Gpu) -> bool:
    return gpu.uuid.startswith("MIG-")


def _nvidia_smi(*arguments: str) -> list[str]:
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60
        )
    except subprocess.TimeoutExpired:
        raise EngineError("nvidia-smi hangs; check this node's driver") from None
    failed = done.returncode not in (0, _CORRUPT_INFOROM)
    # A broken driver must not look like a CPU machine, where the run could pass without a GPU.
    if failed and Path("/dev/nvidiactl").exists():
        raise EngineError(
            f"nvidia-smi failed: {(done.stdout + done.stderr).strip():.300}\n"
            "Check this node's driver, or set CUDA_VISIBLE_DEVICES= to run on the CPU"
        )
    return [] if failed else done.stdout.splitlines()


def _gpu(line: str) -> Gpu:
    index, uuid, *name, memory, capability, driver = (part.strip() for part in line.split(","))
    return Gpu(
        id=index,
        uuid=uuid,
        name=", ".join(name),
        # GPUs that share the host's memory report none of their own.
        memory=(int(memory) * 2**20 if memory.isdigit() else _host_memory()) / 2**30,
        sm=int(re.sub(r"\D", "", capability) or 0),
        driver=driver,
    )


def _host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _mig_slices(whole: list[Gpu]) -> dict[str, list[Gpu]]:
    slices: dict[str, list[Gpu]] = {}
    parent = whole[0]
    for line in _nvidia_smi("-L"):
        if found := _MIG.search(line):
            profile, gigabytes, uuid = found.groups()
            name = f"{parent.name} MIG {profile}"
            part = replace(
                parent, id=uuid, uuid=uuid, name=name, memory=int(gigabytes) / 1.073741824
            )
            slices.setdefault(parent.uuid, []).append(part)
        else:
            parent = next((gpu for gpu in whole if gpu.uuid in line), parent)
    return slices


def _named(name: str, known: list[Gpu]) -> Gpu:
    found = [gpu for gpu in known if gpu.id == name or gpu.uuid.startswith(name)]
    if len(found) != 1:
        raise ConfigError(
            f"CUDA_VISIBLE_DEVICES has {name!r}, which names {len(found)} of this node's GPUs; "
            "see `nvidia-smi -L` for their indices and UUIDs"
        )
    return replace(found[0], id=name)
