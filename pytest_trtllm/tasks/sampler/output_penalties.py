"""Penalties that leave out the prompt, as OpenAI's API and SGLang define them.

A reference has TensorRT-LLM's penalties, which count it, and so follows other paths. But the
presence and frequency penalties are plain subtractions, so the expected choice at each step can be
worked out from the engine's own unpenalised logprobs. Whether those are right is for the drift
suite to judge.

The repetition penalty scales a logit, and logprobs give the logits only up to a constant. So its
size cannot be checked, but only that it lowers the repeated tokens and no others.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from ...core.generation import Logprobs
from ...core.llm import LLM, EngineInfo
from ...core.sampling import OutputConfig, SamplingConfig
from .reference import TRIALS, ExpectedPrompt, ExpectedStep, next_token_requests
from .trials import MIN_LOGPROBS, WANTED_LOGPROBS, Completion

# Servers refuse a penalty above 2. The output is long enough for tokens to come several times.
_PENALTY, _STEPS = 2.0, 24
# What replaces the trial of the same name, on an engine that lacks that trial's penalty.
_SUBSTITUTES = {
    "repetition_penalty": SamplingConfig(
        max_new_tokens=_STEPS, ignore_eos=True, output_repetition_penalty=_PENALTY
    ),
    "presence_penalty": SamplingConfig(
        max_new_tokens=_STEPS, ignore_eos=True, output_presence_penalty=_PENALTY
    ),
    "frequency_penalty": SamplingConfig(
        max_new_tokens=_STEPS, ignore_eos=True, output_frequency_penalty=_PENALTY
    ),
}


def trials_for(info: EngineInfo) -> Mapping[str, SamplingConfig]:
    """Return each trial's settings by its name, with the penalties as this engine defines them."""
    trials = dict(TRIALS)
    if "prefix" in info.features and (info.best_logprobs(WANTED_LOGPROBS) or 0) >= MIN_LOGPROBS:
        for name, sampling in _SUBSTITUTES.items():
            if name not in info.features and f"output_{name}" in info.features:
                trials[name] = sampling
    return trials


def has_one_right_output(sampling: SamplingConfig) -> bool:
    """Return whether what is expected of a trial in one batch is also expected of it in another.

    That is not so under a penalty of unknown size, where a near-tie would look like a fault.
    """
    return sampling.output_repetition_penalty == 1


def expected_along(
    llm: LLM,
    prompts: Sequence[ExpectedPrompt],
    completions: Sequence[Completion],
    sampling: SamplingConfig,
    slack: float,
) -> list[ExpectedPrompt]:
    """Return what the penalties in `sampling` should choose at each step of these completions.

    There is one completion for each of the `prompts`, in their order. The engine is asked for its
    logprobs after every prefix, with no penalty, as some servers report logprobs after penalties.
    `slack` is how many nats rounding may move the gap between two logprobs.
    """
    output = OutputConfig(logprobs=llm.info.best_logprobs(WANTED_LOGPROBS))
    expected = []
    for prompt, completion in zip(prompts, completions, strict=True):
        prefixes = [completion.tokens[:step] for step in range(len(completion.tokens))]
        outputs = llm.generate(next_token_requests(prompt.prompt_ids, prefixes, output))
        steps = []
        for prefix, chosen, result in zip(prefixes, completion.tokens, outputs, strict=True):
            raw = result.logprobs[0]
            scores = _after_subtractions(raw, prefix, sampling)
            if sampling.output_repetition_penalty > 1 and _avoids_repeat(
                raw, prefix, chosen, slack
            ):
                scores = {token: score for token, score in scores.items() if token not in prefix}
            steps.append(_expected_step(prefix, raw, scores))
        known_steps = [step for step in steps if step.token_ids]
        expected.append(ExpectedPrompt(prompt.prompt_ids, known_steps, prompt.noise))
    return expected


def _avoids_repeat(raw: Logprobs, prefix: Sequence[int], chosen: int, slack: float) -> bool:
    """Return whether the engine chose a new token where one in `prefix` clearly had the lead.

    Only such a step shows that a repetition penalty has acted. At any other, the penalty may have
    been too small to change the choice.
    """
    chosen_logprob = raw.get(chosen, -math.inf)
    return chosen not in prefix and any(
        raw.get(token, -math.inf) > chosen_logprob + slack for token in prefix
    )


def _after_subtractions(raw: Logprobs, prefix: Sequence[int], sampling: SamplingConfig) -> Logprobs:
    """Return the `raw` top logprobs after `prefix`, less the presence and frequency penalties."""
    scores = dict(raw)
    for token, count in Counter(prefix).items():
        if token in scores:
            penalty = sampling.output_presence_penalty + sampling.output_frequency_penalty * count
            scores[token] -= penalty
    return scores


def _expected_step(prefix: Sequence[int], raw: Logprobs, scores: Logprobs) -> ExpectedStep:
    """Return the likeliest tokens after `prefix` by their `scores`, which are `raw` less penalties.

    A token is left out if its penalty puts it below the last of `raw`, where its rank is unknown.
    """
    lowest = min(raw.values(), default=0.0)
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    ids = [token for token in ranked if scores[token] >= lowest]
    unpenalised_choice = max(raw, key=raw.__getitem__, default=None)
    return ExpectedStep(
        prefix=list(prefix),
        token_ids=ids,
        logprobs=[scores[token] for token in ids],
        raw_logprobs=[raw[token] for token in ids],
        if_ignored=[float(token == unpenalised_choice) for token in ids],
    )
