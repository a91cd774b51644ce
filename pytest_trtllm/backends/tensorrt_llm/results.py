"""Converts the library's outputs to our beams, whichever flow and sampler made them."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from ...core.errors import EngineError
from ...core.generation import Beam, Logits, Request
from ..tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class RawBeam:
    """One generated sequence as the engine returned it, before its ending is normalised.

    Attributes:
        matched_stop: Whether a stop word or a stop token ended it.
        stop_words_sent: Whether the engine was told to stop at the stop words.
        end_tokens_sent: Whether the engine was told to stop at the end tokens.
        logprobs: Each step's logprobs. If None, any that were asked for come from `logits`.
        logits: A float32 tensor with one row for each step, or None.
        chunks: The streamed pieces of text.
    """

    text: str
    tokens: Sequence[int]
    finish_reason: str | None
    matched_stop: bool = False
    stop_words_sent: bool = True
    end_tokens_sent: bool = True
    logprobs: Sequence[Mapping[int, float]] | None = None
    logits: Any = None
    cumulative_logprob: float | None = None
    chunks: Sequence[str] = ()


def logits_matrix(tensor: Any, vocab_size: int) -> Any:
    """Return logits as a float32 CPU tensor of [positions, vocab_size], without any padding."""
    return tensor.reshape(-1, tensor.shape[-1])[:, :vocab_size].float().cpu()


def as_logits(rows: Any) -> Logits:
    """Copy a two-dimensional float32 CPU tensor into a Logits value, which needs no torch."""
    return Logits(rows.shape[0], rows.shape[1], rows.contiguous().numpy().tobytes())


def logprobs_from_logits(rows: Any, tokens: Sequence[int], k: int) -> list[dict[int, float]]:
    """Return, for each row of logits, the logprobs of its token in `tokens` and of the top `k`."""
    steps = []
    for row, token in zip(rows, tokens, strict=False):
        logprobs = row.log_softmax(-1)
        top = logprobs.topk(k)
        step = dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))
        step[token] = logprobs[token].item()
        steps.append(step)
    return steps


def as_beam(request: Request, raw: RawBeam, end_ids: Sequence[int], tokenizer: Tokenizer) -> Beam:
    """Convert an engine's sequence to a Beam, with the logprobs and logits that were requested.

    Its ending is normalised, so that the tokens have the end token or stop word and the text not.
    """
    up_to_end = _cut_after_end_token(raw, end_ids, tokenizer)
    text, tokens, finish_reason = _normalised_ending(request, up_to_end, end_ids, tokenizer)
    k, steps = request.output.logprobs, []
    if k is not None:
        if raw.logprobs is not None:
            pairs = zip(raw.logprobs, tokens, strict=False)
            steps = [_top_k_and_token(step, token, k) for step, token in pairs]
        elif raw.logits is not None:
            steps = logprobs_from_logits(raw.logits, tokens, k)
        # An end token that we added ourselves has no logprobs.
        if len(steps) == len(raw.tokens) == len(tokens) - 1:
            steps.append({})
    keeps_logits = request.output.generation_logits and raw.logits is not None
    return Beam(
        text=text,
        token_ids=tokens,
        finish_reason=finish_reason,
        logprobs=steps,
        cumulative_logprob=raw.cumulative_logprob,
        generation_logits=as_logits(raw.logits[: len(tokens)]) if keeps_logits else None,
        chunks=_trimmed_chunks(raw.chunks, len(raw.text) - len(text)),
    )


def _cut_after_end_token(raw: RawBeam, end_ids: Sequence[int], tokenizer: Tokenizer) -> RawBeam:
    """Return the sequence cut after its first end token, if the engine was not told to stop."""
    position = next((index for index, token in enumerate(raw.tokens) if token in end_ids), None)
    if raw.end_tokens_sent or position is None:
        return raw
    tokens = raw.tokens[: position + 1]
    return replace(raw, text=tokenizer.decode(tokens), tokens=tokens, finish_reason="stop")


def _normalised_ending(
    request: Request, raw: RawBeam, end_ids: Sequence[int], tokenizer: Tokenizer
) -> tuple[str, list[int], str]:
    """Return a sequence's text, tokens and finish reason, ending as every backend's do.

    The tokens end with the stop word or end token, and the text leaves it out. Raise EngineError
    if the request was aborted, or ended for its length before it had all its tokens.
    """
    sampling, tokens = request.sampling, list(raw.tokens)
    if raw.finish_reason not in ("stop", "length"):
        raise EngineError(f"a request ended as {raw.finish_reason!r}; see the engine's log")
    words = [word for word in sampling.stop_words if word in raw.text]
    if words and (raw.matched_stop or not raw.stop_words_sent):

        def has_word(count: int) -> bool:
            """Return whether the text of the first `count` tokens contains a stop word."""
            return any(word in tokenizer.decode(tokens[:count]) for word in words)

        # The engine matches tokens, so it runs past a word that is split in another way.
        count = bisect_left(range(len(tokens)), True, key=has_word)
        return raw.text[: min(map(raw.text.index, words))], tokens[:count], "stop"
    has_end_token = bool(tokens) and tokens[-1] in end_ids
    if has_end_token and (raw.finish_reason == "stop" or not sampling.min_length):
        end_text = tokenizer.decode(tokens)[len(tokenizer.decode(tokens[:-1])) :]
        return raw.text.removesuffix(end_text), tokens, "stop"
    if raw.finish_reason == "stop":
        if not raw.matched_stop:
            tokens += end_ids[:1]  # The C++ sampler leaves the end token out.
        return raw.text, tokens, "stop"
    if len(tokens) < sampling.max_new_tokens:
        raise EngineError(
            f"the engine gave {len(tokens)} of {sampling.max_new_tokens} tokens and called that "
            "the full length; raise max_seq_len, or the KV cache's size, which also bounds it"
        )
    return raw.text, tokens, "length"


def _top_k_and_token(step: Mapping[int, float], token: int, k: int) -> dict[int, float]:
    """Return a step's logprobs reduced to the `k` likeliest tokens and `token`."""
    kept = {*sorted(step, key=step.__getitem__, reverse=True)[:k], token}
    return {candidate: value for candidate, value in step.items() if candidate in kept}


def _trimmed_chunks(chunks: Sequence[str], cut: int) -> list[str]:
    """Return streamed pieces of text without their last `cut` characters, dropping empty ones."""
    length = sum(map(len, chunks)) - cut
    starts = accumulate(map(len, chunks), initial=0)
    pieces = [chunk[: max(length - start, 0)] for chunk, start in zip(chunks, starts, strict=False)]
    return [piece for piece in pieces if piece]


def step_logprobs(output: Any) -> list[dict[int, float]]:
    """Return each step's logprobs by token id, from one of the library's CompletionOutputs."""
    steps = output.logprobs or ()
    return [{token: entry.logprob for token, entry in step.items()} for step in steps]
