"""What a server gives in practice, which depends on its release and its flags."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...core.deployment import ModelShape
from ...core.generation import Request
from ...core.sampling import OutputConfig, SamplingConfig
from .client import Refused
from .dialect import Completion, Dialect, Input

# Longer than the usual cache block, so that a repeat shows whether reuse is counted.
_LENGTH = 72


@dataclass
class Findings:
    features: set[str]
    takes_ids: bool = True
    max_logprobs: int = 0
    notes: list[str] = field(default_factory=list)


def probe(dialect: Dialect, shape: ModelShape, max_seq_len: int | None) -> Findings:
    """Send a few requests for two tokens each. They also warm the server up."""

    def ask(logprobs: int | None = None) -> Completion:
        request = Request(prompt, SamplingConfig(max_new_tokens=2), OutputConfig(logprobs=logprobs))
        return dialect.complete(request, prompt)

    found = Findings(set(dialect.features))
    room = min(max_seq_len or shape.max_positions or 2 * _LENGTH, 2 * _LENGTH)
    prompt: Input = (shape.vocab_size // 2,) * max(room // 2, 1)
    try:
        ask()
    except Refused:
        if type(dialect) is not Dialect:
            raise
        prompt, found.takes_ids = "1, 2, 3,", False
        found.notes.append("the server takes no token ids as a prompt")
    repeat = ask()
    if found.takes_ids and not shape.encoder_decoder:
        found.features.add("prefix")
    if repeat.cached_tokens:
        found.features.add("cached_tokens")
    if repeat.token_ids:
        found.features.add("token_ids")
        for k in dialect.logprob_sizes:
            try:
                reply = ask(k)
            except Refused:
                continue
            if any(reply.logprobs):
                found.features.add("logprobs")
                found.max_logprobs = k
                break
    if "logprobs" not in found.features:
        found.features.discard("prompt_logprobs")
        lacking = "logprobs, so only tokens" if repeat.token_ids else "token ids, so only texts"
        found.notes.append(f"the server gives no {lacking} can be judged")
    return found
