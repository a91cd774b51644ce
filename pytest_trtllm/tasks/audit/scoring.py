"""The oracle's side of an audit: scoring the engine's tokens, and searching for a fault."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean

from ...core.deployment import Deployment
from ...core.errors import TrtllmError
from ...core.generation import GenerationOutput, Logprobs, Request
from ...core.llm import Oracle
from ...core.parts import GAINS
from ...core.precision import Precision
from ...core.probes import PROBES
from ...core.sampling import OutputConfig, SamplingConfig
from ...core.verdict import HARD_FAILURE, Finding
from ...gates import distance, floors
from ...gates.rules import fails
from ..prompted import name_of
from ..task import common_length, ends_early
from .evidence import AuditRun, ScoredRequest, errors_of
from .rules import SEARCH_ALPHA, Audited, judge
from .search import Search

# The logprobs that are asked for at each step, which is the most that vLLM gives by default.
# Each further token is more evidence, for no more passes of the engine or the oracle.
LOGPROBS = 20
# The share of those that is watched. The oracle's last few are often not among the engine's.
_WATCHED_SHARE = 0.75
# Each half of the requests must be large enough for a fit.
_LEAST_SEARCHED_REQUESTS = 8


@dataclass(frozen=True)
class Reply:
    """The ids that the engine read and generated for one request, with the latter's logprobs."""

    name: str
    request: Request
    prompt: Sequence[int]
    tokens: Sequence[int]
    logprobs: Sequence[Logprobs]


def replies_of(requests: Sequence[Request], outputs: Sequence[GenerationOutput]) -> list[Reply]:
    """Return the outputs that have any logprobs, each with a request for the oracle to score it."""
    replies = []
    for index, (request, output) in enumerate(zip(requests, outputs, strict=True)):
        # Some engines report nothing for the end token.
        logprobs = [step for step in output.logprobs if step]
        if logprobs:
            sampling = SamplingConfig(max_new_tokens=len(logprobs))
            scored = replace(request, sampling=sampling, output=OutputConfig(logprobs=LOGPROBS))
            tokens = output.token_ids[: len(logprobs)]
            name = name_of(index, request)
            replies.append(Reply(name, scored, output.prompt_token_ids, tokens, logprobs))
    return replies


def cut_short(
    requests: Sequence[Request], outputs: Sequence[GenerationOutput], end_ids: Sequence[int]
) -> Finding | None:
    """Return a hard failure for the first output that ends early with no end token, or else None.

    What is missing cannot be scored, so the rest alone could otherwise pass.
    """
    for index, (request, output) in enumerate(zip(requests, outputs, strict=True)):
        if ends_early(request, output, end_ids):
            summary = (
                f"{name_of(index, request)} ends with no end token after "
                f"{len(output.token_ids)} of its {request.sampling.max_new_tokens} tokens"
            )
            return Finding(summary, kind=HARD_FAILURE, rule="cut-short")
    return None


def not_finite(replies: Sequence[Reply]) -> Finding | None:
    """Return a hard failure for the first step whose logprobs are NaN or infinite, or None."""
    for reply in replies:
        for position, (token, step) in enumerate(zip(reply.tokens, reply.logprobs, strict=True)):
            if not distance.is_finite(step, token):
                summary = f"the logprobs are NaN or infinite at step {position} of {reply.name}"
                return Finding(summary, kind=HARD_FAILURE, rule="not-finite")
    return None


@dataclass(frozen=True)
class Scoring:
    """Has a loaded oracle score an engine's replies.

    Attributes:
        precision: The engine's.
        dtype: The float type of the oracle's healthy run.
        logprobs: How many top logprobs the engine was asked for. 0 is the chosen token's alone.
        alpha: The check's allowed false-alarm probability.
        search_seconds: The longest that naming a large fault may take. 0 leaves that out.
        tries_known_faults: Whether the known faults of a language model are among the suspects.
    """

    oracle: Oracle
    deployment: Deployment
    precision: Precision
    dtype: str
    logprobs: int
    alpha: float
    search_seconds: float
    tries_known_faults: bool = True

    def run(self, replies: Sequence[Reply], is_greedy: bool) -> AuditRun:
        """Score the replies, search the errors for a fault, and return all the measurements."""
        if misread := self._misread_prompt(replies):
            return AuditRun(invalid=misread)
        scored, not_rounded = self._scored(replies)
        run = AuditRun(scored, is_greedy, not_rounded=not_rounded)
        requests = [reply.request for reply in replies]
        if len(replies) >= _LEAST_SEARCHED_REQUESTS:
            tokens = [[list(step) for step in request.watched] for request in scored]
            alpha = SEARCH_ALPHA * self.alpha
            search = Search(self.oracle, requests, tokens, *errors_of(scored), alpha, self.dtype)
            run = replace(run, search=search.run(self._probes() if self.tries_known_faults else ()))
        audited = Audited(run, self.dtype, self.deployment.shape.is_moe, self.alpha)
        is_explained = audited.cause and audited.cause.kind in GAINS and audited.cause.explains
        may_search = self.search_seconds and self.tries_known_faults
        if may_search and not is_explained and fails(judge(audited)):
            paths = [reply.tokens for reply in replies]
            logprobs = [reply.logprobs for reply in replies]
            # The check fails with a name or without, so a search that fails must not hide that.
            with suppress(TrtllmError):
                arguments = requests, paths, logprobs, self.precision, self.search_seconds
                run = replace(run, known_fault=self.oracle.search_faults(*arguments))
        return run

    def _misread_prompt(self, replies: Sequence[Reply]) -> Finding | None:
        """Return a hard failure for the first prompt that the engine tokenised unlike the model."""
        for reply in replies:
            expected = tuple(self.oracle.prompt_ids(reply.request))
            if tuple(reply.prompt) != expected:
                summary = (
                    f"the engine read {reply.name} as {len(reply.prompt)} tokens where the model "
                    f"has {len(expected)}, and differs from position "
                    f"{common_length(expected, reply.prompt)}"
                )
                advice = "Compare the engine's tokenizer files and special tokens with the model's."
                return Finding(summary, [advice], HARD_FAILURE, "tokenization")
        return None

    def _scored(self, replies: Sequence[Reply]) -> tuple[list[ScoredRequest], Sequence[str]]:
        """Return the replies beside the oracle's float32 run and the healthy run that fits them.

        The second value names the declared roundings that this healthy run leaves out.
        """
        requests = [reply.request for reply in replies]
        paths = [reply.tokens for reply in replies]
        expected = self.oracle.score_paths(requests, paths, "float32")

        def beside_healthy_run(without: Sequence[str]) -> list[ScoredRequest]:
            """Return the replies beside a healthy run that leaves out these roundings."""
            healthy = self.oracle.score_paths(requests, paths, self.dtype, without, as_engine=True)
            return [
                ScoredRequest(
                    reply.name,
                    reply.prompt,
                    reply.tokens,
                    reply.logprobs,
                    exact,
                    rounded,
                    distance.evidence_level_for(self.logprobs),
                    max(distance.TOP_K, int(_WATCHED_SHARE * self.logprobs)),
                )
                for reply, exact, rounded in zip(replies, expected, healthy, strict=True)
            ]

        def means(scored: Sequence[ScoredRequest]) -> list[float]:
            """Return each request's mean noise floor."""
            return [fmean(request.floors) for request in scored]

        by_omission: dict[tuple[str, ...], list[ScoredRequest]] = {(): beside_healthy_run(())}
        drifts = [fmean(request.drifts) for request in by_omission[()]]
        if floors.is_far_under(drifts, means(by_omission[()]), self.alpha):
            for omitted in floors.omissions(self.deployment.run_time_roundings):
                by_omission[omitted] = beside_healthy_run(omitted)
        mean_floors = {omitted: means(scored) for omitted, scored in by_omission.items()}
        fitting = floors.fitting_floor(drifts, mean_floors, self.alpha)
        return by_omission[fitting], fitting

    def _probes(self) -> list[str]:
        """Return the probes to fit. An engine that declares 8-bit rounding is not probed for it."""
        is_rounded = self.deployment.quantises_at_run_time
        return [name for name, probe in PROBES.items() if not (is_rounded and probe.partial)]
