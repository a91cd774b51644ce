"""The `sampler` workload: each setting has its effect, alone and in a mixed batch."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

from ...core import validation as check
from ...core.frozen import changed_fields
from ...core.generation import Request
from ...core.llm import LLM, EngineInfo, Oracle, features_used
from ...core.sampling import OutputConfig, SamplingConfig
from ...core.verdict import Finding
from ...gates import checklist
from ...gates.checklist import BROKEN, HELD, UNCHECKED, Part
from ...gates.intervals import least_share
from ...gates.rules import note
from ..task import Context, JudgeInputs, Measurements, Recording, Rows, Task
from .trials import Outcome, Trial, expected, slack_of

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
# Greedy rows are only there to be disturbed: alone, they are the drift suite's to judge.
PARTS = (*(name for name in TRIALS if name != "greedy"), "mixed batch", "seed")
Outcomes = Mapping[str, Sequence[Outcome]]


@dataclass(frozen=True)
class _Run:
    """By trial, for those that the engine can take. `seeded` has each seed's two outputs."""

    slacks: Mapping[str, float]
    alone: Outcomes
    mixed: Outcomes
    seeded: Sequence[tuple[Sequence[int], Sequence[int]]]
    texts: Mapping[int, str]


class Sampling(Task):
    """`draws` is the number of requests for each setting that samples."""

    name = gate = "sampler"

    def __init__(self, draws: int = 48, leave_out: Sequence[str] = ()) -> None:
        check.whole("draws", draws, 2)
        self.draws = draws
        self.leave_out = checklist.left_out(leave_out, PARTS)

    def prepare(self, context: Context) -> None:
        self.encoder_decoder = context.deployment.shape.encoder_decoder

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
            {"trial": name, **expected(oracle, Request(ids, config), self.encoder_decoder)}
            for name, config in TRIALS.items()
            for ids in (repeating if config.greedy else [chosen.prompt_token_ids])
        ]
        return Recording(rows)

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        untold = "the engine does not tell which tokens it chose"
        return None if "token_ids" in info.features else untold

    def measure(self, llm: LLM, inputs: JudgeInputs, repeat: str) -> _Run:
        rows, draw = _by_trial(inputs), random.Random(0)

        def seeded(prompt: Sequence[int], sampling: SamplingConfig) -> Request:
            seeds = not sampling.greedy and "seed" in llm.info.features
            sampling = replace(sampling, seed=draw.getrandbits(31)) if seeds else sampling
            return Request(prompt, sampling)

        def asks(name: str, draws: int) -> list[tuple[str, int]]:
            return [(name, row) for row in range(len(rows[name]))] * (TRIALS[name].greedy or draws)

        def outcomes(asked: Sequence[tuple[str, int]]) -> dict[str, list[Outcome]]:
            outputs = llm.generate([seeded(rows[n][row]["prompt"], TRIALS[n]) for n, row in asked])
            found: dict[str, list[Outcome]] = {}
            for (name, row), output in zip(asked, outputs, strict=True):
                found.setdefault(name, []).append(Outcome(row, output.token_ids))
            return found

        able = [name for name, sampling in TRIALS.items() if not _lacking(llm.info, sampling)]
        known = {name: slack_of(llm, rows[name], TRIALS[name]) for name in able}
        slacks = {name: slack for name, slack in known.items() if slack is not None}
        alone = {name: outcomes(asks(name, self.draws))[name] for name in slacks}
        mixed, pairs = {}, []
        if len(slacks) > 1 and llm.info.max_batch_size != 1:
            asked = [ask for name in slacks for ask in asks(name, self.draws // 2)]
            mixed = outcomes(sorted(asked, key=lambda _: draw.random()))
        if not _lacking(llm.info, _SEEDED):
            requests = [seeded(inputs.reference.rows[0]["prompt"], _SEEDED) for _ in range(_SEEDS)]
            # Backwards too, as a seed belongs to its request and not to a place in the batch.
            first, second = llm.generate(requests), llm.generate(requests[::-1])[::-1]
            pairs = [(a.token_ids, b.token_ids) for a, b in zip(first, second, strict=True)]
        named = [o.tokens for each in (*alone.values(), *mixed.values()) for o in each]
        for row in inputs.reference.rows:
            named += [row["prompt"], [step["ids"][0] for step in row["steps"]]]
        return _Run(slacks, alone, mixed, pairs, llm.token_texts(chain(*named)))

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        info, run, rows = measured.info, measured.first, _by_trial(inputs)
        # Each trial is judged alone and in the mix, and the seeds once.
        alpha = inputs.alpha / (2 * len(TRIALS) + 1)
        trials = {n: Trial(TRIALS[n], rows[n], slack, run.texts) for n, slack in run.slacks.items()}
        unbounded = Part(UNCHECKED, f"no bound is known on {info.precision} error")
        parts = {name: _lacking(info, sampling) or unbounded for name, sampling in TRIALS.items()}
        if "seed" not in info.features and _same_numbers(trials, run.alone):
            reason = "the engine takes no seed, and gives each request the same random numbers"
            parts |= dict.fromkeys(trials, Part(UNCHECKED, reason))
            trials = {name: trial for name, trial in trials.items() if trial.sampling.greedy}
        parts |= {name: trial.part(run.alone[name], alpha) for name, trial in trials.items()}
        sound = {name: trial for name, trial in trials.items() if parts[name].status != BROKEN}
        parts["mixed batch"] = _mixed(sound, run.mixed, alpha)
        parts["seed"] = _lacking(info, _SEEDED) or _seeds(run.seeded, alpha)
        findings = checklist.judge({name: parts[name] for name in PARTS}, self.leave_out)
        weak = any(parts[name].status == UNCHECKED for name in PARTS)
        return [*findings, note(*info.notes)] if weak else findings


def _by_trial(inputs: JudgeInputs) -> dict[str, Rows]:
    return {name: [row for row in inputs.reference.rows if row["trial"] == name] for name in TRIALS}


def _mixed(trials: Mapping[str, Trial], outcomes: Outcomes, alpha: float) -> Part:
    if len(trials) < 2 or not outcomes:
        return Part(UNCHECKED, "it needs two settings that work, and batches of two")
    parts = {name: trial.part(outcomes[name], alpha) for name, trial in trials.items()}
    for name, part in parts.items():
        if part.status == BROKEN:
            return Part(BROKEN, f"{name} works alone, but not among others: {part.note}")
    if not (held := ", ".join(name for name, part in parts.items() if part.status == HELD)):
        return Part(UNCHECKED, "too few draws to tell the settings apart")
    return Part(HELD, f"of {sum(map(len, outcomes.values()))} requests at once, for {held}")


def _seeds(seeded: Sequence[tuple[Sequence[int], Sequence[int]]], alpha: float) -> Part:
    def too_few(repeats: int) -> bool:
        return least_share(_SEEDS - repeats, _SEEDS, alpha) > 1 - _LEAST_REPEATS

    repeats = sum(one == other for one, other in seeded)
    seen = f"{repeats} of {_SEEDS} seeds gave the same tokens twice"
    if too_few(repeats):
        return Part(BROKEN, seen)
    if not too_few(sum(one[0] == other[0] for one, other in pairwise(seeded))):
        return Part(UNCHECKED, f"{seen}, but different seeds often do so too")
    return Part(HELD, seen)


def _lacking(info: EngineInfo, sampling: SamplingConfig) -> Part | None:
    names = sorted(features_used(Request([0], sampling)) - set(info.features))
    return Part(UNCHECKED, f"the engine lacks {', '.join(names)}") if names else None


def _same_numbers(trials: Mapping[str, Trial], outcomes: Outcomes) -> bool:
    """Whether each setting always gave the same tokens, but not as greedy decoding would."""
    drawn = {name: trial for name, trial in trials.items() if not trial.sampling.greedy}
    return all(len(set(outcomes[name])) == 1 for name in drawn) and any(
        trial.leaves_the_best(outcomes[name][0]) for name, trial in drawn.items()
    )
