"""Harmless ways to compute the same thing. Their spread is what a healthy engine may differ by."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from . import anatomy


@contextmanager
def eager_attention(model: Any) -> Iterator[None]:
    configs = {id(m.config): m.config for m in model.modules() if hasattr(m, "config")}.values()
    before = [(config, config._attn_implementation) for config in configs]
    for config in configs:
        config._attn_implementation = "eager"
    try:
        yield
    finally:
        for config, name in before:
            config._attn_implementation = name


@contextmanager
def split_sums(model: Any) -> Iterator[None]:
    """Sum each layer's output projections in two rounded halves, as tensor parallelism does."""
    parts = [part for layer in anatomy.layers(model) for part in _output_projections(layer)]
    hooks = [part.register_forward_hook(_in_two_halves) for part in parts]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def _output_projections(layer: Any) -> set[Any]:
    last = anatomy.linears(layer)[-1:]
    try:
        found = {anatomy.attention_output(layer), *last}
    except StopIteration:
        found = set(last)
    return {part for part in found if hasattr(part, "weight") and not part.weight.is_meta}


def _in_two_halves(linear: Any, args: tuple[Any, ...], output: Any) -> Any:
    halves = zip(args[0].chunk(2, -1), anatomy.matrix(linear).chunk(2, -1), strict=True)
    sums = [(x.float() @ weight.float().T).to(output.dtype) for x, weight in halves]
    return functools.reduce(torch.add, sums if linear.bias is None else [*sums, linear.bias])
