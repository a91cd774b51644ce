"""The oracle's adapters: the definition of LoRA in a few lines, with no PEFT and no slots.

Hooks hold the matrices outside the model, so upcasting a layer neither rounds nor misses them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ....core.deployment import ModelShape
from ....core.generation import Adapter
from ..products import product
from .changes import Change, Fitter


class PlainAdapters:
    gpu = math.inf

    def __init__(self, model: Any, shape: ModelShape) -> None:
        self._model = model
        fitter = functools.cache(lambda: Fitter(model, shape))
        self._read = functools.cache(lambda adapter: fitter().read(adapter))
        self._hooks: list[Any] = []
        self.gain = 1.0

    @property
    def in_use(self) -> bool:
        return bool(self._hooks)

    def use(self, adapters: Sequence[Adapter | None]) -> None:
        # Hooked anew each time, to come after any variant's hook that replaces the output.
        while self._hooks:
            self._hooks.pop().remove()
        for adapter in dict.fromkeys(filter(None, adapters)):
            rows = [index for index, own in enumerate(adapters) if own == adapter]
            for name, change in self._read(adapter).items():
                hook = functools.partial(
                    _add, replace(change, alpha=change.alpha * self.gain), rows, len(adapters)
                )
                self._hooks.append(self._model.get_submodule(name).register_forward_hook(hook))


def _add(change: Change, rows: list[int], count: int, _: Any, args: Any, output: Any) -> Any:
    # Some layers fold the rows and positions into one axis.
    inputs = args[0].reshape(count, -1, args[0].shape[-1])[rows].to(output)
    summed = output.reshape(count, -1, output.shape[-1])
    scale = change.alpha / (change.rank**0.5 if change.rslora else change.rank)
    summed[rows] += product(product(inputs, change.down.to(output)), change.up.to(output)) * scale
    return summed.reshape(output.shape)
