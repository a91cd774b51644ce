"""LoRA: the room set aside at load, and an id for each adapter that the engine can serve."""

from __future__ import annotations

import hashlib
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...core import validation as check
from ...core.errors import ConfigError, Unsupported
from ...core.generation import Adapter
from ...core.spec import LLMSpec
from . import release
from .weights import read_json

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
        files = [path] if adapter.source == "nemo" else sorted(path.glob("adapter_*"))
        if not files or not files[0].is_file():
            raise ConfigError(f"there is no adapter at {path}; give its folder or .nemo file")
        key = (path, _content(files))
        if key not in self._ids:
            if fault := self._fault(adapter.source, path):
                raise Unsupported(f"{release.name()} cannot serve the adapter {path}: {fault}")
            self._ids[key] = len(self._ids) + 1
        number = self._ids[key]
        kind = release.module("executor.request").LoRARequest
        return kind(f"adapter-{number}", number, str(path), lora_ckpt_source=adapter.source)

    def _fault(self, source: str, path: Path) -> str | None:
        if source != self._config.get("lora_ckpt_source", "hf"):
            return f"the engine was loaded for another format; set lora.source to {source!r}"
        if source == "nemo":
            return _nemo_fault(path)
        config = read_json(path / "adapter_config.json")
        unread = [key for key in _UNREAD if config.get(key)]
        plain = (("bias", "none"), ("peft_type", "LORA"))
        unread += [key for key, value in plain if config.get(key, value) != value]
        if unread:
            return f"it would ignore {', '.join(unread)}; merge the adapter into the model instead"
        rank = max([config.get("r", 0), *(config.get("rank_pattern") or {}).values()])
        if rank > self._config.get("max_lora_rank", 64):
            return f"its rank is above the engine's; raise lora.max_rank to {rank}"
        served = self._config.get("lora_target_modules") or _SPLIT.values()
        skipped = sorted(
            name for name in _modules(path, config) if _MODULES.get(name) not in served
        )
        if skipped:
            return f"it would skip {', '.join(skipped)}; add them to lora.targets"
        return None


def _content(files: list[Path]) -> str:
    content = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                content.update(block)
    return content.hexdigest()


def _modules(folder: Path, config: Mapping[str, Any]) -> set[str]:
    """From the tensors' names where possible, as `target_modules` may be a pattern."""
    from safetensors import safe_open

    names = config.get("target_modules") or []
    if (path := folder / "adapter_model.safetensors").is_file():
        with safe_open(path, "pt") as tensors:
            names = [name.partition(".lora_")[0] for name in list(tensors.keys())]
    return {name.rpartition(".")[2] for name in ([names] if isinstance(names, str) else names)}


def _nemo_fault(path: Path) -> str | None:
    import yaml

    try:
        with tarfile.open(path) as archive:
            member = next(m for m in archive if m.name.endswith("model_config.yaml"))
            config = yaml.safe_load(archive.extractfile(member) or "") or {}
    except (tarfile.TarError, StopIteration, yaml.YAMLError) as error:
        raise ConfigError(
            f"{path} is not a tar archive with a readable model_config.yaml; export it again"
        ) from error
    tuning = (config.get("peft") or {}).get("lora_tuning") or config.get("lora") or {}
    rank = tuning.get("adapter_dim") or tuning.get("rank")
    if tuning.get("alpha") not in (None, rank):
        return (
            "it would ignore alpha; multiply linear_out by alpha / rank and set alpha to the rank"
        )
    return None
