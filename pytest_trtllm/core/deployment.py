"""A spec with everything resolved: what a worker is told to build or load."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .precision import DTYPES, Dtype, Precision
from .quantization import CACHES, Quantization, Scheme
from .spec import LLMSpec
from .validation import Checked, Count

_FOR_TENSORRT = Quantization(unknown="a checkpoint made for TensorRT")


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """The sizes in a model's config.json. For an encoder-decoder model, the decoder's."""

    model_type: str
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    intermediate_size: int | None = None
    experts: int = 0
    max_positions: int | None = None
    original_max_positions: int | None = None
    sliding_window: int | None = None
    encoder_decoder: bool = False
    dtype: str | None = None
    end_ids: Sequence[int] = ()
    # BART's first token is fixed. To us it is part of the decoder's input, not generated.
    forced_start: Sequence[int] = ()

    @property
    def is_moe(self) -> bool:
        """Then rounding alone can send a token to another expert, which moves that step far."""
        return self.experts > 1


@dataclass(frozen=True, kw_only=True)
class WeightsConfig:
    """The number formats that a checkpoint's files state."""

    dtype: str | None = None
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    stored: Quantization = field(default_factory=Quantization)


@dataclass(frozen=True, kw_only=True)
class EngineConfig(WeightsConfig, Checked):
    """A TensorRT engine, or a checkpoint converted for one, which is not `built` and has no limits.

    With packed inputs and fused attention it takes prompts beyond `max_input_len`; then
    `input_len_binds` is false. An encoder-decoder engine's input limits are its encoder's.
    """

    stored: Quantization = _FOR_TENSORRT
    built: bool
    dtype: Dtype = field()
    tp: Count
    pp: Count
    ep: Count = 1
    max_batch_size: Count | None = None
    max_num_tokens: Count | None = None
    max_input_len: Count | None = None
    max_seq_len: Count | None = None
    max_beam_width: Count = 1
    input_len_binds: bool = True
    tokens_per_block: Count = 32
    old_style: bool = False
    max_decoder_input_len: Count | None = None
    decoder_start_token_id: Any = None
    eos_token_id: Any = None
    pad_token_id: Any = None


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """`id` is what CUDA_VISIBLE_DEVICES takes. `memory` is in GiB; `sm` is 90 for Hopper."""

    id: str
    name: str
    memory: float
    sm: int
    uuid: str = ""
    driver: str = ""

    @property
    def is_slice(self) -> bool:
        return self.uuid.startswith("MIG-")


@dataclass(frozen=True, kw_only=True)
class RequiredLengths:
    """The lengths of a workload, in tokens."""

    longest_input: int
    longest_sequence: int
    mean_input: float
    mean_output: float
    requests: int

    @classmethod
    def of(cls, lengths: Sequence[tuple[int, int]]) -> RequiredLengths:
        """From each request's input length and the most that it may generate."""
        return cls(
            longest_input=max(read for read, _ in lengths),
            longest_sequence=max(read + written for read, written in lengths),
            mean_input=round(sum(read for read, _ in lengths) / len(lengths), 1),
            mean_output=round(sum(written for _, written in lengths) / len(lengths), 1),
            requests=len(lengths),
        )

    def __add__(self, other: RequiredLengths) -> RequiredLengths:
        total = self.requests + other.requests
        mine, theirs = self.requests / total, other.requests / total
        return RequiredLengths(
            longest_input=max(self.longest_input, other.longest_input),
            longest_sequence=max(self.longest_sequence, other.longest_sequence),
            mean_input=mine * self.mean_input + theirs * other.mean_input,
            mean_output=mine * self.mean_output + theirs * other.mean_output,
            requests=total,
        )


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """`spec.backend` is never "auto" here.

    `model_dir` is the reference model. `weights_dir` is what to load or build from: the
    checkpoint or prebuilt engine if there is one, else the model. `engine_dir` is the cache entry
    that the backend built, if it asked for one. `original`, `weights` and `built` are what those
    three folders say of themselves. `scratch_dir` is removed when the worker ends.
    `gpus` are the leased ones: none on a CPU, or where a launcher hands them out.
    """

    spec: LLMSpec
    shape: ModelShape
    model_dir: str
    weights_dir: str
    tokenizer_dir: str
    scratch_dir: str = ""
    engine_dir: str | None = None
    convert_script: str | None = None
    gpus: Sequence[Gpu] = ()
    lengths: RequiredLengths | None = None
    original: WeightsConfig = WeightsConfig()
    weights: WeightsConfig = WeightsConfig()
    built: EngineConfig | None = None

    @property
    def engine(self) -> EngineConfig | None:
        """The TensorRT engine to load, once there is one."""
        found = self.built or self.weights
        return found if isinstance(found, EngineConfig) and found.built else None

    @property
    def dtype(self) -> str:
        """The spec's, with "auto" resolved."""
        return (self.shape.dtype or "float32") if self.spec.dtype == "auto" else self.spec.dtype

    @property
    def declared_precision(self) -> Precision:
        """By the spec alone. A loaded engine may know better."""
        cache = None if self.spec.kv_cache_dtype == "auto" else self.spec.kv_cache_dtype
        return Precision(self.dtype, self.spec.quantization, cache)

    def unquantised(self) -> Deployment:
        """The original, with nothing rounded that it does not store so."""
        weights, spec = self.original, replace(self.spec, kv_cache_dtype=None)
        recipes = tuple(replace(recipe, inputs=None) for recipe in weights.stored.recipes)
        weights = replace(
            weights, kv_cache_dtype=None, stored=replace(weights.stored, recipes=recipes)
        )
        return replace(self, spec=spec, weights=weights, weights_dir=self.model_dir)

    def with_own_rounding(self) -> Deployment:
        """Return the original as we round it ourselves to the export's format.

        That is plain round-to-nearest with no calibration, which an exporter should match or beat.
        """
        stored = replace(self.weights.stored, own_rounding=True)
        return replace(self, weights=replace(self.weights, stored=stored))

    @property
    def cache_dtype(self) -> str | None:
        """The spec's, with "auto" resolved."""
        given = self.spec.kv_cache_dtype
        return self.weights.kv_cache_dtype if given in (None, "auto") else given

    @property
    def cache(self) -> Scheme | None:
        """The KV cache's format, if it is quantised and we can simulate that."""
        return CACHES.get(self.cache_dtype or "")

    @property
    def is_rounded(self) -> bool:
        """Whether an engine quantises anything as it runs, which dequantised weights leave out."""
        return bool(self.cache or any(recipe.inputs for recipe in self.weights.stored.recipes))

    @property
    def has_own_oracle(self) -> bool:
        """Whether it is quantised, and in no way that we cannot compute ourselves."""
        stored, spec = self.weights.stored, self.spec
        weights = not stored.unknown and bool(stored.recipes) == bool(spec.quantization)
        cache = self.cache or self.cache_dtype in (None, *DTYPES)
        possible = spec.oracle == "transformers" and not self.original.stored.unknown
        return bool(weights and cache and possible and (stored.recipes or self.cache))

    @property
    def is_export(self) -> bool:
        """Whether it is a quantised checkpoint that we can hold against its original."""
        readable = self.weights.stored.readable and not self.original.stored.unknown
        return bool(readable and self.weights_dir != self.model_dir)
