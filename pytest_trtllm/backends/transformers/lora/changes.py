"""An adapter's tensors, fitted to the linear layers and experts of one model."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from ....core import input_limits
from ....core.deployment import ModelShape
from ....core.errors import ConfigError, Unsupported
from ....core.generation import Adapter
from ....core.lora import NEMO_MODULE, LoraSettings, is_stacked_experts, last_part
from ... import adapter_files
from .. import anatomy
from .experts import Matrix, Mixture

_KEYS = {
    "hf": re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:(A)|B)\.weight"),
    "nemo": re.compile(rf".*layers\.(\d+)\.{NEMO_MODULE}\.linear_(?:(in)|out)\.weight"),
}
# These keep each query group's Q, K and V together, where the others keep all of Q first.
_GROUPED = ("gpt_neox", "bloom", "falcon")
_ONE_EXPERT = re.compile(r".+\.experts\.(\d+)\.(\w+)")
# An adapter's matrices A and B.
_Pair = tuple[Any, Any]


@dataclass(frozen=True)
class Change:
    """Adds `up @ down` to a weight, times alpha over the rank or, with `rslora`, its root.

    The weight is a linear layer's, unless `matrix` places it among a mixture's experts or routers.
    """

    down: Any
    up: Any
    alpha: float
    rslora: bool
    matrix: Matrix | None = None

    @property
    def rank(self) -> int:
        return len(self.down)

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank**0.5 if self.rslora else self.rank)

    @property
    def size(self) -> tuple[int, int]:
        """Return the weight's outputs and inputs."""
        return len(self.up), self.down.shape[1]


class Fitter:
    """Make it before PEFT wraps any layer."""

    def __init__(self, model: Any, shape: ModelShape) -> None:
        self.shape = shape
        names = {module: name for name, module in model.named_modules()}
        self.sizes = {names[linear]: _size(linear) for linear in anatomy.linears(model)}
        self.mixture = Mixture(model)
        self.layers = [names[layer] for layer in anatomy.decoder_layers(model)]
        # The layers that other stages of a pipeline hold.
        self.elsewhere = tuple(
            f"{names[layer]}." for layer in anatomy.layers(model) if not anatomy.linears(layer)
        )

    def read(self, adapter: Adapter) -> dict[str, Change]:
        """Return the changes by the name of the linear layer, expert's projection or router."""
        settings, pairs = _pairs(adapter)
        changes: dict[str, Change] = {}
        for name, pair in pairs.items():
            if name.startswith(self.elsewhere):
                continue
            if is_stacked_experts(name):
                changes.update(self._stacked(adapter, settings, name, pair))
                continue
            change = _change(adapter, settings, name, pair)
            parts = self._qkv(adapter, int(name), change) if name.isdigit() else [(name, change)]
            changes.update(self._placed(adapter, *part) for part in parts)
        return changes

    def _placed(self, adapter: Adapter, name: str, change: Change) -> tuple[str, Change]:
        expert = _ONE_EXPERT.fullmatch(name)
        matrix = self.mixture.find(name, int(expert[1]) if expert else None, last_part(name))
        if matrix and matrix.size == change.size:
            return name, replace(change, matrix=matrix)
        if expert:
            raise self._no_expert(adapter, name, change.size)
        return self._module(adapter, name, change), change

    def _stacked(
        self, adapter: Adapter, settings: LoraSettings, name: str, pair: _Pair
    ) -> Iterator[tuple[str, Change]]:
        """Yield each expert's change from a pair that PEFT made for a stacked parameter.

        A has each expert's rows in turn, and B interleaves their columns. The pair's name does
        not say which parameter it is for, but its size does.
        """
        module, count = name.replace(".base_layer", ""), self.mixture.count(name)
        size = (*pair[1].shape[:1], *pair[0].shape[1:])
        fitting = [
            parameter
            for parameter in settings.parameters
            if (parts := self.mixture.parts(module, 0, parameter))
            and (sum(part.size[0] for part in parts), parts[0].size[1]) == size
        ]
        if not fitting:
            raise self._no_expert(adapter, name, size)
        # Where the sizes are equal, PEFT has wrapped the down projection last, so outermost.
        parameter = min(fitting, key=lambda each: (each == "down_proj") != (name == module))
        stack = _change(adapter, settings, f"{module}.{parameter}", pair, count)
        for expert, down in enumerate(stack.down.chunk(count)):
            parts = self.mixture.parts(module, expert, parameter)
            ups = stack.up[:, expert::count].split([part.size[0] for part in parts])
            for number, (matrix, up) in enumerate(zip(parts, ups, strict=True)):
                change = replace(stack, down=down, up=up, matrix=matrix)
                yield f"{module}.{expert}.{number}.{parameter}", change

    def _no_expert(self, adapter: Adapter, name: str, size: tuple[int, ...]) -> Exception:
        if self.shape.is_moe and not self.mixture.count(name):
            return Unsupported(
                f"the adapter {adapter.path} changes {name}, and the layout of the experts of "
                f"{self.shape.model_type!r} is not known on this release of transformers; merge "
                "it into the model instead"
            )
        return _misfit(adapter, f"projection of size {size} in {name}")

    def _module(self, adapter: Adapter, name: str, change: Change) -> str:
        """Releases of transformers differ in what comes before a layer's number."""
        size = change.size
        found = [name] if name in self.sizes else [n for n in self.sizes if _tail(n) == _tail(name)]
        found = [module for module in found if self.sizes[module] == size]
        if len(found) != 1:
            raise _misfit(adapter, f"linear layer {name} of size {size}")
        return found[0]

    def _qkv(self, adapter: Adapter, layer: int, fused: Change) -> Iterator[tuple[str, Change]]:
        """NeMo's one matrix has the rows of Q, K and V in turn, as TensorRT-LLM reads it."""
        shape = self.shape
        rows = [count * shape.head_dim for count in (shape.heads, shape.kv_heads, shape.kv_heads)]
        if layer >= len(self.layers) or len(fused.up) != sum(rows) or shape.encoder_decoder:
            raise _misfit(adapter, f"decoder-only layer {layer} with {len(fused.up)} rows of QKV")
        prefix = f"{self.layers[layer]}."
        if prefix in self.elsewhere:
            return
        inside = {last_part(name): name for name in self.sizes if name.startswith(prefix)}
        parts = fused.up.split(rows)
        if {"q_proj", "k_proj", "v_proj"} <= set(inside):
            for letter, part in zip("qkv", parts, strict=True):
                yield inside[f"{letter}_proj"], replace(fused, up=part)
        elif whole := inside.get("qkv_proj") or inside.get("c_attn"):
            yield whole, fused
        elif shape.model_type in _GROUPED:
            groups = [part.reshape(shape.kv_heads, -1, fused.rank) for part in parts]
            yield inside["query_key_value"], replace(fused, up=torch.cat(groups, 1).flatten(0, 1))
        else:
            raise Unsupported(
                f"the QKV layout of the model type {shape.model_type!r} is not known; convert "
                f"{adapter.path} to the Hugging Face format"
            )


def _pairs(adapter: Adapter) -> tuple[LoraSettings, dict[str, _Pair]]:
    """Return the adapter's settings, and its two matrices by the file's name for each module."""
    settings, tensors = adapter_files.read(adapter)
    keys = {key: _KEYS[adapter.source].fullmatch(str(key)) for key in tensors}
    if others := [*settings.extras, *(key for key, match in keys.items() if not match)]:
        raise Unsupported(
            f"the adapter {adapter.path} has {others[0]}, and only plain LoRA on linear layers "
            "and experts is applied; merge it into the model instead"
        )
    halves = {(match[1], bool(match[2])): tensors[key] for key, match in keys.items() if match}
    if not halves:
        raise ConfigError(f"the adapter {adapter.path} has no weights; export it again")
    missing = torch.empty(0)
    return settings, {
        name: (halves.get((name, True), missing), halves.get((name, False), missing))
        for name, _ in halves
    }


def _change(
    adapter: Adapter, settings: LoraSettings, name: str, pair: _Pair, experts: int = 1
) -> Change:
    """Return the change for a module or parameter. Stacked `experts` each have the full rank."""
    down, up = pair
    with input_limits.matching(f"rank_pattern or alpha_pattern of the adapter {adapter.path}"):
        rank, alpha = settings.rank_of(name), settings.alpha_of(name)
    if (down.ndim, up.ndim) != (2, 2) or {len(down), up.shape[1]} != {rank * experts}:
        each = f" for each of {experts} experts" if experts > 1 else ""
        raise ConfigError(
            f"the adapter {adapter.path} gives {name} the rank {rank}{each}, but matrices of size "
            f"{tuple(down.shape)} and {tuple(up.shape)}; export it again"
        )
    return Change(down, up, alpha, settings.rslora)


def _size(linear: Any) -> tuple[int, int]:
    if isinstance(linear, torch.nn.Linear):
        return linear.out_features, linear.in_features
    return tuple(anatomy.matrix(linear).shape)


def _tail(name: str) -> str:
    return re.sub(r"^\D*?(?=\.\d+\.)", "", name)


def _misfit(adapter: Adapter, lacking: str) -> ConfigError:
    return ConfigError(
        f"the adapter {adapter.path} needs a {lacking}, which this model lacks; "
        "give the model that it was trained on"
    )
