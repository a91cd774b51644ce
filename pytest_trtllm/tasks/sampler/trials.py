"""Judging whether the tokens that an engine drew under one sampling setting fit the oracle's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...core.llm import LLM
from ...core.sampling import OutputConfig, SamplingConfig
from ...gates.checklist import BROKEN, HELD, UNCHECKED, SubCheck
from .frequencies import Distribution, Draw, describe_misfit
from .reference import GREEDY_TOP_TOKENS, ExpectedPrompt, ExpectedStep, next_token_requests

# How many logprobs to ask of an engine, and the fewest that are of use.
WANTED_LOGPROBS = 20
MIN_LOGPROBS = GREEDY_TOP_TOKENS // 2
# The slack is twice the worst error seen in healthy runs, plus this many nats.
_HEADROOM = 2.0
_MIN_SLACK = 0.05
# An ignored setting must be at least this likely to give a forbidden token for a trial to count.
_POWER = 0.95
_PROMPT_TOKENS_QUOTED = 12


def measure_slack(
    llm: LLM, prompts: Sequence[ExpectedPrompt], sampling: SamplingConfig
) -> float | None:
    """Return how many nats rounding may move the gap between two logprobs on this engine.

    A quantised engine is asked for its own logprobs, and their error is added. Return None if the
    engine's dtype has no recorded noise, or if a quantised engine cannot report those logprobs.
    """
    precision = llm.info.precision
    if any(precision.lowest not in prompt.noise for prompt in prompts):
        return None
    noise = max(prompt.noise[precision.lowest] for prompt in prompts)
    if precision.quantized:
        k = llm.info.best_logprobs(WANTED_LOGPROBS)
        if not k or k < MIN_LOGPROBS or "prefix" not in llm.info.features:
            return None
        scale = sampling.repetition_penalty / (sampling.temperature or 1.0)
        noise += scale * max(_quantisation_error(llm, prompt, k) for prompt in prompts)
    return _MIN_SLACK + _HEADROOM * noise


def _quantisation_error(llm: LLM, prompt: ExpectedPrompt, k: int) -> float:
    """Ask the engine for its top `k` raw logprobs at each stored step, and return their error.

    The error is the widest spread, in nats, of their differences from the oracle's at one step.
    Whether it is acceptable is for the drift suite to judge.
    """
    prefixes = [step.prefix for step in prompt.steps]
    requests = next_token_requests(prompt.prompt_ids, prefixes, OutputConfig(logprobs=k))
    spreads = [0.0]
    for step, output in zip(prompt.steps, llm.generate(requests), strict=True):
        engine_logprobs = output.logprobs[0]
        if not engine_logprobs:
            continue
        # A token that the engine does not list is at most as likely as its last.
        lowest = min(engine_logprobs.values())
        differences = [
            engine_logprobs.get(token, min(lowest, expected)) - expected
            for token, expected in zip(step.token_ids, step.raw_logprobs, strict=True)
        ]
        spreads.append(np.ptp([0, *differences]))
    return float(max(spreads))


@dataclass(frozen=True)
class Completion:
    """The tokens that the engine generated for the trial's prompt number `prompt_index`."""

    prompt_index: int
    tokens: Sequence[int]


class SamplerTrial:
    """Judges an engine's completions under one sampling setting against the oracle's distributions.

    `slack` is how many nats rounding may move the gap between two logprobs. `token_texts` has the
    text of each token id that a message may quote.
    """

    def __init__(
        self,
        sampling: SamplingConfig,
        prompts: Sequence[ExpectedPrompt],
        slack: float,
        token_texts: Mapping[int, str],
    ) -> None:
        self.sampling = sampling
        self.prompts = prompts
        self.slack = slack
        self.token_texts = token_texts
        top_k = 1 if sampling.greedy else sampling.top_k
        # By the prompt's index, followed by the tokens generated so far.
        self._steps: dict[tuple[int, ...], tuple[ExpectedStep, Distribution]] = {
            (index, *step.prefix): (step, Distribution(step.logprobs, slack, top_k, sampling.top_p))
            for index, prompt in enumerate(prompts)
            for step in prompt.steps
        }

    def judge(self, completions: Sequence[Completion], alpha: float) -> SubCheck:
        """Return whether the completions obey this trial's setting, as the result of a sub-check.

        It fails on a token that the setting rules out, or on frequencies that misfit significantly
        at the level `alpha`. It passes only if an engine that ignored the setting would fail.
        """
        draws, draws_if_ignored = [], []
        for completion in completions:
            if not completion.tokens:
                return SubCheck(BROKEN, "an output is empty")
            for position, (step, distribution, rank) in enumerate(self._ranked(completion)):
                if not distribution.allows(rank):
                    return SubCheck(
                        BROKEN, self._describe_forbidden(completion, position, step, rank)
                    )
                one_hot = [other == rank for other in range(len(step.token_ids) + 1)]
                draws.append(Draw(distribution, one_hot))
                unlisted_mass = max(0.0, 1 - sum(step.if_ignored))
                draws_if_ignored.append(Draw(distribution, [*step.if_ignored, unlisted_mass]))
        if not self.sampling.greedy and (misfit := describe_misfit(draws, alpha)):
            return SubCheck(BROKEN, misfit)
        note = f"{len(draws)} tokens fit the model's distributions within {self.slack:.2f} nats"
        if self._would_fail(draws_if_ignored, alpha):
            return SubCheck(HELD, note)
        return SubCheck(UNCHECKED, f"{note}, but so would those of an engine that ignores it")

    def departs_from_greedy(self, completion: Completion) -> bool:
        """Return whether any token of a completion is not the oracle's likeliest at its step."""
        return any(rank > 0 for _, _, rank in self._ranked(completion))

    def _ranked(self, completion: Completion) -> Iterator[tuple[ExpectedStep, Distribution, int]]:
        """Yield the oracle's step, its distribution and the token's rank for each token.

        Stop at the first token for whose prefix the reference stores no distribution.
        """
        for position, token in enumerate(completion.tokens):
            key = (completion.prompt_index, *completion.tokens[:position])
            if key not in self._steps:
                return
            step, distribution = self._steps[key]
            yield step, distribution, step.rank_of(token)

    def _would_fail(self, draws: Sequence[Draw], alpha: float) -> bool:
        """Return whether a sampler with these hypothetical draws is expected to fail this trial."""
        probability_of_passing = math.prod(1 - min(draw.forbidden_weight, 1) for draw in draws)
        if probability_of_passing < 1 - _POWER:
            return True
        return not self.sampling.greedy and describe_misfit(draws, alpha) is not None

    def _describe_forbidden(
        self, completion: Completion, position: int, step: ExpectedStep, rank: int
    ) -> str:
        """Return a message that quotes a token which the setting rules out, with its context."""
        prompt_end = self.prompts[completion.prompt_index].prompt_ids[-_PROMPT_TOKENS_QUOTED:]
        context = self._quote([*prompt_end, *completion.tokens[:position]])
        token = self._quote([completion.tokens[position]])
        place = f"rank {rank + 1}" if rank < len(step.token_ids) else f"a rank beyond {rank}"
        return (
            f"after {context}, position {position} is {token}, which has {place} and cannot be "
            f"chosen; the best is {self._quote(step.token_ids[:1])}"
        )

    def _quote(self, tokens: Sequence[int]) -> str:
        """Return the text of these token ids in quotation marks."""
        return repr("".join(self.token_texts[token] for token in tokens))
