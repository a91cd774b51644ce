"""Applying the probes of core/probes.py to the oracle's model.

No planted fault uses this code, so a test in which a probe names a fault compares two independent
implementations.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import transformers

from ...core.probes import KNOWN_FAULTS
from ..transformers import anatomy
from ..transformers.engine import Engine
from . import rope_pairs

_INT8_MAX = 127
# A sliding window of this many tokens hides nothing.
_ENDLESS_WINDOW = 1 << 30
# Engines fuse the matrices of each of these groups into one.
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
# Engines leave the routers of a mixture of experts, which have these names, unquantised.
_ROUTERS = {"gate", "router"}


class Fp8Weights(NamedTuple):
    """A way to round weights to FP8.

    `block` is the rows and columns that share a scale, where 0 is all of them. With `fused`, the
    matrices that engines fuse share one scale.
    """

    block: tuple[int, int] = (0, 0)
    fused: bool = False


class Fp8Cache(NamedTuple):
    """A way to round the KV cache to FP8, with a scale of 1.

    `in_prefill` says that a prefill reads its own keys and values from the cache too, and `queries`
    that the attention kernel also rounds the queries.
    """

    dtype: Any = torch.float8_e4m3fn
    in_prefill: bool = False
    queries: bool = False


class AppliedProbes(ExitStack):
    """Applies probes, which are small known faults, to an engine's model until the exit.

    Each probe is the method of its name. It returns the model's value of the number that it
    changes, 1.0 if there is no such number, or None if the model lacks what it would change.
    `decode_starts` has the position at which each row of the batch begins to decode.
    """

    def __init__(self, engine: Engine, decode_starts: Sequence[int]) -> None:
        super().__init__()
        self.engine = engine
        self.model = engine.model
        self.decode_starts = decode_starts

    def apply(self, name: str, setting: Any = None) -> float | None:
        """Apply the probe of this name, and return the model's value of the number that it changes.

        None means that the probe does not apply to this model. `setting` is the argument of the
        probe's method, and by default its factor.
        """
        method = getattr(self, name.replace("-", "_"))
        return method(KNOWN_FAULTS[name].factor if setting is None else setting)

    def _patch(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of `owner`, and restore it at the exit."""
        self.enter_context(patch.object(owner, name, value))

    def _change_numbers(self, names: Sequence[str], change: Callable[[Any], Any]) -> float | None:
        """Apply `change` to every numeric attribute with one of the names, in modules and configs.

        Return the original value of the last of them, or None if there is none.
        """
        attributes = [
            (owner, name, vars(owner)[name])
            for owner in (*self.model.modules(), *anatomy.configs(self.model))
            for name in names
            if isinstance(vars(owner).get(name), int | float)
        ]
        original = None
        for owner, name, value in attributes:
            self._patch(owner, name, change(value))
            original = float(value)
        return original

    def attention_scale(self, factor: float) -> float | None:
        """Multiply the scale of the attention scores by `factor`. Return the original, if any."""
        return self._change_numbers(["scaling"], lambda scale: scale * factor)

    def attention_cap(self, factor: float) -> float | None:
        """Multiply the attention scores' soft cap by `factor`. Return the original, if any."""
        return self._change_numbers(["attn_logit_softcapping"], lambda cap: cap * factor)

    def logit_cap(self, factor: float) -> float | None:
        """Multiply the final logits' soft cap by `factor`. Return the original, if any."""
        return self._change_numbers(["final_logit_softcapping"], lambda cap: cap * factor)

    def norm_epsilon(self, factor: float) -> float | None:
        """Multiply every norm's epsilon by `factor`. Return the original, if any."""
        return self._change_numbers(["eps", "variance_epsilon"], lambda epsilon: epsilon * factor)

    def window(self, tokens: float) -> float | None:
        """Widen the sliding window by so many tokens. Return its original width, if it has one."""
        return self._change_numbers(["sliding_window"], lambda width: width and width + int(tokens))

    def no_window(self, _: float) -> float | None:
        """Make the sliding window hide no token. Return its original width, if it has one."""
        return self.window(_ENDLESS_WINDOW)

    def router_norm(self, _: float) -> float | None:
        """Flip whether routers normalise their top-k weights. Return the original, if any."""
        return self._change_numbers(["norm_topk_prob"], lambda normalises: not normalises)

    def router_bias(self, _: float) -> float | None:
        """Zero each router's score correction bias. Return 1.0, or None if no router has one."""
        routers = [m for m in self.model.modules() if hasattr(m, "e_score_correction_bias")]
        for router in routers:
            bias = router.e_score_correction_bias
            self.callback(setattr, bias, "data", bias.data)
            bias.data = torch.zeros_like(bias)
        return 1.0 if routers else None

    def rope_base(self, factor: float) -> float | None:
        """Multiply RoPE's base, theta, by `factor`. Return the largest original, if any."""
        return self._change_rope(("rope_theta", "rotary_emb_base"), factor)

    def rope_factor(self, factor: float) -> float | None:
        """Multiply RoPE's scaling factor by `factor`. Return the largest original, if any."""
        return self._change_rope(("factor",), factor)

    def _change_rope(self, keys: Sequence[str], factor: float) -> float | None:
        """Multiply the RoPE settings named in `keys` by `factor`. Return the largest original.

        None means that the model has none of them.
        """
        originals: list[float] = []

        def changed(settings: Mapping[str, Any]) -> dict[str, Any]:
            """Return the settings with `keys` multiplied at any depth, and note their originals."""
            matched = {key: settings[key] for key in keys if settings.get(key)}
            originals.extend(matched.values())
            nested = {k: changed(v) for k, v in settings.items() if isinstance(v, Mapping)}
            return {**settings, **nested, **{key: value * factor for key, value in matched.items()}}

        self._rebuild_rope(changed)
        return max(originals, default=None)

    def rope_unscaled(self, _: float) -> float | None:
        """Switch off RoPE's scaling, such as YaRN. Return 1.0, or None if the model has none."""

        def unscaled(settings: Mapping[str, Any]) -> dict[str, Any]:
            """Return the settings with the default type of RoPE at any depth."""
            nested = {k: unscaled(v) for k, v in settings.items() if isinstance(v, Mapping)}
            types = {key: "default" for key in ("rope_type", "type") if key in settings}
            return {**settings, **nested, **types}

        return 1.0 if self._rebuild_rope(unscaled) else None

    def rope_layers(self, layer_type: str) -> float | None:
        """Give all layers the RoPE of those of `layer_type`, such as "full_attention".

        Return 1.0, or None if the config does not give the types of layer different settings.
        """

        def uniform(settings: Mapping[str, Any]) -> dict[str, Any]:
            """Return the settings with those of `layer_type` for each type of layer."""
            by_type = settings.get("rope_parameters") or {}
            if not by_type.get(layer_type):
                return dict(settings)
            return {**settings, "rope_parameters": dict.fromkeys(by_type, by_type[layer_type])}

        return 1.0 if self._rebuild_rope(uniform) else None

    def rope_pairs(self, pairs: str) -> float | None:
        """Make RoPE rotate these pairs of channels, if the model's own rotates the other kind.

        Return 1.0, or None if the model has no RoPE that can be changed so.
        """
        width = rope_pairs.rotated_width(self.model)
        rotations = list(rope_pairs.rotations(self.model))
        if not width or not rotations:
            return None
        for source, name in rotations:
            self._patch(source, name, rope_pairs.with_pairs(getattr(source, name), pairs, width))
        return 1.0

    def _rebuild_rope(self, change: Callable[[Mapping[str, Any]], dict[str, Any]]) -> bool:
        """Apply `change` to each rotary embedding's settings, and return whether any has changed.

        Each is built anew from a changed config, as a scaled one depends on all of its settings.
        """
        is_changed = False
        for module in self.model.modules():
            if type(module).__name__.endswith("RotaryEmbedding") and hasattr(module, "config"):
                config = copy.copy(module.config)
                rope = {k: v for k, v in vars(config).items() if k.startswith(("rope", "rotary"))}
                changed_rope = change(rope)
                is_changed |= changed_rope != rope
                vars(config).update(changed_rope)
                self._patch(module, "forward", type(module)(config).to(self.model.device).forward)
        return is_changed

    def embedding_scale(self, factor: float) -> float | None:
        """Multiply the input embeddings by `factor`, and return 1.0."""
        table = self.model.get_input_embeddings()
        self.enter_context(table.register_forward_hook(lambda _, __, output: output * factor))
        return 1.0

    def lora_scale(self, factor: float) -> float | None:
        """Multiply every adapter's scale by `factor`. Return 1.0, or None if none is in use."""
        self._patch(self.engine.adapters, "gain", factor)
        return 1.0 if self.engine.adapters.in_use else None

    def position(self, offset: float) -> float | None:
        """Add `offset` to the position id of every token after the prompt, and return 1.0."""

        def shift(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
            """Shift the position ids in `kwargs` from each row's first decoded token on."""
            positions = kwargs.get("position_ids")
            if positions is not None:
                is_decoded = positions >= positions.new_tensor(self.decode_starts)[:, None]
                kwargs["position_ids"] = positions + int(offset) * is_decoded

        self.enter_context(self.model.register_forward_pre_hook(shift, with_kwargs=True))
        return 1.0

    def activation(self, _: float) -> float | None:
        """Replace SiLU by GELU, and either form of GELU (exact or tanh) by the other.

        Return 1.0, or None if the model has none of these activations.
        """
        gelu = torch.nn.functional.gelu
        is_changed = False
        for module in self.model.modules():
            name = type(module).__name__.upper()
            if "GELU" in name or "SILU" in name:
                form = "tanh" if name in ("GELU", "GELUACTIVATION") else "none"
                self._patch(module, "forward", lambda x, form=form: gelu(x, approximate=form))
                is_changed = True
        return 1.0 if is_changed else None

    def fp8_weights(self, way: Fp8Weights) -> float | None:
        """Round the matrices and stacked experts in the model's layers to FP8, and return 1.0.

        Each is rounded only while its module runs, as it may be offloaded until then.
        """
        for layer in anatomy.layers(self.model):
            for path, module in layer.named_modules():
                parent_path, _, name = path.rpartition(".")
                if _ROUTERS & set(path.split(".")):
                    continue
                parent = layer.get_submodule(parent_path)
                group = next((group for group in _FUSED if way.fused and name in group), ())
                fused = [getattr(parent, other) for other in group if hasattr(parent, other)]
                dimensions = 2 if isinstance(module, anatomy.LINEARS) else 3
                for weight_name, weight in module.named_parameters(recurse=False):
                    if weight.ndim == dimensions:
                        rounded = partial(_fp8_matrices, block=way.block, fused=fused)
                        self._replace_weight(module, weight_name, rounded)
        return 1.0

    def _replace_weight(self, module: Any, name: str, change: Callable[[Any], Any]) -> None:
        """Make the module run with `change(weight)` in place of its parameter of this name."""
        forward = module.forward

        def changed_forward(*args: Any, **kwargs: Any) -> Any:
            """Run the module with the changed weight, and then put the original back."""
            weight = getattr(module, name)
            setattr(module, name, torch.nn.Parameter(change(weight), requires_grad=False))
            try:
                return forward(*args, **kwargs)
            finally:
                setattr(module, name, weight)

        self._patch(module, "forward", changed_forward)

    def fp8_kv(self, setting: Fp8Cache | float) -> float | None:
        """Round the KV cache to FP8, and return 1.0. A number stands for the default way."""
        way = setting if isinstance(setting, Fp8Cache) else Fp8Cache()
        rounded = partial(_fp8, dtype=way.dtype)
        if way.queries:
            attention = torch.nn.functional.scaled_dot_product_attention
            self._patch(
                torch.nn.functional,
                "scaled_dot_product_attention",
                lambda query, *args, **kwargs: attention(rounded(query), *args, **kwargs),
            )
        return self._round_cache(rounded, way.in_prefill)

    def int8_kv(self, _: float) -> float | None:
        """Round the KV cache to INT8 with a scale for each token and head, and return 1.0."""

        def round_to_int8(x: Any) -> Any:
            """Return `x` rounded to INT8 and dequantised, with a scale for each last-axis row."""
            scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / _INT8_MAX
            return (x / scale).round() * scale

        return self._round_cache(round_to_int8)

    def _round_cache(self, rounded: Callable[[Any], Any], in_prefill: bool = False) -> float:
        """Pass the KV cache's keys and values through `rounded`, and return 1.0.

        Unless `in_prefill`, a prefill attends to its own exact values, and only what follows it to
        the rounded ones. They are rounded again as they are read, because the prefill may have run
        before this probe.
        """
        update = transformers.DynamicCache.update

        def lossy_update(cache: Any, keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
            """Append rounded keys and values to the cache, and return those to attend to."""
            cached = update(cache, rounded(keys), rounded(values), *args, **kwargs)
            is_exact = not in_prefill and cached[0].shape == keys.shape
            return (keys, values) if is_exact else tuple(map(rounded, cached))

        self._patch(transformers.DynamicCache, "update", lossy_update)
        return 1.0


def _fp8(x: Any, dtype: Any = torch.float8_e4m3fn) -> Any:
    """Return `x` rounded to an FP8 type with a scale of 1, in its own dtype."""
    largest = torch.finfo(dtype).max
    return x.clamp(-largest, largest).to(dtype).to(x.dtype)


def _fp8_matrices(weight: Any, block: tuple[int, int], fused: Sequence[Any]) -> Any:
    """Return a matrix, or a stack of them, rounded to FP8 with a scale for each block.

    If `fused` has any linear layers, the largest of all their weights sets the scale instead.
    """
    height, width = weight.shape[-2:]
    rows, columns = block[0] or height, block[1] or width
    padded = torch.nn.functional.pad(weight, (0, -width % columns, 0, -height % rows))
    # The last axis and the third from last run within a block.
    blocks = padded.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
    if fused:
        largest = max(linear.weight.abs().max() for linear in fused)
    else:
        largest = blocks.abs().amax((-3, -1), keepdim=True)
    scale = largest.clamp(min=1e-12) / torch.finfo(torch.float8_e4m3fn).max
    return (_fp8(blocks / scale) * scale).reshape(padded.shape)[..., :height, :width]
