"""Where a task's LoRA adapters come from, and the slots that an engine needs for them."""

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
# It gives a scale of 4 or more, so that an engine which drops the scale is far from the oracle.
_ALPHA = 4 * RANK
# Fused in the checkpoint, or fused by TensorRT-LLM as it loads.
_FUSED_MODULES = {
    "qkv_proj", "query_key_value", "c_attn", "q_proj", "k_proj", "v_proj",
    "gate_up_proj", "gate_proj", "up_proj",
}  # fmt: skip


@dataclass(frozen=True)
class SeededAdapter:
    """The recipe for an adapter of random weights, which is generated for the model under test.

    `source` is its file format, "hf" or "nemo". A `fused` one targets only the modules that engines
    fuse, and a `zero` one leaves the model as it is. The fields are part of its key in the cache.
    """

    name: str
    seed: int
    rank: int = RANK
    source: str = "hf"
    fused: bool = False
    zero: bool = False

    def resolve(self, context: Context) -> Adapter:
        """Return this adapter's files for the context's model, generating them unless cached."""
        model_dir = Path(context.deployment.model_dir)
        slots = context.deployment.spec.lora or SLOTS
        targets = sorted(slots.targets) if self.source == "hf" else []
        if self.fused:
            targets = _fused_targets(model_dir, context.deployment.shape.model_type, targets)
        rank = min(self.rank, slots.max_rank)
        recipe = (adapters.GENERATION, context.fingerprints.model(model_dir), self, rank, targets)
        suffix = ".nemo" if self.source == "nemo" else ""
        path = context.cache / "adapters" / f"{digest(recipe)}{suffix}"
        if path.exists():
            return Adapter(str(path))
        return adapters.make_adapter(
            path,
            model_dir,
            seed=self.seed,
            rank=rank,
            alpha=_ALPHA,
            targets=targets,
            zero=self.zero,
        )


def _fused_targets(model_dir: Path, model_type: str, targets: Sequence[str]) -> list[str]:
    """Return the modules that engines fuse among `targets`, or among the model's if that is empty.

    Raise ConfigError if there are none.
    """
    linears = read_linears(model_dir, model_type)
    candidates = set(targets) or {last_part(linear.name) for linear in linears}
    fused = sorted(_FUSED_MODULES & candidates)
    if not fused:
        raise ConfigError(
            f"the model, or lora.targets, has none of {', '.join(sorted(_FUSED_MODULES))}; "
            "leave out the variant fused"
        )
    return fused


@dataclass(frozen=True)
class UserAdapter:
    """An adapter that the user has on disk, with its `name` in reports and its LoRA settings."""

    name: str
    adapter: Adapter
    settings: LoraSettings

    @classmethod
    def read(cls, path: Path, served_name: str | None = None) -> UserAdapter:
        """Read the settings of the adapter at `path`; raise ConfigError unless it is plain LoRA.

        `served_name` is the name under which a server has it, if one does.
        """
        adapter = Adapter(str(path), name=served_name)
        settings = read_settings(adapter)
        if settings.extras:
            raise ConfigError(
                f"the adapter {path} has {settings.extras[0]}, and only plain LoRA can be judged; "
                "merge it into the model, and test that"
            )
        return cls(path.name.removesuffix(".nemo"), adapter, settings)

    def resolve(self, context: Context) -> Adapter:
        """Return the user's adapter files, which are the same for any model."""
        return self.adapter


AdapterSource = SeededAdapter | UserAdapter


def slots_for(user_adapters: Sequence[UserAdapter]) -> LoraSlots:
    """Return LoRA slots that fit all these adapters at once, or the default slots for none.

    Raise ConfigError if the adapters are of different file formats.
    """
    if not user_adapters:
        return SLOTS
    formats = {entry.adapter.source for entry in user_adapters}
    if len(formats) > 1:
        raise ConfigError("an engine takes adapters of one format; give the .nemo files a row")
    return LoraSlots(
        max_rank=max(entry.settings.max_rank for entry in user_adapters),
        targets=sorted({target for entry in user_adapters for target in entry.settings.targets}),
        gpu=len(user_adapters),
        cpu=len(user_adapters),
        source=formats.pop(),
    )


def with_slots(spec: LLMSpec, slots: LoraSlots, *, exactly: bool = False) -> LLMSpec:
    """Return the spec with these LoRA slots, unless it has its own for the same file format.

    With `exactly`, the slots replace the user's own even then, and only its targets are kept.
    """
    if spec.lora is None or spec.lora.source != slots.source:
        return replace(spec, lora=slots)
    if exactly:
        return replace(spec, lora=replace(slots, targets=spec.lora.targets or slots.targets))
    return spec
