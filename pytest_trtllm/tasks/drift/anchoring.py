"""Decoding along the oracle's paths, and putting the engine back on them where it diverges.

A step can only be compared if both sides have read the same tokens before it. So after a differing
token the request is *re-anchored*: it is submitted again, with the oracle's tokens as a prefix.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...core.generation import GenerationOutput, Request
from ...core.llm import LLM, SEGMENTS, EngineInfo
from ...core.sampling import OutputConfig
from ...gates.distance import TOP_K, likeliest_token
from .oracle_paths import OraclePath, with_supported_ignore_eos
from .rules import CROSSINGS
from .steps import MeasuredRequest, MeasuredStep


def decode_with_reanchoring(
    llm: LLM,
    requests: Sequence[Request],
    paths: Sequence[OraclePath],
    rounds: int,
    token_budget: int | None = None,
    background_load: Sequence[Request] = (),
    teacher_forcing: bool = False,
) -> list[MeasuredRequest]:
    """Decode each request along its oracle path in up to `rounds` batches, and return its steps.

    Each round resumes the unfinished requests from just after their last differing token. Once
    enough decodes have crossed a KV cache block for a pass, later rounds share what is left of
    `token_budget`, in generated tokens; None means no limit. The first round's requests are spread
    among the `background_load`, whose outputs are dropped. With `teacher_forcing`, an engine that
    can be forced along the paths is, and needs only one round.
    """
    has_encoder = llm.deployment.shape.encoder_decoder
    measured = [MeasuredRequest(offset=0 if has_encoder else len(path.prompt)) for path in paths]
    generated_tokens = 0
    if "prefix" not in llm.info.features:
        rounds = 1
    for _ in range(rounds):
        lengths = {
            index: length
            for index, length in _remaining_steps(paths, measured).items()
            if not measured[index].steps or _takes_tokens(llm.info, requests[index])
        }
        crossings = sum(request.crossings for request in measured)
        if token_budget is not None and crossings >= CROSSINGS:
            lengths = _share_budget(lengths, token_budget - generated_tokens)
        if not lengths:
            break
        batch: list[Request] = []
        batch_rows = {}
        for rank, (index, length) in enumerate(lengths.items()):
            steps_done = len(measured[index].steps)
            request = _resumed(llm.info, requests[index], paths[index], steps_done, length)
            if teacher_forcing:
                request = _with_teacher_forcing(llm.info, request, paths[index])
            batch_rows[index] = len(batch)
            batch += [request, *background_load[rank :: len(lengths)]]
        outputs = llm.generate(with_supported_ignore_eos(llm.info, batch))
        background_load = ()
        for index, row in batch_rows.items():
            measured[index] = _with_output(
                llm.info, measured[index], paths[index], batch[row], outputs[row]
            )
            generated_tokens += len(outputs[row].token_ids)
    return measured


def _takes_tokens(info: EngineInfo, request: Request) -> bool:
    """Return whether the request's files, if any, leave the engine able to take given tokens."""
    return not request.media or "media_prefix" in info.features


def _remaining_steps(
    paths: Sequence[OraclePath], measured: Sequence[MeasuredRequest]
) -> dict[int, int]:
    """Return, by request index, how many steps are left, omitting finished and broken requests."""
    remaining = {}
    for index, (path, request) in enumerate(zip(paths, measured, strict=True)):
        steps_left = len(path.tokens) - len(request.steps)
        if steps_left and not request.broken:
            remaining[index] = steps_left
    return remaining


def _share_budget(demands: Mapping[int, int], tokens: int) -> dict[int, int]:
    """Divide `tokens` evenly among requests, giving none more than its demand.

    Return the shares by request index. A request whose share is zero is left out.
    """
    shares = {}
    for rank, index in enumerate(sorted(demands, key=demands.__getitem__)):
        even_share = max(tokens, 0) // (len(demands) - rank)
        shares[index] = min(demands[index], even_share)
        tokens -= shares[index]
    return {index: shares[index] for index in demands if shares[index]}


def _resumed(
    info: EngineInfo, request: Request, path: OraclePath, steps_done: int, length: int
) -> Request:
    """Return a request for `length` tokens, with logprobs, after the path's first `steps_done`."""
    # The engine's own processor must turn files into tokens, so such a prompt is sent as it is.
    if request.media:
        request = replace(request, known_ids=path.prompt)
    else:
        request = replace(request, prompt=path.prompt)
    return replace(
        request,
        prefix=(*request.prefix, *path.tokens[:steps_done]),
        sampling=replace(request.sampling, max_new_tokens=length),
        output=OutputConfig(logprobs=info.best_logprobs(TOP_K)),
        needs_text=False,
    )


def _with_teacher_forcing(info: EngineInfo, request: Request, path: OraclePath) -> Request:
    """Return the request, teacher-forced along the rest of the path if the engine can do that.

    Either way it asks for twice the usual logprobs, so that the last of the oracle's top tokens
    is among them even if the engine ranks it lower.
    """
    output = OutputConfig(logprobs=info.best_logprobs(2 * TOP_K))
    has_features = {"forced", "ignore_eos"} <= set(info.features) and _takes_tokens(info, request)
    can_force = has_features and (output.logprobs or 0) >= TOP_K
    remaining_tokens = path.tokens[len(request.prefix) :][: request.sampling.max_new_tokens]
    return replace(request, output=output, forced=remaining_tokens if can_force else ())


def chosen_tokens(request: Request, output: GenerationOutput) -> list[int]:
    """Return the tokens that the engine itself chose, or would have without teacher forcing.

    At a forced step, that is the token to which it gave the highest logprob.
    """
    tokens = list(output.token_ids)
    for position, (forced, step) in enumerate(zip(request.forced, output.logprobs, strict=False)):
        if step and tokens[position] == forced and step[likeliest_token(step)] > step[forced]:
            tokens[position] = likeliest_token(step)
    return tokens


def _with_output(
    info: EngineInfo,
    earlier: MeasuredRequest,
    path: OraclePath,
    request: Request,
    output: GenerationOutput,
) -> MeasuredRequest:
    """Return `earlier` extended by an output's steps, up to its first token that leaves the path.

    The request is marked as broken if the output stops early for no reason.
    """
    start = len(earlier.steps)
    choices = chosen_tokens(request, output)
    steps: list[MeasuredStep] = []
    may_stop = False
    for position, token in zip(range(start, len(path.tokens)), output.token_ids, strict=False):
        step = MeasuredStep(
            position=position,
            phase="decode" if steps else "prefill",
            expected_token=path.tokens[position],
            token=choices[position - start],
            expected=path.expected[position],
            actual=output.logprobs[position - start] if output.logprobs else {},
        )
        steps.append(step)
        # `token` is what the engine went on from, and `step.token` what it would have chosen.
        # Under teacher forcing the first is always the oracle's, so the request never diverges.
        has_diverged = token != step.expected_token
        # An engine that cannot go on past the end token is re-anchored after it instead.
        may_stop = has_diverged or token in info.end_ids
        if has_diverged:
            break

    # Decode steps wrote the cache between these positions. The decoder of an encoder-decoder
    # model has only its start token before them.
    context_length = earlier.offset or 1
    first_written = context_length + len(request.prefix)
    decode_steps = len(steps) - 1  # The first step is the prefill's.
    last_written = first_written + decode_steps - 1
    crossings = earlier.crossings
    if last_written // info.tokens_per_block > first_written // info.tokens_per_block:
        crossings += 1

    broken = None
    missing_tokens = request.sampling.max_new_tokens - len(steps)
    # A transcript in segments shows no end token. `segments.py` judges where that ends.
    if missing_tokens > 0 and not may_stop and SEGMENTS not in info.features:
        phase = "decode" if steps else "prefill"
        broken = (
            f"the output ends at position {start + len(steps)}, {phase}, with no end token, "
            f"{missing_tokens} tokens early"
        )

    extended = replace(earlier, steps=(*earlier.steps, *steps), crossings=crossings, broken=broken)
    if start:
        cached = (*earlier.cached_when_resumed, output.cached_tokens or 0)
        return replace(extended, cached_when_resumed=cached)
    # Only the first submission says how the prefix cache and speculation treat a new request.
    tokens_per_step = None
    if output.steps is not None:
        tokens_per_step = len(output.token_ids) / max(output.steps, 1)
    return replace(
        extended,
        cached_tokens=output.cached_tokens,
        tokens_per_step=tokens_per_step,
        segments=output.beams[0].segments,
    )
