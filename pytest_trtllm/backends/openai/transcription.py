"""The dialects for a speech model, which servers offer only at /v1/audio/transcriptions.

That route takes a language in place of a prompt. It has no teacher forcing, no `ignore_eos` and no
logprobs by token. At best it splits a transcript at its timestamps, and gives each segment's token
ids and their mean logprob.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...core.audio import FIRST_TIMESTAMP, NO_TIMESTAMPS, START_OF_TRANSCRIPT, transcription_prompt
from ...core.errors import Unsupported
from ...core.generation import Request, Segment
from ...core.llm import SEGMENTS
from ..standalone.server import logprob
from .client import Upload
from .dialect import Completion, Dialect, Input, temperature
from .vllm import VLLM

_ROUTE = "/v1/audio/transcriptions"
_PROMPT = re.compile(
    rf"{re.escape(START_OF_TRANSCRIPT)}<\|(?P<language>[a-z]+)\|><\|transcribe\|>"
    rf"(?P<mode>{re.escape(FIRST_TIMESTAMP)}|{re.escape(NO_TIMESTAMPS)})"
)
# Consecutive timestamp tokens are this many seconds apart.
_TIMESTAMP_SECONDS = 0.02
# Whisper was trained to transcribe a window in at most this many tokens.
_LONGEST_TRANSCRIPT = 224


class Transcriptions(Dialect):
    """How to have any server transcribe a clip. It returns the text alone."""

    features = frozenset({"audio", "temperature"})
    notes: tuple[str, ...] = ("the transcription route gives only texts",)

    def probe(self, max_seq_len: int | None, block_size: int) -> None:
        """Send nothing, as the route has no optional evidence to look for."""

    def complete(self, request: Request, prompt: Input) -> Completion:
        """Have the server transcribe the request's clip, and return the whole text."""
        return Completion(text=self.transcribe(request)["text"], finish_reason="stop")

    def transcribe(self, request: Request, **extra: Any) -> Any:
        """POST the request's file with its language and `extra`, and return the parsed reply."""
        fields = {
            **self.model_fields(request),
            "language": _parsed_prompt(request)["language"],
            "temperature": temperature(request.sampling),
            **extra,
        }
        form = {name: str(value) for name, value in fields.items() if value is not None}
        return self.client.upload(_ROUTE, Upload(form, request.audio[0]))


class VllmTranscriptions(Transcriptions, VLLM):
    """How to have vLLM transcribe a clip, and read the token ids and logprobs in its segments."""

    features = Transcriptions.features | {"top_p", "top_k", "seed", "token_ids", SEGMENTS}
    notes = (
        "vLLM's transcription route gives no logprobs by token, only each timed segment's mean",
    )

    def needs_ids_for(self, request: Request) -> bool:
        """Return True, as the prompt's last id is that of the first timestamp."""
        return True

    def complete(self, request: Request, prompt: Input) -> Completion:
        """Have vLLM transcribe the clip, and return the tokens of the segments that it closed.

        A prompt without timestamps gets only text, and is Unsupported if text is of no use.
        """
        sampling, limit = request.sampling, request.sampling.max_new_tokens
        # Whatever is left out would come from the model's generation_config.json.
        settings = {
            "top_p": sampling.top_p or 1.0,
            "top_k": sampling.top_k or -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "seed": sampling.seed,
        }
        if _parsed_prompt(request)["mode"] == NO_TIMESTAMPS:
            if not request.needs_text:
                raise Unsupported(
                    f"vLLM gives no token ids after {NO_TIMESTAMPS}; leave the prompt out, or use "
                    "the similarity suite"
                )
            reply = self.transcribe(request, max_completion_tokens=limit, **settings)
            return Completion(text=reply["text"], finish_reason="stop")
        # vLLM drops a segment that the limit cuts off, so we let it finish and cut it ourselves.
        reply = self.transcribe(
            request,
            response_format="verbose_json",
            max_completion_tokens=max(limit, _LONGEST_TRANSCRIPT),
            **settings,
        )
        tokens, segments = _tokens_and_segments(reply["segments"] or (), int(prompt[-1]))
        result = Completion(
            text=reply["text"],
            finish_reason="stop",
            token_ids=tokens[:limit],
            segments=[segment for segment in segments if segment.stop <= limit],
        )
        if len(tokens) > limit:
            result.finish_reason = "length"
            result.text = self.backend.decode(result.token_ids) if request.needs_text else ""
        return result


def _parsed_prompt(request: Request) -> re.Match[str]:
    """Return the `language` and the timestamp `mode` of a prompt that the route can stand for."""
    match = _PROMPT.fullmatch(request.prompt) if isinstance(request.prompt, str) else None
    if not match or request.max_prompt_tokens:
        raise Unsupported(
            "a server's transcription route takes a language and no other prompt; leave the prompt "
            f"out, or write it whole as {transcription_prompt('de')}"
        )
    return match


def _tokens_and_segments(
    entries: Sequence[Mapping[str, Any]], first_timestamp: int
) -> tuple[list[int], list[Segment]]:
    """Return the generated token ids that vLLM's `segments` stand for, and each one's logprob.

    An entry has the tokens between its two timestamps, which it gives in seconds. It sums the
    logprobs of all but the first timestamp, and divides by the number of all. The first entry's
    first timestamp is the prompt's last token.
    """
    tokens: list[int] = []
    segments = []
    for entry in entries:
        opening, closing = (
            first_timestamp + round(entry[key] / _TIMESTAMP_SECONDS) for key in ("start", "end")
        )
        # An entry without tokens is a lone timestamp between two others.
        scored = [*entry["tokens"], closing] if entry["tokens"] else []
        start = len(tokens)
        tokens += [opening, *scored]
        if scored:
            total = logprob(entry["avg_logprob"]) * (len(scored) + 1)
            segments.append(Segment(start, start + len(scored), total))
    return tokens[1:], segments
