"""Check that the settings that transformers loaded are those of config.json.

A wrong size fails when the weights load. These settings fail silently: the model runs with a
default in place of the file's value.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

# Settings that no weight's shape depends on, and that no config class derives from another.
_SCALARS = re.compile(
    r".*(_eps|_epsilon|_softcapping|_multiplier)|query_pre_attn_scalar|logit_scale|logits_scaling"
    r"|routed_scaling_factor|num_experts_per_tok|norm_topk_prob"
)
# Other names that some families have for an entry of `rope_parameters`.
_ROPE_NAMES = {
    "rotary_emb_base": "rope_theta",
    "rope_local_base_freq": "rope_theta",
    "local_rope_theta": "rope_theta",
    "global_rope_theta": "rope_theta",
    "compress_rope_theta": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
}
_TOP_LEVEL_ROPE = {
    "rope_theta", "partial_rotary_factor", "original_max_position_embeddings", *_ROPE_NAMES,
}  # fmt: skip
# These have RoPE settings for each type of layer, but one rope_theta in the file is for all.
_SHARED_THETA_MODEL_TYPES = ("olmo3",)
# Values that mean the same as leaving the setting out.
_NEUTRAL = (("partial_rotary_factor", 1), ("factor", 1))


class _Setting(NamedTuple):
    """A value that config.json states, and the values that the loaded model has for that name."""

    name: str
    stated: Any
    loaded: list[Any]


def misread_setting(folder: str, config: Any) -> str | None:
    """Return a sentence about a value of the folder's config.json that is not in effect.

    `config` is what transformers loaded from it. None means that every checked value is in effect.
    """
    path = Path(folder, "config.json")
    stored = json.loads(path.read_text(encoding="utf-8-sig"))
    stored = stored.get("text_config") or stored
    text_config = config.get_text_config()
    for name, stated, loaded in (*_scalars(stored, text_config), *_rope(stored, text_config)):
        if not any(_same(stated, value) for value in loaded):
            instead = f"uses {' and '.join(map(str, loaded))}" if loaded else "ignores it"
            problem = f"{path} sets {name} to {stated}, but the loaded model {instead}"
            if stored.get("rope_parameters") and stored.get("rope_scaling"):
                problem += ". Move the entries of its rope_scaling into its rope_parameters"
            return problem
    return None


def _same(stated: Any, loaded: Any) -> bool:
    """Return whether two settings are equal, to a relative 1e-6 if they are numbers."""
    if isinstance(stated, int | float) and isinstance(loaded, int | float):
        return math.isclose(stated, loaded, rel_tol=1e-6)
    return stated == loaded


def _scalars(stored: Mapping[str, Any], config: Any) -> Iterator[_Setting]:
    """Yield each epsilon, soft cap and multiplier in the file, with its value in `config`."""
    for name, stated in stored.items():
        loaded = vars(config).get(name)
        if _SCALARS.fullmatch(name) and all(isinstance(x, int | float) for x in (stated, loaded)):
            yield _Setting(name, stated, [loaded])


def _rope(stored: Mapping[str, Any], config: Any) -> Iterator[_Setting]:
    """Yield each RoPE setting in the file, with the values that `config` has under its name."""
    attributes = dict(vars(config))
    # transformers 4 keeps an unknown key as an attribute, where no model reads it.
    if not hasattr(config, "standardize_rope_params"):
        attributes.pop("rope_parameters", None)
    in_effect = list(_rope_settings(attributes))
    if not any(name == "rope_theta" for name, _ in in_effect):
        return  # The model has no RoPE, or a base that is fixed in its code.
    # A file that has both spellings was saved by transformers 5, which reads the newer one.
    newer = stored.get("rope_parameters")
    for name, stated in _rope_settings({"rope_parameters": newer} if newer else stored):
        loaded = [value for other, value in in_effect if other == name]
        if name == "rope_theta" and not newer and config.model_type in _SHARED_THETA_MODEL_TYPES:
            yield from (_Setting(f"RoPE's {name}", stated, [value]) for value in loaded)
        # Config classes convert some older settings, so that nothing is left under their names.
        elif (loaded or newer) and (name, stated) not in _NEUTRAL:
            yield _Setting(f"RoPE's {name}", stated, loaded)


def _rope_settings(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each RoPE setting, in either spelling and of any layer type."""
    top_level = {name: value for name, value in config.items() if name in _TOP_LEVEL_ROPE}
    for settings in (top_level, config.get("rope_scaling"), config.get("rope_parameters")):
        yield from _leaves(settings)


def _leaves(settings: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each number and list in nested RoPE settings.

    A family's own name for a number is replaced by the standard one.
    """
    if not isinstance(settings, Mapping):
        return
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _leaves(value)
        elif isinstance(value, int | float):
            yield _ROPE_NAMES.get(name) or name, value
        elif isinstance(value, list | tuple):
            yield name, list(value)
