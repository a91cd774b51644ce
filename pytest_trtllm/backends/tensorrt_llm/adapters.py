"""LoRA: the room set aside at load, and an id for each adapter that the engine can serve."""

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

# The library's "gate" is Hugging Face's up_proj, and this is no slip.
_SPLIT = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_dense",
    "gate_proj": "mlp_h_to_4h",
    "up_proj": "mlp_gate",
    "down_proj": "mlp_4h_to_h",
}
_MODULES = {**_SPLIT, "qkv_proj": "attn_qkv", "gate_up_proj": "mlp_gate_up"}
_SLOTS = 4


def lora_config(spec: LLMSpec) -> dict[str, Any] | None:
    if (slots := spec.lora) is None:
        return None
    targets = ["qkv_proj"] if slots.source == "nemo" else sorted(slots.targets or _SPLIT)
    for target in targets:
        if target not in _MODULES:
            raise Unsupported(
                f"TensorRT-LLM has no LoRA for {target!r}. {check.suggestion(target, _MODULES)}"
            )
    gpu = slots.gpu or min(_SLOTS, slots.cpu or _SLOTS)
    if slots.cpu and slots.cpu < gpu:
        raise ConfigError(f"lora.cpu is {slots.cpu}, below lora.gpu, {gpu}; raise it")
    # The library fills in whichever of q, k and v are missing, and needs their names.
    named = sorted({*targets, "q_proj", "k_proj", "v_proj"})
    return {
        "lora_ckpt_source": slots.source,
        "max_lora_rank": slots.max_rank,
        "lora_target_modules": [_MODULES[target] for target in targets],
        "trtllm_modules_to_hf_modules": {_MODULES[target]: target for target in named},
        "max_loras": gpu,
        "max_cpu_loras": slots.cpu or max(gpu, 2 * _SLOTS),
    }


class Adapters:
    """The engine caches adapters by id alone, so new content must get a new id."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config
        self._ids: dict[tuple[Path, str], int] = {}

    def request(self, adapter: Adapter) -> Any:
        path = Path(adapter.path).resolve()
        key = (path, adapter_files.content(adapter))
        if key not in self._ids:
            if fault := self._fault(adapter):
                raise Unsupported(f"{release.name()} cannot serve the adapter {path}: {fault}")
            self._ids[key] = len(self._ids) + 1
        number = self._ids[key]
        kind = release.module("executor.request").LoRARequest
        return kind(f"adapter-{number}", number, str(path), lora_ckpt_source=adapter.source)

    def _fault(self, adapter: Adapter) -> str | None:
        if (source := adapter.source) != self._config.get("lora_ckpt_source", "hf"):
            return f"the engine was loaded for another format; set lora.source to {source!r}"
        if source == "nemo":
            settings = adapter_files.read_settings(adapter)
            step = "multiply linear_out by alpha / rank and set alpha to the rank"
            return None if settings.alpha == settings.rank else f"it would ignore alpha; {step}"
        settings, tensors = adapter_files.read(adapter)
        # The experts' matrices have the names of a dense MLP's, which is all that `lora` sets up.
        if any(".experts." in name for name in tensors):
            return (
                "it changes the experts of a mixture, for which this backend does not set up LoRA; "
                "merge the adapter into the model instead"
            )
        # The loader does not read these, and would serve a different model without a word.
        if unread := [*settings.extras, *(["alpha_pattern"] if settings.alpha_pattern else [])]:
            return f"it would ignore {', '.join(unread)}; merge the adapter into the model instead"
        if settings.max_rank > self._config.get("max_lora_rank", 64):
            return f"its rank is above the engine's; raise lora.max_rank to {settings.max_rank}"
        served = self._config.get("lora_target_modules") or _SPLIT.values()
        # By the tensors' names, as `target_modules` may be a pattern.
        modules = {lora.last_part(name.partition(".lora_")[0]) for name in tensors}
        if skipped := sorted(name for name in modules if _MODULES.get(name) not in served):
            return f"it would skip {', '.join(skipped)}; add them to lora.targets"
        return None
