"""What cannot work, found by arithmetic before anything loads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..core.capabilities import Capabilities
from ..core.deployment import Gpu, ModelShape, RequiredLengths
from ..core.errors import ConfigError, Unavailable
from ..core.spec import LLMSpec


def check_layout(spec: LLMSpec, shape: ModelShape) -> None:
    if fault := _tp_fault(spec, shape, spec.tp):
        sizes = [n for n in range(1, max(shape.heads, 8) + 1) if not _tp_fault(spec, shape, n)]
        raise ConfigError(f"tp={spec.tp} cannot divide {spec.name}'s {fault}; use {_any_of(sizes)}")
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
            f"with tp={spec.tp}, use {_any_of(sizes)}"
        )
    _check_other_splits(spec)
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


def _check_other_splits(spec: LLMSpec) -> None:
    moe_tp = spec.options.get("moe_tensor_parallel_size")
    if type(moe_tp) is int and moe_tp > 0:
        # Left out, ep takes whatever remains of the tp group.
        fits = moe_tp * spec.ep == spec.tp if spec.ep > 1 else spec.tp % moe_tp == 0
        if not fits:
            raise ConfigError(
                f"moe_tensor_parallel_size={moe_tp} x ep={spec.ep} must be tp={spec.tp}; "
                f"set it to {spec.tp // spec.ep}, or leave it out"
            )


def _any_of(sizes: Sequence[int]) -> str:
    *most, last = map(str, sizes)
    return f"{', '.join(most)} or {last}" if most else last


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


def check_hardware(spec: LLMSpec, gpus: Sequence[Gpu]) -> None:
    """`gpus` are all that this run may use."""
    if not _needs_gpus(spec, gpus):
        return
    needed = f"{spec.world_size} GPU{'s' if spec.world_size > 1 else ''}"
    if len(gpus) < spec.world_size:
        layout = f" for tp={spec.tp} x pp={spec.pp}" if spec.world_size > 1 else ""
        raise Unavailable(f"needs {needed}{layout}, and this run has {len(gpus) or 'none'}")
    lacks = [lack for gpu in gpus if (lack := _shortfall(spec, gpu))]
    if (fit := len(gpus) - len(lacks)) < spec.world_size:
        raise Unavailable(f"needs {needed} with {lacks[0]}" + (f"; only {fit} fit" if fit else ""))


def _needs_gpus(spec: LLMSpec, gpus: Sequence[Gpu]) -> bool:
    if Capabilities.of(spec).needs_gpu:
        return True
    if spec.url and not spec.server:
        return False
    if spec.device != "auto":
        return spec.device == "cuda"
    # Without GPUs, the ranks of other backends are processes on the CPU.
    return bool(gpus or spec.min_gpu_memory or spec.min_sm)


def _shortfall(spec: LLMSpec, gpu: Gpu) -> str | None:
    """What this GPU lacks for the spec, if anything."""
    if spec.min_gpu_memory and gpu.memory < spec.min_gpu_memory:
        return f"{spec.min_gpu_memory:g} GiB, and the {gpu.name} has {gpu.memory:.1f} GiB"
    has = f"and the {gpu.name} is SM {gpu.sm}"
    if spec.min_sm and gpu.sm < spec.min_sm:
        return f"SM {spec.min_sm} or later, {has}"
    engine = Capabilities.of(spec)
    for recipes, name, part in (
        (engine.weight_kernels, spec.quantization, "weights"),
        (engine.cache_kernels, spec.kv_cache_dtype, "KV caches"),
    ):
        first, gaps = recipes.get(name or "", (0, ()))
        if gpu.sm < first or gpu.sm in gaps:
            but = f", but not {_any_of(gaps)}" if gaps else ""
            return f"{engine.title}'s kernels for {name} {part} (SM {first} or later{but}), {has}"
    return None
