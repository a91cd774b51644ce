"""Listing the GPUs that this run may use. It asks NVML, and so creates no CUDA context."""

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
# How long NVML may take to answer.
_SECONDS = 60


def visible_gpus() -> list[Gpu]:
    """Return the node's GPUs, or only those in CUDA_VISIBLE_DEVICES if that is set.

    A GPU that is divided by MIG is given as its slices. Ids stay as CUDA_VISIBLE_DEVICES has them.
    """
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is None:
        return [gpu for board, slices in _boards().items() for gpu in slices or [board]]
    names = list(itertools.takewhile(_A_GPU.match, map(str.strip, allowed.split(","))))
    boards = _boards() if names else {}
    used = [_named(name, boards) for name in names] if boards else []
    return list({gpu.uuid: gpu for gpu in used}.values())


def _boards() -> dict[Gpu, list[Gpu]]:
    """Return each of the node's physical GPUs with its MIG slices, or nothing without a driver.

    Raise EngineError if there is a driver and it fails or hangs.
    """
    import pynvml as nvml

    try:
        with multiprocessing.pool.ThreadPool(1) as thread:
            return thread.apply_async(dict, [_query_nvml(nvml)]).get(_SECONDS)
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


def _query_nvml(nvml: Any) -> Iterator[tuple[Gpu, list[Gpu]]]:
    """Yield each physical GPU that NVML reports, with the list of its MIG slices."""
    absence_errors = (
        nvml.NVMLError_NotFound,
        nvml.NVMLError_NotSupported,
        nvml.NVMLError_NoPermission,
    )

    def handles(
        count: Callable[..., int], handle: Callable[..., Any], *parent: Any
    ) -> Iterator[Any]:
        """Yield NVML's handle for each index below `count`, and skip those that are absent.

        `parent` is the GPU's own handle when its slices are listed.
        """
        with suppress(*absence_errors):
            for index in range(count(*parent)):
                with suppress(*absence_errors):
                    yield handle(*parent, index)

    def described(device: Any, board: Any, index: int | None = None) -> Gpu:
        """Return the record of a GPU or slice on `board`. Its id is `index`, or else its UUID."""
        # GPUs that share the host's memory report none of their own.
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        with suppress(*absence_errors):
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
    boards = handles(nvml.nvmlDeviceGetCount, nvml.nvmlDeviceGetHandleByIndex)
    for index, board in enumerate(boards):
        gpu = described(board, board, index)
        slices = handles(
            nvml.nvmlDeviceGetMaxMigDeviceCount, nvml.nvmlDeviceGetMigDeviceHandleByIndex, board
        )
        yield gpu, [described(mig_slice, board) for mig_slice in slices]
    nvml.nvmlShutdown()


def _named(name: str, boards: dict[Gpu, list[Gpu]]) -> Gpu:
    """Return the GPU that an entry of CUDA_VISIBLE_DEVICES names, by index or start of UUID."""
    known = itertools.chain(boards, *boards.values())
    matches = [gpu for gpu in known if gpu.id == name or gpu.uuid.startswith(name)]
    if len(matches) != 1:
        raise ConfigError(
            f"CUDA_VISIBLE_DEVICES has {name!r}, which names {len(matches)} of this node's GPUs; "
            "see `nvidia-smi -L` for their indices and UUIDs"
        )
    # Given a GPU that is sliced, CUDA uses its first slice.
    slices = boards.get(matches[0])
    return slices[0] if slices else replace(matches[0], id=name)
