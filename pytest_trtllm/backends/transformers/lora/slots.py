"""The engine's LoRA caches: a few adapters in the model through PEFT, and more in host memory.

PEFT applies the changes to linear layers. Those to experts and routers go through `experts`.
"""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import mode
from typing import Any

from ....core.deployment import ModelShape
from ....core.errors import ConfigError, EngineError, Unsupported
from ....core.generation import Adapter
from ....core.lora import last_part
from ....core.spec import LoraSlots
from ... import adapter_files
from .changes import Fitter, LoraUpdate
from .experts import MergedAdapters

_DEFAULT_GPU_SLOTS = 4
_DEFAULT_CPU_SLOTS = 8
# PEFT's name for a row that has no adapter.
_NO_ADAPTER = "__base__"


@dataclass(frozen=True)
class Version(Adapter):
    """An adapter as its files are now, so that no cache serves what was at its path before.

    `stamps` has each file's inode, size, and times of modification and change.
    """

    stamps: Sequence[Sequence[int]]


class AdapterCache:
    """Serves LoRA adapters from two caches, each of which evicts the least recently used.

    `on_host` has the changes of up to `cpu_slots` adapters. `in_model` has the slot names of up to
    `gpu_slots` adapters that are installed in the model.
    """

    def __init__(self, model: Any, shape: ModelShape, limits: LoraSlots) -> None:
        self.model = model
        self.limits = limits
        self.gpu_slots = limits.gpu or min(_DEFAULT_GPU_SLOTS, limits.cpu or _DEFAULT_GPU_SLOTS)
        self.cpu_slots = limits.cpu or max(self.gpu_slots, _DEFAULT_CPU_SLOTS)
        if self.cpu_slots < self.gpu_slots:
            raise ConfigError(
                f"lora.cpu is {self.cpu_slots}, below lora.gpu, {self.gpu_slots}; raise it"
            )
        self.fitter = Fitter(model, shape)
        self.on_host: dict[Adapter, Mapping[str, LoraUpdate]] = {}
        self.in_model: dict[Adapter, str] = {}
        self._admitted: set[Adapter] = set()
        self._layers: set[Any] = set()
        self._row_slots: list[str] = []
        self._merged = MergedAdapters(model)
        # By a slot's name, its changes to experts and routers.
        self._mixture_changes: dict[str, Mapping[str, LoraUpdate]] = {}
        self._numbers = itertools.count()

    def admit(self, adapter: Adapter) -> Adapter:
        """Check that the engine can serve the adapter, and return it with its files' current
        version.

        A bad adapter raises an error here, before other ranks see it and die of it.
        """
        stats = [path.stat() for path in adapter_files.paths(adapter)]
        stamps = tuple((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats)
        version = Version(adapter.path, stamps, copy=adapter.copy)
        reason = None if version in self._admitted else self._refusal(adapter)
        if reason:
            raise Unsupported(f"the engine has no room for {adapter.path}: {reason}")
        self._admitted.add(version)
        return version

    def _refusal(self, adapter: Adapter) -> str | None:
        """Return why this engine's settings rule out the adapter and what to change, or None."""
        limits, changes = self.limits, self.fitter.read(adapter)
        sharded = (getattr(self.model, "tp_size", None) or 1) > 1
        if sharded and any(change.matrix for change in changes.values()):
            return "it changes a mixture's experts, which are sharded here; set tp and ep to 1"
        if adapter.source != limits.source:
            return f"it was loaded for another format; set lora.source to {adapter.source!r}"
        rank = max((change.rank for change in changes.values()), default=0)
        if rank > limits.max_rank:
            return f"raise lora.max_rank to {rank}"
        untargeted = sorted(set(map(last_part, changes)) - set(limits.targets))
        if limits.targets and untargeted and adapter.source == "hf":
            return f"add {', '.join(untargeted)} to lora.targets"
        return None

    def use(self, adapters: Sequence[Adapter | None]) -> None:
        """Set each row's adapter for the next forward passes, and install any that is not in the
        model.

        None is the base model.
        """
        needed = list(dict.fromkeys(filter(None, adapters)))
        if len(needed) > self.gpu_slots:
            raise EngineError(f"a batch has {len(needed)} adapters, for {self.gpu_slots} slots")
        # Those that are in the model come first, so that none of them is evicted for another.
        for adapter in sorted(needed, key=lambda adapter: adapter not in self.in_model):
            changes = self.fetch(adapter)
            # Inserting it again makes it the most recently used.
            slot = self.in_model.pop(adapter, None)
            self.in_model[adapter] = slot or self._swap_in(changes)
        self._row_slots = [
            self.in_model[adapter] if adapter else _NO_ADAPTER for adapter in adapters
        ]
        used = {
            name: self._mixture_changes[name]
            for name in self._row_slots
            if name in self._mixture_changes
        }
        self._merged.use(self._row_slots, used)

    def fetch(self, adapter: Adapter) -> Mapping[str, LoraUpdate]:
        """Return the adapter's changes by module name, from the host cache or from its files."""
        if adapter in self.on_host:
            # Inserting it again makes it the most recently used.
            self.on_host[adapter] = self.on_host.pop(adapter)
        else:
            self.on_host[adapter] = self.fitter.read(adapter)
        if len(self.on_host) > self.cpu_slots:
            del self.on_host[next(iter(self.on_host))]
        return self.on_host[adapter]

    def _swap_in(self, changes: Mapping[str, LoraUpdate]) -> str:
        """Install an adapter's changes, evicting another if no slot is free. Return the slot's
        name.
        """
        # PEFT warns of every second adapter, and of layers that it need not shard.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            if len(self.in_model) == self.gpu_slots:
                oldest = self.in_model.pop(next(iter(self.in_model)))
                for layer in self._layers:
                    layer.delete_adapter(oldest)
                getattr(self.model, "peft_config", {}).pop(oldest, None)
                self._mixture_changes.pop(oldest, None)
            # There are no changes if they are all in other stages of a pipeline.
            return self.install(changes) if changes else _NO_ADAPTER

    def install(self, changes: Mapping[str, LoraUpdate]) -> str:
        """Put an adapter's changes into a new slot, and return that slot's name."""
        name = f"slot{next(self._numbers)}"
        self._mixture_changes[name] = {
            key: change for key, change in changes.items() if change.matrix
        }
        linear_changes = {key: change for key, change in changes.items() if not change.matrix}
        if linear_changes:
            self._inject(name, linear_changes)
        return name

    def _inject(self, name: str, changes: Mapping[str, LoraUpdate]) -> None:
        """Add the changes to the model's linear layers, as a PEFT adapter of this name."""
        import peft

        tensors = {f"{module}.lora_A.weight": change.down for module, change in changes.items()}
        tensors |= {f"{module}.lora_B.weight": change.up for module, change in changes.items()}
        peft.inject_adapter_in_model(peft.LoraConfig(**_peft_config(changes)), self.model, name)
        unused = peft.set_peft_model_state_dict(self.model, tensors, name).unexpected_keys
        if unused:
            raise EngineError(f"PEFT {peft.__version__} found no place for {unused[0]}")
        self.model.eval().requires_grad_(False)
        for layer in set(map(self.model.get_submodule, changes)) - self._layers:
            layer.register_forward_pre_hook(self._pass_row_slots, with_kwargs=True)
            self._layers.add(layer)

    def _pass_row_slots(self, _: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Return a PEFT layer's arguments with each row's adapter name added, as its pre-hook."""
        # Some layers fold the rows and positions into one axis.
        entries_per_row = len(args[0]) // len(self._row_slots)
        names = [slot for slot in self._row_slots for _ in range(entries_per_row)]
        return args, {**kwargs, "adapter_names": names}


def _peft_config(changes: Mapping[str, LoraUpdate]) -> dict[str, Any]:
    """Return the arguments of a `peft.LoraConfig` with these changes' modules, ranks and alphas.

    PEFT works out the scales for itself, so they are an independent check on the oracle's.
    """
    rank = mode(change.rank for change in changes.values())
    alpha = mode(change.alpha for change in changes.values())
    return {
        "target_modules": "|".join(map(re.escape, changes)),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: c.rank for name, c in changes.items() if c.rank != rank},
        "alpha_pattern": {name: c.alpha for name, c in changes.items() if c.alpha != alpha},
        "use_rslora": any(change.rslora for change in changes.values()),
    }
