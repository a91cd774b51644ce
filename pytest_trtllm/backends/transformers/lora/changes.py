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

# By format, a tensor's name. The groups are its module, and a match if it is A rather than B.
_KEYS = {
    "hf": re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:(A)|B)\.weight"),
    "nemo": re.compile(rf".*layers\.(\d+)\.{NEMO_MODULE}\.linear_(?:(in)|out)\.weight"),
}
# These keep each query group's Q, K and V together, where the others keep all of Q first.
_GROUPED_QKV_MODEL_TYPES = ("gpt_neox", "bloom", "falcon")
_ONE_EXPERT = re.compile(r".+\.experts\.(\d+)\.(\w+)")
# An adapter's matrices A and B.
_Pair = tuple[Any, Any]


@dataclass(frozen=True)
class LoraUpdate:
    """A LoRA update to one weight: `up @ down`, times alpha over the rank or, with `rslora`, its
    root.

    The weight is a linear layer's, unless `matrix` places it among a mixture's experts or routers.
    """

    down: Any
    up: Any
    alpha: float
    rslora: bool
    matrix: Matrix | None = None

    @property
    def rank(self) -> int:
        """Return the rank of the update, which is the number of rows of `down`."""
        return len(self.down)

    @property
    def scale(self) -> float:
        """Return the factor on `up @ down`: alpha over the rank, or with rsLoRA over its square
        root.
        """
        return self.alpha / (self.rank**0.5 if self.rslora else self.rank)

    @property
    def size(self) -> tuple[int, int]:
        """Return the shape of the weight that this updates, as outputs and inputs."""
        return len(self.up), self.down.shape[1]


class Fitter:
    """Reads adapters, and matches their tensors to the modules of one model.

    Make it before PEFT wraps any layer, as that changes the modules' names.
    """

    def __init__(self, model: Any, shape: ModelShape) -> None:
        self.shape = shape
        names = {module: name for name, module in model.named_modules()}
        self.sizes = {names[linear]: _size(linear) for linear in anatomy.linears(model)}
        self.mixture = Mixture(model)
        self.layers = [names[layer] for layer in anatomy.decoder_layers(model)]
        # The prefixes of the layers that other stages of a pipeline run.
        self.other_stages = tuple(
            f"{names[layer]}." for layer in anatomy.layers(model) if not anatomy.linears(layer)
        )

    def read(self, adapter: Adapter) -> dict[str, LoraUpdate]:
        """Read an adapter, and return its changes by linear layer, expert's projection or router.

        Those of other pipeline stages are left out. An adapter that does not fit the model raises
        an error.
        """
        settings, pairs = _read_pairs(adapter)
        changes: dict[str, LoraUpdate] = {}
        for name, pair in pairs.items():
            if name.startswith(self.other_stages):
                continue
            if is_stacked_experts(name):
                changes.update(self._split_stacked(adapter, settings, name, pair))
                continue
            change = _validated_change(adapter, settings, name, pair)
            # NeMo's files name only the layer's number, and have one change for Q, K and V.
            parts = (
                self._split_qkv(adapter, int(name), change) if name.isdigit() else [(name, change)]
            )
            changes.update(self._locate(adapter, module, part) for module, part in parts)
        return changes

    def _locate(self, adapter: Adapter, name: str, change: LoraUpdate) -> tuple[str, LoraUpdate]:
        """Return the model's name for the module that the adapter calls `name`, and its change.

        For an expert or a router, the name stays and the change gets its `matrix`. Raise an error
        if the model has no such weight of that size.
        """
        expert = _ONE_EXPERT.fullmatch(name)
        matrix = self.mixture.find(name, int(expert[1]) if expert else None, last_part(name))
        if matrix and matrix.size == change.size:
            return name, replace(change, matrix=matrix)
        if expert:
            raise self._missing_expert_error(adapter, name, change.size)
        return self._linear_name(adapter, name, change), change

    def _split_stacked(
        self, adapter: Adapter, settings: LoraSettings, name: str, pair: _Pair
    ) -> Iterator[tuple[str, LoraUpdate]]:
        """Yield a name and a change for each expert, from a pair that PEFT made for stacked
        experts.

        A has each expert's rows in turn, and B interleaves their columns. The pair's name does not
        say which parameter it is for, but its size does.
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
            raise self._missing_expert_error(adapter, name, size)
        # Where the sizes are equal, PEFT has wrapped the down projection last, so outermost.
        is_outermost = name == module
        preferred = [
            parameter for parameter in fitting if (parameter == "down_proj") == is_outermost
        ]
        parameter = (preferred or fitting)[0]
        stack = _validated_change(adapter, settings, f"{module}.{parameter}", pair, count)
        for expert, down in enumerate(stack.down.chunk(count)):
            parts = self.mixture.parts(module, expert, parameter)
            ups = stack.up[:, expert::count].split([part.size[0] for part in parts])
            for number, (matrix, up) in enumerate(zip(parts, ups, strict=True)):
                change = replace(stack, down=down, up=up, matrix=matrix)
                yield f"{module}.{expert}.{number}.{parameter}", change

    def _missing_expert_error(
        self, adapter: Adapter, name: str, size: tuple[int, ...]
    ) -> Exception:
        """Return the error for a change to an expert that is missing, or of an unknown layout."""
        if self.shape.is_moe and not self.mixture.count(name):
            return Unsupported(
                f"the adapter {adapter.path} changes {name}, and the layout of the experts of "
                f"{self.shape.model_type!r} is not known on this release of transformers; merge "
                "it into the model instead"
            )
        return _mismatch_error(adapter, f"projection of size {size} in {name}")

    def _linear_name(self, adapter: Adapter, name: str, change: LoraUpdate) -> str:
        """Return the model's name for the linear layer that the adapter calls `name`.

        Releases of transformers differ in what comes before a layer's number, so that part may
        differ. Raise ConfigError unless exactly one layer of the right size matches.
        """
        size = change.size
        if name in self.sizes:
            candidates = [name]
        else:
            suffix = _from_layer_number(name)
            candidates = [module for module in self.sizes if _from_layer_number(module) == suffix]
        matches = [module for module in candidates if self.sizes[module] == size]
        if len(matches) != 1:
            raise _mismatch_error(adapter, f"linear layer {name} of size {size}")
        return matches[0]

    def _split_qkv(
        self, adapter: Adapter, layer: int, fused: LoraUpdate
    ) -> Iterator[tuple[str, LoraUpdate]]:
        """Yield the module names and changes that apply NeMo's fused QKV update to this model's
        layer.

        NeMo's one matrix has the rows of Q, K and V in turn, as TensorRT-LLM reads it. They are
        split or regrouped to suit the model's own projections.
        """
        shape = self.shape
        rows = [count * shape.head_dim for count in (shape.heads, shape.kv_heads, shape.kv_heads)]
        if layer >= len(self.layers) or len(fused.up) != sum(rows) or shape.encoder_decoder:
            raise _mismatch_error(
                adapter, f"decoder-only layer {layer} with {len(fused.up)} rows of QKV"
            )
        prefix = f"{self.layers[layer]}."
        if prefix in self.other_stages:
            return
        linears = {last_part(name): name for name in self.sizes if name.startswith(prefix)}
        parts = fused.up.split(rows)
        if {"q_proj", "k_proj", "v_proj"} <= set(linears):
            for letter, part in zip("qkv", parts, strict=True):
                yield linears[f"{letter}_proj"], replace(fused, up=part)
        elif fused_linear := linears.get("qkv_proj") or linears.get("c_attn"):
            yield fused_linear, fused
        elif shape.model_type in _GROUPED_QKV_MODEL_TYPES:
            groups = [part.reshape(shape.kv_heads, -1, fused.rank) for part in parts]
            yield linears["query_key_value"], replace(fused, up=torch.cat(groups, 1).flatten(0, 1))
        else:
            raise Unsupported(
                f"the QKV layout of the model type {shape.model_type!r} is not known; convert "
                f"{adapter.path} to the Hugging Face format"
            )


def _read_pairs(adapter: Adapter) -> tuple[LoraSettings, dict[str, _Pair]]:
    """Read an adapter, and return its settings and its matrices A and B by the file's module names.

    A missing matrix is returned as an empty tensor. Anything beyond plain LoRA raises Unsupported.
    """
    settings, tensors = adapter_files.read(adapter)
    keys = {key: _KEYS[adapter.source].fullmatch(str(key)) for key in tensors}
    unsupported = [*settings.extras, *(key for key, match in keys.items() if not match)]
    if unsupported:
        raise Unsupported(
            f"the adapter {adapter.path} has {unsupported[0]}, and only plain LoRA on linear "
            "layers and experts is applied; merge it into the model instead"
        )
    # By module, and by whether it is the matrix A.
    halves = {(match[1], bool(match[2])): tensors[key] for key, match in keys.items() if match}
    if not halves:
        raise ConfigError(f"the adapter {adapter.path} has no weights; export it again")
    missing = torch.empty(0)
    return settings, {
        name: (halves.get((name, True), missing), halves.get((name, False), missing))
        for name, _ in halves
    }


def _validated_change(
    adapter: Adapter, settings: LoraSettings, name: str, pair: _Pair, experts: int = 1
) -> LoraUpdate:
    """Return the change that a pair of matrices makes to `name`, with the config's alpha.

    Raise ConfigError unless they have the config's rank, for each of the stacked `experts`.
    """
    down, up = pair
    with input_limits.pattern_time_limit(
        f"rank_pattern or alpha_pattern of the adapter {adapter.path}"
    ):
        rank, alpha = settings.rank_of(name), settings.alpha_of(name)
    if (down.ndim, up.ndim) != (2, 2) or {len(down), up.shape[1]} != {rank * experts}:
        per_expert = f" for each of {experts} experts" if experts > 1 else ""
        raise ConfigError(
            f"the adapter {adapter.path} gives {name} the rank {rank}{per_expert}, but matrices "
            f"of size {tuple(down.shape)} and {tuple(up.shape)}; export it again"
        )
    return LoraUpdate(down, up, alpha, settings.rslora)


def _size(linear: Any) -> tuple[int, int]:
    """Return a linear layer's numbers of outputs and inputs."""
    if isinstance(linear, torch.nn.Linear):
        return linear.out_features, linear.in_features
    return tuple(anatomy.matrix(linear).shape)


def _from_layer_number(name: str) -> str:
    """Return a module's name without what precedes its layer number, as in ".3.mlp.up_proj"."""
    return re.sub(r"^\D*?(?=\.\d+\.)", "", name)


def _mismatch_error(adapter: Adapter, needed: str) -> ConfigError:
    """Return the error for an adapter that needs a part, `needed`, which this model lacks."""
    return ConfigError(
        f"the adapter {adapter.path} needs a {needed}, which this model lacks; "
        "give the model that it was trained on"
    )
