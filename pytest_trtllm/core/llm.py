"""The interfaces through which tasks and tests use an engine and the oracle."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from .chat import ChatReply, ChatRequest
from .deployment import Deployment
from .errors import ConfigError
from .fault_fit import FaultFit
from .frozen import FrozenMap, changed_fields
from .generation import GenerationOutput, Logprobs, Prompt, Request
from .load_rounding import LoadRounding
from .parts import GapChanges, Part, PartScore
from .pooling import PoolingBatch, Vector
from .precision import Precision
from .sampling import OutputConfig, SamplingConfig

# Every engine supports these settings, so they are not features.
_ALWAYS_SUPPORTED = {"max_new_tokens", "exclude_input_from_output"}
# The fields of a Request itself that need support from the engine.
_REQUEST_FEATURES = ("adapter", "prefix", "stream", "forced", "images", "audio")
# These depend on the model as well as on the engine. "media_prefix" is `prefix` and `forced` in a
# request with files, which a server's routes for files may not take.
MEDIA_FEATURES = frozenset({"images", "audio", "media_prefix"})
# An engine has this feature if it returns `Beam.segments` in place of logprobs by token.
SEGMENTS = "segments"
# Every other name that may appear in `EngineInfo.features`.
FEATURES = frozenset(
    {*SamplingConfig.__dataclass_fields__, *OutputConfig.__dataclass_fields__} - _ALWAYS_SUPPORTED
    | {*_REQUEST_FEATURES, *MEDIA_FEATURES, "token_ids", "cached_tokens"}
)


def features_used(request: Request) -> set[str]:
    """Return the names of the features that an engine must support to honour this request.

    Those are its settings that are not at their defaults, less any that greedy decoding ignores.
    """
    used = {*changed_fields(request.sampling), *changed_fields(request.output)} - _ALWAYS_SUPPORTED
    if request.sampling.greedy:
        used -= {"temperature", "top_k", "top_p", "seed"}
    if request.media and (request.prefix or request.forced):
        used.add("media_prefix")
    return used | {name for name in _REQUEST_FEATURES if getattr(request, name)}


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What an engine really runs and supports, as its backend finds after loading it.

    Attributes:
        features: The names in FEATURES that this engine honours with these options.
        max_logprobs: The largest k of top-k logprobs that it gives. 0 is the chosen token's alone.
        max_scored_tokens: The longest prompt whose logprobs it gives, if that is limited. Such an
            engine sends every logit to us, which is slow.
        end_ids: The tokens that end generation.
        tokens_per_block: The size of a KV cache block.
        block_size_known: False if `tokens_per_block` is a guess, fit for planning only. It is true
            where the cache has no blocks.
        max_batch_size: The most requests in a batch, or None if that is unbounded or unknown.
        max_seq_len: The most tokens in a prompt and its output together, or None likewise.
        kv_cache_tokens: The KV cache's capacity in tokens, or None likewise.
        versions: The version of each package or server involved, for a result's provenance.
        settings: What the engine was loaded with, also for provenance.
        notes: Sentences that say why the engine returns less than it might, such as no logprobs.
        flags: For each thing that a task may find missing, such as "cached_tokens", the server's
            command-line flags that provide it.
        kv_cache_may_be_larger: True if `kv_cache_tokens` is only what was asked for, and the
            engine may round it up or add a host tier.
        pauses_requests: False if the scheduler is known to keep requests waiting when the cache is
            full, instead of preempting running ones.
        adjustments: Sentences that name each option that the backend set or assumed by itself.
            Every verdict shows them.
        known_issues: Sentences that name what is known to change this configuration's output, with
            the workaround. A failing verdict shows them.
        default_features: The features that only the loaded engine knows to be on. Each name maps
            to the dotted option that switches it off when set to `false`.
        rounding: How a server quantised the weights at load, if it did and we know how.
        ignores_exif: True if the engine is known not to turn an image by its EXIF orientation.
        ignores_alpha: True if it is known to drop an alpha channel, and not put white behind it.
        max_images: The most images in a request, if it is known to take fewer than two.
    """

    backend: str
    device: str
    precision: Precision
    features: Sequence[str]
    max_logprobs: int = 0
    max_scored_tokens: int | None = None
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
    rounding: LoadRounding | None = None
    ignores_exif: bool = False
    ignores_alpha: bool = False
    max_images: int | None = None

    def flag(self, need: str) -> str:
        """Return the server flags that provide `need`, as " (--flag)" to append to a message.

        Return an empty string if no flag is known for it.
        """
        return f" ({self.flags[need]})" if need in self.flags else ""

    def best_logprobs(self, wanted: int) -> int | None:
        """Return `wanted` capped at this engine's largest top-k, or None if it has no logprobs."""
        return min(wanted, self.max_logprobs) if "logprobs" in self.features else None


class LLM(Protocol):
    """A loaded engine, as the `llm` fixture gives it to a test and the runner to a task.

    A prompt is text, a list of token ids, or a list of chat messages. Decoding is greedy unless
    the sampling settings say otherwise:

        [output] = llm.generate(["The ferry leaves"], SamplingConfig(max_new_tokens=16))
        print(output.text, output.token_ids)

    The fixture also has `prefill(prompts, output)`, which generates one token for each prompt, so
    that no decode step runs.
    """

    @property
    def deployment(self) -> Deployment:
        """Return what the engine was loaded from: its spec, model shape, folders and GPUs."""

    @property
    def info(self) -> EngineInfo:
        """Return the loaded engine's precision, limits and supported features."""

    def generate(
        self,
        prompts: Sequence[Prompt | Request],
        sampling: SamplingConfig | None = None,
        output: OutputConfig | None = None,
    ) -> list[GenerationOutput]:
        """Submit all the prompts at once, and return one output for each, in the same order.

        `sampling` says how to decode, and `output` what to return besides text and tokens, such as
        logprobs. Both apply to every prompt. To vary them, pass Requests, which have their own.

        No setting is ignored: one that the engine cannot honour raises Unsupported, and a prompt
        that does not fit raises ConfigError. A failure of the engine raises EngineError.
        """

    def chat(self, requests: Sequence[ChatRequest]) -> Sequence[ChatReply | None]:
        """Send the requests to a server's chat route, and return one reply for each, in order.

        The reply is None for an optional request that the model's chat template cannot render.
        An engine that is not a server raises Unsupported.
        """

    def pool(self, batch: PoolingBatch) -> Sequence[Vector]:
        """Return an embedding model's or a reranker's vector for each text of the batch.

        A model of another kind raises Unsupported, and a text that is too long ConfigError.
        """

    def encode(self, prompt: Prompt) -> Sequence[int]:
        """Return the token ids that the model should read for this prompt, special tokens too."""

    def encode_filler(self, text: str) -> Sequence[int]:
        """Return token ids for a text that only fills a prompt, so need not be split exactly."""

    def prompt_ids(self, request: Request) -> Sequence[int]:
        """Return the token ids of a request's prompt, without its `prefix`.

        Its tools, its chat template arguments and its truncation are all applied.
        """

    def decode(self, token_ids: Sequence[int], special: bool = False) -> str:
        """Return the text of these token ids. Special tokens are left out unless `special`."""

    def token_texts(self, token_ids: Iterable[int]) -> Mapping[int, str]:
        """Return the text of each token on its own, by id, for use in messages."""


class Oracle(Protocol):
    """The original model in plain transformers, from which references are computed.

    Its float32 run is the ground truth. Its fault-free runs in a lower precision give the noise
    floor of that precision.
    """

    @property
    def info(self) -> EngineInfo:
        """Return the oracle's device, versions, limits and supported features."""

    @property
    def dtypes(self) -> Sequence[str]:
        """Return the dtypes in which it can measure a noise floor. A trusted engine has none."""

    def generate(
        self, requests: Sequence[Request], dtype: str = "float32"
    ) -> list[GenerationOutput]:
        """Run the requests with the model in `dtype`, and return one output for each, in order."""

    def force_decode(
        self,
        requests: Sequence[Request],
        paths: Sequence[Sequence[int]],
        dtype: str,
        without: Sequence[str] = (),
    ) -> Mapping[str, Sequence[Sequence[Logprobs]]]:
        """Teacher-force each request along its tokens in `paths`, and return the top logprobs.

        This is done in `dtype` in several ways that differ only in rounding, such as with eager
        attention. The result is indexed by the name of the way, then by request, then by step.
        An export's quantised activations and KV cache are simulated, unless `without` names them.
        """

    def probe(
        self, requests: Sequence[Request], tokens: Sequence[Any], names: Sequence[str]
    ) -> Mapping[str, tuple[float, Sequence[Any]]]:
        """Inject each named probe, a small known fault, and return how it moves the logprobs.

        `tokens` lists, by request and step, the token ids whose logprobs are watched. Each probe's
        name maps to the model's own value of the setting that the probe perturbs, and to the
        change in each watched logprob, by request and step.
        """

    def score_paths(
        self,
        requests: Sequence[Request],
        paths: Sequence[Sequence[int]],
        dtype: str,
        without: Sequence[str] = (),
        as_engine: bool = False,
    ) -> Sequence[Sequence[Logprobs]]:
        """Teacher-force each request along its tokens in `paths` once, and return the top logprobs.

        In half precision it rounds as a healthy engine may, activations and KV cache included,
        except for the run-time roundings that `without` names. With `as_engine` it also resizes
        images under another rounding, in any dtype.
        """

    def search_faults(
        self,
        requests: Sequence[Request],
        paths: Sequence[Sequence[int]],
        logprobs: Sequence[Sequence[Logprobs]],
        precision: Precision,
        seconds: float,
    ) -> FaultFit | None:
        """Return the known fault, with its size, that best explains an engine's logprobs.

        After each request's prompt the engine generated the tokens in `paths`, and reported
        `logprobs` by step: those of its top tokens, of one token, or of none. `precision` is what
        it is declared to run in, which is no fault. The result is None if no fault is statistically
        significant. If the search would take more than so many `seconds`, it raises Unsupported.
        """

    def part_scores(
        self,
        requests: Sequence[Request],
        tokens: Sequence[Any],
        weights: Sequence[GapChanges],
        null_weights: Sequence[GapChanges],
    ) -> Sequence[PartScore]:
        """Return how well a change of each head, matrix or expert lines up with an engine's errors.

        `tokens` lists the watched token ids by request and step. `weights` are the weighted errors
        in their logit gaps, and `null_weights` are random ones of the same scale.
        """

    def part_effects(
        self, changes: Sequence[tuple[Part, float]]
    ) -> Sequence[Sequence[GapChanges | None]]:
        """Change each part by its size in turn, and return how each request's logit gaps move.

        The requests are those of the last call of `part_scores`. For damage, the requests that
        its direction was learned from get None.
        """

    def prompt_ids(self, request: Request) -> Sequence[int]:
        """Return the token ids of a request's prompt, as the model's own tokenizer gives them."""

    def encode(self, prompt: Prompt) -> Sequence[int]:
        """Return the token ids that the model should read for this prompt, special tokens too."""

    def decode(self, token_ids: Sequence[int], special: bool = False) -> str:
        """Return the text of these token ids. Special tokens are left out unless `special`."""


def as_requests(
    prompts: Sequence[Prompt | Request],
    sampling: SamplingConfig | None = None,
    output: OutputConfig | None = None,
) -> list[Request]:
    """Return the prompts as Requests, giving each bare prompt `sampling` and `output`.

    Raise ConfigError for a single prompt outside a list, and for settings passed beside a Request,
    which has its own.
    """
    if isinstance(prompts, str | Request):
        raise ConfigError("generate takes a list of prompts; put this one in a list")
    if (sampling or output) and any(isinstance(prompt, Request) for prompt in prompts):
        raise ConfigError("a Request has its own sampling and output; do not pass them beside it")
    sampling, output = sampling or SamplingConfig(), output or OutputConfig()
    return [
        prompt if isinstance(prompt, Request) else Request(prompt, sampling, output)
        for prompt in prompts
    ]
