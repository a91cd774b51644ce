"""Following an engine along the oracle's paths, and putting it back on them where it leaves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..core.generation import GenerationOutput, Logprobs, Request
from ..core.llm import LLM
from ..core.sampling import OutputConfig
from ..gates.distance import TOP_K
from ..gates.drift import CROSSINGS
from .traces import OraclePath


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
    traces: Sequence[OraclePath],
    rounds: int,
    budget: int | None = None,
) -> list[Walk]:
    """Each round decodes freely from just after the last differing token, in one batch.

    Later rounds share what is left of `budget`, in generated tokens, unless a pass needs more.
    """
    features, encoder_decoder = llm.info.features, llm.deployment.shape.encoder_decoder
    walks, spent = [Walk() for _ in traces], 0
    for _ in range(rounds if "prefix" in features else 1):
        going = [
            index
            for index, walk in enumerate(walks)
            if len(walk.seen) < len(traces[index].tokens) and not walk.broken
        ]
        lengths = {index: len(traces[index].tokens) - len(walks[index].seen) for index in going}
        if budget is not None and sum(walk.crossings for walk in walks) >= CROSSINGS:
            lengths = _shared(lengths, budget - spent)
        if not lengths:
            break
        batch = [
            _resumed(llm, requests[index], traces[index], len(walks[index].seen), length)
            for index, length in lengths.items()
        ]
        for index, request, output in zip(lengths, batch, llm.generate(batch), strict=True):
            before = 1 if encoder_decoder else len(traces[index].prompt)
            _advance(llm, walks[index], traces[index], request, output, before)
            spent += len(output.token_ids)
    return walks


def _shared(wanted: Mapping[int, int], tokens: int) -> dict[int, int]:
    """Even shares of `tokens`, where none gets more than it wants. Those with none drop out."""
    given = {}
    for rank, index in enumerate(sorted(wanted, key=wanted.__getitem__)):
        given[index] = min(wanted[index], max(tokens, 0) // (len(wanted) - rank))
        tokens -= given[index]
    return {index: given[index] for index in wanted if given[index]}


def _resumed(llm: LLM, request: Request, trace: OraclePath, done: int, length: int) -> Request:
    # An engine that cannot go on past the end token is re-anchored after it instead.
    sampling = replace(
        request.sampling,
        max_new_tokens=length,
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
    llm: LLM, walk: Walk, trace: OraclePath, request: Request, output: GenerationOutput, before: int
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
    lacking = start + request.sampling.max_new_tokens - len(walk.seen)
    if lacking > 0 and not parted and not ended:
        phase = "decode" if output.token_ids else "prefill"
        walk.broken = (
            f"the output ends at position {len(walk.seen)}, {phase}, with no end token, "
            f"{lacking} tokens early"
        )
