"""Cutting a model's config down to fewer layers, among which is one of each kind."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from ...core.errors import ConfigError

# The names that families have for their number of layers.
_LAYER_COUNTS = (
    "num_hidden_layers", "n_layer", "num_layers", "num_decoder_layers", "encoder_layers",
    "decoder_layers",
)  # fmt: skip
# These say how many of the first layers, or of the last, are of another kind.
_LEADING_COUNTS = ("first_k_dense_replace", "num_dense_layers", "num_hash_layers")
_TRAILING_COUNTS = ("num_kv_shared_layers",)
_EDGE_COUNTS = (*_LEADING_COUNTS, *_TRAILING_COUNTS)
# These say that one layer in so many has full attention.
_PERIODS = ("full_attention_interval", "sliding_window_pattern")
# A per-layer setting with more distinct values than this is a size, and not a kind of layer.
_MAX_KINDS = 4
# A per-layer list may have this many more entries, for layers that only speculation uses.
_MAX_EXTRA_LAYERS = 3


def cut(stored: dict[str, Any], loaded: Mapping[str, Any], layers: int) -> None:
    """Change the config `stored`, in place, to have at most `layers` layers and one of each kind.

    `loaded` is the same config with the defaults that transformers fills in.
    """
    total = _layer_count(stored, loaded)
    stored |= {name: min(stored[name], layers) for name in _LAYER_COUNTS if stored.get(name)}
    if total <= layers:
        return
    if stored.keys().isdisjoint(_LAYER_COUNTS):
        stored["num_hidden_layers"] = layers
    settings = {**loaded, **stored}
    per_layer = {}
    for name, value in settings.items():
        if values := _values_by_layer(name, value, total):
            per_layer[name] = values
    kept = _layers_to_keep(per_layer, total, layers)
    for name, values in per_layer.items():
        kept_values = [values[index] for index in kept]
        default_still_fits = kept_values == values[:layers] and name not in _EDGE_COUNTS
        if name in stored or not default_still_fits:
            stored[name] = _as_setting(name, settings[name], kept_values)
    layer_types = stored.get("layer_types") or ()
    if "full_attention" in layer_types and kept[-1] >= layers:
        period = layer_types.index("full_attention") + 1
        stored |= {name: period for name in _PERIODS if type(stored.get(name)) is int}


def _layer_count(stored: Mapping[str, Any], loaded: Mapping[str, Any]) -> int:
    """Return the model's number of layers, from its config file or else from the loaded config."""
    for config in (stored, loaded):
        for name in _LAYER_COUNTS:
            if config.get(name):
                return config[name]
    return len(loaded.get("layers_block_type") or ())


def _is_index_list(name: str, value: Any) -> bool:
    """Return whether a setting is an ascending list of layer indices, by its name and value."""
    return (
        isinstance(value, list)
        and all(type(item) is int for item in value)
        and name.endswith(("_layers", "_layer_ids", "_layer_indices"))
        and all(earlier < later for earlier, later in pairwise(value))
    )


def _values_by_layer(name: str, value: Any, total: int) -> list[Any] | None:
    """Return what a setting says of each of the `total` layers, or None if it is not per layer.

    A count of first or last layers, and a list of indices, give a boolean for each layer.
    """
    indices = range(total)
    if name in _LEADING_COUNTS and type(value) is int:
        return [index < value for index in indices]
    if name in _TRAILING_COUNTS and type(value) is int:
        return [index >= total - value for index in indices]
    if name == "per_layer_config" and value:
        overrides = {int(key): value[key] for key in value}
        return [overrides.get(index) for index in indices]
    if value and _is_index_list(name, value):
        return [index in value for index in indices]
    is_list = isinstance(value, list) and "token" not in name and "section" not in name
    is_pattern = isinstance(value, str) and "pattern" in name
    if (is_list or is_pattern) and total <= len(value) <= total + _MAX_EXTRA_LAYERS:
        return list(value[:total])
    return None


def _as_setting(name: str, original: Any, values: list[Any]) -> Any:
    """Return one value for each layer in the form that the `original` setting has.

    That is a count, a mapping by index, a list of indices, a pattern string or a plain list.
    """
    if isinstance(original, int):
        return sum(values)
    if isinstance(original, Mapping):
        return {str(index): overrides for index, overrides in enumerate(values) if overrides}
    if _is_index_list(name, original):
        return [index for index, is_listed in enumerate(values) if is_listed]
    return "".join(values) if isinstance(original, str) else values


def _layers_to_keep(per_layer: Mapping[str, Sequence[Any]], total: int, layers: int) -> list[int]:
    """Return the sorted indices of `layers` layers: the first of each kind, then the earliest.

    `per_layer` has each setting's value for every layer. Raise ConfigError if `layers` is too few.
    """
    needed = set()
    for name, values in per_layer.items():
        first_of_each_kind = {values.index(value) for value in values}
        if name in _TRAILING_COUNTS and values[-1]:
            needed.add(total - 1)
        elif 1 < len(first_of_each_kind) <= _MAX_KINDS:
            if layers == 1 and "attention" not in str(values):
                # A lone layer may as well be of the later kind, which has the experts.
                needed.add(max(first_of_each_kind))
            else:
                needed |= first_of_each_kind
    if len(needed) > layers:
        raise ConfigError(
            f"layers is {layers}, but one layer of each kind that the model has takes "
            f"{len(needed)}; set layers to {len(needed)} or more"
        )
    others = [index for index in range(total) if index not in needed]
    return sorted([*needed, *others][:layers])
