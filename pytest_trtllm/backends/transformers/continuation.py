"""The tokens and text that one request has produced so far, and when it ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from ...core.generation import Beam, Logits, Logprobs, Request
from .sampler import Sampler

UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def top_logprobs(logprobs: Any, tokens: Sequence[int], k: int) -> list[dict[int, float]]:
    """For each row of `logprobs`, its k likeliest tokens and its entry in `tokens`."""
    own = torch.tensor(tokens, dtype=torch.long, device=logprobs.device)[:, None]
    ids = torch.cat([logprobs.topk(min(k, logprobs.shape[1])).indices, own], dim=1)
    rows = zip(ids.tolist(), logprobs.gather(1, ids).tolist(), strict=True)
    return [dict(zip(*row, strict=True)) for row in rows]


def packed(logits: Any) -> Logits:
    return Logits(logits.shape[0], logits.shape[1], logits.float().cpu().numpy().tobytes())


@dataclass
class Continuation:
    """Its values are replaced and never changed, so that a shallow copy goes on by itself."""

    request: Request
    sampler: Sampler
    decode: Callable[[Sequence[int]], str]
    tokens: tuple[int, ...] = ()
    logprobs: tuple[Logprobs, ...] = ()
    logits: tuple[Any, ...] = ()
    chunks: tuple[str, ...] = ()
    total: float = 0.0
    finish_reason: str | None = None

    def choose(self, logits: Any, best: int) -> int:
        forced = self.request.forced[len(self.tokens) :]
        if forced and forced[0] != best:
            return forced[0]
        return self.sampler.choose(logits, self.tokens, best)

    def keep(self, token: int, logits: Any, top: Logprobs) -> None:
        """`top` is from top_logprobs, with at least as many tokens as the request wants."""
        sampling, wanted = self.request.sampling, self.request.output
        self.tokens += (token,)
        self.total += top[token]
        if wanted.logprobs is not None:
            self.logprobs += ({**dict(islice(top.items(), wanted.logprobs)), token: top[token]},)
        if wanted.generation_logits:
            self.logits += (logits.cpu().clone(),)
        if self.at_end_token() or (sampling.stop_words and self.stop_index() is not None):
            self.finish_reason = "stop"
        elif len(self.tokens) == sampling.max_new_tokens:
            self.finish_reason = "length"
        if self.request.stream and (piece := self.settled_text()[sum(map(len, self.chunks)) :]):
            self.chunks += (piece,)

    def at_end_token(self) -> bool:
        return self.tokens[-1] in self.sampler.end_ids and not self.request.sampling.ignore_eos

    def stop_index(self) -> int | None:
        """Where in the text the first stop word starts."""
        text = self.decode(self.tokens)
        found = [text.find(word) for word in self.request.sampling.stop_words if word in text]
        return min(found, default=None)

    def text(self) -> str:
        return self.decode(self.tokens[:-1] if self.at_end_token() else self.tokens)[
            : self.stop_index()
        ]

    def settled_text(self) -> str:
        """The text without an end that may yet become a character or a stop word."""
        if self.finish_reason:
            return self.text()
        text = self.text().rstrip(UNFINISHED)
        words = self.request.sampling.stop_words
        held = [n for word in words for n in range(1, len(word)) if text.endswith(word[:n])]
        return text[: len(text) - max(held, default=0)]

    def beam(self) -> Beam:
        return Beam(
            text=self.text(),
            token_ids=self.tokens,
            finish_reason=self.finish_reason or "length",
            logprobs=self.logprobs,
            cumulative_logprob=self.total,
            generation_logits=packed(torch.stack(self.logits)) if self.logits else None,
            chunks=self.chunks,
        )


def advance(logits: Any, live: Sequence[Continuation]) -> None:
    """Give each row its next token. Each read of a GPU waits for it, so all rows share one."""
    rows = list(zip(live, logits, logits.argmax(-1).tolist(), strict=True))
    tokens = [state.choose(row, best) for state, row, best in rows]
    k = max(state.request.output.logprobs or 0 for state in live)
    tops = top_logprobs(logits.log_softmax(-1), tokens, k)
    for (state, row, _), token, top in zip(rows, tokens, tops, strict=True):
        state.keep(token, row, top)
