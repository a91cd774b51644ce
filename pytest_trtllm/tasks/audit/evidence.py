"""What an audit gathers: the engine's tokens and logprobs, beside the oracle's for the same."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ...core.fault_fit import FaultFit
from ...core.generation import Logprobs
from ...core.verdict import Finding
from ...gates import distance
from ..drift import sharing
from ..drift.direction import gaps, noise_of, residuals_of
from .errors import Errors
from .suspects import SearchResult


@dataclass(frozen=True)
class ScoredRequest:
    """One request's generated tokens, with three runs' logprobs at each of their steps.

    Attributes:
        name: The request's name in messages.
        prompt: The prompt's token ids, as the model's own tokenizer gives them.
        actual: The engine's logprobs.
        expected: The float32 oracle's, of its likeliest tokens and of the generated one.
        healthy: The oracle's in the engine's precision, which show what rounding explains.
        level: The level of evidence, "top-k" or "chosen".
        width: How many tokens are watched at each step.
    """

    name: str
    prompt: Sequence[int]
    tokens: Sequence[int]
    actual: Sequence[Logprobs]
    expected: Sequence[Logprobs]
    healthy: Sequence[Logprobs]
    level: str
    width: int

    @cached_property
    def watched(self) -> list[Logprobs]:
        """The oracle's logprobs at each step: of the generated token, then its likeliest rivals."""
        steps: list[Logprobs] = []
        for token, step in zip(self.tokens, self.expected, strict=True):
            rivals = {rival: logprob for rival, logprob in step.items() if rival != token}
            steps.append({token: step[token], **distance.top(rivals, self.width - 1)})
        return steps

    @cached_property
    def drifts(self) -> list[float]:
        """The engine's drift at each step."""
        return self._drifts_of(self.actual)

    @cached_property
    def floors(self) -> list[float]:
        """The noise floor at each step, which is the healthy run's drift."""
        return self._drifts_of(self.healthy)

    def _drifts_of(self, run: Sequence[Logprobs]) -> list[float]:
        """Return a run's distance from the float32 oracle at each step."""
        oracle = map(distance.top, self.expected) if self.level == "top-k" else self.expected
        return [
            distance.drift(expected, token, actual, self.level)
            for expected, token, actual in zip(oracle, self.tokens, run, strict=True)
        ]

    def tail_masses(self) -> list[float]:
        """Return, by step, a bound of the oracle's mass on tokens no likelier than the chosen one.

        If the engine samples from the right distribution, such a mass is under q with a probability
        of at most q.
        """
        return [
            1 - sum(math.exp(logprob) for logprob in step.values() if logprob > step[token])
            for token, step in zip(self.tokens, self.expected, strict=True)
        ]


def errors_of(requests: Sequence[ScoredRequest]) -> tuple[Errors, Errors]:
    """Return the signed errors of the engine and of the healthy run, weighted by the latter's."""
    prompts = [request.prompt for request in requests]
    width = requests[0].width
    healthy = [residuals_of(request.watched, request.healthy, width) for request in requests]
    actual = [residuals_of(request.watched, request.actual, width) for request in requests]
    shared = (
        [gaps(request.watched, request.watched, width) for request in requests],
        [noise_of([errors]) for errors in healthy],
        requests[0].level,
        sharing.shared_context(prompts, [len(request.tokens) for request in requests]),
        sharing.phrase_labels([[*request.prompt[-1:], *request.tokens] for request in requests]),
    )
    return Errors(actual, *shared), Errors(healthy, *shared)


@dataclass(frozen=True)
class AuditRun:
    """All that an audit measured.

    Attributes:
        requests: The requests that generated anything, or none if an output is `invalid`.
        is_greedy: Whether the engine decoded greedily, because it cannot sample.
        invalid: The hard failure that made the engine's outputs unfit to be scored, if any did.
        not_rounded: The declared roundings that the engine evidently leaves out, and so the
            healthy run too.
        search: What the search for a faulty part found, or None if there were too few requests.
        known_fault: The known fault that fits best over its whole range of sizes, if the check
            fails and the oracle found one.
        is_text_stage: Whether the fields above are of the requests without images alone.
        image_stage: The run of those with images, if it is apart and was scored.
        left_out: A sentence on the bundled images that were not sent, or "" if all were.
    """

    requests: Sequence[ScoredRequest] = ()
    is_greedy: bool = False
    invalid: Finding | None = None
    not_rounded: Sequence[str] = ()
    search: SearchResult | None = None
    known_fault: FaultFit | None = None
    is_text_stage: bool = False
    image_stage: AuditRun | None = None
    left_out: str = ""
