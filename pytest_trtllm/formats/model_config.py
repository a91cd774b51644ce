"""A Hugging Face config.json, whatever its family calls each size."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.deployment import ModelShape, WeightsConfig
from ..core.errors import ConfigError
from ..core.precision import DTYPES, spelled
from ..core.quantization import Quantization
from .engine_config import read_engine_config
from .quant_config import read_quant_config
from .text import naming, read_json_config

_TEXT_MODEL = ("text_config", "llm_config", "language_config")
_NAMES = {
    "layers": (
        "num_decoder_layers",
        "decoder_layers",
        "num_hidden_layers",
        "n_layer",
        "num_layers",
        "n_layers",
    ),
    "hidden_size": ("hidden_size", "n_embd", "d_model", "n_embed"),
    "heads": ("num_attention_heads", "decoder_attention_heads", "n_head", "num_heads", "n_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads", "multi_query_group_num"),
    "head_dim": ("head_dim", "d_kv"),
    "vocab_size": ("vocab_size", "padded_vocab_size"),
    "intermediate_size": ("intermediate_size", "n_inner", "d_ff", "decoder_ffn_dim", "ffn_dim"),
    "experts": ("num_local_experts", "n_routed_experts", "num_experts"),
    "max_positions": ("max_position_embeddings", "n_positions", "seq_length", "max_seq_len"),
}
# A multimodal model's config leaves out those sizes of its text model that are the family's own.
_UNSTATED = {
    "gemma3_text": {
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
    },
    "llama": {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    },
}


def read_shape(folder: Path) -> ModelShape:
    path = folder / "config.json"
    outer = read_json_config(path)
    if "builder_config" in outer or "pretrained_config" in outer:
        raise ConfigError(
            f"{folder} is a TensorRT engine, from which no reference can be made; give it as the "
            "checkpoint, and the Hugging Face model that it was built from as the model"
        )
    inner = _inner(outer, _TEXT_MODEL)
    config = {**outer, **_UNSTATED.get(str(inner.get("model_type")), {}), **inner}
    rope = {**config, **_inner(config, ("rope_scaling", "rope_parameters"))}
    windowed = config.get("use_sliding_window", True)
    with naming(path):
        sizes = {size: _first(config, names) for size, names in _NAMES.items()}
        original = _first(rope, ("original_max_position_embeddings",))
        window = _first(config, ("sliding_window",)) if windowed else None
    if isinstance(kinds := config.get("layers_block_type"), list):
        sizes["layers"] = sizes["layers"] or len(kinds) or None
    for size in ("layers", "hidden_size", "vocab_size"):
        if sizes[size] is None:
            raise ConfigError(
                f"{path} is missing, or has none of {', '.join(_NAMES[size])}; "
                "give the folder of a Hugging Face language model"
            )
    heads = sizes["heads"] = sizes["heads"] or 1
    shared = config.get("multi_query") and not config.get("new_decoder_architecture")
    sizes["kv_heads"] = 1 if shared else sizes["kv_heads"] or heads
    sizes["head_dim"] = sizes["head_dim"] or sizes["hidden_size"] // heads
    sizes["experts"] = sizes["experts"] or 0
    if "relative_attention_num_buckets" in config:
        sizes["max_positions"] = None  # T5's positions are relative, and have no end
    sizes["max_positions"] = _stretched(sizes["max_positions"], original, rope)
    halves = bool(config.get("is_encoder_decoder"))
    configs = (read_json_config(folder / "generation_config.json"), outer) if halves else ()
    forced = (one.get("forced_bos_token_id") for one in configs)
    return ModelShape(
        model_type=str(outer.get("model_type", "")),
        original_max_positions=original,
        sliding_window=window,
        encoder_decoder=halves,
        dtype=_dtype(config),
        forced_start=tuple(token for token in forced if token is not None)[:1],
        end_ids=read_end_ids(folder, folder),
        **sizes,
    )


def read_weights(folder: Path) -> WeightsConfig:
    if engine := read_engine_config(folder):
        return engine
    outer, quantised = read_json_config(folder / "config.json"), read_quant_config(folder)
    stored = quantised.recipes if quantised else Quantization()
    if not any(folder.glob("*.safetensors")):
        unknown = stored.unknown or "weights outside safetensors"
        stored = Quantization(stored.layout, unknown=unknown)
    return WeightsConfig(
        dtype=_dtype(outer) or _dtype(_inner(outer, _TEXT_MODEL)),
        quantization=quantised.quantization if quantised else None,
        kv_cache_dtype=quantised.kv_cache_dtype if quantised else None,
        stored=stored,
    )


def _dtype(config: Mapping[str, Any]) -> str | None:
    dtype = spelled(str(config.get("dtype") or config.get("torch_dtype")))
    return dtype if dtype in DTYPES else None


def _inner(config: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    found: dict[str, Any] = next((config[n] for n in names if isinstance(config.get(n), dict)), {})
    return {key: value for key, value in found.items() if value is not None}


def _first(config: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    """Some families have a list here, or -1 for none."""
    for name in names:
        size = config.get(name)
        if isinstance(size, str) and size.strip().isdigit():
            check.whole(name, size, 1)
        if isinstance(size, int | float) and size is not True and 1 <= size < 2**63:
            return int(size)
    return None


def _stretched(positions: int | None, original: int | None, rope: Mapping[str, Any]) -> int | None:
    """Qwen's users switch YaRN on by adding its factor, and leave the stated length as it was."""
    factor = rope.get("factor")
    yarn = rope.get("rope_type", rope.get("type")) == "yarn"
    if not (yarn and positions and isinstance(factor, int | float) and 1 < factor < 1e6):
        return positions
    return max(positions, int(original * factor)) if original else positions


def read_end_ids(model: Path, checkpoint: Path) -> tuple[int, ...]:
    config, extra = end_ids_by_file(model, checkpoint).values()
    return tuple(dict.fromkeys(config + extra))


def end_ids_by_file(model: Path, checkpoint: Path) -> dict[str, list[int]]:
    """A checkpoint's own. An engine or a GGUF file has no such configs, so the model's stand in."""
    own = (checkpoint / "config.json").is_file() and not read_engine_config(checkpoint)
    extra = "generation_config.json"
    folders = {"config.json": own, extra: own or (checkpoint / extra).is_file()}
    return {name: _end_ids((checkpoint if has else model) / name) for name, has in folders.items()}


def _end_ids(path: Path) -> list[int]:
    outer = read_json_config(path)
    ids = {**outer, **_inner(outer, _TEXT_MODEL)}.get("eos_token_id")
    return [token for token in (ids if isinstance(ids, list) else [ids]) if type(token) is int]
