"""A config with fewer layers, among which is one of each kind."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from ...core.errors import ConfigError

_COUNTS = (
    "num_hidden_layers", "n_layer", "num_layers", "num_decoder_layers", "encoder_layers",
    "decoder_layers",
)  # fmt: skip
# How many of the first layers, or of the last, are of another kind.
_FIRST = ("first_k_dense_replace", "num_dense_layers", "num_hash_layers")
_LAST = ("num_kv_shared_layers",)
# Every so many layers, one has full attention.
_PERIODS = ("full_attention_interval", "sliding_window_pattern")
# A setting with more values is a size, and no kind.
_MOST_KINDS = 4


def cut(stored: dict[str, Any], loaded: Mapping[str, Any], layers: int) -> None:
    """`loaded` is the same config as transformers completes it."""
    counts = (one[name] for one in (stored, loaded) for name in _COUNTS if one.get(name))
    total = next(counts, len(loaded.get("layers_block_type") or ()))
    stored |= {name: min(stored[name], layers) for name in _COUNTS if stored.get(name)}
    if total <= layers:
        return
    stored |= {} if stored.keys() & set(_COUNTS) else {_COUNTS[0]: layers}
    settings = {**loaded, **stored}
    each = {n: found for n in settings if (found := _by_layer(n, settings[n], total))}
    kept = _chosen(each, total, layers)
    for name, values in each.items():
        own, value = [values[at] for at in kept], settings[name]
        if name not in stored and own == values[:layers] and name not in (*_FIRST, *_LAST):
            continue
        if isinstance(value, int):
            stored[name] = sum(own)
        elif isinstance(value, Mapping):
            stored[name] = {str(at): changes for at, changes in enumerate(own) if changes}
        elif _are_indices(name, value):
            stored[name] = [at for at, listed in enumerate(own) if listed]
        else:
            stored[name] = "".join(own) if isinstance(value, str) else own
    if "full_attention" in (kinds := stored.get("layer_types") or ()) and kept[-1] >= layers:
        period = kinds.index("full_attention") + 1
        stored |= {name: period for name in _PERIODS if type(stored.get(name)) is int}


def _are_indices(name: str, value: Any) -> bool:
    numbers = isinstance(value, list) and all(type(item) is int for item in value)
    return (
        numbers
        and name.endswith(("_layers", "_layer_ids", "_layer_indices"))
        and all(a < b for a, b in pairwise(value))
    )


def _by_layer(name: str, value: Any, total: int) -> list[Any] | None:
    """What a setting says of each layer, if it is such a one."""
    if name in (*_FIRST, *_LAST) and type(value) is int:
        return [at < value if name in _FIRST else at >= total - value for at in range(total)]
    if name == "per_layer_config" and value:
        return [{int(key): value[key] for key in value}.get(at) for at in range(total)]
    if value and _are_indices(name, value):
        return [at in value for at in range(total)]
    listed = isinstance(value, list) and "token" not in name and "section" not in name
    # Some list a layer for speculation too.
    fits = (listed or (isinstance(value, str) and "pattern" in name)) and 0 <= len(
        value
    ) - total < 4
    return list(value[:total]) if fits else None


def _chosen(each: Mapping[str, Sequence[Any]], total: int, layers: int) -> list[int]:
    """The first of each kind, and then the first of all."""
    needed = set()
    for name, values in each.items():
        firsts = {values.index(value) for value in values}
        if name in _LAST and values[-1]:
            needed.add(total - 1)
        elif 1 < len(firsts) <= _MOST_KINDS:
            # A lone layer may as well have the experts.
            needed |= {max(firsts)} if layers == 1 and "attention" not in str(values) else firsts
    if len(needed) > layers:
        raise ConfigError(
            f"layers is {layers}, but one layer of each kind that the model has takes "
            f"{len(needed)}; set layers to {len(needed)} or more"
        )
    return sorted([*needed, *(at for at in range(total) if at not in needed)][:layers])
