"""Decoding along the oracle's paths, and putting the engine back on them where it leaves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...core.generation import GenerationOutput, Request
from ...core.llm import LLM, EngineInfo
from ...core.sampling import OutputConfig
from ...gates.distance import TOP_K, best
from .oracle_paths import OraclePath, within_features
from .rules import CROSSINGS
from .steps import MeasuredRequest, MeasuredStep


def decode_with_reanchoring(
    llm: LLM,
    requests: Sequence[Request],
    paths: Sequence[OraclePath],
    rounds: int,
    budget: int | None = None,
    ballast: Sequence[Request] = (),
    probed: bool = False,
) -> list[MeasuredRequest]:
    """Each round decodes freely from just after the last differing token, in one batch.

    Later rounds share what is left of `budget`, in generated tokens, unless a pass needs more.
    The first is spread among the `ballast`, whose outputs are dropped. With `probed`, an engine
    that can be forced along the paths is, and needs only one round.
    """
    apart = llm.deployment.shape.encoder_decoder
    found, spent = [MeasuredRequest(offset=0 if apart else len(p.prompt)) for p in paths], 0
    for _ in range(rounds if "prefix" in llm.info.features else 1):
        left = [len(path.tokens) - len(one.steps) for path, one in zip(paths, found, strict=True)]
        lengths = {i: length for i, length in enumerate(left) if length and not found[i].broken}
        if budget is not None and sum(one.crossings for one in found) >= CROSSINGS:
            lengths = _shared(lengths, budget - spent)
        if not lengths:
            break
        batch, places = list[Request](), {}
        for rank, (index, length) in enumerate(lengths.items()):
            places[index] = len(batch)
            request = _resumed(llm, requests[index], paths[index], len(found[index].steps), length)
            request = _for_probes(llm.info, request, paths[index]) if probed else request
            batch += [request, *ballast[rank :: len(lengths)]]
        outputs, ballast = llm.generate(within_features(llm.info, batch)), ()
        for index, place in places.items():
            found[index] = _advanced(llm, found[index], paths[index], batch[place], outputs[place])
            spent += len(outputs[place].token_ids)
    return found


def _shared(wanted: Mapping[int, int], tokens: int) -> dict[int, int]:
    """Even shares of `tokens`, where none gets more than it wants. Those with none drop out."""
    given = {}
    for rank, index in enumerate(sorted(wanted, key=wanted.__getitem__)):
        given[index] = min(wanted[index], max(tokens, 0) // (len(wanted) - rank))
        tokens -= given[index]
    return {index: given[index] for index in wanted if given[index]}


def _resumed(llm: LLM, request: Request, path: OraclePath, done: int, length: int) -> Request:
    return replace(
        request,
        prompt=path.prompt,
        prefix=(*request.prefix, *path.tokens[:done]),
        sampling=replace(request.sampling, max_new_tokens=length),
        output=OutputConfig(logprobs=llm.info.best_logprobs(TOP_K)),
    )


def _for_probes(info: EngineInfo, request: Request, path: OraclePath) -> Request:
    """With more logprobs, so that the oracle's last token is among them even if it slips."""
    output = OutputConfig(logprobs=info.best_logprobs(2 * TOP_K))
    able = {"forced", "ignore_eos"} <= set(info.features) and (output.logprobs or 0) >= TOP_K
    rest = path.tokens[len(request.prefix) :][: request.sampling.max_new_tokens]
    return replace(request, output=output, forced=rest if able else ())


def own_tokens(request: Request, output: GenerationOutput) -> list[int]:
    """The engine's own choices. Where it was forced, that is its likeliest token."""
    tokens = list(output.token_ids)
    for at, (forced, step) in enumerate(zip(request.forced, output.logprobs, strict=False)):
        if step and tokens[at] == forced and step[best(step)] > step[forced]:
            tokens[at] = best(step)
    return tokens


def _advanced(
    llm: LLM, so_far: MeasuredRequest, path: OraclePath, request: Request, output: GenerationOutput
) -> MeasuredRequest:
    start, steps = len(so_far.steps), list[MeasuredStep]()
    stopped, choices = False, own_tokens(request, output)
    for at, token in zip(range(start, len(path.tokens)), output.token_ids, strict=False):
        actual = output.logprobs[at - start] if output.logprobs else {}
        phase = "decode" if steps else "prefill"
        own = choices[at - start]
        steps.append(MeasuredStep(at, phase, path.tokens[at], own, path.expected[at], actual))
        # An engine that cannot go on past the end token is re-anchored after it instead.
        stopped = token != path.tokens[at] or token in llm.info.end_ids
        if token != path.tokens[at]:
            break
    # Decode steps wrote the cache from `first` to `last`. A decoder of its own has a start token.
    first = (so_far.offset or 1) + len(request.prefix)
    last, block = first + len(steps) - 2, llm.info.tokens_per_block
    lacking = request.sampling.max_new_tokens - len(steps)
    broken = (
        f"the output ends at position {start + len(steps)}, {'decode' if steps else 'prefill'}, "
        f"with no end token, {lacking} tokens early"
    )
    rate = len(output.token_ids) / max(output.steps, 1) if output.steps is not None else None
    return MeasuredRequest(
        (*so_far.steps, *steps),
        so_far.crossings + (last // block > first // block),
        broken if lacking > 0 and not stopped else None,
        so_far.offset,
        so_far.cached_tokens if start else output.cached_tokens,
        so_far.tokens_per_step if start else rate,
    )
