"""Reading a model's sizes, number formats and end tokens from its Hugging Face config.json."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.deployment import ModelShape, WeightsConfig
from ..core.errors import ConfigError
from ..core.precision import DTYPES, canonical_format_name
from ..core.quantization import Quantization
from .engine_config import read_engine_config
from .quant_config import read_quant_config
from .text import prefix_errors, read_json_config
from .vision_config import takes_images

_TEXT_MODEL_SECTIONS = ("text_config", "llm_config", "language_config")
# For each size of a ModelShape, the keys under which model families state it, best first.
_SIZE_KEYS = {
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
    "max_positions": (
        *("max_position_embeddings", "n_positions", "seq_length", "max_seq_len"),
        "max_target_positions",
    ),
}
# The kernels of gated delta nets, such as Qwen3-Next's, have this chunk size. No config states it.
_DELTA_NET_CHUNK = 64
# DeepSeek-V4's indexer picks entries that each stand for this many tokens.
_TOKENS_PER_INDEXED_ENTRY = {"deepseek_v4": 4}
# A YaRN factor of this size or more is taken for nonsense, and ignored.
_MAX_YARN_FACTOR = 1e6
# A multimodal model's config leaves out those sizes of its text model that are at their defaults.
_FAMILY_DEFAULTS = {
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
    """Return the sizes and traits of the Hugging Face model in a folder, from its config.json.

    For a multimodal model they are those of its text model. A TensorRT engine, or a config without
    the basic sizes, is a ConfigError.
    """
    path = folder / "config.json"
    top_level = read_json_config(path)
    if "builder_config" in top_level or "pretrained_config" in top_level:
        raise ConfigError(
            f"{folder} is a TensorRT engine, from which no reference can be made; give it as the "
            "checkpoint, and the Hugging Face model that it was built from as the model"
        )
    text_model = _first_section(top_level, _TEXT_MODEL_SECTIONS)
    defaults = _FAMILY_DEFAULTS.get(str(text_model.get("model_type")), {})
    config = {**top_level, **defaults, **text_model}
    rope = {**config, **_first_section(config, ("rope_scaling", "rope_parameters"))}
    with prefix_errors(path):
        sizes = {size: _first_size(config, keys) for size, keys in _SIZE_KEYS.items()}
        original_positions = _first_size(rope, ("original_max_position_embeddings",))
        window = None
        if config.get("use_sliding_window", True):
            window = _first_size(config, ("sliding_window",))
        chunk = _first_size(config, ("mamba_chunk_size", "chunk_size"))
        indexer_budget = _indexer_budget(config)
    if "linear_conv_kernel_dim" in config:
        chunk = _DELTA_NET_CHUNK
    _fill_in_sizes(sizes, config, path)
    sizes["max_positions"] = _yarn_max_positions(sizes["max_positions"], original_positions, rope)
    is_encoder_decoder = bool(config.get("is_encoder_decoder"))
    return ModelShape(
        model_type=str(top_level.get("model_type", "")),
        original_max_positions=original_positions,
        sliding_window=window,
        recurrent_chunk=chunk,
        indexer_budget=indexer_budget,
        encoder_decoder=is_encoder_decoder,
        dtype=_stated_dtype(config),
        forced_start=_forced_start(folder, top_level) if is_encoder_decoder else (),
        end_ids=read_end_ids(folder, folder),
        takes_audio=top_level.get("model_type") == "whisper",
        takes_images=takes_images(folder, top_level),
        **sizes,
    )


def _indexer_budget(config: Mapping[str, Any]) -> int | None:
    """Return how many tokens the indexer of a model's sparse attention keeps, if it has one."""
    config = {**config, **_first_section(config, ("sparse_attention_config",))}
    if blocks := _first_size(config, ("index_topk_blocks", "sparse_topk_blocks")):
        return int(blocks * (_first_size(config, ("index_block_size", "sparse_block_size")) or 1))
    if entries := _first_size(config, ("index_topk", "indexer_budget")):
        return int(entries * _TOKENS_PER_INDEXED_ENTRY.get(str(config.get("model_type")), 1))
    return None


def _fill_in_sizes(sizes: dict[str, Any], config: Mapping[str, Any], path: Path) -> None:
    """Complete `sizes` in place with those that the config implies but does not state.

    It is a ConfigError if the number of layers, the hidden size or the vocabulary stays unknown.
    """
    layer_types = config.get("layers_block_type")
    if sizes["layers"] is None and isinstance(layer_types, list) and layer_types:
        sizes["layers"] = len(layer_types)
    for size in ("layers", "hidden_size", "vocab_size"):
        if sizes[size] is None:
            raise ConfigError(
                f"{path} is missing, or has none of {', '.join(_SIZE_KEYS[size])}; "
                "give the folder of a Hugging Face language model"
            )
    sizes["heads"] = sizes["heads"] or 1
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        sizes["kv_heads"] = 1
    sizes["kv_heads"] = sizes["kv_heads"] or sizes["heads"]
    sizes["head_dim"] = sizes["head_dim"] or sizes["hidden_size"] // sizes["heads"]
    sizes["experts"] = sizes["experts"] or 0
    if "relative_attention_num_buckets" in config:
        sizes["max_positions"] = None  # T5's positions are relative, so there is no limit.


def _forced_start(folder: Path, config: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the one token that a decoder such as BART's must begin with, or an empty tuple.

    generation_config.json takes precedence over the model's config.
    """
    for source in (read_json_config(folder / "generation_config.json"), config):
        token = source.get("forced_bos_token_id")
        if token is not None:
            return (token,)
    return ()


def read_weights(folder: Path) -> WeightsConfig:
    """Return the dtype and quantisation that a checkpoint's or a TensorRT engine's config files
    state.

    If the folder has no safetensors files, the format of its tensors is marked as unknown.
    """
    if engine := read_engine_config(folder):
        return engine
    config = read_json_config(folder / "config.json")
    quant_config = read_quant_config(folder)
    stored = quant_config.recipes if quant_config else Quantization()
    if not any(folder.glob("*.safetensors")):
        unknown = stored.unknown or "weights outside safetensors"
        stored = Quantization(stored.layout, unknown=unknown)
    return WeightsConfig(
        dtype=_stated_dtype(config) or _stated_dtype(_first_section(config, _TEXT_MODEL_SECTIONS)),
        quantization=quant_config.quantization if quant_config else None,
        kv_cache_dtype=quant_config.kv_cache_dtype if quant_config else None,
        stored=stored,
    )


def _stated_dtype(config: Mapping[str, Any]) -> str | None:
    """Return the float dtype that a config states, or None if it states none that we know."""
    dtype = canonical_format_name(str(config.get("dtype") or config.get("torch_dtype")))
    return dtype if dtype in DTYPES else None


def _first_section(config: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    """Return the first mapping under any of these keys, without its nulls, or an empty dict."""
    for key in keys:
        if isinstance(config.get(key), dict):
            return {name: value for name, value in config[key].items() if value is not None}
    return {}


def _first_size(config: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    """Return the first positive number that the config has under any of these keys, or None.

    Other values are skipped, as some families have a list there, or -1 for none. A number in quotes
    is a ConfigError.
    """
    for key in keys:
        size = config.get(key)
        if isinstance(size, str) and size.strip().isdigit():
            check.whole(key, size, 1)
        if isinstance(size, int | float) and size is not True and 1 <= size < 2**63:
            return int(size)
    return None


def _yarn_max_positions(
    positions: int | None, original_positions: int | None, rope: Mapping[str, Any]
) -> int | None:
    """Return the stated context length, raised to original length x factor if YaRN is on.

    Qwen's users switch YaRN on by adding its factor, and leave the stated length as it was.
    """
    if rope.get("rope_type", rope.get("type")) != "yarn":
        return positions
    factor = rope.get("factor")
    if not isinstance(factor, int | float) or not 1 < factor < _MAX_YARN_FACTOR:
        return positions
    if not positions or not original_positions:
        return positions
    return max(positions, int(original_positions * factor))


def read_end_ids(model: Path, checkpoint: Path) -> tuple[int, ...]:
    """Return a checkpoint's distinct end-of-sequence token ids, from both of its config files.

    Where the checkpoint is an engine or a GGUF file and lacks those files, the model's are read.
    """
    config_ids, generation_ids = end_ids_by_file(model, checkpoint).values()
    return tuple(dict.fromkeys(config_ids + generation_ids))


def end_ids_by_file(model: Path, checkpoint: Path) -> dict[str, list[int]]:
    """Return the end-of-sequence token ids in config.json and generation_config.json, by file name.

    The files are the checkpoint's. An engine or a GGUF file has no Hugging Face config, so the
    model's files stand in, except for a generation_config.json in the engine's folder.
    """
    is_hugging_face = (checkpoint / "config.json").is_file() and not read_engine_config(checkpoint)
    has_generation_config = (checkpoint / "generation_config.json").is_file()
    folders = {
        "config.json": checkpoint if is_hugging_face else model,
        "generation_config.json": checkpoint if is_hugging_face or has_generation_config else model,
    }
    return {name: _end_ids_in(folder / name) for name, folder in folders.items()}


def _end_ids_in(path: Path) -> list[int]:
    """Return the `eos_token_id` of one config file as a list, which is empty if there is none."""
    top_level = read_json_config(path)
    config = {**top_level, **_first_section(top_level, _TEXT_MODEL_SECTIONS)}
    ids = config.get("eos_token_id")
    if not isinstance(ids, list):
        ids = [ids]
    return [token for token in ids if type(token) is int]
