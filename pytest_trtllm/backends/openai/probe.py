"""What a server gives in practice, which depends on its release and its flags."""

from __future__ import annotations

from contextlib import suppress

from ...core.deployment import ModelShape
from ...core.generation import Request
from ...core.sampling import OutputConfig, SamplingConfig
from .client import Refused
from .dialect import Completion, Dialect, Input

# Longer than a cache block, so that a repeat shows whether reuse is counted.
_LENGTH = 72


def probe(dialect: Dialect, shape: ModelShape, max_seq_len: int | None, block: int) -> None:
    """Complete the dialect by a few requests for two tokens each. They also warm the server up."""

    def ask(logprobs: int | None = None) -> Completion:
        request = Request(prompt, SamplingConfig(max_new_tokens=2), OutputConfig(logprobs=logprobs))
        return dialect.complete(request, prompt)

    def scores(k: int) -> bool:
        with suppress(Refused):
            return any(ask(k).logprobs)
        return False

    length = max(_LENGTH, block + 8)
    room = max_seq_len or shape.max_positions or 2 * length
    prompt: Input = (shape.vocab_size // 2,) * max(min(length, room - 8), 1)
    try:
        ask()
    except Refused:
        if type(dialect) is not Dialect:
            raise
        prompt, dialect.takes_ids = "1, 2, 3,", False
        dialect.notes += ("the server takes no token ids as a prompt",)
    repeat = ask()
    top = next(filter(scores, dialect.logprob_sizes), None) if repeat.token_ids else None
    found = {
        "prefix": dialect.takes_ids and not shape.encoder_decoder,
        "cached_tokens": repeat.cached_tokens,
        "token_ids": repeat.token_ids,
        "logprobs": top is not None,
    }
    dialect.features |= {name for name, present in found.items() if present}
    dialect.max_logprobs = top or 0
    if top is None:
        dialect.features -= {"prompt_logprobs"}
        lacking = "logprobs, so only tokens" if repeat.token_ids else "token ids, so only texts"
        dialect.notes += (f"the server gives no {lacking} can be judged",)
