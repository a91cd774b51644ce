"""Which model to run, on what, and how."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath
from typing import Annotated, Any

from . import validation as check
from .capabilities import DEFAULT_BACKEND, capabilities_of
from .errors import ConfigError
from .frozen import FrozenMap, changed_fields, digest
from .precision import Dtype, Format
from .validation import Checked, Count, NotNegative, PathText, among

LIMITS = ("max_batch_size", "max_num_tokens", "max_input_len", "max_seq_len")


def short_name(model: str) -> str:
    """The last part of a path or hub id, without a revision."""
    return PurePosixPath(model).name.partition("@")[0]


@dataclass(frozen=True, kw_only=True)
class LoraSlots(Checked):
    """The room that an engine sets aside for adapters. `targets` are Hugging Face module names."""

    max_rank: Count = 64
    targets: Sequence[str] = ()
    gpu: Count | None = None
    cpu: Count | None = None
    source: Annotated[str, among("hf", "nemo")] = "hf"


def _slots(name: str, value: Any) -> LoraSlots:
    if isinstance(value, Mapping):
        check.known_keys(value, LoraSlots.__dataclass_fields__, "lora key")
        return LoraSlots(**value)
    if not isinstance(value, LoraSlots):
        raise ConfigError(f"{name} is {value!r}; give a mapping such as {{max_rank: 16}}")
    return value


def _command(name: str, value: Any) -> Sequence[str]:
    if not isinstance(value, list | tuple):
        raise ConfigError(f"{name} is {value!r}; give the command as a list of words")
    return tuple(map(str, value))


@dataclass(frozen=True, kw_only=True)
class LLMSpec(Checked):
    """Tests with equal specs share one loaded engine. docs/configuration.md has the fields.

    References belong to `model`; `checkpoint`, if given, is what the engine loads instead.
    `derived` says that the checkpoint was trained further or rotated, so that its tensors and its
    config may differ from the model's.
    `server_id` is no key: planning sets it where only the server tells two specs apart.
    """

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
    lora: Annotated[LoraSlots, _slots] | None = None
    no_weights: bool = False
    layers: Count | None = None
    url: str | None = None
    server: Annotated[Sequence[str], _command] = ()
    trust_remote_code: bool = False
    warmup: bool = False
    min_gpu_memory: NotNegative | None = None
    min_sm: Count | None = None
    oracle: Annotated[str, among("transformers", "engine")] = "transformers"
    baseline: str | None = None
    server_id: str | None = None

    def __post_init__(self) -> None:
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
        if (self.url or self.server) and not capabilities_of(self.backend).takes_url:
            raise ConfigError(
                f"a url or server needs the backend 'openai', not {self.backend!r}; "
                "pass --trtllm-backend openai"
            )

    @property
    def world_size(self) -> int:
        return self.tp * self.pp

    @property
    def name(self) -> str:
        """The model's name in references and reports."""
        if not self.no_weights:
            return short_name(self.model)
        return f"{short_name(self.model)}-random" + (f"-{self.layers}l" if self.layers else "")

    @property
    def model_id(self) -> tuple[str, str | None]:
        """The model's path or hub id with its revision, which tell two of one name apart."""
        return self.model, self.revision

    @property
    def weights_name(self) -> str:
        """Specs that have it in common may share a baseline."""
        return self.baseline or short_name(self.checkpoint or self.name)

    @cached_property
    def key(self) -> str:
        return digest(changed_fields(self))

    @cached_property
    def label(self) -> str:
        """The configuration in a few words, the same on every machine where that is possible."""
        words = [
            self.checkpoint and short_name(self.checkpoint),
            self.dtype,
            self.quantization,
            self.kv_cache_dtype and f"kv_{self.kv_cache_dtype}",
            *(f"{n}{getattr(self, n)}" for n in ("tp", "pp", "ep") if getattr(self, n) > 1),
            "engine" if self.flow == "engine" else None,
            f"beams{self.max_beam_width}" if self.max_beam_width > 1 else None,
            "lora" if self.lora else None,
        ]
        return "-".join(filter(None, (*words, self.options_digest, self.server_id)))

    @cached_property
    def own_options(self) -> dict[str, Any]:
        """What the label has only a digest of."""
        changed = changed_fields(self)
        return {name: changed[name] for name in (*LIMITS, "options") if name in changed}

    @property
    def options_digest(self) -> str | None:
        return digest(self.own_options, 6) if self.own_options else None


def section(spec: LLMSpec, name: str) -> Mapping[str, Any]:
    return check.section(spec.options, name)
