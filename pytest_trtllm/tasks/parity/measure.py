"""Decoding both twins of each pair on two engines, all along the same tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...core.generation import GenerationOutput, Logprobs, Request
from ...core.llm import LLM, EngineInfo, Oracle
from ...core.sampling import OutputConfig
from ...gates.distance import TOP_K, likeliest_token
from ..drift.anchoring import decode_with_reanchoring
from ..drift.oracle_paths import OraclePath, with_supported_ignore_eos
from ..task import ends_early
from .twins import Twins

_ROUNDS = 4


class Choice(NamedTuple):
    """The token that an engine chose at one step, and the logprobs that it reported there."""

    token: int
    logprobs: Logprobs


@dataclass(frozen=True)
class Trace:
    """An engine's choices along a path. It is shorter than the path if the engine kept leaving it.

    `ends_early` says that an output stopped before its limit with no end token.
    """

    choices: Sequence[Choice]
    ends_early: bool = False


@dataclass(frozen=True)
class EngineRun:
    """What one engine did. `traces` has the first and the second twin's trace for each pair."""

    name: str
    info: EngineInfo
    traces: Sequence[tuple[Trace, Trace]]


def lead(
    llm: LLM, name: str, pairs: Sequence[Twins], halfway: Callable[[], object] = lambda: None
) -> tuple[list[Twins], EngineRun]:
    """Decode each first twin greedily, and its second twin along the same tokens.

    Return the pairs with those tokens as their paths, and the engine's run. `halfway` is called
    between the first twins and the second.
    """
    # This is as many logprobs as an engine that follows a path is asked for.
    wanted = OutputConfig(logprobs=llm.info.best_logprobs(2 * TOP_K))
    requests = [replace(pair.request(0), output=wanted, needs_text=False) for pair in pairs]
    outputs = llm.generate(with_supported_ignore_eos(llm.info, requests))
    pairs = [replace(pair, path=out.token_ids) for pair, out in zip(pairs, outputs, strict=True)]
    first = [_free_trace(llm.info, *sent) for sent in zip(requests, outputs, strict=True)]
    halfway()
    traces = list(zip(first, _along_paths(llm, pairs, 1), strict=True))
    return pairs, EngineRun(name, llm.info, traces)


def follow(
    llm: LLM, name: str, pairs: Sequence[Twins], halfway: Callable[[], object] = lambda: None
) -> EngineRun:
    """Decode both twins of each pair along its path, and return the engine's run.

    The batches are those of `lead`, so engines with the same arithmetic give identical logprobs.
    `halfway` is as in `lead`.
    """
    first = _along_paths(llm, pairs, 0)
    halfway()
    return EngineRun(name, llm.info, list(zip(first, _along_paths(llm, pairs, 1), strict=True)))


def _free_trace(info: EngineInfo, request: Request, output: GenerationOutput) -> Trace:
    """Return the trace of an output that followed no path."""
    tokens = output.token_ids
    steps = output.logprobs or [{}] * len(tokens)
    return Trace(list(map(Choice, tokens, steps)), ends_early(request, output, info.end_ids))


def _along_paths(llm: LLM, pairs: Sequence[Twins], twin: int) -> list[Trace]:
    """Decode each pair's first (0) or second (1) twin along its path, and return the traces.

    The engine is teacher-forced if it can be, and is otherwise re-anchored where it diverges.
    """
    requests = [pair.request(twin) for pair in pairs]
    paths = [OraclePath(pair.prompts[twin], pair.path, [{}] * len(pair.path), {}) for pair in pairs]
    measured = decode_with_reanchoring(llm, requests, paths, _ROUNDS, teacher_forcing=True)
    return [
        Trace([Choice(step.token, step.actual) for step in request.steps], bool(request.broken))
        for request in measured
    ]


def score(oracle: Oracle, pairs: Sequence[Twins]) -> EngineRun:
    """Teacher-force the oracle along each pair's path in float32, and return that as its run."""
    wanted = OutputConfig(logprobs=2 * TOP_K)
    scored = [pair for pair in pairs if pair.path]
    requests = [replace(pair.request(twin), output=wanted) for pair in scored for twin in (0, 1)]
    paths = [pair.path for pair in scored for _ in (0, 1)]
    steps_by_request = oracle.score_paths(requests, paths, "float32")
    traces = (
        Trace([Choice(likeliest_token(step), step) for step in steps]) for steps in steps_by_request
    )
    by_pair = [(next(traces), next(traces)) if pair.path else (Trace(()),) * 2 for pair in pairs]
    return EngineRun("the oracle", oracle.info, by_pair)
