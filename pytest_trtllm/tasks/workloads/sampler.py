"""The `sampler` workload: each setting has its effect, alone and in a mixed batch."""

from __future__ import annotations

import copy
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from ...core import validation as check
from ...core.frozen import changed_fields
from ...core.generation import Request
from ...core.llm import LLM, Oracle, features_used
from ...core.sampling import OutputConfig, SamplingConfig
from ...core.verdict import INCONCLUSIVE, Verdict
from ...gates import checklist
from ...gates.checklist import BROKEN, HELD, UNCHECKED, Finding
from ...gates.intervals import least_share
from ..task import Context, JudgeInputs, Judgement, Recording, Task
from . import beliefs
from .trials import Outcome, Trial

DRAWS = 48
# Tokens are drawn after the one of these that leaves the model the most suitable choice.
OPEN_PROMPTS = (
    "Yesterday I",
    "My favourite colour is",
    "The old house was",
    "She said that",
    "Pick a number:",
    "In the morning we",
    "summarize: Rain, wind and snow are expected.",
    "It is",
)
REPEATING_PROMPTS = ("red green blue " * 4 + "red", "The cat sat on the mat. The cat", "Yes, and")
# The second token of a draw comes from a decode step.
TRIALS = {
    "frequencies": SamplingConfig(max_new_tokens=2, temperature=1.0),
    "low temperature": SamplingConfig(max_new_tokens=2, temperature=0.4),
    "high temperature": SamplingConfig(max_new_tokens=2, temperature=2.0),
    "top_k": SamplingConfig(max_new_tokens=2, top_k=3),
    "top_p": SamplingConfig(max_new_tokens=2, top_p=0.4),
    "repetition_penalty": SamplingConfig(max_new_tokens=12, repetition_penalty=2.0),
    "presence_penalty": SamplingConfig(max_new_tokens=12, presence_penalty=6.0),
    "frequency_penalty": SamplingConfig(max_new_tokens=12, frequency_penalty=2.0),
    "greedy": SamplingConfig(max_new_tokens=6),
}
_BEST_CHANCE = 0.2
_SEEDED = SamplingConfig(max_new_tokens=3, temperature=2.0, top_k=4, seed=0)
_SEEDS = 48
# Rounding differs with the batch, and may tip a draw, so not every seed has to repeat.
_LEAST_REPEATS = 0.5


class Sampling(Task):
    """`draws` is the number of requests for each setting that samples."""

    name = "sampler"
    encoder_decoder = False

    def __init__(self, draws: int = DRAWS) -> None:
        check.whole("draws", draws, 2)
        self.draws = draws

    def bind(self, context: Context) -> Sampling:
        bound = copy.copy(self)
        bound.encoder_decoder = context.deployment.shape.encoder_decoder
        return bound

    def identity(self) -> Mapping[str, Any]:
        return {
            "prompts": [OPEN_PROMPTS, REPEATING_PROMPTS],
            "sampling": {name: changed_fields(sampling) for name, sampling in TRIALS.items()},
        }

    def record(self, oracle: Oracle) -> Recording:
        sampling, output = SamplingConfig(max_new_tokens=3), OutputConfig(logprobs=0)
        chosen = min(
            oracle.generate([Request(prompt, sampling, output) for prompt in OPEN_PROMPTS]),
            key=lambda out: abs(max(out.logprobs[0].values()) - math.log(_BEST_CHANCE)),
        )
        repeating = [oracle.encode(prompt) for prompt in REPEATING_PROMPTS]
        rows = [
            {"trial": name, **beliefs.record(oracle, Request(ids, config), self.encoder_decoder)}
            for name, config in TRIALS.items()
            for ids in (repeating if config.greedy else [chosen.prompt_token_ids])
        ]
        return Recording(rows)

    def run_and_judge(self, llm: LLM, inputs: JudgeInputs) -> Judgement:
        if "token_ids" not in llm.info.features:
            reason = "the engine does not tell which tokens it chose"
            return Judgement(Verdict(INCONCLUSIVE, "sampler", reason, details=llm.info.notes))
        # Each trial is judged alone and in the mix, and the seeds once.
        run = _Run(llm, inputs.alpha / (2 * len(TRIALS) + 1))
        parts, trials = {}, {}
        for name, sampling in TRIALS.items():
            rows = [row for row in inputs.reference.rows if row["trial"] == name]
            if lacking := _lacking(llm, sampling):
                parts[name] = lacking
            elif (slack := beliefs.slack(llm, rows, sampling)) is None:
                parts[name] = Finding(UNCHECKED, f"no bound is known on {llm.info.precision} error")
            else:
                trials[name] = Trial(llm, sampling, rows, slack)
        alone = {name: run.alone(trial, self.draws) for name, trial in trials.items()}
        if "seed" not in llm.info.features and _same_numbers(trials, alone):
            reason = "the engine takes no seed, and gives each request the same random numbers"
            for name in [name for name in trials if not TRIALS[name].greedy]:
                parts[name] = Finding(UNCHECKED, reason)
                del trials[name]
        parts |= {name: trial.finding(alone[name], run.alpha) for name, trial in trials.items()}
        # Greedy rows are only there to be disturbed: alone, they are the drift suite's to judge.
        found = [(name, parts[name]) for name in TRIALS if name != "greedy"]
        sound = {name: trial for name, trial in trials.items() if parts[name].status != BROKEN}
        found += [("mixed batch", run.mixed(sound, self.draws // 2))]
        found += [("seed", run.seeds(inputs.reference.rows[0]["prompt"]))]
        verdict = checklist.judge("sampler", found)
        if UNCHECKED in verdict.data["parts"].values():
            verdict = replace(verdict, details=(*verdict.details, *llm.info.notes))
        return Judgement(verdict)


class _Run:
    def __init__(self, llm: LLM, alpha: float) -> None:
        self.llm = llm
        self.alpha = alpha
        self._random = random.Random(0)

    def _seeded(self, sampling: SamplingConfig) -> SamplingConfig:
        if sampling.greedy or "seed" not in self.llm.info.features:
            return sampling
        return replace(sampling, seed=self._random.getrandbits(31))

    def _outcomes(self, asked: Sequence[tuple[Trial, int]]) -> list[Outcome]:
        requests = [Request(t.rows[row]["prompt"], self._seeded(t.sampling)) for t, row in asked]
        outputs = self.llm.generate(requests)
        return [Outcome(row, out.token_ids) for (_, row), out in zip(asked, outputs, strict=True)]

    def alone(self, trial: Trial, draws: int) -> list[Outcome]:
        return self._outcomes(_asks(trial, draws))

    def mixed(self, trials: Mapping[str, Trial], draws: int) -> Finding:
        if len(trials) < 2 or self.llm.info.max_batch_size == 1:
            return Finding(UNCHECKED, "it needs two settings that work, and batches of two")
        asked = [ask for trial in trials.values() for ask in _asks(trial, draws)]
        asked.sort(key=lambda _: self._random.random())
        pairs = list(zip(asked, self._outcomes(asked), strict=True))
        held = []
        for name, trial in trials.items():
            finding = trial.finding([out for (own, _), out in pairs if own is trial], self.alpha)
            if finding.status == BROKEN:
                return Finding(BROKEN, f"{name} works alone, but not among others: {finding.note}")
            held += [name] * (finding.status == HELD)
        if not held:
            return Finding(UNCHECKED, "too few draws to tell the settings apart")
        return Finding(HELD, f"of {len(asked)} requests at once, for {', '.join(held)}")

    def seeds(self, prompt: Sequence[int]) -> Finding:
        if lacking := _lacking(self.llm, _SEEDED):
            return lacking
        requests = [Request(prompt, self._seeded(_SEEDED)) for _ in range(_SEEDS)]
        first = [output.token_ids for output in self.llm.generate(requests)]
        # Backwards, as a seed belongs to its request and not to a place in the batch.
        second = [output.token_ids for output in self.llm.generate(requests[::-1])][::-1]
        repeats = sum(one == other for one, other in zip(first, second, strict=True))
        note = f"{repeats} of {_SEEDS} seeds gave the same tokens twice"
        if self._too_few(repeats):
            return Finding(BROKEN, note)
        if not self._too_few(sum(one == other for one, other in pairwise(first))):
            return Finding(UNCHECKED, f"{note}, but different seeds often do so too")
        return Finding(HELD, note)

    def _too_few(self, repeats: int) -> bool:
        return least_share(_SEEDS - repeats, _SEEDS, self.alpha) > 1 - _LEAST_REPEATS


def _asks(trial: Trial, draws: int) -> list[tuple[Trial, int]]:
    rows = range(len(trial.rows))
    return [(trial, row) for row in rows] * (1 if trial.sampling.greedy else draws)


def _lacking(llm: LLM, sampling: SamplingConfig) -> Finding | None:
    names = sorted(features_used(Request([0], sampling)) - set(llm.info.features))
    return Finding(UNCHECKED, f"the engine lacks {', '.join(names)}") if names else None


def _same_numbers(trials: Mapping[str, Trial], outcomes: Mapping[str, Sequence[Outcome]]) -> bool:
    """Whether each setting always gave the same tokens, but not as greedy decoding would."""
    drawn = {name: trial for name, trial in trials.items() if not trial.sampling.greedy}
    return all(len(set(outcomes[name])) == 1 for name in drawn) and any(
        trial.leaves_the_best(outcomes[name][0]) for name, trial in drawn.items()
    )


def from_config(base: Path, *, draws: int = DRAWS) -> Sampling:
    return Sampling(draws)
