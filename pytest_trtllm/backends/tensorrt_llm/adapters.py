"""LoRA: the room set aside at load, and an id for each adapter that the engine can serve."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...core import contents, input_limits, lora
from ...core import validation as check
from ...core.errors import ConfigError, Unsupported
from ...core.generation import Adapter
from ...core.lora import LoraSettings
from ...core.spec import LLMSpec
from .. import adapter_files
from ..standalone.llm_api import lora_config_class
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
# The loader does not read these, and would serve a different model without a word.
_UNREAD = (
    "alora_invocation_tokens",
    "alpha_pattern",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "use_dora",
)
_SLOTS = 4
_SWAP = "swap_gate_up_proj_lora_b_weight"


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


def keep_gate_first(config: dict[str, Any]) -> None:
    """The loader puts up before gate, as engines have them. The PyTorch flow has gate first."""
    if "mlp_gate_up" in config.get("lora_target_modules", ()):
        if _SWAP not in release.field_names(lora_config_class()):
            raise Unsupported(
                f"{release.name()} swaps the halves of gate_up_proj's adapters; leave it out of "
                "lora.targets, set flow to 'engine', or use a later release"
            )
        config.setdefault(_SWAP, False)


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
        source, path = adapter.source, Path(adapter.path)
        if source != self._config.get("lora_ckpt_source", "hf"):
            return f"the engine was loaded for another format; set lora.source to {source!r}"
        config = adapter_files.read_config(adapter)
        if source == "nemo":
            settings = _settings(adapter, config)
            step = "multiply linear_out by alpha / rank and set alpha to the rank"
            return None if settings.alpha == settings.rank else f"it would ignore alpha; {step}"
        unread = [key for key in _UNREAD if config.get(key)]
        plain = (("bias", "none"), ("peft_type", "LORA"))
        unread += [key for key, value in plain if config.get(key, value) != value]
        if unread:
            return f"it would ignore {', '.join(unread)}; merge the adapter into the model instead"
        rank = _settings(adapter, config).max_rank
        if rank > self._config.get("max_lora_rank", 64):
            return f"its rank is above the engine's; raise lora.max_rank to {rank}"
        served = self._config.get("lora_target_modules") or _SPLIT.values()
        skipped = sorted(
            name for name in _modules(path, config) if _MODULES.get(name) not in served
        )
        if skipped:
            return f"it would skip {', '.join(skipped)}; add them to lora.targets"
        return None


def _settings(adapter: Adapter, config: Mapping[str, Any]) -> LoraSettings:
    read = LoraSettings.from_nemo if adapter.source == "nemo" else LoraSettings.from_hf
    try:
        with input_limits.matching("rank_pattern"):
            return read(config)
    except ConfigError as error:
        raise ConfigError(f"the adapter {adapter.path}: {error}") from None


def _modules(folder: Path, config: Mapping[str, Any]) -> set[str]:
    """From the tensors' names where possible, as `target_modules` may be a pattern."""
    names = config.get("target_modules") or []
    if (path := folder / lora.HF_WEIGHTS).is_file():
        from safetensors import safe_open

        contents.check_whole(path)
        with contents.parsing(path, "safetensors"):
            keys = safe_open(path, "numpy").keys()
        names = [name.partition(".lora_")[0] for name in keys]
    elif (path := folder / "adapter_model.bin").is_file():
        contents.check_whole(path)
    return {lora.last_part(str(name)) for name in (names if isinstance(names, list) else [names])}
