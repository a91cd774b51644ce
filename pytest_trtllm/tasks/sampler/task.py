"""The `sampler` task: each sampling setting has its effect, alone and in a mixed batch."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import Any

from ...core import validation as check
from ...core.generation import Request
from ...core.llm import LLM, EngineInfo, Oracle, features_used
from ...core.sampling import SamplingConfig
from ...core.verdict import Finding
from ...gates import checklist
from ...gates.checklist import BROKEN, HELD, UNCHECKED, SubCheck
from ...gates.intervals import proportion_lower_bound
from ...gates.rules import note
from ..task import Context, JudgeInputs, Measurements, Recording, Task
from . import output_penalties, reference
from .reference import TRIALS, ExpectedPrompt, SamplerReference
from .trials import Completion, SamplerTrial, measure_slack

# Greedy requests are only there to be disturbed: alone, they are the drift suite's to judge.
PARTS = (*(name for name in TRIALS if name != "greedy"), "mixed batch", "seed")
# The sub-check of seeds sends so many requests with these settings, each with a seed of its own.
_SEEDED = SamplingConfig(max_new_tokens=3, temperature=2.0, top_k=4, seed=0)
_SEEDS = 48
# Rounding differs with the batch, and may change a draw, so only this share of seeds must repeat.
_MIN_REPEATING_SHARE = 0.5
CompletionsByTrial = Mapping[str, Sequence[Completion]]


@dataclass(frozen=True)
class SeedReplay:
    """The tokens that one seed gave, and those that it gave when the request was sent again."""

    first: Sequence[int]
    second: Sequence[int]


@dataclass(frozen=True)
class SamplerOutputs:
    """What the engine generated, for the trials that it has the features and a known slack for.

    `slacks` has, by trial, how many nats rounding may move the gap between two logprobs. `alone`
    comes from a batch for each trial, and `mixed` from one batch of all of them. `token_texts` has
    the text of each token id that a message may quote. `from_engine` has what is expected in the
    trials that the reference does not cover, which is worked out from the engine's own logprobs.
    """

    slacks: Mapping[str, float]
    alone: CompletionsByTrial
    mixed: CompletionsByTrial
    seed_replays: Sequence[SeedReplay]
    token_texts: Mapping[int, str]
    from_engine: Mapping[str, Sequence[ExpectedPrompt]] = field(default_factory=dict)


class Sampling(Task):
    """Checks that an engine's sampler obeys temperature, top-k, top-p, the penalties and seeds.

    `draws` is the number of requests for each setting that samples. `leave_out` names the
    sub-checks in PARTS that do not count towards the verdict.
    """

    name = gate = "sampler"

    def __init__(self, draws: int = 48, leave_out: Sequence[str] = ()) -> None:
        check.whole("draws", draws, 2)
        self.draws = draws
        self.leave_out = checklist.checked_leave_out(leave_out, PARTS)

    def prepare(self, context: Context) -> None:
        """Note whether the model is an encoder-decoder, whose penalties leave out the prompt."""
        self.encoder_decoder = context.deployment.shape.encoder_decoder

    def identity(self) -> Mapping[str, Any]:
        """Return the prompts and sampling settings, a change in which makes a reference stale."""
        return reference.identity()

    def record(self, oracle: Oracle) -> Recording:
        """Return the oracle's next-token distributions under each sampling setting."""
        return reference.record(oracle, self.encoder_decoder).to_recording()

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        """Return a message if the engine does not report token ids, which every sub-check needs."""
        if "token_ids" in info.features:
            return None
        return "the engine does not report which tokens it chose"

    def measure(self, llm: LLM, inputs: JudgeInputs) -> SamplerOutputs:
        """Generate under each setting alone, then under all in one batch, then replay seeds."""
        expected = SamplerReference.parse(inputs.reference)
        settings = output_penalties.trials_for(llm.info)
        slacks = {}
        for name, sampling in settings.items():
            if _unsupported(llm.info, sampling):
                continue
            slack = measure_slack(llm, expected.by_trial[name], sampling)
            if slack is not None:
                slacks[name] = slack
        sender = _Sender(llm, expected, settings)
        alone = {name: sender.send_alone(name, self.draws) for name in slacks}
        from_engine = {
            name: output_penalties.expected_along(
                llm, expected.by_trial[name], alone[name], settings[name], slacks[name]
            )
            for name in alone
            if settings[name] != TRIALS[name]
        }
        mixed: CompletionsByTrial = {}
        mixable = [name for name in slacks if output_penalties.has_one_right_output(settings[name])]
        if len(mixable) > 1 and llm.info.max_batch_size != 1:
            mixed = sender.send_mixed(mixable, self.draws // 2)
        seed_replays = [] if _unsupported(llm.info, _SEEDED) else sender.replay_seeds()
        completions = chain(*alone.values(), *mixed.values())
        quotable_ids = [token for completion in completions for token in completion.tokens]
        for prompt in chain(*expected.by_trial.values(), *from_engine.values()):
            quotable_ids += [*prompt.prompt_ids, *(step.token_ids[0] for step in prompt.steps)]
        texts = llm.token_texts(quotable_ids)
        return SamplerOutputs(slacks, alone, mixed, seed_replays, texts, from_engine)

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        """Judge each setting, the mixed batch and the seeds; return the checklist's findings."""
        outputs: SamplerOutputs = measured.output
        info, expected = measured.info, SamplerReference.parse(inputs.reference)
        # Each trial is judged alone and in the mix, and the seeds once.
        alpha = inputs.alpha / (2 * len(TRIALS) + 1)
        settings = output_penalties.trials_for(info)
        prompts = {**expected.by_trial, **outputs.from_engine}
        trials = {
            name: SamplerTrial(settings[name], prompts[name], slack, outputs.token_texts)
            for name, slack in outputs.slacks.items()
        }
        # These stand for the trials that did not run.
        no_slack = SubCheck(UNCHECKED, f"no bound is known on {info.precision} error")
        parts = {name: _unsupported(info, settings[name]) or no_slack for name in TRIALS}
        if "seed" not in info.features and _has_fixed_seed(trials, outputs.alone):
            reason = "the engine takes no seed, and gives each request the same random numbers"
            parts |= dict.fromkeys(trials, SubCheck(UNCHECKED, reason))
            trials = {name: trial for name, trial in trials.items() if trial.sampling.greedy}
        parts |= {name: trial.judge(outputs.alone[name], alpha) for name, trial in trials.items()}
        working = {
            name: trial
            for name, trial in trials.items()
            if name in outputs.mixed and parts[name].status != BROKEN
        }
        parts["mixed batch"] = _check_mixed_batch(working, outputs.mixed, alpha)
        parts["seed"] = _unsupported(info, _SEEDED) or _check_seeds(outputs.seed_replays, alpha)
        findings = checklist.judge({name: parts[name] for name in PARTS}, self.leave_out)
        if any(parts[name].status == UNCHECKED for name in PARTS):
            findings.append(note(*info.notes))
        return findings


class _Sender:
    """Sends the trials' requests to an engine, with the same seeds and order in every run."""

    def __init__(
        self, llm: LLM, expected: SamplerReference, settings: Mapping[str, SamplingConfig]
    ) -> None:
        self._llm = llm
        self._expected = expected
        self._settings = settings
        self._random = random.Random(0)

    def send_alone(self, trial: str, draws: int) -> list[Completion]:
        """Send one trial as a batch of its own, with `draws` requests a prompt if it samples."""
        return self._send(self._plan(trial, draws))[trial]

    def send_mixed(self, trials: Sequence[str], draws: int) -> CompletionsByTrial:
        """Send several trials shuffled into one batch, with `draws` requests a sampled prompt."""
        plan = [entry for trial in trials for entry in self._plan(trial, draws)]
        return self._send(sorted(plan, key=lambda _: self._random.random()))

    def replay_seeds(self) -> list[SeedReplay]:
        """Send a batch of seeded requests twice, and return both outputs of each seed."""
        requests = [self._request(self._expected.open_prompt_ids, _SEEDED) for _ in range(_SEEDS)]
        first_outputs = self._llm.generate(requests)
        # Backwards, as a seed belongs to its request and not to a place in the batch.
        second_outputs = self._llm.generate(requests[::-1])[::-1]
        return [
            SeedReplay(first.token_ids, second.token_ids)
            for first, second in zip(first_outputs, second_outputs, strict=True)
        ]

    def _plan(self, trial: str, draws: int) -> list[tuple[str, int]]:
        """Return the trial's name and a prompt's index for each request that the trial needs.

        Each prompt comes `draws` times, or once if the trial is greedy.
        """
        repeats = 1 if self._settings[trial].greedy else draws
        return [(trial, index) for index in range(len(self._expected.by_trial[trial]))] * repeats

    def _send(self, plan: Sequence[tuple[str, int]]) -> dict[str, list[Completion]]:
        """Send a request for each trial name and prompt index; return the completions by trial."""
        requests = [
            self._request(self._expected.by_trial[trial][index].prompt_ids, self._settings[trial])
            for trial, index in plan
        ]
        completions: dict[str, list[Completion]] = {}
        for (trial, index), output in zip(plan, self._llm.generate(requests), strict=True):
            completions.setdefault(trial, []).append(Completion(index, output.token_ids))
        return completions

    def _request(self, prompt_ids: Sequence[int], sampling: SamplingConfig) -> Request:
        """Return a request, with a new seed if it samples and the engine takes seeds."""
        if not sampling.greedy and "seed" in self._llm.info.features:
            sampling = replace(sampling, seed=self._random.getrandbits(31))
        return Request(prompt_ids, sampling)


def _check_mixed_batch(
    trials: Mapping[str, SamplerTrial], completions: CompletionsByTrial, alpha: float
) -> SubCheck:
    """Check that the settings which work alone also work when they share one batch."""
    if len(trials) < 2:
        return SubCheck(UNCHECKED, "it needs two settings that work, and batches of two")
    parts = {name: trial.judge(completions[name], alpha) for name, trial in trials.items()}
    for name, part in parts.items():
        if part.status == BROKEN:
            return SubCheck(BROKEN, f"{name} works alone, but not among others: {part.note}")
    passed = [name for name, part in parts.items() if part.status == HELD]
    if not passed:
        return SubCheck(UNCHECKED, "too few draws to distinguish the settings")
    batch_size = sum(map(len, completions.values()))
    return SubCheck(HELD, f"of {batch_size} requests at once, for {', '.join(passed)}")


def _check_seeds(replays: Sequence[SeedReplay], alpha: float) -> SubCheck:
    """Check that a seed usually gives the same tokens twice, while different seeds do not."""
    repeats = sum(replay.first == replay.second for replay in replays)
    summary = f"{repeats} of {_SEEDS} seeds gave the same tokens twice"
    if not _could_be_repeatable(repeats, alpha):
        return SubCheck(BROKEN, summary)
    coincidences = sum(left.first == right.first for left, right in pairwise(replays))
    if _could_be_repeatable(coincidences, alpha):
        return SubCheck(UNCHECKED, f"{summary}, but different seeds often do so too")
    return SubCheck(HELD, summary)


def _could_be_repeatable(matches: int, alpha: float) -> bool:
    """Return whether so many equal outputs in _SEEDS pairs are consistent with working seeds.

    They are unless their share is significantly under _MIN_REPEATING_SHARE, at the level `alpha`.
    """
    return proportion_lower_bound(_SEEDS - matches, _SEEDS, alpha) <= 1 - _MIN_REPEATING_SHARE


def _unsupported(info: EngineInfo, sampling: SamplingConfig) -> SubCheck | None:
    """Return an unchecked result if the engine lacks a feature for `sampling`, or else None."""
    missing = sorted(features_used(Request([0], sampling)) - set(info.features))
    return SubCheck(UNCHECKED, f"the engine lacks {', '.join(missing)}") if missing else None


def _has_fixed_seed(trials: Mapping[str, SamplerTrial], completions: CompletionsByTrial) -> bool:
    """Return whether the engine seems to use the same random numbers for every request.

    That is when each setting that samples always gave the same tokens, but not as greedy would.
    """
    sampled = {name: trial for name, trial in trials.items() if not trial.sampling.greedy}
    if any(len(set(completions[name])) != 1 for name in sampled):
        return False
    return any(trial.departs_from_greedy(completions[name][0]) for name, trial in sampled.items())
