"""The probes of core/probes.py, made on the oracle's model. No planted fault uses this code."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
import transformers

from ...core.probes import MATRIX_GAIN, PROBES
from ..transformers import anatomy
from ..transformers.engine import Engine
from . import gains


class Changes(ExitStack):
    """They last until the exit. Each gives the model's own number, or None if it has no such part.

    `starts` is the position at which each row begins to decode.
    """

    def __init__(self, engine: Engine, starts: Sequence[int]) -> None:
        super().__init__()
        self.engine, self.model, self.starts = engine, engine.model, starts

    def make(self, name: str) -> float | None:
        """A probe by its name, or a change of gain by its label."""
        if name in PROBES:
            return getattr(self, name.replace("-", "_"))(PROBES[name].factor)
        part = next(part for part in gains.parts(self.model) if name in part.labels)
        gain = 0.0 if part.heads else MATRIX_GAIN
        each = torch.tensor([[gain if label == name else 1 for label in part.labels]])
        self.enter_context(part.scaled(each))
        return 1.0

    def _set(self, owner: Any, name: str, value: Any) -> None:
        self.enter_context(patch.object(owner, name, value))

    def _numbers(self, names: Sequence[str], change: Callable[[Any], Any]) -> float | None:
        found = [
            (owner, name, vars(owner)[name])
            for owner in (*self.model.modules(), *anatomy.configs(self.model))
            for name in names
            if isinstance(vars(owner).get(name), int | float)
        ]
        for owner, name, value in found:
            self._set(owner, name, change(value))
        return float(found[-1][2]) if found else None

    def attention_scale(self, factor: float) -> float | None:
        return self._numbers(["scaling"], lambda own: own * factor)

    def attention_cap(self, factor: float) -> float | None:
        return self._numbers(["attn_logit_softcapping"], lambda own: own * factor)

    def logit_cap(self, factor: float) -> float | None:
        return self._numbers(["final_logit_softcapping"], lambda own: own * factor)

    def norm_epsilon(self, factor: float) -> float | None:
        return self._numbers(["eps", "variance_epsilon"], lambda own: own * factor)

    def window(self, _: float) -> float | None:
        return self._numbers(["sliding_window"], lambda own: own and own + 1)

    def router_norm(self, _: float) -> float | None:
        return self._numbers(["norm_topk_prob"], lambda own: not own)

    def router_bias(self, _: float) -> float | None:
        routers = [m for m in self.model.modules() if hasattr(m, "e_score_correction_bias")]
        for bias in (router.e_score_correction_bias for router in routers):
            self.callback(setattr, bias, "data", bias.data)
            bias.data = torch.zeros_like(bias)
        return 1.0 if routers else None

    def rope_base(self, factor: float) -> float | None:
        return self._rope(("rope_theta", "rotary_emb_base"), factor)

    def rope_factor(self, factor: float) -> float | None:
        return self._rope(("factor",), factor)

    def _rope(self, keys: Sequence[str], factor: float) -> float | None:
        """Each table is made anew from a changed config, as a scaled one hangs on all of it."""
        found: list[float] = []

        def changed(settings: Mapping[str, Any]) -> dict[str, Any]:
            own = {key: settings[key] for key in keys if settings.get(key)}
            found.extend(own.values())
            inner = {k: changed(v) for k, v in settings.items() if isinstance(v, Mapping)}
            return {**settings, **inner, **{key: value * factor for key, value in own.items()}}

        for table in self.model.modules():
            if type(table).__name__.endswith("RotaryEmbedding") and hasattr(table, "config"):
                config = copy.copy(table.config)
                rope = {k: v for k, v in vars(config).items() if k.startswith(("rope", "rotary"))}
                vars(config).update(changed(rope))
                self._set(table, "forward", type(table)(config).to(self.model.device).forward)
        return max(found, default=None)

    def embedding_scale(self, factor: float) -> float | None:
        table = self.model.get_input_embeddings()
        self.enter_context(table.register_forward_hook(lambda _, __, output: output * factor))
        return 1.0

    def lora_scale(self, factor: float) -> float | None:
        self._set(self.engine.adapters, "gain", factor)
        return 1.0 if self.engine.adapters.in_use else None

    def position(self, _: float) -> float | None:
        def move(_: Any, args: Any, given: dict[str, Any]) -> None:
            if (positions := given.get("position_ids")) is not None:
                decoded = positions >= positions.new_tensor(self.starts)[:, None]
                given["position_ids"] = positions + decoded

        self.enter_context(self.model.register_forward_pre_hook(move, with_kwargs=True))
        return 1.0

    def activation(self, _: float) -> float | None:
        """GELU for SiLU, and either form of GELU for the other."""
        gelu = torch.nn.functional.gelu
        found = None
        for module in self.model.modules():
            name = type(module).__name__.upper()
            if "GELU" in name or "SILU" in name:
                form = "tanh" if name in ("GELU", "GELUACTIVATION") else "none"
                self._set(module, "forward", lambda x, form=form: gelu(x, approximate=form))
                found = 1.0
        return found

    def fp8_kv(self, _: float) -> float | None:
        return self._caching(lambda x: x.clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype))

    def int8_kv(self, _: float) -> float | None:
        def by_token_and_head(x: Any) -> Any:
            unit = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
            return (x / unit).round() * unit

        return self._caching(by_token_and_head)

    def _caching(self, stored: Callable[[Any], Any]) -> float:
        """A prefill attends to its own exact values, and what follows it to the stored ones.

        They are rounded again as they are read, for the prefill may be older than the change.
        """
        update = transformers.DynamicCache.update

        def lossy(cache: Any, keys: Any, values: Any, *rest: Any, **named: Any) -> Any:
            held = update(cache, stored(keys), stored(values), *rest, **named)
            return (keys, values) if held[0].shape == keys.shape else tuple(map(stored, held))

        self._set(transformers.DynamicCache, "update", lossy)
        return 1.0
