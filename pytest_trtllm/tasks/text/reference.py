"""The `text` suite's prompts, and what its reference stores for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from ...core.errors import ConfigError
from ...core.generation import Logprobs, Prompt, Request
from ...core.llm import Oracle
from ...core.sampling import OutputConfig, SamplingConfig
from ...gates import floors
from ...store.references import Reference
from ..task import Recording

STEPS = 10
TEXTS = (
    "The recipe needs two eggs, a cup of flour and",
    "translate English to German: The garden behind the school is small.",
    # The ends of files, after which a base model may give its end token.
    "    </div>\n\t</body>\n</html>",
    'if __name__ == "__main__":\n    unittest.main()',
    "Café, naïve, Straße, мир, 東京",
    # Few vocabularies have one token for these, and even a small model goes on repeating them.
    "🦜" * 6,
    "鬱龘" * 4,
)
CHAT = (
    {"role": "user", "content": "Say yes."},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "Again."},
)
# Repeated with the end token after it, this may lead a model to end it so again.
REFRAIN = "That is all for today."
_REFRAIN_REPEATS = 4
_MAX_END_TOKENS = 3


@dataclass(frozen=True)
class Continuation:
    """The oracle's greedy continuation of one prompt.

    `prompt_ids` is how the oracle tokenised `prompt`. `leads` has, for each of the generated
    `token_ids`, how many nats its logprob is above the runner-up's.
    """

    prompt: Prompt
    prompt_ids: Sequence[int]
    token_ids: Sequence[int]
    leads: Sequence[float]

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Continuation:
        """Parse one row of a stored `text` reference."""
        return cls(row["given"], row["prompt"], row["tokens"], row["leads"])

    def to_row(self) -> dict[str, Any]:
        """Return this continuation as the row that a reference stores."""
        return {
            "given": self.prompt,
            "prompt": self.prompt_ids,
            "tokens": self.token_ids,
            "leads": self.leads,
        }


@dataclass(frozen=True)
class TextReference:
    """The oracle's continuation of each prompt of the `text` suite.

    `lead_noise` has, by dtype, the most nats by which a healthy run changed the gap between the two
    likeliest tokens of any step.
    """

    continuations: Sequence[Continuation]
    lead_noise: Mapping[str, float]

    @classmethod
    def parse(cls, stored: Reference) -> TextReference:
        """Parse a stored `text` reference."""
        return cls([Continuation.from_row(row) for row in stored.rows], stored.facts["noise"])

    def to_recording(self) -> Recording:
        """Return this reference as the rows and facts that are stored."""
        rows = [continuation.to_row() for continuation in self.continuations]
        return Recording(rows, {"noise": self.lead_noise})


def identity() -> Mapping[str, Any]:
    """Return the suite's prompts and output length, a change in which makes a reference stale."""
    return {"prompts": [TEXTS, CHAT, REFRAIN, _REFRAIN_REPEATS], "sampling": STEPS}


def oracle_requests(oracle: Oracle) -> list[Request]:
    """Return a request for the top two logprobs for each prompt that the model can take."""
    prompts: list[Prompt] = [*TEXTS, *_refrain_prompts(oracle)]
    with suppress(ConfigError):  # The model has no chat template.
        oracle.encode(CHAT)
        prompts.append(CHAT)
    sampling, top_two = SamplingConfig(max_new_tokens=STEPS), OutputConfig(logprobs=2)
    return [Request(prompt, sampling, top_two) for prompt in prompts]


def record(oracle: Oracle) -> TextReference:
    """Run the suite's prompts on the oracle, and measure the noise of each of its dtypes."""
    requests = oracle_requests(oracle)
    outputs = oracle.generate(requests)
    paths = [output.token_ids for output in outputs]
    exact_steps = [step for output in outputs for step in output.logprobs]
    lead_noise = {}
    for dtype in oracle.dtypes:
        variants = oracle.force_decode(requests, paths, dtype).values()
        errors = [
            abs(_lead(exact) - _lead(rounded))
            for run in filter(floors.is_healthy, variants)
            for exact, rounded in zip(exact_steps, chain.from_iterable(run), strict=True)
        ]
        if errors:
            lead_noise[dtype] = round(max(errors), 3)
    continuations = [
        Continuation(
            request.prompt,
            output.prompt_token_ids,
            output.token_ids,
            [round(_lead(step), 3) for step in output.logprobs],
        )
        for request, output in zip(requests, outputs, strict=True)
    ]
    return TextReference(continuations, lead_noise)


def _refrain_prompts(oracle: Oracle) -> list[Prompt]:
    """Return token-id prompts that lead the model to emit each of its first few end tokens.

    Each repeats REFRAIN followed by that end token, and breaks off two tokens before the end of one
    more repetition.
    """
    end_ids = oracle.info.end_ids
    refrain = [token for token in oracle.encode(REFRAIN) if token not in end_ids]
    return [[*refrain, end] * _REFRAIN_REPEATS + refrain[:-2] for end in end_ids[:_MAX_END_TOKENS]]


def _lead(step: Logprobs) -> float:
    """Return how many nats the likeliest token's logprob is above the runner-up's."""
    best, second, *_ = sorted(step.values(), reverse=True)
    return best - second
