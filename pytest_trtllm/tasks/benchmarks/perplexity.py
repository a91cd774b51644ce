"""Perplexity of fixed passages, from the engine's prompt logprobs."""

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
from ...store.datasets import Datasets, shuffled
from .. import prompted
from ..task import Context, JudgeInputs
from .scored import Item, ScoredTask

_HUB = "Salesforce/wikitext"
# Enough characters for a passage to fill its tokens with most tokenizers.
_CHARACTERS_PER_TOKEN = 5
_MOST_NATS = 100


class Perplexity(ScoredTask):
    """Judged as -100 ln(perplexity) a passage, so a drop of 1 is a perplexity about 1% higher."""

    def __init__(
        self,
        base: Path,
        file: str | None = None,
        samples: int = 64,
        max_prompt_tokens: int = 512,
        budget: Budget = None,
    ) -> None:
        self.file = prompted.own_file(base, file)
        super().__init__(f"perplexity-{self.file.stem}" if self.file else "perplexity", budget)
        check.whole("samples", samples, 1)
        check.whole("max_prompt_tokens", max_prompt_tokens, 2)
        self.samples, self.tokens = samples, max_prompt_tokens

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """TensorRT-LLM has no logits for the tokens of a reused block."""
        return Capabilities.of(spec).without_prefix_reuse()

    def passages(self, datasets: Datasets) -> tuple[str, list[tuple[int, str]]]:
        """What they are, and each with its number."""
        name, text = (self.file.name, read_text(self.file)) if self.file else _wikitext(datasets)
        chosen = passages_of(name, text, self.samples, self.tokens)
        return f"{self.samples} passages of {name}, up to {self.tokens} tokens each", chosen

    def prepare(self, context: Context) -> None:
        shape = context.deployment.shape
        if shape.encoder_decoder:
            raise ConfigError("perplexity needs a decoder-only model; leave the suite out")
        guessing = -100 * math.log(shape.vocab_size)
        self.metrics = (Metric("log-likelihood", guessing, smooth=True), Metric("perplexity"))
        self.source, passages = self.passages(context.datasets)
        settings = SamplingConfig(max_new_tokens=1), OutputConfig(prompt_logprobs=0)
        self.items = [
            Item(str(number), Request(text, *settings, max_prompt_tokens=self.tokens), None)
            for number, text in passages
        ]

    def score(self, item: Item, output: GenerationOutput) -> Sequence[float]:
        steps = zip(output.prompt_token_ids[1:], output.prompt_logprobs, strict=True)
        logprobs = [step[token] for token, step in steps]
        if not logprobs:
            raise ConfigError(f"passage {item.id} is one token long; give a text without gaps")
        mean = fmean(logprobs)
        return [100 * mean, math.exp(min(-mean, _MOST_NATS))]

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
