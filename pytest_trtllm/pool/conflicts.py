"""Refusing parallel layouts and request lengths that cannot work, before anything loads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..core.capabilities import Capabilities
from ..core.deployment import ModelShape, RequiredLengths
from ..core.errors import ConfigError, Unsupported
from ..core.frozen import changed_fields
from ..core.pooling import KIND_NAMES, Pooling
from ..core.spec import LLMSpec
from ..core.validation import listed

_ONLY_FOR_GENERATION = ("no_weights", "layers", "lora", "derived", "oracle", "warmup")


def check_layout(spec: LLMSpec, shape: ModelShape) -> None:
    """Raise ConfigError if tp, pp or ep cannot divide the model, or the backend refuses them."""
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
        sizes = [n for n in range(1, spec.tp + 1) if spec.tp % n == 0 and shape.experts % n == 0]
        raise ConfigError(
            f"ep={spec.ep} cannot divide {spec.name}'s {shape.experts} experts; "
            f"with tp={spec.tp}, use {listed(sizes, 'or')}"
        )
    _check_moe_tp(spec)
    Capabilities.of(spec).check()


def check_pooling(spec: LLMSpec, pooling: Pooling) -> None:
    """Raise Unsupported if the backend or a setting is only for models that generate text."""
    subject = f"{spec.name} is {KIND_NAMES[pooling.kind]}"
    if not Capabilities.of(spec).pooling_implementation:
        raise Unsupported(
            f"{subject}, which the {spec.backend} backend cannot run. Serve it and pass "
            "--trtllm-url, or pass --trtllm-backend transformers"
        )
    if fields := [name for name in changed_fields(spec) if name in _ONLY_FOR_GENERATION]:
        raise Unsupported(f"{subject}, which cannot have {listed(fields, 'or')}; leave that out")


def _check_moe_tp(spec: LLMSpec) -> None:
    """Raise ConfigError if the option moe_tensor_parallel_size does not fit tp and ep."""
    moe_tp: Any = spec.options.get("moe_tensor_parallel_size")
    if type(moe_tp) is not int or moe_tp <= 0:
        return
    # Left out, ep takes whatever remains of the tp group.
    fits = moe_tp * spec.ep == spec.tp if spec.ep > 1 else spec.tp % moe_tp == 0
    if not fits:
        raise ConfigError(
            f"moe_tensor_parallel_size={moe_tp} x ep={spec.ep} must be tp={spec.tp}; "
            f"set it to {spec.tp // spec.ep}, or leave it out"
        )


def _tp_fault(spec: LLMSpec, shape: ModelShape, tp: int) -> str | None:
    """Return the part of the model that `tp` ranks cannot divide, as a phrase, or None."""
    # With attention data parallelism, every rank has all the heads.
    if spec.options.get("enable_attention_dp"):
        return None
    if shape.heads % tp:
        return f"{shape.heads} attention heads"
    if shape.kv_heads % tp and tp % shape.kv_heads:
        return f"{shape.kv_heads} KV heads, nor give each to equally many ranks"
    if not shape.experts and (shape.intermediate_size or 0) % tp:
        return f"feed-forward width of {shape.intermediate_size}"
    return None


@dataclass(frozen=True)
class _Length:
    """The most `tokens` that the requests have in one respect, which messages call `name`."""

    name: str
    tokens: int


@dataclass(frozen=True)
class _Limit:
    """A bound of `tokens`, or None if it is unset, on a length. `remedy` ends the error message."""

    length: _Length
    name: str
    tokens: int | None
    remedy: str = ", or raise it"


def check_lengths(spec: LLMSpec, shape: ModelShape, lengths: RequiredLengths) -> None:
    """Raise ConfigError if the longest request exceeds the model's context or an engine limit."""
    for limit in _limits(spec, shape, lengths):
        length = limit.length
        if limit.tokens is not None and length.tokens > limit.tokens:
            raise ConfigError(
                f"the longest {length.name} has {length.tokens} tokens, but {limit.name} is "
                f"{limit.tokens}; use shorter prompts or outputs{limit.remedy}"
            )


def _limits(spec: LLMSpec, shape: ModelShape, lengths: RequiredLengths) -> Iterator[_Limit]:
    """Yield each bound that the model and this configuration put on the requests' lengths."""
    is_engine_flow = spec.flow == "engine"
    has_token_budget = Capabilities.of(spec).has_token_budget
    is_chunked = spec.options.get("enable_chunked_prefill") and not shape.encoder_decoder
    prompt = _Length("prompt", lengths.longest_input)
    sequence = _Length("prompt with its output", lengths.longest_sequence)
    positions = f"{spec.name}'s number of positions"
    if shape.encoder_decoder:
        # The encoder and the decoder count apart. The decoder also reads its start token.
        sequence = _Length("output", lengths.longest_sequence - lengths.longest_input + 1)
        yield _Limit(prompt, positions, shape.max_positions, remedy="")
        if not is_engine_flow:
            yield _Limit(prompt, "max_seq_len", spec.max_seq_len)
    yield _Limit(sequence, positions, shape.max_positions, remedy="")
    yield _Limit(sequence, "max_seq_len", spec.max_seq_len)
    # The PyTorch flow takes max_input_len and never applies it; nor does an engine that chunks.
    if not has_token_budget or (is_engine_flow and not is_chunked):
        yield _Limit(prompt, "max_input_len", spec.max_input_len)
    if has_token_budget and shape.encoder_decoder:
        yield _Limit(prompt, "max_num_tokens", spec.max_num_tokens)
    elif has_token_budget and not is_chunked:
        remedy = ", or raise it, or enable_chunked_prefill"
        yield _Limit(prompt, "max_num_tokens", spec.max_num_tokens, remedy)
