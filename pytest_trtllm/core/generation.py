"""A request for generation, and the output that an engine returns for it."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from . import validation as check
from .audio import transcription_prompt
from .content_parts import Messages, split_media, with_placeholders
from .conversation import for_template, is_message
from .errors import ConfigError
from .frozen import FrozenMap, freeze, thaw
from .media import AUDIO, IMAGE, AudioFiles, ImageFiles, Media, media_files
from .sampling import OutputConfig, SamplingConfig
from .validation import Checked, Count, PathText

# A prompt is text, token ids, or chat messages that each have a role and content.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
# The logprobs at one position, by token id.
Logprobs = Mapping[int, float]
_FLOAT32_BYTES = 4


def checked_prompt(prompt: Any) -> Prompt:
    """Return an immutable form of a prompt, which must be non-empty text, token ids or chat
    messages.

    Anything else is a ConfigError, which does not quote the prompt's text.
    """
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
    """Return the value with each string and mapping value replaced by "...", for use in an error.

    The text itself may come from a request log, and must not be shown.
    """
    if isinstance(value, Mapping):
        return dict.fromkeys(value, "...")
    if isinstance(value, list | tuple):
        return list(map(_outline, value))
    return "..." if isinstance(value, str) and value else value


PromptField = Annotated[Prompt, lambda _, prompt: checked_prompt(prompt)]


def is_token_ids(prompt: Prompt) -> bool:
    """Return whether a valid prompt is a sequence of token ids."""
    return isinstance(prompt[0], int)


def is_chat(prompt: Prompt) -> bool:
    """Return whether a valid prompt is a sequence of chat messages."""
    return isinstance(prompt[0], Mapping)


@dataclass(frozen=True)
class Adapter(Checked):
    """A LoRA adapter on disk.

    - `path` is a Hugging Face (PEFT) adapter folder, or a NeMo `.nemo` archive.
    - `name` is the name under which a server has already loaded the adapter, if it has.
    - `copy` numbers several adapters that have the same files. An engine loads each into a slot of
      its own.
    """

    path: PathText
    name: str | None = field(default=None, kw_only=True)
    copy: int = field(default=0, kw_only=True)

    @property
    def source(self) -> str:
        """The adapter's file format: "nemo" for a `.nemo` archive, and otherwise "hf"."""
        return "nemo" if self.path.endswith(".nemo") else "hf"


@dataclass(frozen=True)
class Request(Checked):
    """One prompt, with everything that determines how an engine continues it.

    A request is immutable. An invalid value or combination is a ConfigError.

    - `prompt` is text, a list of token ids, or a list of chat messages.
    - `sampling` says how to decode, and `output` what to return.
    - `adapter` is the LoRA adapter to apply, or None for the base model.
    - `prefix` is token ids to treat as already generated, so the output starts after them. A
      decoder-only model reads them after the prompt, and an encoder-decoder model in its decoder.
    - `max_prompt_tokens` truncates a longer prompt at its end, or with `truncate_left` at its
      start.
    - `stream` asks for a streamed reply, whose pieces of text come back in each beam's `chunks`.
    - `tools` and `chat_template_kwargs` are passed to the chat template. A prompt of token ids is
      taken to be the template's result, and a prompt of text cannot have them.
    - `forced` is token ids for teacher forcing, one for each step. It needs greedy decoding. Where
      the forced token is the likeliest anyway, the engine's sampler is left to find it.
    - `continue_final_message` and `add_generation_prompt` mean what they do in transformers' chat
      templates. The first switches the second off.
    - `origin` is the file and line of a request from a log, whose text no message may quote. It is
      empty for other requests, and plays no part in comparing requests.
    - `engine_text` insists on text from the engine's own detokenizer, even where that takes a
      second request. With `needs_text=False`, an output's text may be left empty instead.
    - `known_ids` is the prompt's token ids, if a reference has them. A server's client then need
      not load a tokenizer to know what the server should read.
    - `images` and `audio` are encoded files, each given as a path, a data URL or bytes. Chat
      messages may instead have them as content parts. With images, a prompt of text becomes a
      user's message that follows them. With audio, the prompt is the start of Whisper's output,
      and by default asks for an English transcript with timestamps.
    """

    prompt: PromptField = ""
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
    needs_text: bool = field(default=True, compare=False)
    known_ids: Sequence[int] = field(default=(), compare=False)
    images: ImageFiles = ()
    audio: AudioFiles = ()

    def __post_init__(self) -> None:
        if self.prompt == "":
            # A field at its default is not validated, and this one is valid only with a clip.
            default = transcription_prompt() if self.audio else checked_prompt(self.prompt)
            object.__setattr__(self, "prompt", default)
        super().__post_init__()
        prompt: Any = self.prompt
        if self.images and is_token_ids(prompt):
            raise ConfigError("images need text or chat messages as the prompt, not token ids")
        if self.images and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if is_chat(prompt):
            object.__setattr__(self, "prompt", for_template(self._take_media(prompt)))
        if self.images and self.max_prompt_tokens:
            raise ConfigError("a prompt with images cannot be cut; leave max_prompt_tokens out")
        if self.forced and (self.sampling.beam_width > 1 or not self.sampling.greedy):
            raise ConfigError("forced tokens need greedy decoding; leave out sampling and beams")
        if self.continue_final_message:
            object.__setattr__(self, "add_generation_prompt", False)
        if isinstance(self.prompt, str) and (self.tools or self.chat_template_kwargs):
            raise ConfigError("tools and chat_template_kwargs need chat messages as the prompt")
        if isinstance(self.prompt, str) and self.template_flags:
            flag = next(iter(self.template_flags))
            raise ConfigError(f"{flag} needs chat messages as the prompt")

    def _take_media(self, messages: Messages) -> Messages:
        """Move the messages' files to `images` and `audio`, and leave a placeholder for each."""
        messages, inline_files = split_media(messages)
        for name, kind in (("images", IMAGE), ("audio", AUDIO)):
            files = [file for file in inline_files if file.kind == kind]
            if files and getattr(self, name):
                raise ConfigError(f"both the messages and `{name}` have files; keep them in one")
            if files:
                object.__setattr__(self, name, media_files(kind, files))
            messages = with_placeholders(messages, kind, len(getattr(self, name)))
        return messages

    @property
    def media(self) -> tuple[Media, ...]:
        """The request's images, and then its audio."""
        return (*self.images, *self.audio)

    @property
    def template_flags(self) -> dict[str, bool]:
        """The chat template's `continue_final_message` and `add_generation_prompt`, where not at
        their defaults.
        """
        if self.continue_final_message:
            return {"continue_final_message": True, "add_generation_prompt": False}
        return {} if self.add_generation_prompt else {"add_generation_prompt": False}

    @property
    def template_arguments(self) -> dict[str, Any]:
        """All keyword arguments for the chat template: `chat_template_kwargs`, the tools and the
        non-default flags.
        """
        tools = {"tools": self.tools} if self.tools else {}
        return thaw({**self.chat_template_kwargs, **tools, **self.template_flags})

    def truncated(self, ids: Sequence[Any]) -> tuple[int, ...]:
        """Return the token ids cut to `max_prompt_tokens`, at the end that the request names."""
        limit = self.max_prompt_tokens
        return tuple(ids[-limit:] if limit and self.truncate_left else ids[:limit])


@dataclass(frozen=True)
class Logits:
    """A float32 matrix of logits, with one row for each position and `width` columns for the
    vocabulary.

    `data` is the rows' bytes, one row after another. Indexing gives a row, and `numpy.asarray`
    accepts the whole.
    """

    rows: int
    width: int
    data: bytes = field(repr=False)

    def __post_init__(self) -> None:
        if len(self.data) != _FLOAT32_BYTES * self.rows * self.width:
            raise ConfigError(f"{len(self.data)} bytes are not {self.rows} x {self.width} floats")

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> array[float]:
        # The range resolves a negative index, and raises the IndexError that ends an iteration.
        index = range(self.rows)[row]
        row_bytes = _FLOAT32_BYTES * self.width
        return array("f", self.data[index * row_bytes : (index + 1) * row_bytes])


@dataclass(frozen=True)
class Segment:
    """The generated tokens from the index `start` to before `stop`, and their summed `logprob`."""

    start: int
    stop: int
    logprob: float


@dataclass(frozen=True, kw_only=True)
class Beam:
    """One generated continuation of a prompt.

    - `text` is the decoded output. It leaves out an end-of-sequence token and a stop word.
    - `token_ids` are the generated tokens, including an end-of-sequence token or a stop word's
      tokens.
    - `finish_reason` is "stop" after an end token or a stop word, and "length" at the length limit.
    - `logprobs` has one mapping from token id to logprob for each generated token, or is empty if
      there are none. The end token's mapping is empty if the engine did not report it.
    - `cumulative_logprob` is the sum of the generated tokens' logprobs, or None if it was not
      reported.
    - `generation_logits` has one row for each generated token, if they were requested.
    - `chunks` are the pieces of text in which a streamed reply arrived.
    - `segments` are the timed parts of a transcript, from a server that gives logprobs only by
      those. `token_ids` then end with the last of them, without an end token.
    """

    text: str
    token_ids: Sequence[int]
    finish_reason: str
    logprobs: Sequence[Logprobs] = ()
    cumulative_logprob: float | None = None
    generation_logits: Logits | None = None
    chunks: Sequence[str] = ()
    segments: Sequence[Segment] = ()

    def __post_init__(self) -> None:
        check.one_of("finish_reason", self.finish_reason, ("stop", "length"))
        object.__setattr__(self, "token_ids", tuple(self.token_ids))
        object.__setattr__(self, "logprobs", tuple(FrozenMap(step) for step in self.logprobs))
        object.__setattr__(self, "chunks", tuple(self.chunks))
        object.__setattr__(self, "segments", tuple(self.segments))


@dataclass(frozen=True, kw_only=True)
class GenerationOutput:
    """What an engine returned for one request.

    `text`, `token_ids`, `logprobs` and `finish_reason` are those of the best beam.

    - `prompt_token_ids` is the prompt as the engine tokenized it.
    - `beams` are the continuations, best first. Without beam search there is one.
    - `prompt_logprobs` and `context_logits` are present if requested. Entry or row i predicts token
      i + 1 of the prompt and prefix, so there is one entry fewer than there are rows.
    - `cached_tokens` is how many prompt tokens came from a prefix cache, or None if the engine does
      not report that.
    - `steps` is how many forward passes produced the tokens, or None unless an engine with
      speculative decoding reports it.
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
        """The text of the best beam."""
        return self.beams[0].text

    @property
    def token_ids(self) -> Sequence[int]:
        """The generated token ids of the best beam."""
        return self.beams[0].token_ids

    @property
    def logprobs(self) -> Sequence[Logprobs]:
        """The best beam's logprobs: one mapping from token id to logprob for each generated
        token.
        """
        return self.beams[0].logprobs

    @property
    def finish_reason(self) -> str:
        """Why the best beam ended: "stop" for an end token or a stop word, or "length" for the
        limit.
        """
        return self.beams[0].finish_reason
