"""A spec with its folders, model shape and GPUs resolved: what a worker builds or loads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .load_rounding import LoadRounding
from .pooling import SPEECH, Pooling
from .precision import DTYPES, Dtype, Precision
from .quantization import ACTIVATIONS, CACHES, KV_CACHE, Quantization, Scheme
from .spec import LLMSpec
from .validation import Checked, Count

_FOR_TENSORRT = Quantization(unknown="a checkpoint made for TensorRT")


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """The sizes in a model's config.json. For an encoder-decoder model, they are the decoder's.

    Attributes:
        experts: The number of experts in an MoE layer; 0 for a dense model.
        max_positions: The context length in tokens, or None if the config states none.
        original_max_positions: The context length before RoPE scaling, if the config states one.
        recurrent_chunk: How many tokens of a prefill its Mamba or linear-attention layers take at a
            time, or None if it has none that work in chunks.
        indexer_budget: The most tokens of a context that the indexer of its sparse attention keeps,
            or None if it has no indexer.
        dtype: The dtype that the config names, if any.
        end_ids: The ids of the end-of-sequence tokens.
        forced_start: Tokens with which every output must begin, as BART's does. We treat them as
            part of the decoder's input, not as generated.
        takes_audio: Whether it is Whisper, whose encoder reads a clip. Its prompts go to the
            decoder.
        takes_images: Whether it has a vision tower, and the files that say how images reach it.
    """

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
    recurrent_chunk: int | None = None
    indexer_budget: int | None = None
    encoder_decoder: bool = False
    dtype: str | None = None
    end_ids: Sequence[int] = ()
    forced_start: Sequence[int] = ()
    takes_audio: bool = False
    takes_images: bool = False

    @property
    def is_moe(self) -> bool:
        """Return whether the model is a mixture of experts.

        In one, rounding alone can cause a routing flip, which moves that step's logprobs far.
        """
        return self.experts > 1


@dataclass(frozen=True, kw_only=True)
class WeightsConfig:
    """The number formats that a checkpoint's files state. None means that they state none.

    Attributes:
        quantization: The name of the weights' format, as a spec would give it.
        stored: The details of that quantisation: which modules have which recipe.
    """

    dtype: str | None = None
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    stored: Quantization = field(default_factory=Quantization)


@dataclass(frozen=True, kw_only=True)
class EngineConfig(WeightsConfig, Checked):
    """The config.json of a TensorRT engine, or of a checkpoint that was converted for one.

    Attributes:
        built: True for an engine. False for a converted checkpoint, which has no limits yet.
        max_input_len: The longest prompt. For an encoder-decoder engine, this is the encoder's.
        input_len_binds: Whether `max_input_len` is enforced. An engine with packed inputs and
            fused attention takes longer prompts.
        old_style: Whether the engine is from a release before 1.0.
        max_decoder_input_len: The longest input of the decoder. Only an encoder-decoder engine has
            this and the three token ids.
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
    enforces_max_input_len: bool = True
    tokens_per_block: Count = 32
    old_style: bool = False
    max_decoder_input_len: Count | None = None
    decoder_start_token_id: Any = None
    eos_token_id: Any = None
    pad_token_id: Any = None


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """One GPU, or one MIG slice of a GPU.

    Attributes:
        id: The value that selects it in CUDA_VISIBLE_DEVICES.
        memory: Its memory in GiB.
        sm: Its compute capability as one number, such as 90 for Hopper.
        driver: The version of the NVIDIA driver.
    """

    id: str
    name: str
    memory: float
    sm: int
    uuid: str = ""
    driver: str = ""

    @property
    def is_slice(self) -> bool:
        """Return whether this is a MIG slice rather than a whole GPU."""
        return self.uuid.startswith("MIG-")


@dataclass(frozen=True, kw_only=True)
class RequiredLengths:
    """The lengths of a workload's requests in tokens, from which an engine's limits are sized.

    Attributes:
        longest_sequence: The largest sum of a request's input and the most that it may generate.
        requests: The number of requests.
    """

    longest_input: int
    longest_sequence: int
    mean_input: float
    mean_output: float
    requests: int

    @classmethod
    def of(cls, lengths: Sequence[tuple[int, int]]) -> RequiredLengths:
        """Summarise a workload that is given as (input tokens, most new tokens) per request."""
        inputs = [input_length for input_length, _ in lengths]
        outputs = [output_length for _, output_length in lengths]
        return cls(
            longest_input=max(inputs),
            longest_sequence=max(map(sum, lengths)),
            mean_input=round(sum(inputs) / len(lengths), 1),
            mean_output=round(sum(outputs) / len(lengths), 1),
            requests=len(lengths),
        )

    def __add__(self, other: RequiredLengths) -> RequiredLengths:
        """Return the lengths of both workloads together, with means weighted by request count."""
        total = self.requests + other.requests
        share, other_share = self.requests / total, other.requests / total
        return RequiredLengths(
            longest_input=max(self.longest_input, other.longest_input),
            longest_sequence=max(self.longest_sequence, other.longest_sequence),
            mean_input=share * self.mean_input + other_share * other.mean_input,
            mean_output=share * self.mean_output + other_share * other.mean_output,
            requests=total,
        )


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """Everything that a worker needs in order to build or load the engine for a spec.

    Attributes:
        spec: The spec. Its `backend` is never "auto" here.
        model_dir: The folder of the original model, from which references are computed.
        weights_dir: What to load or build from: the checkpoint or prebuilt engine if the spec has
            one, else the model.
        scratch_dir: A folder that is removed when the worker ends.
        engine_dir: The cache entry that the backend built, if it asked for one.
        convert_script: TensorRT-LLM's conversion script for encoder-decoder models, if given.
        gpus: The leased GPUs. There are none on a CPU, or where a launcher hands them out.
        lengths: The lengths of the workload that the engine must fit, if they are known.
        original: What the files in `model_dir` state.
        weights: What the files in `weights_dir` state.
        built: What the files in `engine_dir` state, if that is a TensorRT engine.
        rounding: How the engine quantises plain weights as it loads them, if it does and we know.
        pooling: How an embedding model or a reranker pools. It is None if the model generates text.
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
    rounding: LoadRounding | None = None
    pooling: Pooling | None = None

    @property
    def model_kind(self) -> str | None:
        """Return "embedding", "rerank" or "speech" for such a model, or else None."""
        if self.shape.takes_audio:
            return SPEECH
        return self.pooling.kind if self.pooling else None

    @property
    def source_dir(self) -> str:
        """Return the folder of the model that the engine is meant to compute.

        That is the original, unless the checkpoint is derived and so is a model in its own right.
        """
        return self.weights_dir if self.spec.derived else self.model_dir

    @property
    def engine(self) -> EngineConfig | None:
        """Return the config of the built TensorRT engine to load, or None while there is none."""
        config = self.built or self.weights
        return config if isinstance(config, EngineConfig) and config.built else None

    @property
    def dtype(self) -> str:
        """Return the spec's dtype, where "auto" is the model config's dtype, or else float32."""
        if self.spec.dtype == "auto":
            return self.shape.dtype or "float32"
        return self.spec.dtype

    @property
    def declared_precision(self) -> Precision:
        """Return the dtype, quantisation and KV cache format that the spec asks for.

        A loaded engine may report another precision, in `EngineInfo.precision`.
        """
        cache = None if self.spec.kv_cache_dtype == "auto" else self.spec.kv_cache_dtype
        return Precision(self.dtype, self.spec.quantization, cache)

    def unquantised(self) -> Deployment:
        """Return a deployment of the original model, with no activation or KV cache quantisation.

        Weights that the original itself stores in a quantised format stay as they are.
        """
        original = self.original
        recipes = tuple(replace(recipe, inputs=None) for recipe in original.stored.recipes)
        stored = replace(original.stored, recipes=recipes)
        return replace(
            self,
            spec=replace(self.spec, kv_cache_dtype=None),
            weights=replace(original, kv_cache_dtype=None, stored=stored),
            weights_dir=self.model_dir,
            rounding=None,
        )

    def with_own_rounding(self) -> Deployment:
        """Return a deployment in which we quantise the original model to the export's format.

        We use plain round-to-nearest with no calibration, which an exporter should match or beat.
        """
        stored = replace(self.weights.stored, own_rounding=True)
        return replace(self, weights=replace(self.weights, stored=stored))

    @property
    def cache_dtype(self) -> str | None:
        """Return the name of the KV cache's format: the spec's, else the checkpoint's, or None."""
        declared = self.spec.kv_cache_dtype
        return self.weights.kv_cache_dtype if declared in (None, "auto") else declared

    @property
    def cache(self) -> Scheme | None:
        """Return the KV cache's quantisation scheme, or None if it has none that we simulate."""
        return CACHES.get(self.cache_dtype or "")

    @property
    def run_time_roundings(self) -> tuple[str, ...]:
        """Return which of ACTIVATIONS and KV_CACHE the engine is declared to quantise."""
        roundings = []
        recipes = [self.rounding] if self.rounding else self.weights.stored.recipes
        if any(recipe.inputs for recipe in recipes):
            roundings.append(ACTIVATIONS)
        if self.cache:
            roundings.append(KV_CACHE)
        return tuple(roundings)

    @property
    def quantises_at_run_time(self) -> bool:
        """Return whether the engine quantises activations or the KV cache as it runs.

        Running the dequantised weights alone would leave that rounding out.
        """
        return bool(self.run_time_roundings)

    @property
    def has_known_quantisation(self) -> bool:
        """Return whether the weights are quantised in a way that we know, in files or at load."""
        return bool(self.weights.stored.recipes or self.rounding)

    @property
    def is_plain_derived(self) -> bool:
        """Return whether the checkpoint is derived, and is a folder of unquantised weights."""
        is_converted = isinstance(self.weights, EngineConfig) or self.weights.quantization
        return self.spec.derived and not is_converted and Path(self.weights_dir).is_dir()

    @property
    def oracle_can_simulate(self) -> bool:
        """Return whether the engine runs something else than the original, and the oracle can too.

        That is derived weights, quantised weights or a quantised KV cache. The oracle can then
        compute a reference for the checkpoint itself.
        """
        spec, is_quantised = self.spec, self.has_known_quantisation
        can_read = self.is_plain_derived or not (
            self.weights.stored.unknown or self.original.stored.unknown
        )
        weights_known = can_read and is_quantised == bool(spec.quantization)
        cache_known = self.cache or self.cache_dtype in (None, *DTYPES)
        differs = is_quantised or self.cache or self.is_plain_derived
        return bool(spec.oracle == "transformers" and weights_known and cache_known and differs)

    @property
    def is_export(self) -> bool:
        """Return whether the weights are a quantised checkpoint, separate from the original model.

        Both must be in formats that we can read, so that they can be compared with each other.
        """
        both_readable = self.weights.stored.readable and not self.original.stored.unknown
        return bool(both_readable and self.weights_dir != self.model_dir)
