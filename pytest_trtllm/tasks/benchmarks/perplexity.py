"""The `perplexity` suite: the perplexity of fixed passages, from the engine's prompt logprobs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from ...core import validation as check
from ...core.capabilities import Capabilities
from ...core.errors import ConfigError
from ...core.generation import GenerationOutput, Request
from ...core.llm import EngineInfo
from ...core.sampling import OutputConfig, SamplingConfig
from ...core.spec import LLMSpec
from ...formats.text import read_text
from ...gates.paired import Budget, Metric
from ...store.datasets import Datasets, shuffled_indices
from .. import prompted
from ..task import Context, JudgeInputs
from .scored import Item, ScoredTask

_HUB = "Salesforce/wikitext"
# Enough characters for a passage to fill its tokens with most tokenizers.
_CHARACTERS_PER_TOKEN = 5
# This keeps the perplexity of a broken engine from overflowing.
_MAX_NATS = 100


class Perplexity(ScoredTask):
    """The task of scoring `samples` passages of WikiText, or of the user's text `file`.

    A passage's score is -100 ln(perplexity), so a drop of 1 point is a perplexity about 1% higher.
    """

    def __init__(
        self,
        base: Path,
        file: str | None = None,
        samples: int = 64,
        max_prompt_tokens: int = 512,
        budget: Budget = None,
    ) -> None:
        self.file = prompted.optional_file_path(base, file)
        super().__init__(f"perplexity-{self.file.stem}" if self.file else "perplexity", budget)
        check.whole("samples", samples, 1)
        check.whole("max_prompt_tokens", max_prompt_tokens, 2)
        self.samples, self.max_prompt_tokens = samples, max_prompt_tokens

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """Return the spec on which prompts are scored cold, as reused blocks have no logits."""
        return Capabilities.of(spec).with_cold_prefill()

    def passages(self, datasets: Datasets) -> tuple[str, list[tuple[int, str]]]:
        """Return a description of the passages to score, and each passage with its number."""
        if self.file:
            name, text = self.file.name, read_text(self.file)
        else:
            name, text = _load_wikitext(datasets)
        tokens = self.max_prompt_tokens
        description = (
            f"{self.samples} random passages of {name}, of up to {tokens} tokens each; the passage "
            f"with id N starts at character {_CHARACTERS_PER_TOKEN * tokens:,} times N"
        )
        return description, passages_of(name, text, self.samples, tokens)

    def prepare(self, context: Context) -> None:
        """Load the passages as requests for prompt logprobs. The model must be decoder-only."""
        shape = context.deployment.shape
        if shape.encoder_decoder:
            raise ConfigError("perplexity needs a decoder-only model; leave the suite out")
        uniform_guess = -100 * math.log(shape.vocab_size)
        self.metrics = (Metric("log-likelihood", uniform_guess, smooth=True), Metric("perplexity"))
        self.source, passages = self.passages(context.datasets)
        sampling, output = SamplingConfig(max_new_tokens=1), OutputConfig(prompt_logprobs=0)
        tokens = self.max_prompt_tokens
        self.items = [
            Item(str(number), Request(text, sampling, output, max_prompt_tokens=tokens), None)
            for number, text in passages
        ]

    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        """Return 100 times the mean logprob of a passage's tokens, and its perplexity."""
        steps = zip(output.prompt_token_ids[1:], output.prompt_logprobs, strict=True)
        logprobs = [step[token] for token, step in steps]
        if not logprobs:
            raise ConfigError(f"passage {item.id} is one token long; give a text without gaps")
        mean = fmean(logprobs)
        return [100 * mean, math.exp(min(-mean, _MAX_NATS))]

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        """Return why nothing can run if the engine returns no prompt logprobs, and else None."""
        if "prompt_logprobs" in info.features:
            return None
        return f"this {info.backend} engine gives no prompt logprobs, so nothing ran"


def passages_of(name: str, text: str, samples: int, tokens: int) -> list[tuple[int, str]]:
    """Cut a text into passages of at least about `tokens` tokens, and return `samples` of them.

    The choice is random but fixed, and each comes with its number in the text. If there are too
    few, raise a ConfigError that calls the text `name`.
    """
    size = _CHARACTERS_PER_TOKEN * tokens
    count = len(text) // size
    if count < samples:
        raise ConfigError(
            f"{name} has {count} passages of {size} characters; lower samples ({samples}) or "
            f"max_prompt_tokens ({tokens})"
        )
    numbers = shuffled_indices(count)[:samples]
    return [(number, text[number * size : (number + 1) * size]) for number in numbers]


def _load_wikitext(datasets: Datasets) -> tuple[str, str]:
    """Return a name for WikiText's test split that says which variant it is, and its whole text."""
    folder = datasets.folder("wikitext", _HUB)
    if folder and (folder / "test.txt").exists():
        text = read_text(folder / "test.txt")
    else:
        rows = datasets.rows("wikitext", "test", ["text"], hub=_HUB, config="wikitext-2-raw-v1")
        text = "".join(row["text"] for row in rows)
    variant = "word-level" if " <unk> " in text else "raw"
    return f"WikiText ({variant})", text
