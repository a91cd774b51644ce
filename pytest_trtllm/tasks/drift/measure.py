"""Measuring a drift check: sending its stages to the engine, and retrying an outlier."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

from ...core.llm import LLM
from . import judging
from .anchoring import decode_with_reanchoring
from .check import DriftCheck
from .explain import most_moved_token
from .plan import Stage
from .steps import DriftRun, MeasuredRequest

# How often a request is submitted at most, if the engine keeps leaving the oracle's path.
_ROUNDS = 4
# A baseline must cover the steps that later runs will reach.
_ROUNDS_WHEN_ACCEPTING = 4 * _ROUNDS
# Late rounds buy few steps for many tokens. So a batch stops after this many generated tokens for
# each step of its paths, or after the minimum if that is more.
_BUDGET_PER_STEP = 1.15
_MINIMUM_BUDGET = 1000


def measure_with_retries(llm: LLM, check: DriftCheck) -> DriftRun:
    """Send every stage, then resend each stage whose lone outlier would decide the verdict.

    A stage is resent at most once, in the same batches, to see whether the outlier stays.
    """
    run = measure_stages(llm, check)
    while stage := judging.stage_to_retry(check, run):
        requests = check.task.send(llm, check, stage)
        texts = {**run.texts, **llm.token_texts(_nameable_tokens(requests))}
        run = replace(run, retries={**run.retries, stage.name: requests}, texts=texts)
    return run


def measure_stages(llm: LLM, check: DriftCheck) -> DriftRun:
    """Send each of the check's stages once, in order, and return what the engine generated."""
    stages = {stage.name: check.task.send(llm, check, stage) for stage in check.stages}
    tokens = _nameable_tokens(chain.from_iterable(stages.values()))
    return DriftRun(stages, llm.token_texts(tokens))


def send_along_paths(llm: LLM, check: DriftCheck, stage: Stage) -> list[MeasuredRequest]:
    """Decode a stage's requests along the oracle's paths, batch by batch, and return their steps.

    A request that is too long for the engine is not sent, and comes back with no steps.
    """
    is_accepting = check.inputs.accepting
    measured: dict[int, MeasuredRequest] = {}
    for batch in stage.batches:
        indices = [index for index in batch if check.task.fits(llm.info, index)]
        paths = [check.reference.paths[index].after(stage.prefilled_steps) for index in indices]
        token_budget = None
        if check.task.needs_crossings and not is_accepting:
            steps = sum(len(path.tokens) for path in paths)
            token_budget = max(_MINIMUM_BUDGET, round(_BUDGET_PER_STEP * steps))
        requests = decode_with_reanchoring(
            llm,
            [check.requests[index] for index in indices],
            paths,
            rounds=_ROUNDS_WHEN_ACCEPTING if is_accepting else _ROUNDS,
            token_budget=token_budget,
            background_load=stage.background_load,
            # The signatures were computed along unbroken paths, so only their fit needs those.
            teacher_forcing=check.reference.signatures.has_probes,
        )
        measured.update(zip(indices, requests, strict=True))
    return [measured.get(index, MeasuredRequest()) for index in stage.indices]


def _nameable_tokens(requests: Iterable[MeasuredRequest]) -> set[int]:
    """Return the ids of the tokens that a message about these requests' steps may spell out."""
    tokens = set()
    for request in requests:
        for step in request.steps:
            tokens |= {step.expected_token, step.token, most_moved_token(step)}
    return tokens
