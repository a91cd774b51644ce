"""The engine's adapters: a few in the model through PEFT, a few more in host memory.

PEFT takes the linear layers. Experts and routers go through `experts`.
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
from .changes import Change, Fitter
from .experts import MergedAdapters

_GPU_SLOTS = 4
_CPU_SLOTS = 8
_NO_ADAPTER = "__base__"


@dataclass(frozen=True)
class Version(Adapter):
    """An adapter as its files are now, so that no cache serves what was at its path before."""

    stamps: Sequence[Sequence[int]]


class Slots:
    """Both caches drop the adapter that was used longest ago."""

    def __init__(self, model: Any, shape: ModelShape, room: LoraSlots) -> None:
        self.model = model
        self.room = room
        self.gpu = room.gpu or min(_GPU_SLOTS, room.cpu or _GPU_SLOTS)
        self.cpu = room.cpu or max(self.gpu, _CPU_SLOTS)
        if self.cpu < self.gpu:
            raise ConfigError(f"lora.cpu is {self.cpu}, below lora.gpu, {self.gpu}; raise it")
        self.fitter = Fitter(model, shape)
        self.on_host: dict[Adapter, Mapping[str, Change]] = {}
        self.in_model: dict[Adapter, str] = {}
        self._admitted: set[Adapter] = set()
        self._layers: set[Any] = set()
        self._names: list[str] = []
        self._merged = MergedAdapters(model)
        # By a slot's name, its changes to experts and routers.
        self._in_mixture: dict[str, Mapping[str, Change]] = {}
        self._numbers = itertools.count()

    def admit(self, adapter: Adapter) -> Adapter:
        """Refuse a bad adapter here, before other ranks see it and die of it."""
        stats = [path.stat() for path in adapter_files.paths(adapter)]
        stamps = tuple((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats)
        version = Version(adapter.path, stamps)
        if version not in self._admitted and (reason := self._misfit(adapter)):
            raise Unsupported(f"the engine has no room for {adapter.path}: {reason}")
        self._admitted.add(version)
        return version

    def _misfit(self, adapter: Adapter) -> str | None:
        room, changes = self.room, self.fitter.read(adapter)
        sharded = (getattr(self.model, "tp_size", None) or 1) > 1
        if sharded and any(change.matrix for change in changes.values()):
            return "it changes a mixture's experts, which are sharded here; set tp and ep to 1"
        if adapter.source != room.source:
            return f"it was loaded for another format; set lora.source to {adapter.source!r}"
        if (rank := max((change.rank for change in changes.values()), default=0)) > room.max_rank:
            return f"raise lora.max_rank to {rank}"
        others = sorted(set(map(last_part, changes)) - set(room.targets))
        if room.targets and others and adapter.source == "hf":
            return f"add {', '.join(others)} to lora.targets"
        return None

    def use(self, adapters: Sequence[Adapter | None]) -> None:
        needed = list(dict.fromkeys(filter(None, adapters)))
        if len(needed) > self.gpu:
            raise EngineError(f"a batch has {len(needed)} adapters, for {self.gpu} slots")
        # Those that are there come first, so that none of them makes way for another.
        for adapter in sorted(needed, key=lambda adapter: adapter not in self.in_model):
            changes = self.fetch(adapter)
            self.in_model[adapter] = self.in_model.pop(adapter, "") or self._swap_in(changes)
        self._names = [self.in_model[adapter] if adapter else _NO_ADAPTER for adapter in adapters]
        used = {name: self._in_mixture[name] for name in self._names if name in self._in_mixture}
        self._merged.use(self._names, used)

    def fetch(self, adapter: Adapter) -> Mapping[str, Change]:
        known = adapter in self.on_host
        self.on_host[adapter] = self.on_host.pop(adapter) if known else self.fitter.read(adapter)
        if len(self.on_host) > self.cpu:
            del self.on_host[next(iter(self.on_host))]
        return self.on_host[adapter]

    def _swap_in(self, changes: Mapping[str, Change]) -> str:
        # PEFT warns of every second adapter, and of layers that it need not shard.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            if len(self.in_model) == self.gpu:
                oldest = self.in_model.pop(next(iter(self.in_model)))
                for layer in self._layers:
                    layer.delete_adapter(oldest)
                getattr(self.model, "peft_config", {}).pop(oldest, None)
                self._in_mixture.pop(oldest, None)
            # There are no changes if they are all in other stages of a pipeline.
            return self.install(changes) if changes else _NO_ADAPTER

    def install(self, changes: Mapping[str, Change]) -> str:
        """Put an adapter's changes into a new slot, and return that slot's name."""
        name = f"slot{next(self._numbers)}"
        self._in_mixture[name] = {key: change for key, change in changes.items() if change.matrix}
        if linear := {key: change for key, change in changes.items() if not change.matrix}:
            self._inject(name, linear)
        return name

    def _inject(self, name: str, changes: Mapping[str, Change]) -> None:
        import peft

        tensors = {f"{module}.lora_A.weight": change.down for module, change in changes.items()}
        tensors |= {f"{module}.lora_B.weight": change.up for module, change in changes.items()}
        peft.inject_adapter_in_model(peft.LoraConfig(**_config(changes)), self.model, name)
        if unused := peft.set_peft_model_state_dict(self.model, tensors, name).unexpected_keys:
            raise EngineError(f"PEFT {peft.__version__} found no place for {unused[0]}")
        self.model.eval().requires_grad_(False)
        for layer in set(map(self.model.get_submodule, changes)) - self._layers:
            layer.register_forward_pre_hook(self._name_rows, with_kwargs=True)
            self._layers.add(layer)

    def _name_rows(self, _: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        # Some layers fold the rows and positions into one axis.
        each = len(args[0]) // len(self._names)
        return args, {**kwargs, "adapter_names": [n for n in self._names for _ in range(each)]}


def _config(changes: Mapping[str, Change]) -> dict[str, Any]:
    """PEFT works out the scales for itself, so they are a check on the oracle's."""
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
