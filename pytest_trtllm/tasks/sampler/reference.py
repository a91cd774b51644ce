"""The sampling settings under test, and the distributions that the oracle expects under each.

A trial is one of those settings, with the prompts that it is tried on.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from ...core.frozen import changed_fields
from ...core.generation import Prompt, Request
from ...core.llm import Oracle
from ...core.sampling import OutputConfig, SamplingConfig
from ...store.references import Reference
from ..task import Recording
from .frequencies import CUTS

# Tokens are sampled after the one of these that leaves the model the most suitable choice.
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
# The penalties are tried on these, with greedy decoding.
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
# How many tokens a step of a greedy trial stores.
GREEDY_TOP_TOKENS = 8
# The most suitable open prompt is the one whose likeliest next token is nearest to this.
_IDEAL_TOP_PROBABILITY = 0.2
# A trial that samples stores the second step after each of so many likeliest first tokens.
_BRANCHES = 3
_Prefixes = Sequence[Sequence[int]]


@dataclass(frozen=True)
class ExpectedStep:
    """The oracle's next-token distribution after the generated tokens `prefix`.

    `token_ids` are the likeliest tokens under the trial's settings, best first, and the other
    fields have an entry for each. `logprobs` are after penalties and temperature, and
    `raw_logprobs` before. `if_ignored` has the probabilities with which an engine would choose them
    if it ignored the settings.
    """

    prefix: Sequence[int]
    token_ids: Sequence[int]
    logprobs: Sequence[float]
    raw_logprobs: Sequence[float]
    if_ignored: Sequence[float]

    @classmethod
    def from_json(cls, step: Mapping[str, Any]) -> ExpectedStep:
        """Parse one step of a row of a stored `sampler` reference."""
        return cls(step["after"], step["ids"], step["logprobs"], step["raw"], step["ignored"])

    def to_json(self) -> dict[str, Any]:
        """Return this step as the JSON object that a reference's row stores."""
        return {
            "after": self.prefix,
            "ids": self.token_ids,
            "logprobs": self.logprobs,
            "raw": self.raw_logprobs,
            "ignored": self.if_ignored,
        }

    def rank_of(self, token: int) -> int:
        """Return a token's index among the stored ones, or their number if it is not stored."""
        return [*self.token_ids, token].index(token)


@dataclass(frozen=True)
class ExpectedPrompt:
    """The oracle's distributions for one prompt under one trial's settings.

    `noise` has, by dtype, the most nats by which a healthy run moved the gap between two logprobs.
    """

    prompt_ids: Sequence[int]
    steps: Sequence[ExpectedStep]
    noise: Mapping[str, float]


@dataclass(frozen=True)
class SamplerReference:
    """What the oracle expects for the prompts of each trial, by the trial's name in TRIALS."""

    by_trial: Mapping[str, Sequence[ExpectedPrompt]]

    @classmethod
    def parse(cls, stored: Reference) -> SamplerReference:
        """Parse a stored `sampler` reference."""
        by_trial: dict[str, list[ExpectedPrompt]] = {name: [] for name in TRIALS}
        for row in stored.rows:
            steps = [ExpectedStep.from_json(step) for step in row["steps"]]
            by_trial[row["trial"]].append(ExpectedPrompt(row["prompt"], steps, row["noise"]))
        return cls(by_trial)

    def to_recording(self) -> Recording:
        """Return this reference as the rows that are stored, one for each trial and prompt."""
        rows = [
            {
                "trial": name,
                "prompt": prompt.prompt_ids,
                "steps": [step.to_json() for step in prompt.steps],
                "noise": prompt.noise,
            }
            for name, prompts in self.by_trial.items()
            for prompt in prompts
        ]
        return Recording(rows)

    @property
    def open_prompt_ids(self) -> Sequence[int]:
        """Return the token ids of the one prompt that all the trials which sample are tried on."""
        return self.by_trial["frequencies"][0].prompt_ids


def identity() -> Mapping[str, Any]:
    """Return the suite's prompts and settings, a change in which makes a reference stale."""
    return {
        "prompts": [OPEN_PROMPTS, REPEATING_PROMPTS],
        "sampling": {name: changed_fields(sampling) for name, sampling in TRIALS.items()},
    }


def record(oracle: Oracle, encoder_decoder: bool) -> SamplerReference:
    """Compute the oracle's distributions for every trial, with the noise of each of its dtypes."""
    open_prompt = _choose_open_prompt(oracle)
    repeating_prompts = [oracle.encode(prompt) for prompt in REPEATING_PROMPTS]
    branches = _likeliest_branches(oracle, open_prompt)
    by_trial = {}
    for name, sampling in TRIALS.items():
        prompts, prefixes = [open_prompt], [branches]
        if sampling.greedy:
            prompts = repeating_prompts
            prefixes = _greedy_prefixes(oracle, prompts, sampling)
        by_trial[name] = [
            _record_prompt(oracle, prompt_ids, outputs, sampling, encoder_decoder)
            for prompt_ids, outputs in zip(prompts, prefixes, strict=True)
        ]
    return SamplerReference(by_trial)


def next_token_requests(prompt: Prompt, prefixes: _Prefixes, output: OutputConfig) -> list[Request]:
    """Return a request for one greedy token after the prompt and each of the generated prefixes."""
    request = Request(prompt, SamplingConfig(max_new_tokens=1), output)
    return [replace(request, prefix=prefix) for prefix in prefixes]


def _choose_open_prompt(oracle: Oracle) -> Sequence[int]:
    """Return the ids of the open prompt whose top next token is nearest the ideal probability."""
    sampling, chosen_logprob = SamplingConfig(max_new_tokens=3), OutputConfig(logprobs=0)
    outputs = oracle.generate([Request(text, sampling, chosen_logprob) for text in OPEN_PROMPTS])
    ideal_logprob = math.log(_IDEAL_TOP_PROBABILITY)
    best = min(outputs, key=lambda output: abs(max(output.logprobs[0].values()) - ideal_logprob))
    return best.prompt_token_ids


def _record_prompt(
    oracle: Oracle,
    prompt_ids: Sequence[int],
    prefixes: _Prefixes,
    sampling: SamplingConfig,
    encoder_decoder: bool,
) -> ExpectedPrompt:
    """Compute the oracle's distribution after each generated prefix, under one trial's settings."""
    # Penalties count the prompt's tokens only where the decoder reads them.
    penalised_prompt = () if encoder_decoder else prompt_ids
    histories = [(*penalised_prompt, *prefix) for prefix in prefixes]
    exact_logits = _next_logits(oracle, prompt_ids, prefixes, "float32")
    steps = [
        _expected_step(prefix, logits, _apply_settings(logits, sampling, history), sampling)
        for prefix, logits, history in zip(prefixes, exact_logits, histories, strict=True)
    ]
    noise = {}
    for dtype in oracle.dtypes:
        rounded_logits = exact_logits
        if dtype != "float32":
            rounded_logits = _next_logits(oracle, prompt_ids, prefixes, dtype)
        errors = []
        for step, logits, history in zip(steps, rounded_logits, histories, strict=True):
            logprobs = _apply_settings(logits, sampling, history)[list(step.token_ids)]
            errors.append(float(np.ptp(logprobs - step.logprobs)))
        if np.isfinite(errors).all():
            noise[dtype] = round(max(errors), 4)
    return ExpectedPrompt(list(prompt_ids), steps, noise)


def _greedy_prefixes(
    oracle: Oracle, prompts: Sequence[Sequence[int]], sampling: SamplingConfig
) -> list[_Prefixes]:
    """Return, for each prompt, the prefixes of the oracle's own greedy output."""
    end_ids = oracle.info.end_ids
    outputs = oracle.generate([Request(prompt_ids, sampling) for prompt_ids in prompts])
    paths = [output.token_ids for output in outputs]
    # Some engines count the decoder's start token, which may be the end token, as seen.
    return [
        [path[:step] for step, token in enumerate(path) if step == 0 or token not in end_ids]
        for path in paths
    ]


def _likeliest_branches(oracle: Oracle, prompt_ids: Sequence[int]) -> _Prefixes:
    """Return the empty output, and an output of each of the likeliest few first tokens."""
    first_logits = _next_logits(oracle, prompt_ids, [()], "float32")[0]
    first_tokens = _likeliest(first_logits, _BRANCHES)
    return [(), *((int(token),) for token in first_tokens if token not in oracle.info.end_ids)]


def _likeliest(scores: Any, count: int) -> Any:
    """Return the ids with the `count` highest scores, best first. A tie goes to the lower id."""
    # Sorting a whole vocabulary at every step would take seconds.
    lowest_kept = np.partition(scores, -min(count, len(scores)))[-count:].min()
    # Unlike `>=`, this keeps every id if a score is NaN.
    ids = np.flatnonzero(~(scores < lowest_kept))
    return ids[np.argsort(-scores[ids], kind="stable")[:count]]


def _next_logits(oracle: Oracle, prompt: Prompt, prefixes: _Prefixes, dtype: str) -> list[Any]:
    """Return the oracle's next-token logits in `dtype` after each prefix, as numpy vectors."""
    requests = next_token_requests(prompt, prefixes, OutputConfig(generation_logits=True))
    matrices = [output.beams[0].generation_logits for output in oracle.generate(requests, dtype)]
    return [np.array(matrix[0], dtype=float) for matrix in matrices if matrix]


def _apply_settings(logits: Any, sampling: SamplingConfig, history: Sequence[int]) -> Any:
    """Return the logprobs after the penalties on the tokens in `history`, and the temperature."""
    scores = logits.copy()
    ids, counts = np.unique(np.array(history, dtype=int), return_counts=True)
    scores[ids] /= sampling.repetition_penalty ** np.sign(scores[ids])
    scores[ids] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    return special.log_softmax(scores / (sampling.temperature or 1.0))


def _expected_step(
    prefix: Sequence[int], logits: Any, logprobs: Any, sampling: SamplingConfig
) -> ExpectedStep:
    """Return a step's likeliest tokens, given its raw logits and its logprobs under `sampling`."""
    stored_count = GREEDY_TOP_TOKENS if sampling.greedy else max(CUTS)
    ids = _likeliest(logprobs, stored_count)
    raw_logprobs = special.log_softmax(logits)
    has_penalty = sampling.greedy and set(changed_fields(sampling)) != {"max_new_tokens"}
    if has_penalty or sampling.temperature == 1:
        # An engine that ignores a penalty, or a bare request to sample, takes the likeliest token.
        if_ignored = (ids == raw_logprobs.argmax()).astype(float)
    else:
        if_ignored = np.exp(raw_logprobs[ids])
    return ExpectedStep(
        prefix=list(prefix),
        token_ids=ids.tolist(),
        logprobs=logprobs[ids].round(5).tolist(),
        raw_logprobs=raw_logprobs[ids].round(3).tolist(),
        if_ignored=if_ignored.round(4).tolist(),
    )
