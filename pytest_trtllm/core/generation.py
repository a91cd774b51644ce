"""One request, and what comes back for it."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from . import validation as check
from .conversation import for_template, is_message
from .errors import ConfigError
from .frozen import FrozenMap, freeze, thaw
from .sampling import OutputConfig, SamplingConfig
from .validation import Checked, Count, PathText

# Text, token ids, or chat messages with a role and content each.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
Logprobs = Mapping[int, float]


def checked_prompt(prompt: Any) -> Prompt:
    """The prompt as an immutable value."""
    if isinstance(prompt, str) and prompt:
        return prompt
    if isinstance(prompt, list | tuple) and prompt:
        if all(type(token) is int and token >= 0 for token in prompt):
            return tuple(prompt)
        if all(map(is_message, prompt)):
            return freeze(prompt)
    raise ConfigError(
        f"the prompt {_outline(prompt)!r:.120} is not usable; give text, a list of token ids, or a "
        "list of chat messages with 'role' and 'content'"
    )


def _outline(value: Any) -> Any:
    """Return the value's structure without its text, which may come from a request log."""
    if isinstance(value, Mapping):
        return dict.fromkeys(value, "...")
    if isinstance(value, list | tuple):
        return list(map(_outline, value))
    return "..." if isinstance(value, str) and value else value


PromptField = Annotated[Prompt, lambda _, prompt: checked_prompt(prompt)]


def is_token_ids(prompt: Prompt) -> bool:
    return isinstance(prompt[0], int)


def is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt[0], Mapping)


@dataclass(frozen=True)
class Adapter(Checked):
    """A LoRA adapter on disk: a Hugging Face folder, or a NeMo `.nemo` archive.

    `name` is the one under which a server has it, if it does.
    """

    path: PathText
    name: str | None = field(default=None, kw_only=True)

    @property
    def source(self) -> str:
        return "nemo" if self.path.endswith(".nemo") else "hf"


@dataclass(frozen=True)
class Request(Checked):
    """`prefix` holds tokens to take as already generated; the output starts after them.

    A decoder-only model reads them after the prompt, an encoder-decoder model in its decoder.
    `max_prompt_tokens` cuts a longer prompt at the end, or with `truncate_left` at the start.
    `tools` and `chat_template_kwargs` go to the chat template; token ids count as its result.
    A step takes its token in `forced` unless that is the likeliest, which the sampler must find.
    `continue_final_message` and `add_generation_prompt` mean what they do in transformers' chat
    templates; the first switches the second off. `origin` is the file and line of a logged request,
    whose text no message may quote. `engine_text` insists on text from the engine's own
    detokenizer, even where that takes a second request.
    """

    prompt: PromptField
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    output: OutputConfig = field(default_factory=OutputConfig)
    adapter: Adapter | None = None
    prefix: Sequence[int] = ()
    max_prompt_tokens: Count | None = None
    stream: bool = False
    tools: Sequence[Mapping[str, Any]] = ()
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=FrozenMap)
    truncate_left: bool = False
    forced: Sequence[int] = ()
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    origin: str = field(default="", compare=False)
    engine_text: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if is_chat(self.prompt):
            object.__setattr__(self, "prompt", for_template(self.prompt))  # type: ignore[arg-type]
        if self.forced and (self.sampling.beam_width > 1 or not self.sampling.greedy):
            raise ConfigError("forced tokens need greedy decoding; leave out sampling and beams")
        if self.continue_final_message:
            object.__setattr__(self, "add_generation_prompt", False)
        if isinstance(self.prompt, str) and (self.tools or self.chat_template_kwargs):
            raise ConfigError("tools and chat_template_kwargs need chat messages as the prompt")
        if isinstance(self.prompt, str) and self.template_flags:
            flag = next(iter(self.template_flags))
            raise ConfigError(f"{flag} needs chat messages as the prompt")

    @property
    def template_flags(self) -> dict[str, bool]:
        """The flags for how the template ends the prompt, unless they are at their defaults."""
        if self.continue_final_message:
            return {"continue_final_message": True, "add_generation_prompt": False}
        return {} if self.add_generation_prompt else {"add_generation_prompt": False}

    @property
    def template_arguments(self) -> dict[str, Any]:
        """What the chat template is given beside the messages."""
        tools = {"tools": self.tools} if self.tools else {}
        return thaw({**self.chat_template_kwargs, **tools, **self.template_flags})


@dataclass(frozen=True)
class Logits:
    """A float32 matrix with one row a position. `numpy.asarray` takes it."""

    rows: int
    width: int
    data: bytes = field(repr=False)

    def __post_init__(self) -> None:
        if len(self.data) != 4 * self.rows * self.width:
            raise ConfigError(f"{len(self.data)} bytes are not {self.rows} x {self.width} floats")

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> array[float]:
        start = 4 * self.width * range(self.rows)[row]
        return array("f", self.data[start : start + 4 * self.width])


@dataclass(frozen=True, kw_only=True)
class Beam:
    """One continuation.

    When the model ended it, `token_ids` closes with the end token, which `text` leaves out. A
    stop word is cut from `text`, while its tokens stay. `logprobs` has one entry a generated
    token, or none at all; the end token's entry is empty if the engine did not report it.
    `chunks` are the pieces of text of a streamed request.
    """

    text: str
    token_ids: Sequence[int]
    finish_reason: str
    logprobs: Sequence[Logprobs] = ()
    cumulative_logprob: float | None = None
    generation_logits: Logits | None = None
    chunks: Sequence[str] = ()

    def __post_init__(self) -> None:
        check.one_of("finish_reason", self.finish_reason, ("stop", "length"))
        object.__setattr__(self, "token_ids", tuple(self.token_ids))
        object.__setattr__(self, "logprobs", tuple(FrozenMap(step) for step in self.logprobs))
        object.__setattr__(self, "chunks", tuple(self.chunks))


@dataclass(frozen=True, kw_only=True)
class GenerationOutput:
    """The beams of one request, best first. `text` and its like are the best beam's.

    Row i of `context_logits` and entry i of `prompt_logprobs` predict token i + 1 of the prompt
    and prefix, so there is one entry fewer than there are rows. `cached_tokens` is how much of the
    prompt came from a prefix cache, where the engine tells. `steps` is how many passes of the model
    gave the tokens, where an engine that speculates tells.
    """

    prompt_token_ids: Sequence[int]
    beams: Sequence[Beam]
    prompt_logprobs: Sequence[Logprobs] = ()
    context_logits: Logits | None = None
    cached_tokens: int | None = None
    steps: float | None = None

    def __post_init__(self) -> None:
        if not self.beams:
            raise ConfigError("an output needs at least one beam")
        object.__setattr__(self, "prompt_token_ids", tuple(self.prompt_token_ids))
        object.__setattr__(self, "beams", tuple(self.beams))
        steps = tuple(FrozenMap(step) for step in self.prompt_logprobs)
        object.__setattr__(self, "prompt_logprobs", steps)

    @property
    def text(self) -> str:
        return self.beams[0].text

    @property
    def token_ids(self) -> Sequence[int]:
        return self.beams[0].token_ids

    @property
    def logprobs(self) -> Sequence[Logprobs]:
        return self.beams[0].logprobs

    @property
    def finish_reason(self) -> str:
        return self.beams[0].finish_reason
