"""Presence and frequency penalties as OpenAI's API defines them, which leave out the prompt.

A reference has TensorRT-LLM's penalties, which count it, and so follows other paths. But these
penalties are plain subtractions, so the expected choice at each step can be worked out from the
engine's own unpenalised logprobs. Whether those are right is for the drift suite to judge.
"""

from __future__ import annotations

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


def expected_along(
    llm: LLM,
    prompts: Sequence[ExpectedPrompt],
    completions: Sequence[Completion],
    sampling: SamplingConfig,
) -> list[ExpectedPrompt]:
    """Return what the penalties in `sampling` should choose at each step of these completions.

    There is one completion for each of the `prompts`, in their order. The engine is asked for its
    logprobs after every prefix, with no penalty, as some servers report logprobs after penalties.
    """
    output = OutputConfig(logprobs=llm.info.best_logprobs(WANTED_LOGPROBS))
    expected = []
    for prompt, completion in zip(prompts, completions, strict=True):
        prefixes = [completion.tokens[:step] for step in range(len(completion.tokens))]
        outputs = llm.generate(next_token_requests(prompt.prompt_ids, prefixes, output))
        steps = [
            _penalised_step(prefix, result.logprobs[0], sampling)
            for prefix, result in zip(prefixes, outputs, strict=True)
        ]
        known_steps = [step for step in steps if step.token_ids]
        expected.append(ExpectedPrompt(prompt.prompt_ids, known_steps, prompt.noise))
    return expected


def _penalised_step(prefix: Sequence[int], raw: Logprobs, sampling: SamplingConfig) -> ExpectedStep:
    """Return the likeliest tokens after `prefix` under the penalties, given the `raw` top logprobs.

    A token is left out if its penalty puts it below the last of those, where its rank is unknown.
    """
    scores = dict(raw)
    for token, count in Counter(prefix).items():
        if token in scores:
            penalty = sampling.output_presence_penalty + sampling.output_frequency_penalty * count
            scores[token] -= penalty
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
