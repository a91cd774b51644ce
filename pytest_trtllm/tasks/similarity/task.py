"""The `similarity` task: text in, text out, as a user would see it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...core import validation as check
from ...core.audio import FIRST_TIMESTAMP, NO_TIMESTAMPS
from ...core.errors import ConfigError
from ...core.generation import Adapter, GenerationOutput, Prompt, Request
from ...core.llm import LLM, Oracle
from ...core.sampling import OutputConfig, SamplingConfig
from ...core.verdict import HARD_FAILURE, Finding
from ...formats.prompts import PromptRow, read_prompts
from ...gates import baseline_rules, distance
from ...gates.rules import apply
from .. import prompted
from ..drift import oracle_paths
from ..task import BaselineCandidate, JudgeInputs, Measurements, Recording, common_length
from . import reference, rules
from .near_ties import judge as judge_high_floor
from .reference import NearTieAllowance, StoredText
from .rules import SimilaritySample

TOKENS = 20


@dataclass(frozen=True)
class GeneratedText:
    """The engine's output for one prompt.

    `prefix_texts` maps a number of tokens to the text of the output's first so many. It has an
    entry for the prefix that the output shares with each stored one.
    """

    output: GenerationOutput
    prefix_texts: Mapping[int, str]


class Similarity(prompted.Prompted):
    """Compares each prompt's greedy text with the oracle's, or with `expected` if that is given.

    A text whose similarity is under `threshold` still passes if it has all of its prompt's
    `keywords`. `adapter` is a LoRA adapter for all the prompts, and `name` names the reference.
    """

    gate = "similarity"
    takes_files = True
    unused = ("response_format",)

    def __init__(
        self,
        prompts: Sequence[Prompt | PromptRow],
        *,
        threshold: float = 0.8,
        expected: Sequence[str] | None = None,
        keywords: Sequence[Sequence[str]] | None = None,
        max_new_tokens: int = TOKENS,
        adapter: Adapter | None = None,
        name: str = "similarity",
    ) -> None:
        check.number("threshold", threshold, 0, 1, above=True)
        rows = prompted.prompt_rows(prompts)
        if expected is not None:
            rows = _with_column(rows, "expected", expected)
        if keywords is not None:
            rows = _with_column(rows, "keywords", keywords)
        if adapter and any(row.lora_request for row in rows):
            raise ConfigError(f"the prompts for {adapter.path} have a lora_request; remove that")
        super().__init__(rows, name, SamplingConfig(max_new_tokens=max_new_tokens))
        if adapter:
            self.requests = [replace(request, adapter=adapter) for request in self.requests]
        self.threshold = threshold

    def identity(self) -> Mapping[str, Any] | None:
        """Return the prompts, settings and adapters, a change in which makes a reference stale.

        Return None if every prompt has an expected text, so that no reference is needed.
        """
        if all(row.expected is not None for row in self.rows):
            return None
        identity = {**oracle_paths.identity_of(self.requests), **self.processor_identity}
        if self.contents:
            has_one_adapter = len(set(self.contents)) == 1
            identity["adapter"] = self.contents[0] if has_one_adapter else self.contents
        return identity

    def first_requests(self, oracle: Oracle) -> Sequence[Request]:
        """Return the prompts' requests as `record` first sends them to the oracle."""
        return oracle_paths.with_top_k(self.requests)

    def record(self, oracle: Oracle) -> Recording:
        """Return the oracle's greedy text for each prompt, with its logprobs and noise floors."""
        return reference.record(oracle, self.requests)

    def measure(self, llm: LLM, inputs: JudgeInputs) -> list[GeneratedText]:
        """Generate each prompt's text, with its top logprobs if the run may become a baseline."""
        has_top_k = llm.info.best_logprobs(distance.TOP_K) == distance.TOP_K
        config = OutputConfig(logprobs=distance.TOP_K if inputs.accepting and has_top_k else None)
        outputs = llm.generate([replace(request, output=config) for request in self.requests])
        stored_runs = [
            reference.parse_texts(stored, self.requests)
            for stored in (inputs.reference, inputs.baseline, inputs.replaced)
        ]
        generated = []
        for index, output in enumerate(outputs):
            paths = [texts[index].path for texts in stored_runs if texts]
            lengths = {common_length(output.token_ids, path.tokens) for path in paths if path}
            prefix_texts = {length: llm.decode(output.token_ids[:length]) for length in lengths}
            generated.append(GeneratedText(output, prefix_texts))
        return generated

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        """Compare each text with the expected one, and return the similarity rules' findings.

        A quantised engine needs a baseline for any prompt without an `expected` text of its own.
        """
        precision = measured.info.precision
        oracle_texts = reference.parse_texts(inputs.reference, self.requests)
        samples = self._samples(measured, inputs, oracle_texts)
        if precision.quantized and not inputs.baseline and self.identity() is not None:
            pairs = zip(samples, self.rows, strict=True)
            user_samples = [sample for sample, row in pairs if row.expected is not None]
            findings = rules.judge(user_samples, self.threshold) if user_samples else []
            return [*findings, baseline_rules.no_floor(precision)]
        noise_floor = reference.mean_noise_floor(oracle_texts, precision.lowest)
        high_floor = judge_high_floor(samples, self.threshold, noise_floor)
        return [*rules.judge(samples, self.threshold), *high_floor]

    def candidate(self, measured: Measurements, inputs: JudgeInputs) -> BaselineCandidate:
        """Return the run's texts and any logprobs as a baseline, with the objections to it."""
        generated: Sequence[GeneratedText] = measured.output
        outputs = [text.output for text in generated]
        if not all(map(_has_finite_logprobs, outputs)):
            failure = Finding("the logprobs are NaN or infinite", (), HARD_FAILURE, "not-finite")
            return BaselineCandidate((), objections=[failure])
        oracle_texts = reference.parse_texts(inputs.reference, self.requests)
        objections = apply(rules.OBJECTIONS, self._samples(measured, inputs, oracle_texts))
        rows = [reference.baseline_row(output) for output in outputs]
        return BaselineCandidate(rows, objections=objections)

    def _samples(
        self, measured: Measurements, inputs: JudgeInputs, oracle_texts: Sequence[StoredText]
    ) -> list[SimilaritySample]:
        """Pair each generated text with the text that is expected of it.

        That is the prompt's own `expected` text if it has one. Otherwise it is the baseline's, with
        the oracle's as a fallback, or the oracle's alone.
        """
        baseline_texts = reference.parse_texts(inputs.baseline, self.requests)
        dtype = measured.info.precision.lowest
        samples = []
        for index, (row, generated) in enumerate(zip(self.rows, measured.output, strict=True)):
            sample = SimilaritySample(
                prompted.name_of(index, self.requests[index]),
                expected=row.expected or "",
                actual=generated.output.text,
                keywords=row.keywords,
                logged=row.logged is not None,
            )
            if row.expected is None:
                allowance = NearTieAllowance.parse(inputs.reference, index, dtype)
                sample = _expecting(sample, oracle_texts[index], generated, allowance)
                if baseline_texts:
                    # Agreeing with the oracle is never worse than agreeing with the baseline.
                    accepted = _expecting(sample, baseline_texts[index], generated, allowance)
                    sample = replace(accepted, otherwise=sample)
            samples.append(sample)
        return samples


def near_tie_allowance(inputs: JudgeInputs, index: int, dtype: str) -> Callable[[int], float]:
    """Return a function from an output position of one request to its allowance for near-ties.

    The allowance is how much less probable than the oracle's choice a token may be, and still be
    put down to rounding in `dtype`.
    """
    return NearTieAllowance.parse(inputs.reference, index, dtype).at


def _expecting(
    sample: SimilaritySample,
    stored: StoredText,
    generated: GeneratedText,
    allowance: NearTieAllowance,
) -> SimilaritySample:
    """Return the sample with a stored text as its expected one, and any near-tie with it marked."""
    before_tie = _text_before_near_tie(stored, generated, allowance)
    return replace(sample, expected=stored.text, before_tie=before_tie)


def _text_before_near_tie(
    stored: StoredText, generated: GeneratedText, allowance: NearTieAllowance
) -> str | None:
    """Return the text that two outputs share, if they diverge at a near-tie.

    Return None if they do not diverge, if they diverge at a clear choice, or if the stored one has
    no logprobs.
    """
    path, tokens = stored.path, generated.output.token_ids
    if path is None:
        return None
    position = common_length(tokens, path.tokens)
    if position == min(len(tokens), len(path.tokens)):
        return None
    logprobs, token = path.expected[position], tokens[position]
    if token in logprobs and distance.regret(logprobs, token) <= allowance.at(position):
        return generated.prefix_texts[position].rstrip("\N{REPLACEMENT CHARACTER}")
    return None


def _has_finite_logprobs(output: GenerationOutput) -> bool:
    """Return whether an output's logprobs, if any, are free of NaN and invalid infinities."""
    return all(map(distance.is_finite, output.logprobs, output.token_ids))


def _with_column(rows: Sequence[PromptRow], field: str, values: Sequence[Any]) -> list[PromptRow]:
    """Return the rows with `field` set from `values`; raise ConfigError unless each has one."""
    if isinstance(values, str) or len(values) != len(rows):
        raise ConfigError(f"{field} needs one entry for each of {len(rows)} prompts")
    return [replace(row, **{field: value}) for row, value in zip(rows, values, strict=True)]


def _untimed_clips(max_new_tokens: int) -> list[PromptRow]:
    """Return the bundled clips with prompts for no timestamps, as a plain server transcribes."""
    rows = prompted.bundled_clips(None if max_new_tokens == TOKENS else max_new_tokens)
    return [
        replace(row, prompt=str(row.prompt).replace(FIRST_TIMESTAMP, NO_TIMESTAMPS)) for row in rows
    ]


def from_config(
    base: Path,
    *,
    prompts: str | None = None,
    threshold: float = 0.8,
    max_new_tokens: int = TOKENS,
    samples: prompted.Samples = None,
) -> Similarity:
    """Return the `similarity` suite's task, on the file `prompts` or else on the bundled prompts.

    The file is relative to the config's folder `base`, and `samples` says how many prompts to use.
    """
    settings: dict[str, Any] = {"threshold": threshold, "max_new_tokens": max_new_tokens}
    path = prompted.prompts_path(base, prompts, samples, "similarity.jsonl")
    if prompts is None:
        task = Similarity(read_prompts(path), **settings)
        task.on_clips = lambda: Similarity(_untimed_clips(max_new_tokens), **settings)
        return task
    return Similarity.from_file(path, samples, **settings)
