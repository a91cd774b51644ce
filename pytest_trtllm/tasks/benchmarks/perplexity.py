"""Perplexity of fixed passages, from the engine's prompt logprobs."""

from __future__ import annotations

import copy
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
from ...gates.paired import Metric
from ...store.datasets import Datasets, shuffled
from .. import prompted
from ..scored import Budget, Item, ScoredTask
from ..task import Context, JudgeInputs

_HUB = "Salesforce/wikitext"
# Enough characters for a passage to fill its tokens with most tokenizers.
_CHARACTERS_PER_TOKEN = 5
# Rounding shifts every passage the same way, and another engine's by another amount.
_HEALTHY_MARGIN = 2
_LEAST_BUDGET = 0.1
_MOST_NATS = 100


class Perplexity(ScoredTask):
    """Judged as -100 ln(perplexity) a passage, so a drop of 1 is a perplexity about 1% higher."""

    def __init__(
        self, samples: int, tokens: int, file: Path | None = None, budget: Budget = None
    ) -> None:
        super().__init__(f"perplexity-{file.stem}" if file else "perplexity", budget)
        check.whole("samples", samples, 1)
        check.whole("max_prompt_tokens", tokens, 2)
        self.samples = samples
        self.tokens = tokens
        self.file = file

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """TensorRT-LLM has no logits for the tokens of a reused block."""
        return Capabilities.of(spec).without_prefix_reuse()

    def passages(self, datasets: Datasets) -> tuple[str, list[tuple[int, str]]]:
        """What they are, and each with its number."""
        name, text = (self.file.name, read_text(self.file)) if self.file else _wikitext(datasets)
        chosen = passages_of(name, text, self.samples, self.tokens)
        return f"{self.samples} passages of {name}, up to {self.tokens} tokens each", chosen

    def bind(self, context: Context) -> Perplexity:
        shape = context.deployment.shape
        if shape.encoder_decoder:
            raise ConfigError("perplexity needs a decoder-only model; leave the suite out")
        bound = copy.copy(self)
        bound.progress = context.progress
        guessing = -100 * math.log(shape.vocab_size)
        bound.metrics = (Metric("log-likelihood", guessing, smooth=True), Metric("perplexity"))
        bound.source, passages = self.passages(context.datasets)
        settings = SamplingConfig(max_new_tokens=1), OutputConfig(prompt_logprobs=0)
        bound.items = [
            Item(str(number), Request(text, *settings, max_prompt_tokens=self.tokens), None)
            for number, text in passages
        ]
        return bound

    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        steps = zip(output.prompt_token_ids[1:], output.prompt_logprobs, strict=True)
        logprobs = [step[token] for token, step in steps]
        if not logprobs:
            raise ConfigError(f"passage {item.id} is one token long; give a text without gaps")
        mean = fmean(logprobs)
        return [100 * mean, math.exp(min(-mean, _MOST_NATS))]

    def allowance(self, score: float, healthy_loss: float) -> float:
        """The user's budget is in points of perplexity, or percent of it."""
        if self.budget is None:
            return max(_HEALTHY_MARGIN * abs(healthy_loss), _LEAST_BUDGET)
        perplexity = math.exp(-score / 100)
        return 100 * math.log1p(super().allowance(perplexity, 0) / perplexity)

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        lacking = f"this {info.backend} engine gives no prompt logprobs, so nothing ran"
        return None if "prompt_logprobs" in info.features else lacking


def passages_of(name: str, text: str, samples: int, tokens: int) -> list[tuple[int, str]]:
    size = _CHARACTERS_PER_TOKEN * tokens
    if (count := len(text) // size) < samples:
        raise ConfigError(
            f"{name} has {count} passages of {size} characters; lower samples ({samples}) or "
            f"max_prompt_tokens ({tokens})"
        )
    return [(i, text[i * size : (i + 1) * size]) for i in shuffled(count)[:samples]]


def _wikitext(datasets: Datasets) -> tuple[str, str]:
    folder = datasets.folder("wikitext", _HUB)
    if folder and (path := folder / "test.txt").exists():
        text = read_text(path)
    else:
        rows = datasets.rows("wikitext", "test", ["text"], hub=_HUB, config="wikitext-2-raw-v1")
        text = "".join(row["text"] for row in rows)
    return f"WikiText ({'word-level' if ' <unk> ' in text else 'raw'})", text


def from_config(
    base: Path,
    *,
    file: str | None = None,
    samples: int = 64,
    max_prompt_tokens: int = 512,
    budget: Budget = None,
) -> Perplexity:
    path = None if file is None else prompted.anchored(base, "file", file)
    return Perplexity(samples, max_prompt_tokens, path, budget)
