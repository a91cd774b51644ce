"""The oracle's adapters: the definition of LoRA in a few lines, with no PEFT and no slots.

Hooks hold the matrices outside the model, so upcasting a layer neither rounds nor misses them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...core.deployment import ModelShape
from ...core.generation import Adapter
from ..transformers.lora.changes import Change, Fitter
from ..transformers.lora.experts import MergedAdapters
from ..transformers.products import product


class PlainAdapters:
    gpu = math.inf

    def __init__(self, model: Any, shape: ModelShape) -> None:
        self._model = model
        fitter = functools.cache(lambda: Fitter(model, shape))
        self._read = functools.cache(lambda adapter: fitter().read(adapter))
        self._hooks: list[Any] = []
        self._merged = MergedAdapters(model)
        self.gain = 1.0

    @property
    def in_use(self) -> bool:
        return bool(self._hooks) or self._merged.in_use

    def use(self, adapters: Sequence[Adapter | None]) -> None:
        # Hooked anew each time, to come after any variant's hook that replaces the output.
        while self._hooks:
            self._hooks.pop().remove()
        needed = dict.fromkeys(filter(None, adapters))
        changes = {adapter: self._scaled(adapter) for adapter in needed}
        self._merged.use(adapters, changes)
        for adapter, by_module in changes.items():
            rows = [index for index, own in enumerate(adapters) if own == adapter]
            for name, change in by_module.items():
                if not change.matrix:
                    hook = functools.partial(_add, change, rows, len(adapters))
                    self._hooks.append(self._model.get_submodule(name).register_forward_hook(hook))

    def _scaled(self, adapter: Adapter) -> dict[str, Change]:
        changes = self._read(adapter)
        return {name: replace(c, alpha=c.alpha * self.gain) for name, c in changes.items()}


def _add(change: Change, rows: list[int], count: int, _: Any, args: Any, output: Any) -> Any:
    # Some layers fold the rows and positions into one axis.
    inputs = args[0].reshape(count, -1, args[0].shape[-1])[rows].to(output)
    summed = output.reshape(count, -1, output.shape[-1])
    update = product(product(inputs, change.down.to(output)), change.up.to(output))
    summed[rows] += update * change.scale
    return summed.reshape(output.shape)
