"""The oracle's adapters: the definition of LoRA in a few lines, with no PEFT and no slots.

Hooks keep the matrices outside the model, so converting a layer neither rounds nor misses them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...core.deployment import ModelShape
from ...core.generation import Adapter
from ..transformers.lora.changes import Fitter, LoraUpdate
from ..transformers.lora.experts import MergedAdapters
from ..transformers.products import product


class PlainAdapters:
    """Applies a LoRA adapter to each row of a batch, with forward hooks.

    A batch may have any number of adapters. `gain` multiplies every adapter's scale, for a probe.
    """

    gpu_slots = math.inf

    def __init__(self, model: Any, shape: ModelShape) -> None:
        self._model = model
        self._device = model.device
        fitter = functools.cache(lambda: Fitter(model, shape))
        self._read = functools.cache(lambda adapter: self._on_device(fitter().read(adapter)))
        self._hooks: list[Any] = []
        self._merged = MergedAdapters(model)
        self.gain = 1.0

    @property
    def in_use(self) -> bool:
        """Return whether any row of the current batch has an adapter."""
        return bool(self._hooks) or self._merged.in_use

    def use(self, adapters: Sequence[Adapter | None]) -> None:
        """Set the adapter of each row for the next forward passes. None is the base model."""
        # The hooks are made anew each time, to come after any other that replaces the output.
        while self._hooks:
            self._hooks.pop().remove()
        distinct = dict.fromkeys(filter(None, adapters))
        changes = {adapter: self._scaled_changes(adapter) for adapter in distinct}
        self._merged.use(adapters, changes)
        for adapter, by_module in changes.items():
            indices = [row for row, row_adapter in enumerate(adapters) if row_adapter == adapter]
            rows = torch.tensor(indices, device=self._device)
            for name, change in by_module.items():
                if not change.matrix:
                    hook = functools.partial(_add_update, change, rows, len(adapters))
                    self._hooks.append(self._model.get_submodule(name).register_forward_hook(hook))

    def _on_device(self, changes: Mapping[str, LoraUpdate]) -> dict[str, LoraUpdate]:
        """Return the updates with their matrices on the model's device.

        Copying them there for each pass would make it wait for the GPU at every linear layer.
        """
        return {
            name: replace(change, down=change.down.to(self._device), up=change.up.to(self._device))
            for name, change in changes.items()
        }

    def _scaled_changes(self, adapter: Adapter) -> dict[str, LoraUpdate]:
        """Return the adapter's low-rank updates by module name, each with alpha times `gain`."""
        return {
            name: replace(change, alpha=change.alpha * self.gain)
            for name, change in self._read(adapter).items()
        }


def _add_update(
    change: LoraUpdate, rows: Any, batch_size: int, _: Any, args: Any, output: Any
) -> Any:
    """Return a linear layer's output with a LoRA update added to `rows`, as its forward hook."""
    # Some layers fold the rows and positions into one axis.
    inputs = args[0].reshape(batch_size, -1, args[0].shape[-1]).index_select(0, rows).to(output)
    summed = output.reshape(batch_size, -1, output.shape[-1])
    update = product(product(inputs, change.down.to(output)), change.up.to(output))
    summed.index_add_(0, rows, update * change.scale)
    return summed.reshape(output.shape)
