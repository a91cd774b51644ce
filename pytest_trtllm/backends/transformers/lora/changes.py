"""An adapter's tensors, fitted to the linear layers of one model."""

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
from ....core.lora import NEMO_MODULE, last_part
from ... import adapter_files
from .. import anatomy

_KEYS = {
    "hf": re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:(A)|B)\.weight"),
    "nemo": re.compile(rf".*layers\.(\d+)\.{NEMO_MODULE}\.linear_(?:(in)|out)\.weight"),
}
# These keep each query group's Q, K and V together, where the others keep all of Q first.
_GROUPED = ("gpt_neox", "bloom", "falcon")


@dataclass(frozen=True)
class Change:
    """Adds `up @ down` to a weight, times alpha over the rank or, with `rslora`, its root."""

    down: Any
    up: Any
    alpha: float
    rslora: bool

    @property
    def rank(self) -> int:
        return len(self.down)


class Fitter:
    """Make it before PEFT wraps any layer."""

    def __init__(self, model: Any, shape: ModelShape) -> None:
        self.shape = shape
        names = {module: name for name, module in model.named_modules()}
        self.sizes = {names[linear]: _size(linear) for linear in anatomy.linears(model)}
        self.layers = [names[layer] for layer in anatomy.decoder_layers(model)]
        # The layers that other stages of a pipeline hold.
        self.elsewhere = tuple(
            f"{names[layer]}." for layer in anatomy.layers(model) if not anatomy.linears(layer)
        )

    def read(self, adapter: Adapter) -> dict[str, Change]:
        """By the name of the module."""
        changes = _pairs(adapter)
        if adapter.source == "nemo":
            changes = dict(
                part for at, fused in changes.items() for part in self._qkv(adapter, int(at), fused)
            )
        here = {n: change for n, change in changes.items() if not n.startswith(self.elsewhere)}
        return {self._module(adapter, name, change): change for name, change in here.items()}

    def _module(self, adapter: Adapter, name: str, change: Change) -> str:
        """Releases of transformers differ in what comes before a layer's number."""
        size = len(change.up), change.down.shape[1]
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


def _pairs(adapter: Adapter) -> dict[str, Change]:
    """By the file's own name for each module."""
    settings, tensors = adapter_files.read(adapter)
    keys = {key: _KEYS[adapter.source].fullmatch(str(key)) for key in tensors}
    if others := [*settings.extras, *(key for key, match in keys.items() if not match)]:
        raise Unsupported(
            f"the adapter {adapter.path} has {others[0]}, and only plain LoRA on linear layers "
            "is applied; merge it into the model instead"
        )
    halves = {(match[1], bool(match[2])): tensors[key] for key, match in keys.items() if match}
    if not halves:
        raise ConfigError(f"the adapter {adapter.path} has no weights; export it again")
    found = {}
    for name in dict.fromkeys(name for name, _ in halves):
        down, up = (halves.get((name, first), torch.empty(0)) for first in (True, False))
        with input_limits.matching(f"rank_pattern or alpha_pattern of the adapter {adapter.path}"):
            rank, alpha = settings.rank_of(name), settings.alpha_of(name)
        if (down.ndim, up.ndim) != (2, 2) or (len(down), up.shape[1]) != (rank, rank):
            raise ConfigError(
                f"the adapter {adapter.path} gives {name} the rank {rank}, but matrices of size "
                f"{tuple(down.shape)} and {tuple(up.shape)}; export it again"
            )
        found[name] = Change(down, up, alpha, settings.rslora)
    return found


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
