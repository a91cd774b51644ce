"""The GPUs that this run may use, as NVML tells them. Asking creates no CUDA context."""

from __future__ import annotations

import itertools
import multiprocessing.pool
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.deployment import Gpu
from ..core.errors import ConfigError, EngineError

# To CUDA, an empty or negative entry ends the list.
_A_GPU = re.compile(r"(?!(-\d+|NoDevFiles|none|void)?$)")
_SECONDS = 60


def visible_gpus() -> list[Gpu]:
    """The node's GPUs, or those in CUDA_VISIBLE_DEVICES under the caller's own names for them."""
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is None:
        return [part for gpu, slices in _boards().items() for part in slices or [gpu]]
    names = list(itertools.takewhile(_A_GPU.match, map(str.strip, allowed.split(","))))
    boards = _boards() if names else {}
    used = [_named(name, boards) for name in names] if boards else []
    return list({gpu.uuid: gpu for gpu in used}.values())


def _boards() -> dict[Gpu, list[Gpu]]:
    """Each with its MIG slices."""
    import pynvml as nvml

    try:
        with multiprocessing.pool.ThreadPool(1) as thread:
            return thread.apply_async(dict, [_asked(nvml)]).get(_SECONDS)
    except nvml.NVMLError_LibraryNotFound:
        return {}
    except (nvml.NVMLError, multiprocessing.TimeoutError) as error:
        # A broken driver must not look like a CPU machine, where the run could pass without a GPU.
        unloaded = isinstance(error, nvml.NVMLError_DriverNotLoaded)
        if unloaded and not Path("/dev/nvidiactl").exists():
            return {}
        raise EngineError(
            f"NVIDIA's driver failed: {str(error) or 'it hangs'}. Check it with nvidia-smi, or set "
            "CUDA_VISIBLE_DEVICES= to run on the CPU"
        ) from None


def _asked(nvml: Any) -> Iterator[tuple[Gpu, list[Gpu]]]:
    absent = (nvml.NVMLError_NotFound, nvml.NVMLError_NotSupported, nvml.NVMLError_NoPermission)

    def handles(count: Callable[..., int], handle: Callable[..., Any], *of: Any) -> Iterator[Any]:
        with suppress(*absent):
            for index in range(count(*of)):
                with suppress(*absent):
                    yield handle(*of, index)

    def described(device: Any, board: Any, index: int | None = None) -> Gpu:
        # GPUs that share the host's memory report none of their own.
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        with suppress(*absent):
            memory = nvml.nvmlDeviceGetMemoryInfo(device).total
        major, minor = nvml.nvmlDeviceGetCudaComputeCapability(board)
        uuid = nvml.nvmlDeviceGetUUID(device)
        return Gpu(
            id=uuid if index is None else str(index),
            uuid=uuid,
            name=nvml.nvmlDeviceGetName(device),
            memory=memory / 2**30,
            sm=10 * major + minor,
            driver=nvml.nvmlSystemGetDriverVersion(),
        )

    nvml.nvmlInit()
    slicing = (nvml.nvmlDeviceGetMaxMigDeviceCount, nvml.nvmlDeviceGetMigDeviceHandleByIndex)
    for at, board in enumerate(handles(nvml.nvmlDeviceGetCount, nvml.nvmlDeviceGetHandleByIndex)):
        yield described(board, board, at), [described(s, board) for s in handles(*slicing, board)]
    nvml.nvmlShutdown()


def _named(name: str, boards: dict[Gpu, list[Gpu]]) -> Gpu:
    known = itertools.chain(boards, *boards.values())
    found = [gpu for gpu in known if gpu.id == name or gpu.uuid.startswith(name)]
    if len(found) != 1:
        raise ConfigError(
            f"CUDA_VISIBLE_DEVICES has {name!r}, which names {len(found)} of this node's GPUs; "
            "see `nvidia-smi -L` for their indices and UUIDs"
        )
    # Given a GPU that is sliced, CUDA uses its first slice.
    return next(iter(boards.get(found[0], ())), replace(found[0], id=name))
