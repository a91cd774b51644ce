"""The tokens and text that one request has generated so far, and when it ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from ...core.generation import Beam, Logits, Logprobs, Request
from .sampler import Sampler

# What the first bytes of a character decode to, until the rest arrive.
INCOMPLETE_CHARACTER = "\N{REPLACEMENT CHARACTER}"


def top_logprobs(logprobs: Any, tokens: Sequence[int], k: int) -> list[dict[int, float]]:
    """Return, for each row of `logprobs`, the logprobs of its k likeliest tokens by id.

    Each also has the logprob of that row's token in `tokens`, which comes last if not among them.
    """
    chosen = torch.tensor(tokens, dtype=torch.long, device=logprobs.device)[:, None]
    ids = torch.cat([logprobs.topk(min(k, logprobs.shape[1])).indices, chosen], dim=1)
    rows = zip(ids.tolist(), logprobs.gather(1, ids).tolist(), strict=True)
    return [dict(zip(row_ids, values, strict=True)) for row_ids, values in rows]


def pack_logits(logits: Any) -> Logits:
    """Return a [positions, vocabulary] tensor as float32 bytes, which can leave the worker."""
    return Logits(logits.shape[0], logits.shape[1], logits.float().cpu().numpy().tobytes())


@dataclass
class Continuation:
    """The output so far of one request, or of one of its beams.

    `chunks` are the pieces of text that were streamed, `total` is the cumulative logprob, and
    `finish_reason` is None until it ends. Fields are replaced and never changed in place, so a
    shallow copy can go on independently.
    """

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
        """Return the next token: the teacher-forced one, or else the sampler's choice.

        `best` is the argmax of `logits`. Where that is also the forced token, the sampler is asked,
        so that a planted fault in it still shows.
        """
        forced = self.request.forced[len(self.tokens) :]
        if forced and forced[0] != best:
            return forced[0]
        return self.sampler.choose(logits, self.tokens, best)

    def append(self, token: int, logits: Any, top: Logprobs) -> None:
        """Add a token, record what the request asks for, and set `finish_reason` if it ends here.

        `top` has the logprobs of this token and of at least as many top tokens as were asked for.
        """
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
        if self.request.stream:
            streamed = sum(map(len, self.chunks))
            if chunk := self.streamable_text()[streamed:]:
                self.chunks += (chunk,)

    def at_end_token(self) -> bool:
        """Return whether the last token is an end-of-sequence token that ends this request."""
        return self.tokens[-1] in self.sampler.end_ids and not self.request.sampling.ignore_eos

    def stop_index(self) -> int | None:
        """Return the index in the generated text of the first stop word, or None if it has none."""
        text = self.decode(self.tokens)
        starts = [text.find(word) for word in self.request.sampling.stop_words if word in text]
        return min(starts, default=None)

    def text(self) -> str:
        """Return the generated text, without an end token and cut before the first stop word."""
        tokens = self.tokens[:-1] if self.at_end_token() else self.tokens
        return self.decode(tokens)[: self.stop_index()]

    def streamable_text(self) -> str:
        """Return the text that may be streamed: all of it once the request has ended.

        Until then it lacks any ending that may yet become a whole character or a stop word.
        """
        if self.finish_reason:
            return self.text()
        text = self.text().rstrip(INCOMPLETE_CHARACTER)
        partial_matches = [
            length
            for word in self.request.sampling.stop_words
            for length in range(1, len(word))
            if text.endswith(word[:length])
        ]
        return text[: len(text) - max(partial_matches, default=0)]

    def beam(self) -> Beam:
        """Return the output so far as a `Beam`, the record that every backend returns."""
        return Beam(
            text=self.text(),
            token_ids=self.tokens,
            finish_reason=self.finish_reason or "length",
            logprobs=self.logprobs,
            cumulative_logprob=self.total,
            generation_logits=pack_logits(torch.stack(self.logits)) if self.logits else None,
            chunks=self.chunks,
        )


def advance(logits: Any, live: Sequence[Continuation]) -> None:
    """Choose and append each continuation's next token, from its row of `logits`.

    Each read from a GPU waits for it, so the argmax and the logprobs are read for all rows at once.
    """
    best_tokens = logits.argmax(-1).tolist()
    tokens = [
        state.choose(row, best) for state, row, best in zip(live, logits, best_tokens, strict=True)
    ]
    k = max(state.request.output.logprobs or 0 for state in live)
    tops = top_logprobs(logits.log_softmax(-1), tokens, k)
    for state, row, token, top in zip(live, logits, tokens, tops, strict=True):
        state.append(token, row, top)
