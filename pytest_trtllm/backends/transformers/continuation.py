"""The tokens and text that one request has produced so far, and when it ends."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch

from ...core.generation import Beam, Logits, Request


def top_logprobs(logprobs: Any, tokens: Sequence[int], k: int) -> list[dict[int, float]]:
    """For each row of `logprobs`, its k likeliest tokens and its entry in `tokens`."""
    own = torch.tensor(tokens, dtype=torch.long, device=logprobs.device)[:, None]
    ids = torch.cat([logprobs.topk(min(k, logprobs.shape[1])).indices, own], dim=1)
    rows = zip(ids.tolist(), logprobs.gather(1, ids).tolist(), strict=True)
    return [dict(zip(*row, strict=True)) for row in rows]


def packed(logits: Any) -> Logits:
    return Logits(logits.shape[0], logits.shape[1], logits.float().cpu().numpy().tobytes())


class Continuation:
    def __init__(
        self, request: Request, end_ids: Sequence[int], decode: Callable[[Sequence[int]], str]
    ) -> None:
        self.request = request
        self.end_ids = () if request.sampling.ignore_eos else end_ids
        self.decode = decode
        self.tokens: list[int] = []
        self.logprobs: list[dict[int, float]] = []
        self.logits: list[Any] = []
        self.chunks: list[str] = []
        self.total = 0.0
        self.finish_reason: str | None = None

    def fork(self) -> Continuation:
        twin = copy.copy(self)
        for name in ("tokens", "logprobs", "logits", "chunks"):
            setattr(twin, name, list(getattr(self, name)))
        return twin

    def add(self, token: int, logits: Any, logprobs: Any) -> None:
        [top] = top_logprobs(logprobs[None], [token], self.request.output.logprobs or 0)
        self.keep(token, logits, top)

    def keep(self, token: int, logits: Any, top: Mapping[int, float]) -> None:
        """`top` is from top_logprobs, with at least as many tokens as the request wants."""
        sampling, wanted = self.request.sampling, self.request.output
        self.tokens.append(token)
        self.total += top[token]
        if wanted.logprobs is not None:
            self.logprobs.append({**dict(islice(top.items(), wanted.logprobs)), token: top[token]})
        if wanted.generation_logits:
            self.logits.append(logits.cpu().clone())
        if token in self.end_ids or (sampling.stop_words and self.stop_index() is not None):
            self.finish_reason = "stop"
        elif len(self.tokens) == sampling.max_new_tokens:
            self.finish_reason = "length"
        if self.request.stream and (piece := self.settled_text()[sum(map(len, self.chunks)) :]):
            self.chunks.append(piece)

    def stop_index(self) -> int | None:
        """Where in the text the first stop word starts."""
        text = self.decode(self.tokens)
        found = [text.find(word) for word in self.request.sampling.stop_words if word in text]
        return min(found, default=None)

    def text(self) -> str:
        ended = self.tokens[-1] in self.end_ids
        return self.decode(self.tokens[:-1] if ended else self.tokens)[: self.stop_index()]

    def settled_text(self) -> str:
        """The text without an end that may yet become a character or a stop word."""
        if self.finish_reason:
            return self.text()
        text = self.text().rstrip("\N{REPLACEMENT CHARACTER}")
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
