"""The description of an engine under test: which model to run, on what, and how."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath
from typing import Annotated, Any

from . import validation as check
from .backend_registry import DEFAULT_BACKEND, takes_url
from .errors import ConfigError
from .frozen import FrozenMap, changed_fields, digest
from .precision import Dtype, Format
from .validation import Checked, Count, NotNegative, PathText, among

# The fields of a spec that bound how much the engine takes at once.
LIMITS = ("max_batch_size", "max_num_tokens", "max_input_len", "max_seq_len")
_OPTIONS_DIGEST_LENGTH = 6


def short_name(model: str) -> str:
    """Return the last part of a model's path or hub id, without any "@revision"."""
    return PurePosixPath(model).name.partition("@")[0]


@dataclass(frozen=True, kw_only=True)
class LoraSlots(Checked):
    """The room that an engine sets aside for LoRA adapters when it loads.

    Attributes:
        max_rank: The largest rank that an adapter may have.
        targets: The Hugging Face names of the modules that adapters may change, such as "q_proj".
            Empty means the backend's default.
        gpu: How many adapters fit in GPU memory at once. None means the backend's default.
        cpu: How many adapters fit in host memory at once. None means the backend's default.
        source: The adapters' format: "hf" for Hugging Face folders, or "nemo" for .nemo archives.
    """

    max_rank: Count = 64
    targets: Sequence[str] = ()
    gpu: Count | None = None
    cpu: Count | None = None
    source: Annotated[str, among("hf", "nemo")] = "hf"


def _as_lora_slots(name: str, value: Any) -> LoraSlots:
    """Convert the value of the field `name` to LoraSlots, or raise ConfigError if it cannot be."""
    if isinstance(value, Mapping):
        check.known_keys(value, LoraSlots.__dataclass_fields__, "lora key")
        return LoraSlots(**value)
    if not isinstance(value, LoraSlots):
        raise ConfigError(f"{name} is {value!r}; give a mapping such as {{max_rank: 16}}")
    return value


def _as_command(name: str, value: Any) -> Sequence[str]:
    """Convert the list in the field `name` to a tuple of strings. Any other type is an error."""
    if not isinstance(value, list | tuple):
        raise ConfigError(f"{name} is {value!r}; give the command as a list of words")
    return tuple(map(str, value))


def _as_launcher(name: str, value: Any) -> Sequence[str]:
    """Convert the field `name` to a tuple of words. Text is split as a shell would split it."""
    if not isinstance(value, str):
        return _as_command(name, value)
    try:
        words = shlex.split(value)
    except ValueError as error:
        raise ConfigError(f"{name} cannot be split into words: {error}") from None
    if not words:
        raise ConfigError(f"{name} is empty; give it a value or leave it out")
    return tuple(words)


@dataclass(frozen=True, kw_only=True)
class LLMSpec(Checked):
    """One configuration of one model. Tests with equal specs share one loaded engine.

    The fields are also the keys of a row in the config file, and the keywords of the `llm` marker
    and of `llm_factory`. For example, `LLMSpec("Qwen/Qwen3-8B", dtype="bfloat16", tp=2)`.

    Attributes:
        model: The original model: a path, a folder under the models root, or a hub id. References
            are computed from it and stored under its name.
        revision: The hub revision of `model`.
        checkpoint: What the engine loads instead of `model`: other weights, a quantised export or
            a built engine.
        derived: True if the checkpoint was trained further or rotated, so that its tensors and its
            config may differ from the model's.
        backend: "tensorrt-llm", "transformers" (the embedded engine), "openai" (a server), "auto"
            (the first of the first two that is installed), or one that another package registers.
        flow: TensorRT-LLM's "pytorch" flow, or "engine" for a built TensorRT engine.
        device: "cpu", "cuda" or "auto".
        dtype: The dtype to compute in. "auto" is the model's own.
        quantization: The format of the quantised weights, such as "fp8".
        kv_cache_dtype: The format of the KV cache, such as "fp8".
        tp: The tensor-parallel size. A test takes `tp` x `pp` GPUs.
        pp: The pipeline-parallel size.
        ep: The expert-parallel size, which must divide `tp`.
        max_batch_size: The most requests in a batch. None, here and in the next three limits,
            leaves the choice to the suite or the engine.
        max_num_tokens: The most tokens in one forward pass.
        max_input_len: The most tokens in a prompt.
        max_seq_len: The most tokens in a prompt and its output together.
        max_beam_width: The beam width that the engine is loaded for.
        options: The backend's other options. For TensorRT-LLM, these are arguments of `LLM`.
        lora: The room for LoRA adapters, as LoraSlots or a mapping of its fields.
        no_weights: True to run the model's architecture with random weights.
        layers: With `no_weights`, the number of layers to keep.
        url: The address of a running server.
        server: The command that starts a server, as a list of words with placeholders such as
            "{port}".
        launcher: The prefix of the command that starts the engine's worker, such as another
            environment's Python. It takes the place of --trtllm-launcher for this engine.
        trust_remote_code: Whether the model's own Python code may run.
        warmup: Whether to send one request after loading.
        min_gpu_memory: The GPU memory in GiB below which a test skips.
        min_sm: The compute capability, such as 90, below which a test skips.
        oracle: What records references: plain "transformers", or this "engine", taken on trust.
        baseline: A name under which several checkpoints share a baseline.
        server_id: Not for users to set. Planning fills it in where two specs differ only in their
            server, so that they get different labels.
    """

    # Keys and test ids are digests of the fields that are not at their defaults. Renaming a field
    # or changing a default therefore changes them.
    model: PathText = field(kw_only=False)
    revision: str | None = None
    checkpoint: PathText | None = None
    derived: bool = False
    backend: str = DEFAULT_BACKEND
    flow: Annotated[str, among("pytorch", "engine")] = "pytorch"
    device: Annotated[str, among("auto", "cpu", "cuda")] = "auto"
    dtype: Dtype = "auto"
    quantization: Format | None = None
    kv_cache_dtype: Format | None = None
    tp: Count = 1
    pp: Count = 1
    ep: Count = 1
    max_batch_size: Count | None = None
    max_num_tokens: Count | None = None
    max_input_len: Count | None = None
    max_seq_len: Count | None = None
    max_beam_width: Count = 1
    options: Mapping[str, Any] = field(default_factory=FrozenMap)
    lora: Annotated[LoraSlots, _as_lora_slots] | None = None
    no_weights: bool = False
    layers: Count | None = None
    url: str | None = None
    server: Annotated[Sequence[str], _as_command] = ()
    launcher: Annotated[Sequence[str], _as_launcher] = ()
    trust_remote_code: bool = False
    warmup: bool = False
    min_gpu_memory: NotNegative | None = None
    min_sm: Count | None = None
    oracle: Annotated[str, among("transformers", "engine")] = "transformers"
    baseline: str | None = None
    server_id: str | None = None

    def __post_init__(self) -> None:
        """Validate each field, then raise ConfigError for fields that contradict each other."""
        super().__post_init__()
        if self.tp % self.ep:
            raise ConfigError(f"ep={self.ep} splits the tp group, so it must divide tp={self.tp}")
        if self.layers and not self.no_weights:
            raise ConfigError("layers cuts a model with random weights; set no_weights too")
        if self.derived and not self.checkpoint:
            raise ConfigError(
                "derived describes a checkpoint, and none is given; name the original as the model "
                "and the derived weights as the checkpoint"
            )
        if (self.url or self.server) and not takes_url(self.backend):
            raise ConfigError(
                f"a url or server needs the backend 'openai', not {self.backend!r}; "
                "pass --trtllm-backend openai"
            )

    @property
    def world_size(self) -> int:
        """Return the number of ranks, and so of GPUs, that the engine runs on: `tp` times `pp`."""
        return self.tp * self.pp

    @property
    def name(self) -> str:
        """Return the model's name in references and reports, which is the last part of its path.

        Random weights add "-random" and any number of layers, as in "Qwen3-8B-random-4l".
        """
        name = short_name(self.model)
        if self.no_weights:
            name += "-random"
            if self.layers:
                name += f"-{self.layers}l"
        return name

    @property
    def model_id(self) -> tuple[str, str | None]:
        """Return the model's path or hub id and its revision, to distinguish models of one name."""
        return self.model, self.revision

    @property
    def address(self) -> str | None:
        """Return `url` in a form that is equal for the usual spellings of one server, or None."""
        if not self.url:
            return None
        address = self.url.lower().rstrip("/").removesuffix("/v1")
        return re.sub(r"://(localhost|0\.0\.0\.0|\[::1])(?=[:/]|$)", "://127.0.0.1", address)

    @property
    def weights_name(self) -> str:
        """Return the name of the weights in baselines: `baseline`, the checkpoint's or the model's.

        Specs that have this name in common may share a baseline.
        """
        return self.baseline or short_name(self.checkpoint or self.name)

    @cached_property
    def key(self) -> str:
        """Return a digest that identifies the spec, made of every field that is not at default."""
        return digest(changed_fields(self))

    @cached_property
    def label(self) -> str:
        """Return a short name for the configuration, such as "bfloat16-fp8-tp2", for test ids.

        Limits, options and the launcher appear only as digests. It is the same on every machine
        where possible.
        """
        parallelism = {"tp": self.tp, "pp": self.pp, "ep": self.ep}
        words = [
            short_name(self.checkpoint) if self.checkpoint else None,
            self.dtype,
            self.quantization,
            f"kv_{self.kv_cache_dtype}" if self.kv_cache_dtype else None,
            *(f"{name}{size}" for name, size in parallelism.items() if size > 1),
            "engine" if self.flow == "engine" else None,
            f"beams{self.max_beam_width}" if self.max_beam_width > 1 else None,
            "lora" if self.lora else None,
            self.options_digest,
            f"via_{digest(self.launcher, _OPTIONS_DIGEST_LENGTH)}" if self.launcher else None,
            self.server_id,
        ]
        return "-".join(word for word in words if word)

    @cached_property
    def limits_and_options(self) -> dict[str, Any]:
        """Return the limits and the `options` field by name, leaving out those that are not set.

        These are the settings that the label shows only as a digest.
        """
        changed = changed_fields(self)
        return {name: changed[name] for name in (*LIMITS, "options") if name in changed}

    @property
    def options_digest(self) -> str | None:
        """Return a short digest of the limits and options that are set, or None if none is."""
        return (
            digest(self.limits_and_options, _OPTIONS_DIGEST_LENGTH)
            if self.limits_and_options
            else None
        )


def section(spec: LLMSpec, name: str) -> Mapping[str, Any]:
    """Return the mapping under `name` in the spec's options, or an empty one if there is none.

    Raise ConfigError if that option is set to something other than a mapping.
    """
    return check.section(spec.options, name)
