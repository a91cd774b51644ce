"""Weights that are made while loading, and so are in no file that could be read again.

Those are stacked experts and dequantised exports. Once they fill their share of the host's memory,
the rest go to scratch files, which are mapped as a checkpoint's are.
"""

from __future__ import annotations

import tempfile
from typing import Any

import torch

from ...core.errors import Unavailable


class Spill:
    def __init__(self, room: float, folder: str | None) -> None:
        self.room, self.folder = room, folder

    def __call__(self, weight: Any) -> Any:
        self.room -= weight.nbytes
        if self.room >= 0 or weight.ndim < 2:
            return weight
        try:
            with tempfile.NamedTemporaryFile(dir=self.folder) as file:
                file.write(weight.contiguous().view(torch.uint8).numpy().data)
                file.flush()
                mapped = torch.from_file(file.name, False, weight.numel(), dtype=weight.dtype)
        except OSError as error:
            raise Unavailable(
                f"the model's weights do not fit in memory, nor in {self.folder} "
                f"({error.strerror}); give --trtllm-cache a folder on a larger disk"
            ) from error
        return mapped.view(weight.shape)

    def of_experts(self) -> Any:
        """Until the exit, as each is put into its module."""

        def placed(_: Any, __: str, weight: Any) -> None:
            if weight is not None and weight.ndim == 3 and weight.is_cpu:
                weight.data = self(weight.data)

        return torch.nn.modules.module.register_module_parameter_registration_hook(placed)
