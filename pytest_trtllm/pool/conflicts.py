"""What cannot work, found by arithmetic before anything loads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..core.capabilities import Capabilities
from ..core.deployment import ModelShape, RequiredLengths
from ..core.errors import ConfigError
from ..core.spec import LLMSpec
from ..core.validation import listed


def check_layout(spec: LLMSpec, shape: ModelShape) -> None:
    if fault := _tp_fault(spec, shape, spec.tp):
        sizes = [n for n in range(1, max(shape.heads, 8) + 1) if not _tp_fault(spec, shape, n)]
        raise ConfigError(
            f"tp={spec.tp} cannot divide {spec.name}'s {fault}; use {listed(sizes, 'or')}"
        )
    layers = spec.layers or shape.layers
    if spec.pp > layers:
        raise ConfigError(
            f"pp={spec.pp} leaves a stage with none of {spec.name}'s {layers} layers; "
            f"use at most {layers}"
        )
    if spec.ep > 1 and not shape.experts:
        raise ConfigError(f"ep={spec.ep} divides experts, and {spec.name} has none; leave ep out")
    if shape.experts % spec.ep:
        sizes = [n for n in range(1, spec.tp + 1) if spec.tp % n == shape.experts % n == 0]
        raise ConfigError(
            f"ep={spec.ep} cannot divide {spec.name}'s {shape.experts} experts; "
            f"with tp={spec.tp}, use {listed(sizes, 'or')}"
        )
    moe_tp: Any = spec.options.get("moe_tensor_parallel_size")
    # Left out, ep takes whatever remains of the tp group.
    chosen = type(moe_tp) is int and moe_tp > 0
    if chosen and (moe_tp * spec.ep != spec.tp if spec.ep > 1 else spec.tp % moe_tp):
        raise ConfigError(
            f"moe_tensor_parallel_size={moe_tp} x ep={spec.ep} must be tp={spec.tp}; "
            f"set it to {spec.tp // spec.ep}, or leave it out"
        )
    Capabilities.of(spec).check()


def _tp_fault(spec: LLMSpec, shape: ModelShape, tp: int) -> str | None:
    # With attention DP every rank has all the heads.
    if not spec.options.get("enable_attention_dp"):
        if shape.heads % tp:
            return f"{shape.heads} attention heads"
        if shape.kv_heads % tp and tp % shape.kv_heads:
            return f"{shape.kv_heads} KV heads, nor give each to equally many ranks"
        if not shape.experts and (shape.intermediate_size or 0) % tp:
            return f"feed-forward width of {shape.intermediate_size}"
    return None


def check_lengths(spec: LLMSpec, shape: ModelShape, lengths: RequiredLengths) -> None:
    for what, length, name, limit, remedy in _limits(spec, shape, lengths):
        if limit is not None and length > limit:
            raise ConfigError(
                f"the longest {what} has {length} tokens, but {name} is {limit}; "
                f"use shorter prompts or outputs{remedy}"
            )


def _limits(
    spec: LLMSpec, shape: ModelShape, lengths: RequiredLengths
) -> Iterator[tuple[str, int, str, int | None, str]]:
    engine, budget = spec.flow == "engine", Capabilities.of(spec).has_token_budget
    chunked = spec.options.get("enable_chunked_prefill") and not shape.encoder_decoder
    more = ", or raise it"
    prompt = ("prompt", lengths.longest_input)
    sequence = ("prompt with its output", lengths.longest_sequence)
    positions = f"{spec.name}'s number of positions"
    if shape.encoder_decoder:
        # The halves count apart. The decoder also reads its start token.
        sequence = ("output", lengths.longest_sequence - lengths.longest_input + 1)
        yield *prompt, positions, shape.max_positions, ""
        if not engine:
            yield *prompt, "max_seq_len", spec.max_seq_len, more
    yield *sequence, positions, shape.max_positions, ""
    yield *sequence, "max_seq_len", spec.max_seq_len, more
    # The PyTorch flow takes max_input_len and never applies it; nor does an engine that chunks.
    if not budget or (engine and not chunked):
        yield *prompt, "max_input_len", spec.max_input_len, more
    if budget and shape.encoder_decoder:
        yield *prompt, "max_num_tokens", spec.max_num_tokens, more
    elif budget and not chunked:
        yield *prompt, "max_num_tokens", spec.max_num_tokens, f"{more}, or enable_chunked_prefill"
