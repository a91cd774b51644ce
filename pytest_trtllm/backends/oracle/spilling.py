"""Moving weights to disk that were made while loading, and so are in no file of the checkpoint.

Those are stacked experts and dequantised exports. Once they fill their share of the host's memory,
the rest go to temporary files, which are memory-mapped as a checkpoint's are.
"""

from __future__ import annotations

import tempfile
from typing import Any

import torch

from ...core.errors import Unavailable


class Spill:
    """A function that returns each weight as it is, until they total more than `budget` bytes.

    After that it returns each matrix as a mapping of a temporary file in `folder`.
    """

    def __init__(self, budget: float, folder: str | None) -> None:
        self.budget = budget
        self.folder = folder

    def __call__(self, weight: Any) -> Any:
        self.budget -= weight.nbytes
        if self.budget >= 0 or weight.ndim < 2:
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

    def hook_stacked_experts(self) -> Any:
        """Return a context within which stacked experts go to disk as they load, if over budget."""

        def on_registration(_: Any, __: str, weight: Any) -> None:
            """Count a new 3-D parameter on the CPU, and move it to disk if it is over budget."""
            if weight is not None and weight.ndim == 3 and weight.is_cpu:
                weight.data = self(weight.data)

        return torch.nn.modules.module.register_module_parameter_registration_hook(on_registration)
