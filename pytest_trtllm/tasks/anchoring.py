"""Following an engine along the oracle's paths, and putting it back on them where it leaves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..core.generation import GenerationOutput, Logprobs, Request
from ..core.llm import LLM
from ..core.sampling import OutputConfig
from ..gates.distance import TOP_K
from .traces import Trace


@dataclass(frozen=True)
class Seen:
    position: int
    phase: str
    token: int
    logprobs: Logprobs


@dataclass
class Walk:
    """What one request showed. `cached_tokens` is from its first round."""

    seen: list[Seen] = field(default_factory=list)
    crossings: int = 0
    broken: str | None = None
    cached_tokens: int | None = None


def follow(
    llm: LLM,
    requests: Sequence[Request],
    traces: Sequence[Trace],
    rounds: int,
    encoder_decoder: bool = False,
) -> list[Walk]:
    """Each round decodes freely from just after the last differing token, in one batch."""
    features = llm.info.features
    walks = [Walk() for _ in traces]
    for _ in range(rounds if "prefix" in features else 1):
        going = [
            index
            for index, walk in enumerate(walks)
            if len(walk.seen) < len(traces[index].tokens) and not walk.broken
        ]
        if not going:
            break
        batch = [_resumed(llm, requests[i], traces[i], len(walks[i].seen)) for i in going]
        for index, request, output in zip(going, batch, llm.generate(batch), strict=True):
            before = 1 if encoder_decoder else len(traces[index].prompt)
            _advance(llm, walks[index], traces[index], request, output, before)
    return walks


def _resumed(llm: LLM, request: Request, trace: Trace, done: int) -> Request:
    # An engine that cannot go on past the end token is re-anchored after it instead.
    sampling = replace(
        request.sampling,
        max_new_tokens=len(trace.tokens) - done,
        ignore_eos="ignore_eos" in llm.info.features,
    )
    return replace(
        request,
        prompt=trace.prompt,
        prefix=(*request.prefix, *trace.tokens[:done]),
        sampling=sampling,
        output=OutputConfig(logprobs=llm.info.best_logprobs(TOP_K)),
    )


def _advance(
    llm: LLM, walk: Walk, trace: Trace, request: Request, output: GenerationOutput, before: int
) -> None:
    """`before` tokens lie in the decoder's cache ahead of the first generated one."""
    start = len(walk.seen)
    if start == 0:
        walk.cached_tokens = output.cached_tokens
    parted = False
    pairs = zip(output.token_ids, trace.tokens[start:], strict=False)
    for offset, (token, wanted) in enumerate(pairs):
        logprobs = output.logprobs[offset] if output.logprobs else {}
        walk.seen.append(Seen(start + offset, "decode" if offset else "prefill", token, logprobs))
        if parted := token != wanted:
            break
    # Decode steps wrote the cache from `first` to `last`.
    first = before + len(request.prefix)
    last = first + len(walk.seen) - start - 2
    block = llm.info.tokens_per_block
    walk.crossings += last // block > first // block
    ended = len(walk.seen) > start and walk.seen[-1].token in llm.info.end_ids
    if len(walk.seen) < len(trace.tokens) and not parted and not ended:
        phase = "decode" if output.token_ids else "prefill"
        walk.broken = (
            f"the output ends at position {len(walk.seen)}, {phase}, with no end token, "
            f"{len(trace.tokens) - len(walk.seen)} tokens early"
        )
