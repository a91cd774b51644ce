"""Where a task's adapters come from, and the room that an engine needs for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...core.errors import ConfigError
from ...core.frozen import digest
from ...core.generation import Adapter
from ...core.lora import LoraSettings, last_part
from ...core.spec import LLMSpec, LoraSlots
from ...formats.adapters import read_settings
from ...store import adapters
from ...store.linears import read_linears
from ..task import Context

RANK = 8
# So few that a handful of adapters overflow them, and every variant can share one engine.
SLOTS = LoraSlots(max_rank=RANK, gpu=2, cpu=3)
# Fused in the checkpoint, or fused by TensorRT-LLM as it loads.
_FUSED = {
    "qkv_proj", "query_key_value", "c_attn", "q_proj", "k_proj", "v_proj",
    "gate_up_proj", "gate_proj", "up_proj",
}  # fmt: skip


@dataclass(frozen=True)
class Seeded:
    """Made for the model under test, and kept in the cache."""

    name: str
    seed: int
    rank: int = RANK
    source: str = "hf"
    fused: bool = False
    zero: bool = False

    def adapter(self, context: Context) -> Adapter:
        deployment = context.deployment
        model, room = Path(deployment.model_dir), deployment.spec.lora or SLOTS
        targets = sorted(room.targets) if self.source == "hf" else []
        if self.fused:
            linears = read_linears(model, deployment.shape.model_type)
            targets = sorted(_FUSED & set(targets or (last_part(one.name) for one in linears)))
            if not targets:
                raise ConfigError(
                    f"the model, or lora.targets, has none of {', '.join(sorted(_FUSED))}; "
                    "leave out the variant fused"
                )
        rank = min(self.rank, room.max_rank)
        recipe = (adapters.GENERATION, context.fingerprints.model(model), self, rank, targets)
        path = context.cache / "adapters" / (digest(recipe) + ".nemo" * (self.source == "nemo"))
        if path.exists():
            return Adapter(str(path))
        # A scale of 4 or more, so that an engine which drops it is far out.
        return adapters.make_adapter(
            path, model, seed=self.seed, rank=rank, alpha=4 * RANK, targets=targets, zero=self.zero
        )


@dataclass(frozen=True)
class Given:
    """A user's own."""

    name: str
    path: Adapter
    settings: LoraSettings

    @classmethod
    def at(cls, path: Path, served: str | None = None) -> Given:
        adapter = Adapter(str(path), name=served)
        settings = read_settings(adapter)
        if settings.extras:
            raise ConfigError(
                f"the adapter {path} has {settings.extras[0]}, and only plain LoRA can be judged; "
                "merge it into the model, and test that"
            )
        return cls(path.name.removesuffix(".nemo"), adapter, settings)

    def adapter(self, context: Context) -> Adapter:
        return self.path


Source = Seeded | Given


def room_for(given: Sequence[Given]) -> LoraSlots:
    """Enough for all of them at once."""
    if not given:
        return SLOTS
    sources = {one.path.source for one in given}
    if len(sources) > 1:
        raise ConfigError("an engine takes adapters of one format; give the .nemo files a row")
    return LoraSlots(
        max_rank=max(one.settings.max_rank for one in given),
        targets=sorted({target for one in given for target in one.settings.targets}),
        gpu=len(given),
        cpu=len(given),
        source=sources.pop(),
    )


def with_room(spec: LLMSpec, room: LoraSlots, *, exactly: bool = False) -> LLMSpec:
    """The user's own `lora` stays, unless the task needs `exactly` these slots."""
    if spec.lora is None:
        return replace(spec, lora=room)
    if exactly or spec.lora.source != room.source:
        kept = spec.lora.targets if spec.lora.source == room.source else ()
        return replace(spec, lora=replace(room, targets=kept or room.targets))
    return spec
