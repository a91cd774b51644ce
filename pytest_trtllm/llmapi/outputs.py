"""Turning our outputs into the results that a test of TensorRT-LLM's LLM API reads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Any

from ..core.errors import Unsupported
from ..core.generation import Beam, GenerationOutput, Logprobs
from ..core.llm import LLM
from .libraries import as_tensor
from .requests import Submission
from .settings import SamplingParams

_INCOMPLETE_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class NotOffered(Unsupported, AttributeError):
    """A test has read a part of the LLM API that we lack. To `hasattr`, it is simply absent."""

    @classmethod
    def of(cls, owner: object, name: str) -> NotOffered:
        """Return the error for reading the attribute `name` of `owner`."""
        return cls(
            f"{type(owner).__name__}.{name} is not available on this engine through "
            "pytest-trtllm; leave it out, or keep this test on tensorrt_llm.LLM"
        )


@dataclass(frozen=True)
class Logprob:
    """A token's logprob, and its rank from 1. That is None where the engine does not show it."""

    logprob: float
    rank: int | None = None


@dataclass(repr=False, eq=False)
class CompletionOutput:
    """One generated sequence, or as much of it as has been streamed.

    `finish_reason` is "stop" or "length", and None before the end. `stop_reason` is the stop word
    or stop token that ended it. Each `_diff` has what the latest streamed step added. For a server
    that gives no token ids, reading what depends on them raises Unsupported.
    """

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    prompt_logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    generation_logits: Any = None
    text_diff: str = ""
    token_ids_diff: list[int] = field(default_factory=list)
    logprobs_diff: list[dict[int, Logprob]] = field(default_factory=list)

    @property
    def length(self) -> int:
        """The number of tokens in the sequence."""
        return len(self.token_ids)

    def __getattr__(self, name: str) -> Any:
        """Raise an error that names an attribute which we lack."""
        raise NotOffered.of(self, name)

    def __repr__(self) -> str:
        """Return the text and the finish reason, which is what a failed assertion should show."""
        return f"CompletionOutput(text={self.text!r}, finish_reason={self.finish_reason!r})"


class _TextOnlyOutput(CompletionOutput):
    """A sequence from a server that gives no token ids. Empty ones would make any test pass."""

    def __getattribute__(self, name: str) -> Any:
        """Return an attribute, unless it depends on the token ids."""
        if name in ("token_ids", "token_ids_diff", "stop_reason"):
            raise Unsupported(
                f"the server gives no token ids, so {name} is unknown; assert on text"
            )
        return super().__getattribute__(name)


class Completion:
    """One of our beams, cut and decoded as a test's SamplingParams ask, whole or step by step."""

    def __init__(
        self, llm: LLM, params: SamplingParams, output: GenerationOutput, beam: Beam
    ) -> None:
        self.beam = beam
        self._params = params
        self._output = output
        self._llm = llm
        self._has_tokens = "token_ids" in llm.info.features
        self._decoded = cache(lambda count: llm.decode(beam.token_ids[:count]))
        self._text, self._count = beam.text, len(beam.token_ids)
        self._finish_reason = beam.finish_reason
        self._stop_reason: str | int | None = None
        self._cut_at_stop_word()
        self._cut_at_stop_token()

    def _characters(self, count: int) -> int:
        """Return how many characters of the engine's text the first `count` tokens complete."""
        # A server may keep a first space that the tokenizer drops from a text of its own.
        whole = self._decoded(len(self.beam.token_ids))
        kept_space = self.beam.text.startswith(" ") and not whole.startswith(" ")
        length = len(self._decoded(count).rstrip(_INCOMPLETE_CHARACTER))
        return length + 1 if kept_space and count else length

    def _cut_at_stop_word(self) -> None:
        """Note any stop word that ended the beam, and drop its tokens or add its text."""
        stop = self._params.stop
        if not stop or self.beam.finish_reason != "stop":
            return
        generated = self._decoded(self._count)
        words = [word for word in ([stop] if isinstance(stop, str) else stop) if word in generated]
        if not words:
            return
        self._stop_reason = word = min(words, key=generated.index)
        if self._params.include_stop_str_in_output:
            self._text += word
            return
        while self._count and len(self._decoded(self._count)) > generated.index(word):
            self._count -= 1

    def _cut_at_stop_token(self) -> None:
        """End the sequence at its first stop token, which the engine has generated past."""
        stop_ids, tokens = self._params.stop_token_ids or (), self.beam.token_ids[: self._count]
        position = next((index for index, token in enumerate(tokens) if token in stop_ids), None)
        if position is not None:
            self._finish_reason, self._stop_reason = "stop", tokens[position]
            self._count = position + 1 if self._params.include_stop_str_in_output else position
            self._text = self._text[: self._characters(self._count)]

    @property
    def cumulative_logprob(self) -> float | None:
        """The sum of the logprobs of the tokens up to the stop, or None if it is not known."""
        beam, was_cut = self.beam, isinstance(self._stop_reason, int)
        if beam.cumulative_logprob is not None and not was_cut:
            return beam.cumulative_logprob
        if not beam.logprobs:
            return None
        count = beam.token_ids.index(self._stop_reason) + 1 if was_cut else None
        pairs = zip(beam.token_ids[:count], beam.logprobs, strict=False)
        # An engine may report no logprob for the end token.
        return sum(step.get(token, 0.0) for token, step in pairs)

    def steps(self, index: int, streaming: bool) -> Iterator[CompletionOutput]:
        """Yield the sequence as it was after each piece that the engine streamed, or only whole.

        `index` is its place among the prompt's sequences.
        """
        params, beam = self._params, self.beam
        output_class = CompletionOutput if self._has_tokens else _TextOnlyOutput
        tokens = list(beam.token_ids[: self._count])
        logprobs, prompt_logprobs = self._logprobs(), self._prompt_logprobs()
        logits = as_tensor(beam.generation_logits) if beam.generation_logits else None
        texts = self._streamed_texts() if streaming else [self._whole_text()]
        previous_text, previous_count = "", 0
        for number, text in enumerate(texts, 1):
            is_last = number == len(texts)
            count = len(tokens) if is_last else self._tokens_in(text, previous_count)
            shown_text = text if params.detokenize else ""
            yield output_class(
                index=index,
                text=shown_text,
                token_ids=tokens[:count],
                finish_reason=self._finish_reason if is_last else None,
                stop_reason=self._stop_reason if is_last else None,
                cumulative_logprob=self.cumulative_logprob if is_last else None,
                logprobs=logprobs[:count],
                prompt_logprobs=prompt_logprobs,
                generation_logits=None if logits is None else logits[:count],
                text_diff=shown_text[len(previous_text) :],
                token_ids_diff=tokens[previous_count:count],
                logprobs_diff=logprobs[previous_count:count],
            )
            previous_text, previous_count = shown_text, count

    def _whole_text(self) -> str:
        """Return the sequence's text: the engine's own, unless special tokens must be shown."""
        if self._params.skip_special_tokens:
            return self._text
        return self._llm.decode(self.beam.token_ids[: self._count], special=True)

    def _streamed_texts(self) -> list[str]:
        """Return the text so far after each streamed piece, of which there is at least one.

        The last is made of the pieces too, and not of the engine's whole text, so that a fault in
        them shows.
        """
        texts = list(accumulate(self.beam.chunks)) or [""]
        if self._text == self.beam.text:
            return texts
        return [*(text for text in texts if 0 < len(text) < len(self._text)), self._text]

    def _tokens_in(self, text: str, previous_count: int) -> int:
        """Return how many tokens a streamed text has, given the count at the piece before."""
        counts = range(previous_count + 1, self._count)
        return next(
            (count for count in counts if self._characters(count) >= len(text)), self._count
        )

    def _logprobs(self) -> list[dict[int, Logprob]]:
        """Return the ranked logprobs at each generated token, if they were asked for."""
        beam, k = self.beam, self._params.logprobs
        if k is None:
            return []
        rows = as_tensor(beam.generation_logits) if beam.generation_logits else None
        return _ranked(beam.logprobs, beam.token_ids, k, rows)

    def _prompt_logprobs(self) -> list[dict[int, Logprob]]:
        """Return the ranked logprobs after each token of the prompt, if they were asked for.

        The last entry is that of the first generated token.
        """
        output, k = self._output, self._params.prompt_logprobs
        if k is None:
            return []
        rows = as_tensor(output.context_logits) if output.context_logits else None
        steps = [*output.prompt_logprobs, *self.beam.logprobs[:1]]
        return _ranked(steps, [*output.prompt_token_ids[1:], *self.beam.token_ids[:1]], k, rows)


def _ranked(
    steps: Sequence[Logprobs], tokens: Sequence[int], k: int, logits: Any
) -> list[dict[int, Logprob]]:
    """Return the logprobs of each step's `k` likeliest tokens and of its own token, with ranks.

    The rank of a token outside those `k` comes from the step's row of `logits`, if there are any.
    """
    entries = []
    for position, (step, token) in enumerate(zip(steps, tokens, strict=True)):
        likeliest = sorted(step, key=step.__getitem__, reverse=True)[:k]
        entry = {rival: Logprob(step[rival], rank) for rank, rival in enumerate(likeliest, 1)}
        if token in step and token not in entry:
            row = None if logits is None else logits[position]
            rank = None if row is None else 1 + int((row > row[token]).sum())
            entry[token] = Logprob(step[token], rank)
        entries.append(entry)
    return entries


def streamed_steps(
    llm: LLM, submission: Submission, outputs: Sequence[GenerationOutput]
) -> list[list[CompletionOutput]]:
    """Return a prompt's `n` best sequences at each step of its stream. Without one there is a step.

    `outputs` are those of the submission's requests.
    """
    params, streaming = submission.params, submission.requests[0].stream
    completions = [Completion(llm, params, out, beam) for out in outputs for beam in out.beams]
    if len(outputs) > params.n:
        completions.sort(key=lambda completion: -(completion.cumulative_logprob or 0.0))
    streams = [
        list(completion.steps(index, streaming))
        for index, completion in enumerate(completions[: params.n])
    ]
    length = max(map(len, streams))
    for stream in streams:
        # A sequence that ends early stays as it is, and adds nothing at the later steps.
        ended = copy(stream[-1])
        ended.text_diff, ended.token_ids_diff, ended.logprobs_diff = "", [], []
        stream += [ended] * (length - len(stream))
    return [list(step) for step in zip(*streams, strict=True)]
