"""A model that is loaded once and runs in any dtype, in whatever memory there is.

Its weights stay as they are stored: on a GPU while there is room, and else on the host or on disk.
Each layer is brought over and converted as it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any

import psutil
import torch

from ..transformers import anatomy

# Of a GPU's memory, what is left for activations, KV caches and the running layer.
_RESERVE, _LEAST_RESERVE = 0.35, 3 << 30
_PIECE = 1 << 26


@dataclass
class _Slot:
    """`owners` are the modules and names that share it. In `wide` dtypes it stays float32."""

    owners: list[tuple[Any, str]]
    stored: Any
    wide: Sequence[Any]

    def put(self, tensor: Any) -> None:
        for module, name in self.owners:
            is_buffer = name in module._buffers
            setattr(module, name, tensor if is_buffer else torch.nn.Parameter(tensor, False))


def _slots(model: Any, constants: Mapping[str, Any]) -> Iterable[_Slot]:
    kept = {
        torch.float16: [*(getattr(model, "_keep_in_fp32_modules", None) or ())],
        torch.bfloat16: [],
    }
    strict = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    found: dict[Any, _Slot] = {}
    for path, module in model.named_modules():
        # A float32 buffer, such as RoPE's frequencies, is one in every dtype.
        buffers = [(n, b) for n, b in module.named_buffers(recurse=False) if b.element_size() == 2]
        for name, tensor in (*module.named_parameters(recurse=False), *buffers):
            if tensor.is_floating_point():
                whole = f"{path}.{name}"
                wide = [
                    d for d, names in kept.items() if any(n in whole for n in (*names, *strict))
                ]
                found.setdefault(
                    tensor, _Slot([], constants.get(whole, tensor.data), wide)
                ).owners.append((module, name))
    return found.values()


def host_memory(device: str, limit: float | None) -> float:
    """In bytes. The `limit` is the device's, in GiB."""
    free = psutil.virtual_memory().available
    return min(free, limit * 2**30) if limit and device == "cpu" else free


def _capped(gpu: int, limit: float | None) -> float:
    free, total = torch.cuda.mem_get_info(gpu)
    if limit and limit * 2**30 < free:
        free = limit * 2**30
        torch.cuda.set_per_process_memory_fraction(free / total, gpu)
    return free


def _converted(stored: Any, device: str, dtype: Any) -> Any:
    """From the host a large one comes in pieces, so that the device never holds it twice."""
    if stored.device.type == device or stored.numel() <= _PIECE:
        return stored.to(device, non_blocking=True).to(dtype)
    found = torch.empty(stored.shape, dtype=dtype, device=device)
    for piece, given in zip(
        *(one.view(-1).split(_PIECE) for one in (found, stored.contiguous())), strict=True
    ):
        piece.copy_(given.to(device, non_blocking=True))
    return found


class Residence:
    """`before_streamed` is called ahead of each layer that must come from outside the GPUs.

    The head counts as a layer. `reserve` is the bytes for activations.
    `constants` take the place of buffers.
    """

    def __init__(
        self, model: Any, device: str, limit: float | None, constants: Mapping[str, Any]
    ) -> None:
        self.model, self.device, self.dtype = model, device, torch.float32
        self.before_streamed: Callable[[], None] = lambda: None
        self._running: Any = None
        self._head = model.get_output_embeddings()
        layers = *anatomy.layers(model), self._head
        layer_of = {part: layer for layer in layers for part in layer.modules()}
        # Those outside the layers, and vectors, are always in place.
        self._groups: dict[Any, list[_Slot]] = {None: []}
        for slot in _slots(model, constants):
            users = {layer_of.get(module) for module, _ in slot.owners}
            layer = users.pop() if len(users) == 1 and slot.stored.ndim > 1 else None
            self._groups.setdefault(layer, []).append(slot)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self.streamed, self.reserve, spare = self._house(limit)
        # Where there is room the layers stay converted, as that can take longer than a step.
        size = sum(slot.stored.numel() for key in [*self._groups][1:] for slot in self._groups[key])
        self._roomy = not self.streamed and 4 * size < spare
        for layer in self._groups.keys() - {None}:
            layer.forward = partial(self._run, layer, layer.forward)

    def _house(self, limit: float | None) -> tuple[set[Any], float, float]:
        """Moves what fits onto the GPUs. Gives the layers left, the reserve and the bytes spare."""
        sizes = {key: sum(s.stored.nbytes for s in slots) for key, slots in self._groups.items()}
        host, layers = host_memory(self.device, limit), [*sizes][1:]
        if self.device == "cpu":
            fits = sum(sizes.values()) < (1 - _RESERVE) * host
            return set() if fits else set(layers), _RESERVE * host, host / 8
        first, *others = (_capped(gpu, limit) for gpu in range(torch.cuda.device_count()))
        reserve = max(_RESERVE * first, _LEAST_RESERVE)
        widest = *self._groups[None], *self._groups.get(self._head, ())
        in_place = sum(4 * slot.stored.numel() for slot in widest)
        rooms, left = [first - reserve - in_place, *(0.9 * free for free in others)], list[Any]()
        for key in (*layers, None):
            if gpus := [gpu for gpu, room in enumerate(rooms) if sizes[key] <= room]:
                rooms[gpus[0]] -= sizes[key]
                self._move(self._groups[key], methodcaller("cuda", gpus[0]))
            else:
                left.append(key)
        # Pinned memory is copied several times faster, but cannot be paged out.
        for key in left if 3 * sum(map(sizes.__getitem__, left)) < host else ():
            self._move(self._groups[key], torch.Tensor.pin_memory)
        return set(left) - {None}, reserve, rooms[0]

    def _move(self, slots: Iterable[_Slot], moved: Any) -> None:
        for slot in slots:
            slot.stored = moved(slot.stored)
            slot.put(slot.stored)

    @property
    def is_half(self) -> bool:
        return all(slot.stored.element_size() == 2 for slot in [*self._groups.values()][-1])

    def use(self, dtype: str) -> None:
        self.dtype, self._running = getattr(torch, dtype), None
        for config in anatomy.configs(self.model):
            vars(config)["dtype" if "dtype" in vars(config) else "torch_dtype"] = self.dtype
        for slots in self._groups.values():
            self._move(slots, lambda stored: stored)
        if self.streamed:
            torch.cuda.empty_cache()
        for key in self._groups if self._roomy else [None]:
            self._bring(key)

    def _bring(self, key: Any) -> None:
        for slot in self._groups[key]:
            dtype = torch.float32 if self.dtype in slot.wide else self.dtype
            slot.put(_converted(slot.stored, self.device, dtype))

    def _run(self, layer: Any, forward: Any, *args: Any, **named: Any) -> Any:
        if layer in self.streamed:
            self.before_streamed()
        if not self._roomy and layer is not self._running:
            if self._running is not None:
                self._move(self._groups[self._running], lambda stored: stored)
            self._running = layer
            self._bring(layer)
        return forward(*args, **named)
