"""Finding the settings in which a checkpoint's config.json computes something else than its
model's.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Config = Mapping[str, Any]
_UNSET: Any = object()

# These keys do not change what the model computes. Every other key counts as one that does.
_HARMLESS = re.compile(
    r"""
    # Who saved the file, and how transformers runs it.
      _.* | .*_version | .*name_or_path | model_name | unsloth_.* | transformers\.js_config
    | auto_map | use_cache | cache_implementation | attn_implementation | return_dict | output_.*s
    | torchscript | tf_legacy_loss | use_bfloat16 | chunk_size_feed_forward | pretraining_tp
    # The number formats, which the checkpoint is there to change.
    | dtype | torch_dtype | quantization | quantization_config | compression_config
    # Training and classification.
    | .*dropout.* | .*pdrop | .*layerdrop | initializer_.* | init_std | gradient_checkpointing
    | .*loss.* | id2label | label2id | num_labels | problem_type | finetuning_task | summary_.*
    # The tokenizer's tokens and the end ids, which are compared by their effect.
    | (bos|eos|pad|sep)_token_id | tokenizer_class
    # Defaults for sampling, which transformers 5 moves to generation_config.json.
    | do_sample | temperature | top_p | typical_p | (min|max)_length | .*_penalty | num_beams
    | num_beam_groups | num_return_sequences | early_stopping | .*no_repeat_ngram_size
    | bad_words_ids | .*suppress_tokens | forced_(bos|eos)_token_id | remove_invalid_values
    | task_specific_params | prefix
    """,
    re.VERBOSE,
)
# A key that only one side has, even with defaults filled in, is unknown to the model's class in
# transformers. It is then only some tool's note, unless engines read such keys for any model.
_READ_BY_ENGINES = re.compile(
    r"window|chunk|sparse|rope_(theta|scaling|parameters)|rotary|max_position|max_seq|seq_length"
    r"|model_max_length|softcap|logit|_scale|multiplier|_bias|is_causal|nextn|mtp"
)
# How a checkpoint that was converted for TensorRT spells the keys that it takes over unchanged.
_ENGINE_KEYS = {
    "num_hidden_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_key_value_heads",
    "norm_epsilon": "rms_norm_eps",
    "rotary_base": "rope_parameters.rope_theta",
}
_SCALED_ROPE = ("linear", "dynamic", "llama3", "yarn")


@dataclass(frozen=True)
class ConfigChange:
    """One setting that differs, with its value in the checkpoint and in the model.

    `key` is dotted where the setting is nested. As a string it reads "KEY is X where the model has
    Y".
    """

    key: str
    checkpoint: Any
    model: Any

    def __str__(self) -> str:
        checkpoint, model = _format_value(self.checkpoint), _format_value(self.model)
        return f"{self.key} is {checkpoint} where the model has {model}"

    @property
    def unties_embeddings(self) -> bool:
        """Whether this change gives the checkpoint a separate output head, where the model ties it
        to the embeddings.
        """
        return self.key.endswith("tie_word_embeddings") and self.checkpoint is False


def agree_as_written(model: Config, checkpoint: Config) -> bool:
    """Return whether two configs, as written, agree on every key that can affect the computation.

    If they do, there is no need to fill in their defaults and compare them.
    """
    return _flatten_settings(model) == _flatten_settings(checkpoint)


def config_changes(model: Config, checkpoint: Config) -> list[ConfigChange]:
    """Return the settings that affect the computation and differ between two Hugging Face configs.

    The caller has filled in the defaults of both.
    """
    expected, actual = _flatten_settings(model), _flatten_settings(checkpoint)
    changes = [
        ConfigChange(key, actual.get(key, _UNSET), expected.get(key, _UNSET))
        for key in sorted({*expected, *actual})
    ]
    return [change for change in changes if _matters(change)]


def engine_config_changes(model: Config, engine: Config) -> list[ConfigChange]:
    """Return the sizes and RoPE settings in which a TensorRT engine's config differs from its
    model's.

    `engine` may also be the config of a converted checkpoint. An engine's length and batch limits
    are chosen when it is built, so they do not count.
    """
    expected = _flatten_settings(model)
    converted = engine.get("pretrained_config", engine)
    if not isinstance(converted, Mapping):
        return []
    candidates = [
        ConfigChange(engine_key, converted.get(engine_key), expected.get(model_key))
        for engine_key, model_key in _ENGINE_KEYS.items()
    ]
    scaling = converted.get("rotary_scaling")
    if isinstance(scaling, Mapping):
        candidates += [
            ConfigChange(f"rotary_scaling.{key}", value, expected.get(f"rope_parameters.{key}"))
            for key, value in scaling.items()
        ]
    changes = [
        change
        for change in candidates
        if _is_number(change.checkpoint) and _is_number(change.model) and _matters(change)
    ]
    rope_type = expected.get("rope_parameters.rope_type")
    if "rotary_scaling" in converted and not scaling and rope_type in _SCALED_ROPE:
        changes.append(ConfigChange("rotary_scaling", None, rope_type))
    return changes


def _flatten_settings(config: Config, prefix: str = "") -> dict[str, Any]:
    """Return a config's settings as a flat dict with dotted keys, each of which begins with
    `prefix`.

    Keys that cannot affect the computation are left out, and RoPE's settings get one spelling.
    """
    settings: dict[str, Any] = {}
    if "rope_parameters." not in prefix:
        config = _with_rope_parameters(config)
    for key, value in config.items():
        if _HARMLESS.fullmatch(key):
            continue
        if isinstance(value, Mapping):
            settings |= _flatten_settings(value, f"{prefix}{key}.")
        else:
            settings[f"{prefix}{key}"] = value
    return settings


def _with_rope_parameters(config: Config) -> Config:
    """Return the config with all RoPE settings under `rope_parameters`, as transformers 5 saves
    them.
    """
    rope = {"rope_theta": config["rope_theta"]} if config.get("rope_theta") else {}
    for key in ("rope_parameters", "rope_scaling"):
        if isinstance(config.get(key), Mapping):
            rope |= config[key]
    if "type" in rope:
        rope.setdefault("rope_type", rope.pop("type"))
    if rope.get("rope_type") == "default":
        del rope["rope_type"]
    spellings = ("rope_theta", "rope_scaling", "rope_parameters")
    others = {key: value for key, value in config.items() if key not in spellings}
    return {**others, "rope_parameters": rope}


def _matters(change: ConfigChange) -> bool:
    """Return whether the two values of a setting would make the model compute differently.

    If only one side has the key, it matters only if it is switched on and is one that engines read.
    """
    if change.checkpoint is not _UNSET and change.model is not _UNSET:
        return not _nearly_equal(change.checkpoint, change.model)
    value = change.model if change.checkpoint is _UNSET else change.checkpoint
    return value is not None and value is not False and bool(_READ_BY_ENGINES.search(change.key))


def _is_number(value: Any) -> bool:
    """Return whether the value is an int or a float, and not a bool."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def _nearly_equal(first: Any, second: Any) -> bool:
    """Return whether two values are equal, allowing numbers to differ by float32's rounding
    error.
    """
    if _is_number(first) and _is_number(second):
        return first == second or math.isclose(first, second, rel_tol=1e-7)
    return bool(first == second)


def _format_value(value: Any) -> str:
    """Return a setting's value as truncated JSON for a message, or "unset" if the config
    lacks it.
    """
    return "unset" if value is _UNSET else f"{json.dumps(value):.120}"
