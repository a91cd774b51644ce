"""A model that is loaded once and runs in any dtype, in whatever memory there is.

Its weights stay in the dtype that they are stored in: on a GPU while there is room, and else
offloaded to the host or to disk. Each layer is copied to the device and converted as it runs. A
layer is *streamed* if it must come from the host to a GPU, or from disk to a CPU.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import psutil
import torch

from ..transformers import anatomy

# The share of a device's memory that is left for activations, KV caches and the running layer.
_RESERVE_SHARE = 0.35
_MIN_GPU_RESERVE_BYTES = 3 << 30
# The share of each further GPU's free memory that may store weights.
_STORAGE_SHARE = 0.9
# A larger tensor is transferred in pieces of this many values.
_TRANSFER_VALUES = 1 << 26
_FLOAT32_BYTES = 4


@dataclass
class _Weight:
    """A parameter or buffer. `stored` is its lasting copy, from which it is converted to run.

    `owners` are the modules that share it, each with its attribute's name. While the model runs in
    one of the dtypes of `float32_in`, this weight runs in float32.
    """

    owners: list[tuple[Any, str]]
    stored: Any
    float32_in: Sequence[Any]

    def assign(self, tensor: Any) -> None:
        """Make `tensor` the value of this weight in every module that has it."""
        for module, name in self.owners:
            is_buffer = name in module._buffers
            setattr(module, name, tensor if is_buffer else torch.nn.Parameter(tensor, False))


class _Placement(NamedTuple):
    """The layers that must be streamed, the bytes reserved for activations, and the bytes spare."""

    streamed: set[Any]
    reserve: float
    spare: float


def _weights(model: Any, float32_buffers: Mapping[str, Any]) -> Iterable[_Weight]:
    """Return the model's float parameters and half-precision buffers, with tied ones listed once.

    A tensor in `float32_buffers` is stored in place of the model's buffer of the same name.
    """
    always_float32 = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    float32_modules = {
        torch.float16: [*(getattr(model, "_keep_in_fp32_modules", None) or ()), *always_float32],
        torch.bfloat16: always_float32,
    }
    weights: dict[Any, _Weight] = {}
    for path, module in model.named_modules():
        # A float32 buffer, such as RoPE's frequencies, stays float32 in every dtype.
        half_buffers = [
            (name, buffer)
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.element_size() == 2
        ]
        for name, tensor in (*module.named_parameters(recurse=False), *half_buffers):
            if not tensor.is_floating_point():
                continue
            if tensor not in weights:
                full_name = f"{path}.{name}"
                float32_in = [
                    dtype
                    for dtype, fragments in float32_modules.items()
                    if any(fragment in full_name for fragment in fragments)
                ]
                stored = float32_buffers.get(full_name, tensor.data)
                weights[tensor] = _Weight([], stored, float32_in)
            weights[tensor].owners.append((module, name))
    return weights.values()


def host_memory(device: str, limit: float | None) -> float:
    """Return the bytes of host memory that the oracle may use.

    That is all that is available. `limit` is the device's, in GiB, so it counts only on a CPU.
    """
    available = psutil.virtual_memory().available
    return min(available, limit * 2**30) if limit and device == "cpu" else available


def _cap_gpu_memory(gpu: int, limit: float | None) -> float:
    """Restrict this process to any `limit`, in GiB, on the GPU, and return the bytes it may use."""
    free, total = torch.cuda.mem_get_info(gpu)
    if limit and limit * 2**30 < free:
        free = limit * 2**30
        torch.cuda.set_per_process_memory_fraction(free / total, gpu)
    return free


def _uploaded(stored: Any, gpu: int) -> Any:
    """Return a copy on the GPU of a tensor in the host's memory.

    Each piece goes through pinned memory, which all of torch's threads fill. The driver's own copy
    from a mapped file would use one.
    """
    if not (stored.is_cpu and stored.is_contiguous()):
        return stored.cuda(gpu)
    uploaded = torch.empty_like(stored, device=torch.device("cuda", gpu))
    sources = stored.view(-1).split(_TRANSFER_VALUES)
    for target, source in zip(uploaded.view(-1).split(_TRANSFER_VALUES), sources, strict=True):
        target.copy_(source.pin_memory())
    return uploaded


def _converted(stored: Any, device: str, dtype: Any) -> Any:
    """Return the tensor on `device` and in `dtype`.

    A large one comes from the host in pieces, so that the device never has it in both dtypes.
    """
    if stored.device.type == device or stored.numel() <= _TRANSFER_VALUES:
        return stored.to(device, non_blocking=True).to(dtype)
    converted = torch.empty(stored.shape, dtype=dtype, device=device)
    targets = converted.view(-1).split(_TRANSFER_VALUES)
    sources = stored.contiguous().view(-1).split(_TRANSFER_VALUES)
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source.to(device, non_blocking=True))
    return converted


class OffloadedModel:
    """Places a model's weights, and converts each layer to the current dtype as it runs.

    The output head counts as a layer. `streamed` has the layers that do not fit on the device, and
    `before_streamed` is called before each of them runs. `reserve` is the bytes that are left for
    activations, and `stays_converted` says that all layers are kept in the current dtype. `limit`
    is the most GiB to take of each device, and `float32_buffers` replace the model's buffers of the
    same names.
    """

    def __init__(
        self, model: Any, device: str, limit: float | None, float32_buffers: Mapping[str, Any]
    ) -> None:
        self.model = model
        self.device = device
        self.dtype = torch.float32
        self.before_streamed: Callable[[], None] = lambda: None
        self._current_layer: Any = None
        self._head = model.get_output_embeddings()
        layers = *anatomy.layers(model), self._head
        layer_of = {module: layer for layer in layers for module in layer.modules()}
        # Under None are the weights that always stay converted: vectors, and those of no one layer.
        self._weights: dict[Any, list[_Weight]] = {None: []}
        for weight in _weights(model, float32_buffers):
            users = {layer_of.get(module) for module, _ in weight.owners}
            layer = users.pop() if len(users) == 1 and weight.stored.ndim > 1 else None
            self._weights.setdefault(layer, []).append(weight)
        self._layers = [layer for layer in self._weights if layer is not None]
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self.streamed, self.reserve, spare = self._place(limit)
        # Where there is room the layers stay converted, as converting can take longer than a step.
        values = sum(w.stored.numel() for layer in self._layers for w in self._weights[layer])
        self.stays_converted = not self.streamed and _FLOAT32_BYTES * values < spare
        for layer in self._layers:
            layer.forward = partial(self._run_layer, layer, layer.forward)

    def _place(self, limit: float | None) -> _Placement:
        """Move as many stored weights as fit onto the GPUs, and return what is left to stream.

        On a CPU nothing moves, and every layer counts as streamed unless the whole model fits.
        """
        sizes = {
            layer: sum(weight.stored.nbytes for weight in weights)
            for layer, weights in self._weights.items()
        }
        host = host_memory(self.device, limit)
        if self.device == "cpu":
            fits = sum(sizes.values()) < (1 - _RESERVE_SHARE) * host
            return _Placement(set() if fits else set(self._layers), _RESERVE_SHARE * host, host / 8)
        first_gpu, *other_gpus = (
            _cap_gpu_memory(gpu, limit) for gpu in range(torch.cuda.device_count())
        )
        reserve = max(_RESERVE_SHARE * first_gpu, _MIN_GPU_RESERVE_BYTES)
        # The first GPU also needs room for the float32 copies of these.
        largest = *self._weights[None], *self._weights.get(self._head, ())
        converted_bytes = sum(_FLOAT32_BYTES * weight.stored.numel() for weight in largest)
        room = [first_gpu - reserve - converted_bytes]
        room += [_STORAGE_SHARE * free for free in other_gpus]
        on_host = []
        for layer in (*self._layers, None):
            gpu = next((gpu for gpu, free in enumerate(room) if sizes[layer] <= free), None)
            if gpu is None:
                on_host.append(layer)
            else:
                room[gpu] -= sizes[layer]
                self._move_stored(layer, partial(_uploaded, gpu=gpu))
        # Pinned memory is copied several times faster, but cannot be paged out.
        if 3 * sum(sizes[layer] for layer in on_host) < host:
            for layer in on_host:
                self._move_stored(layer, torch.Tensor.pin_memory)
        return _Placement(set(on_host) - {None}, reserve, room[0])

    def _move_stored(self, layer: Any, move: Callable[[Any], Any]) -> None:
        """Replace each stored weight of the layer by `move(weight)`, which frees the old copy."""
        for weight in self._weights[layer]:
            weight.stored = move(weight.stored)
            weight.assign(weight.stored)

    @property
    def is_stored_in_half(self) -> bool:
        """Return whether the model's matrices are stored in half precision, by its last layer's."""
        last_weights = list(self._weights.values())[-1]
        return all(weight.stored.element_size() == 2 for weight in last_weights)

    def set_dtype(self, dtype: str) -> None:
        """Make the model run in `dtype` from now on, always converting from the stored weights."""
        self.dtype = getattr(torch, dtype)
        self._current_layer = None
        for config in anatomy.configs(self.model):
            vars(config)["dtype" if "dtype" in vars(config) else "torch_dtype"] = self.dtype
        for layer in self._weights:
            self._drop_converted(layer)
        if self.streamed:
            torch.cuda.empty_cache()
        self._convert(None)
        if self.stays_converted:
            for layer in self._layers:
                self._convert(layer)

    def _convert(self, layer: Any) -> None:
        """Give the layer copies of its weights on the device and in the current dtype.

        None stands for the vectors and the weights outside the layers.
        """
        for weight in self._weights[layer]:
            dtype = torch.float32 if self.dtype in weight.float32_in else self.dtype
            weight.assign(_converted(weight.stored, self.device, dtype))

    def _drop_converted(self, layer: Any) -> None:
        """Free the layer's converted weights, by giving it the stored ones again."""
        for weight in self._weights[layer]:
            weight.assign(weight.stored)

    def _run_layer(self, layer: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
        """Call the layer's `forward`, after converting its weights in place of the last layer's."""
        if layer in self.streamed:
            self.before_streamed()
        if not self.stays_converted and layer is not self._current_layer:
            if self._current_layer is not None:
                self._drop_converted(self._current_layer)
            self._current_layer = layer
            self._convert(layer)
        return forward(*args, **kwargs)
