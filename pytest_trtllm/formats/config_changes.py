"""Where a checkpoint's config.json describes another computation than its model's."""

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
# transformers. It is then a tool's remark, unless it is of a kind that engines read for any model.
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
    """One setting with its two values. `key` is dotted where the setting is nested."""

    key: str
    checkpoint: Any
    model: Any

    def __str__(self) -> str:
        return f"{self.key} is {_shown(self.checkpoint)} where the model has {_shown(self.model)}"

    @property
    def unties_embeddings(self) -> bool:
        """Whether the checkpoint has an output head of its own, where the model has none."""
        return self.key.endswith("tie_word_embeddings") and self.checkpoint is False


def spelled_alike(model: Config, checkpoint: Config) -> bool:
    """Return whether two files agree on every key that matters, with no need for defaults."""
    return _settings(model) == _settings(checkpoint)


def config_changes(model: Config, checkpoint: Config) -> list[ConfigChange]:
    """Return the settings in which two Hugging Face configs differ, their defaults filled in."""
    expected, actual = _settings(model), _settings(checkpoint)
    changes = [
        ConfigChange(key, actual.get(key, _UNSET), expected.get(key, _UNSET))
        for key in sorted({*expected, *actual})
    ]
    return [change for change in changes if _matters(change)]


def engine_config_changes(model: Config, engine: Config) -> list[ConfigChange]:
    """Return the settings in which a TensorRT engine or checkpoint differs from its model.

    An engine's limits are chosen when it is built, so they are no difference.
    """
    expected = _settings(model)
    converted = engine.get("pretrained_config", engine)
    if not isinstance(converted, Mapping):
        return []
    stated = {key: (converted.get(key), expected.get(name)) for key, name in _ENGINE_KEYS.items()}
    scaling = converted.get("rotary_scaling")
    if isinstance(scaling, Mapping):
        for key, value in scaling.items():
            stated[f"rotary_scaling.{key}"] = value, expected.get(f"rope_parameters.{key}")
    changes = [
        ConfigChange(key, actual, wanted)
        for key, (actual, wanted) in stated.items()
        if _is_number(actual) and _is_number(wanted) and not _equal(actual, wanted)
    ]
    rope_type = expected.get("rope_parameters.rope_type")
    if "rotary_scaling" in converted and not scaling and rope_type in _SCALED_ROPE:
        changes.append(ConfigChange("rotary_scaling", None, rope_type))
    return changes


def _settings(config: Config, prefix: str = "") -> dict[str, Any]:
    """Return the settings that can matter by their dotted keys, with one spelling for RoPE."""
    settings: dict[str, Any] = {}
    if "rope_parameters." not in prefix:
        config = _with_rope_parameters(config)
    for key, value in config.items():
        if _HARMLESS.fullmatch(key):
            continue
        if isinstance(value, Mapping):
            settings |= _settings(value, f"{prefix}{key}.")
        else:
            settings[f"{prefix}{key}"] = value
    return settings


def _with_rope_parameters(config: Config) -> Config:
    """Return the config with RoPE spelled as transformers 5 saves it."""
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
    if change.checkpoint is not _UNSET and change.model is not _UNSET:
        return not _equal(change.checkpoint, change.model)
    value = change.model if change.checkpoint is _UNSET else change.checkpoint
    return value is not None and value is not False and bool(_READ_BY_ENGINES.search(change.key))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _equal(first: Any, second: Any) -> bool:
    """Return whether two values are equal, if only after a round trip through float32."""
    if _is_number(first) and _is_number(second):
        return first == second or math.isclose(first, second, rel_tol=1e-7)
    return bool(first == second)


def _shown(value: Any) -> str:
    return "unset" if value is _UNSET else f"{json.dumps(value):.120}"
