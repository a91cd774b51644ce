"""The library's completions as beams, whichever flow and sampler made them."""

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
class Completion:
    """As it came. Without `logprobs`, any that were asked for are computed from `logits`.

    `matched` is whether a stop word or stop token ended it. `stops_sent` is whether the engine
    was told to stop at the stop words, and `ends_sent` the same for the end tokens.
    """

    text: str
    tokens: Sequence[int]
    finish_reason: str | None
    matched: bool = False
    stops_sent: bool = True
    ends_sent: bool = True
    logprobs: Sequence[Mapping[int, float]] | None = None
    logits: Any = None
    cumulative_logprob: float | None = None
    chunks: Sequence[str] = ()


def matrix(tensor: Any, vocab_size: int) -> Any:
    """One float32 row a position, without a leading axis or an engine's padding."""
    return tensor.reshape(-1, tensor.shape[-1])[:, :vocab_size].float().cpu()


def as_logits(rows: Any) -> Logits:
    return Logits(rows.shape[0], rows.shape[1], rows.contiguous().numpy().tobytes())


def scored(rows: Any, tokens: Sequence[int], k: int) -> list[dict[int, float]]:
    """For each row, the logprobs of its token and of the k likeliest."""
    steps = []
    for row, token in zip(rows, tokens, strict=False):
        logprobs = row.log_softmax(-1)
        top = logprobs.topk(k)
        best = zip(top.indices.tolist(), top.values.tolist(), strict=True)
        steps.append({**dict(best), token: logprobs[token].item()})
    return steps


def as_beam(request: Request, raw: Completion, ends: Sequence[int], tokenizer: Tokenizer) -> Beam:
    text, tokens, reason = _ending(request, _up_to_end(raw, ends, tokenizer), ends, tokenizer)
    k, steps = request.output.logprobs, []
    if k is not None and raw.logprobs is not None:
        steps = [_best(*pair, k) for pair in zip(raw.logprobs, tokens, strict=False)]
    elif k is not None and raw.logits is not None:
        steps = scored(raw.logits, tokens, k)
    if k is not None and len(steps) == len(raw.tokens) == len(tokens) - 1:
        steps.append({})
    keep = request.output.generation_logits and raw.logits is not None
    return Beam(
        text=text,
        token_ids=tokens,
        finish_reason=reason,
        logprobs=steps,
        cumulative_logprob=raw.cumulative_logprob,
        generation_logits=as_logits(raw.logits[: len(tokens)]) if keep else None,
        chunks=_chunks(raw, len(raw.text) - len(text)),
    )


def _up_to_end(raw: Completion, ends: Sequence[int], tokenizer: Tokenizer) -> Completion:
    """Cut the completion after its first end token, if the engine was not told to stop there."""
    position = next((at for at, token in enumerate(raw.tokens) if token in ends), None)
    if raw.ends_sent or position is None:
        return raw
    tokens = raw.tokens[: position + 1]
    return replace(raw, text=tokenizer.decode(tokens), tokens=tokens, finish_reason="stop")


def _ending(
    request: Request, raw: Completion, ends: Sequence[int], tokenizer: Tokenizer
) -> tuple[str, list[int], str]:
    sampling, tokens = request.sampling, list(raw.tokens)
    if raw.finish_reason not in ("stop", "length"):
        raise EngineError(f"a request ended as {raw.finish_reason!r}; see the engine's log")
    words = [word for word in sampling.stop_words if word in raw.text]
    if words and (raw.matched or not raw.stops_sent):
        # The engine matches tokens, so it runs past a word that is split in another way.
        def said(count: int) -> bool:
            return any(word in tokenizer.decode(tokens[:count]) for word in words)

        count = bisect_left(range(len(tokens)), True, key=said)
        return raw.text[: min(map(raw.text.index, words))], tokens[:count], "stop"
    if tokens and tokens[-1] in ends and (raw.finish_reason == "stop" or not sampling.min_length):
        spelled = tokenizer.decode(tokens)[len(tokenizer.decode(tokens[:-1])) :]
        return raw.text.removesuffix(spelled), tokens, "stop"
    if raw.finish_reason == "stop":
        # The C++ sampler leaves the end token out.
        return raw.text, tokens if raw.matched else [*tokens, *ends[:1]], "stop"
    if len(tokens) < sampling.max_new_tokens:
        raise EngineError(
            f"the engine gave {len(tokens)} of {sampling.max_new_tokens} tokens and called that "
            "the full length; raise max_seq_len, or the KV cache's size, which also bounds it"
        )
    return raw.text, tokens, "length"


def _best(step: Mapping[int, float], token: int, k: int) -> dict[int, float]:
    kept = {*sorted(step, key=step.__getitem__, reverse=True)[:k], token}
    return {other: value for other, value in step.items() if other in kept}


def _chunks(raw: Completion, cut: int) -> list[str]:
    """The streamed pieces, less what was cut from the end of the text."""
    if not raw.chunks:
        return []
    length = sum(map(len, raw.chunks)) - cut
    starts = accumulate(map(len, raw.chunks), initial=0)
    pieces = (c[: max(length - start, 0)] for c, start in zip(raw.chunks, starts, strict=False))
    return list(filter(None, pieces))
