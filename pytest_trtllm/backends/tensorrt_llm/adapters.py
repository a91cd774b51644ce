"""LoRA on TensorRT-LLM: the room that is set aside at load, and an id for each adapter."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...core import lora
from ...core import validation as check
from ...core.errors import ConfigError, Unsupported
from ...core.generation import Adapter
from ...core.spec import LLMSpec
from .. import adapter_files
from . import release

_DEFAULT_GPU_SLOTS = 4
_DEFAULT_CPU_SLOTS = 8
_LIBRARY_DEFAULT_MAX_RANK = 64


def lora_config(spec: LLMSpec) -> dict[str, Any] | None:
    """Translate the spec's `lora` into the fields of the library's LoraConfig; None without it."""
    slots = spec.lora
    if slots is None:
        return None
    targets = (
        ["qkv_proj"]
        if slots.source == "nemo"
        else sorted(slots.targets or lora.TRTLLM_UNFUSED_MODULES)
    )
    for target in targets:
        if target not in lora.TRTLLM_MODULES:
            hint = check.suggestion(target, lora.TRTLLM_MODULES)
            raise Unsupported(f"TensorRT-LLM has no LoRA for {target!r}. {hint}")
    gpu_slots = slots.gpu or min(_DEFAULT_GPU_SLOTS, slots.cpu or _DEFAULT_GPU_SLOTS)
    if slots.cpu and slots.cpu < gpu_slots:
        raise ConfigError(f"lora.cpu is {slots.cpu}, below lora.gpu, {gpu_slots}; raise it")
    # The library fills in whichever of q, k and v are missing, and needs their names.
    mapped = sorted({*targets, "q_proj", "k_proj", "v_proj"})
    return {
        "lora_ckpt_source": slots.source,
        "max_lora_rank": slots.max_rank,
        "lora_target_modules": [lora.TRTLLM_MODULES[target] for target in targets],
        "trtllm_modules_to_hf_modules": {lora.TRTLLM_MODULES[target]: target for target in mapped},
        "max_loras": gpu_slots,
        "max_cpu_loras": slots.cpu or max(gpu_slots, _DEFAULT_CPU_SLOTS),
    }


class AdapterRegistry:
    """Gives each LoRA adapter an id for one engine, which was loaded with the LoraConfig `config`.

    The engine caches adapters by id alone, so an adapter whose files change gets a new id.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config
        self._ids: dict[tuple[Path, str], int] = {}

    def lora_request(self, adapter: Adapter) -> Any:
        """Return the library's LoRARequest for the adapter, giving it an id on first use.

        Raise Unsupported if the engine would serve the adapter wrongly.
        """
        path = Path(adapter.path).resolve()
        key = (path, adapter_files.content_digest(adapter))
        if key not in self._ids:
            if reason := self._why_unservable(adapter):
                raise Unsupported(f"{release.name()} cannot serve the adapter {path}: {reason}")
            self._ids[key] = len(self._ids) + 1
        adapter_id = self._ids[key]
        request_class = release.module("executor.request").LoRARequest
        return request_class(
            f"adapter-{adapter_id}", adapter_id, str(path), lora_ckpt_source=adapter.source
        )

    def _why_unservable(self, adapter: Adapter) -> str | None:
        """Return why the engine would serve this adapter wrongly, with a remedy, or else None."""
        if adapter.source != self._config.get("lora_ckpt_source", "hf"):
            return (
                f"the engine was loaded for another format; set lora.source to {adapter.source!r}"
            )
        if adapter.source == "nemo":
            settings = adapter_files.read_settings(adapter)
            if settings.alpha == settings.rank:
                return None
            return (
                "it would ignore alpha; multiply linear_out by alpha / rank and set alpha to the "
                "rank"
            )
        settings, tensors = adapter_files.read(adapter)
        # The experts' matrices have the names of a dense MLP's, which is all that `lora` sets up.
        if any(".experts." in name for name in tensors):
            return (
                "it changes the experts of a mixture, for which this backend does not set up LoRA; "
                "merge the adapter into the model instead"
            )
        # The loader does not read these settings, and would silently serve a different model.
        ignored = list(settings.extras)
        if settings.alpha_pattern:
            ignored.append("alpha_pattern")
        if ignored:
            return f"it would ignore {', '.join(ignored)}; merge the adapter into the model instead"
        if settings.max_rank > self._config.get("max_lora_rank", _LIBRARY_DEFAULT_MAX_RANK):
            return f"its rank is above the engine's; raise lora.max_rank to {settings.max_rank}"
        served = self._config.get("lora_target_modules") or lora.TRTLLM_UNFUSED_MODULES.values()
        # We go by the tensors' names, as `target_modules` may be a pattern.
        modules = {lora.last_part(name.partition(".lora_")[0]) for name in tensors}
        if skipped := sorted(
            name for name in modules if lora.TRTLLM_MODULES.get(name) not in served
        ):
            return f"it would skip {', '.join(skipped)}; add them to lora.targets"
        return None
