"""Which model to run, on what, and how."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from . import validation as check
from .capabilities import DEFAULT_BACKEND, capabilities_of
from .errors import ConfigError
from .frozen import FrozenMap, changed_fields, digest, freeze
from .precision import checked_dtype, spelled

LIMITS = ("max_batch_size", "max_num_tokens", "max_input_len", "max_seq_len")


def short_name(model: str) -> str:
    """The last part of a path or hub id, without a revision."""
    return PurePosixPath(model).name.partition("@")[0]


@dataclass(frozen=True, kw_only=True)
class LoraSlots:
    """The room that an engine sets aside for adapters. `targets` are Hugging Face module names."""

    max_rank: int = 64
    targets: Sequence[str] = ()
    gpu: int | None = None
    cpu: int | None = None
    source: str = "hf"

    def __post_init__(self) -> None:
        check.whole("max_rank", self.max_rank, 1)
        check.whole("gpu", self.gpu, 1, optional=True)
        check.whole("cpu", self.cpu, 1, optional=True)
        check.one_of("source", self.source, ("hf", "nemo"))
        object.__setattr__(self, "targets", tuple(self.targets))


@dataclass(frozen=True)
class LLMSpec:
    """Tests with equal specs share one loaded engine. docs/configuration.md has the fields.

    References belong to `model`; `checkpoint`, if given, is what the engine loads instead.
    `server_id` is no key: planning sets it where only the server tells two specs apart.
    """

    model: str
    _: KW_ONLY
    revision: str | None = None
    checkpoint: str | None = None
    backend: str = DEFAULT_BACKEND
    flow: str = "pytorch"
    device: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    tp: int = 1
    pp: int = 1
    ep: int = 1
    max_batch_size: int | None = None
    max_num_tokens: int | None = None
    max_input_len: int | None = None
    max_seq_len: int | None = None
    max_beam_width: int = 1
    options: Mapping[str, Any] = field(default_factory=FrozenMap)
    lora: LoraSlots | None = None
    no_weights: bool = False
    layers: int | None = None
    url: str | None = None
    server: Sequence[str] = ()
    trust_remote_code: bool = False
    warmup: bool = False
    min_gpu_memory: float | None = None
    min_sm: int | None = None
    oracle: str = "transformers"
    baseline: str | None = None
    server_id: str | None = None

    def __post_init__(self) -> None:
        self._normalise()
        check.text("model", self.model)
        check.text("backend", self.backend)
        for name in ("revision", "checkpoint", "url", "baseline"):
            check.text(name, getattr(self, name), optional=True)
        check.one_of("flow", self.flow, ("pytorch", "engine"))
        check.one_of("device", self.device, ("auto", "cpu", "cuda"))
        check.one_of("oracle", self.oracle, ("transformers", "engine"))
        for name in ("tp", "pp", "ep", "max_beam_width"):
            check.whole(name, getattr(self, name), 1)
        for name in (*LIMITS, "layers", "min_sm"):
            check.whole(name, getattr(self, name), 1, optional=True)
        for name in ("no_weights", "trust_remote_code", "warmup"):
            check.flag(name, getattr(self, name))
        check.number("min_gpu_memory", self.min_gpu_memory, 0, optional=True)
        if self.tp % self.ep:
            raise ConfigError(f"ep={self.ep} splits the tp group, so it must divide tp={self.tp}")
        if self.layers and not self.no_weights:
            raise ConfigError("layers cuts a model with random weights; set no_weights too")
        if (self.url or self.server) and not capabilities_of(self.backend).takes_url:
            raise ConfigError(
                f"a url or server needs the backend 'openai', not {self.backend!r}; "
                "pass --trtllm-backend openai"
            )

    def _normalise(self) -> None:
        def put(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        for name in ("model", "checkpoint"):
            if isinstance(getattr(self, name), os.PathLike):
                put(name, os.fspath(getattr(self, name)))
        put("dtype", checked_dtype(self.dtype))
        for name in ("quantization", "kv_cache_dtype"):
            check.text(name, getattr(self, name), optional=True)
            put(name, getattr(self, name) and spelled(getattr(self, name)))
        if not isinstance(self.options, Mapping):
            raise ConfigError(f"options is {self.options!r}; give a mapping")
        put("options", freeze(self.options))
        if not isinstance(self.server, list | tuple):
            raise ConfigError(f"server is {self.server!r}; give the command as a list of words")
        put("server", tuple(str(word) for word in self.server))
        if isinstance(self.lora, Mapping):
            check.known_keys(self.lora, LoraSlots.__dataclass_fields__, "lora key")
            put("lora", LoraSlots(**self.lora))
        if not isinstance(self.lora, LoraSlots | None):
            raise ConfigError(f"lora is {self.lora!r}; give a mapping such as {{max_rank: 16}}")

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
    found = spec.options.get(name) or {}
    if not isinstance(found, Mapping):
        raise ConfigError(f"the option {name} is {found!r}; give a mapping")
    return found
