"""What tasks and tests see of an engine, and of the oracle."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from .chat import ChatReply, ChatRequest
from .deployment import Deployment
from .errors import ConfigError
from .frozen import FrozenMap, changed_fields
from .generation import GenerationOutput, Logprobs, Prompt, Request
from .precision import Precision
from .sampling import OutputConfig, SamplingConfig

# Every engine has these, so they are not features.
_BASIC = {"max_new_tokens", "exclude_input_from_output"}
_OF_A_REQUEST = ("adapter", "prefix", "stream", "forced")
FEATURES = frozenset(
    {*SamplingConfig.__dataclass_fields__, *OutputConfig.__dataclass_fields__} - _BASIC
    | {*_OF_A_REQUEST, "token_ids", "cached_tokens"}
)


def features_used(request: Request) -> set[str]:
    """The features that an engine needs to honour this request."""
    used = {*changed_fields(request.sampling), *changed_fields(request.output)} - _BASIC
    if request.sampling.greedy:
        used -= {"temperature", "top_k", "top_p", "seed"}
    return used | {name for name in _OF_A_REQUEST if getattr(request, name)}


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What really runs, as found after loading.

    `features` are the names in FEATURES that this engine honours with these options.
    `max_logprobs` is the largest k it gives; 0 is the chosen token alone. `notes` say why
    evidence is weaker than it might be. `versions` and `settings` are provenance.
    `kv_cache_tokens` is the cache's capacity, where it is bounded and known. Unless
    `block_size_known`, `tokens_per_block` is a guess, for planning only. It is known, too, where
    the cache has no blocks. `flags` has, by what a task may miss, the server's flags for it.

    `kv_cache_may_be_larger` is true where `kv_cache_tokens` is only what was asked for, and the
    engine may round it up or add a host tier. `pauses_requests` is false where the scheduler is
    known to keep requests waiting instead of pausing them when the cache is full.

    `adjustments` are sentences that name each option that the backend set by itself; every verdict
    has them. `known_issues` are sentences that name what is known to change this configuration's
    output, with the workaround; a failing verdict has them. `default_features` maps the name of a
    feature that only the loaded engine knows of to the dotted option that `false` switches off.
    """

    backend: str
    device: str
    precision: Precision
    features: Sequence[str]
    max_logprobs: int = 0
    end_ids: Sequence[int] = ()
    tokens_per_block: int = 32
    block_size_known: bool = True
    max_batch_size: int | None = None
    max_seq_len: int | None = None
    kv_cache_tokens: int | None = None
    versions: Mapping[str, str] = field(default_factory=FrozenMap)
    settings: Mapping[str, object] = field(default_factory=FrozenMap)
    notes: Sequence[str] = ()
    flags: Mapping[str, str] = field(default_factory=FrozenMap)
    kv_cache_may_be_larger: bool = False
    pauses_requests: bool = True
    adjustments: Sequence[str] = ()
    known_issues: Sequence[str] = ()
    default_features: Mapping[str, str] = field(default_factory=FrozenMap)

    def flag(self, need: str) -> str:
        """To go into a sentence."""
        return f" ({self.flags[need]})" if need in self.flags else ""

    def best_logprobs(self, wanted: int) -> int | None:
        """The `OutputConfig.logprobs` nearest to `wanted` that this engine takes."""
        return min(wanted, self.max_logprobs) if "logprobs" in self.features else None


class LLM(Protocol):
    @property
    def deployment(self) -> Deployment: ...

    @property
    def info(self) -> EngineInfo: ...

    def generate(
        self,
        prompts: Sequence[Prompt | Request],
        sampling: SamplingConfig | None = None,
        output: OutputConfig | None = None,
    ) -> list[GenerationOutput]:
        """Submit all at once; one output each, in order. A Request brings its own settings."""

    def chat(self, requests: Sequence[ChatRequest]) -> Sequence[ChatReply | None]:
        """Through a server's chat route. None for an optional request that was not sent."""

    def encode(self, prompt: Prompt) -> Sequence[int]:
        """The ids that the model should read for this prompt, special tokens included."""

    def prompt_ids(self, request: Request) -> Sequence[int]:
        """Return the same for a whole request, with its tools and its template's arguments."""

    def decode(self, token_ids: Sequence[int], special: bool = False) -> str:
        """The text of these ids; `special` keeps special tokens."""

    def token_texts(self, token_ids: Iterable[int]) -> Mapping[int, str]:
        """Each token's own text, for messages."""


class Oracle(Protocol):
    """Plain transformers on the reference model: the truth in float32, and healthy runs below."""

    @property
    def info(self) -> EngineInfo: ...

    @property
    def dtypes(self) -> Sequence[str]:
        """The precisions in which it can give healthy runs. None for a trusted engine."""

    def generate(
        self, requests: Sequence[Request], dtype: str = "float32"
    ) -> list[GenerationOutput]: ...

    def force_decode(
        self, requests: Sequence[Request], paths: Sequence[Sequence[int]], dtype: str
    ) -> Mapping[str, Sequence[Sequence[Logprobs]]]:
        """For each harmless variant, each request's top logprobs when forced along its path."""

    def probe(
        self, requests: Sequence[Request], tokens: Sequence[Any], names: Sequence[str]
    ) -> Mapping[str, tuple[float, Sequence[Any]]]:
        """By probe, the model's own number, and how far each request's `tokens` move by step."""

    def slopes(
        self, requests: Sequence[Request], tokens: Sequence[Any], weights: Sequence[Any]
    ) -> Sequence[Mapping[str, Sequence[float]]]:
        """For each set of weights: by head and matrix, each request's slope in its gain."""

    def encode(self, prompt: Prompt) -> Sequence[int]: ...

    def decode(self, token_ids: Sequence[int], special: bool = False) -> str: ...


def as_requests(
    prompts: Sequence[Prompt | Request],
    sampling: SamplingConfig | None = None,
    output: OutputConfig | None = None,
) -> list[Request]:
    if isinstance(prompts, str | Request):
        raise ConfigError("generate takes a list of prompts; put this one in a list")
    if (sampling or output) and any(isinstance(prompt, Request) for prompt in prompts):
        raise ConfigError("a Request has its own sampling and output; do not pass them beside it")
    settings = (sampling or SamplingConfig(), output or OutputConfig())
    return [p if isinstance(p, Request) else Request(p, *settings) for p in prompts]
