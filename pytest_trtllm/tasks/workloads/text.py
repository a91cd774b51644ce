"""The `text` workload: text is read and written faithfully, and generation ends where it should."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core.errors import ConfigError
from ...core.generation import Logprobs, Prompt, Request
from ...core.llm import LLM, Oracle
from ...core.sampling import OutputConfig, SamplingConfig
from ...core.verdict import INCONCLUSIVE, Verdict
from ...gates import checklist, floors
from ...gates.checklist import BROKEN, HELD, UNCHECKED, Finding
from ..task import JudgeInputs, Judgement, Recording, Task
from . import endings, writing
from .writing import Sample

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
_REFRAINS = 4
_LEAST_LEAD = 1.0


class Text(Task):
    name = "text"

    def identity(self) -> Mapping[str, Any]:
        return {"prompts": [TEXTS, CHAT, REFRAIN, _REFRAINS], "sampling": STEPS}

    def record(self, oracle: Oracle) -> Recording:
        prompts: list[Prompt] = [*TEXTS, *_refrains(oracle)]
        with suppress(ConfigError):  # The model has no chat template.
            oracle.encode(CHAT)
            prompts.append(CHAT)
        sampling, output = SamplingConfig(max_new_tokens=STEPS), OutputConfig(logprobs=2)
        requests = [Request(prompt, sampling, output) for prompt in prompts]
        outputs = oracle.generate(requests)
        paths = [output.token_ids for output in outputs]
        truth = [step for output in outputs for step in output.logprobs]
        noise = {}
        for dtype in oracle.dtypes:
            if runs := list(
                filter(floors.is_healthy, oracle.force_decode(requests, paths, dtype).values())
            ):
                steps = ([step for steps in run for step in steps] for run in runs)
                pairs = (pair for each in steps for pair in zip(truth, each, strict=True))
                noise[dtype] = round(max(abs(_lead(a) - _lead(b)) for a, b in pairs), 3)
        rows = [
            {
                "given": prompt,
                "prompt": output.prompt_token_ids,
                "tokens": output.token_ids,
                "leads": [round(_lead(step), 3) for step in output.logprobs],
            }
            for prompt, output in zip(prompts, outputs, strict=True)
        ]
        return Recording(rows, {"noise": noise})

    def run_and_judge(self, llm: LLM, inputs: JudgeInputs) -> Judgement:
        if "token_ids" not in llm.info.features:
            reason = "the engine does not tell which tokens it chose; use the similarity suite"
            return Judgement(Verdict(INCONCLUSIVE, "text", reason, details=llm.info.notes))
        rows, sampling = inputs.reference.rows, SamplingConfig(max_new_tokens=STEPS)
        whole = writing.ask(llm, [Request(row["given"], sampling) for row in rows])
        streamed = []
        if "stream" in llm.info.features:
            streamed = writing.ask(llm, [replace(s.request, stream=True) for s in whole])
        given = list(zip(rows, whole, strict=True))
        noise = inputs.reference.facts["noise"].get(llm.info.precision.lowest)
        parts = [
            ("prompt tokens", _read(llm, [p for p in given if isinstance(p[0]["given"], str)])),
            ("chat template", _read(llm, [p for p in given if _is_chat(p[0]["given"])])),
            ("clear choices", _chosen(llm, [*given, *zip(rows, streamed, strict=False)], noise)),
            ("decoding", writing.decoding(llm, whole)),
            ("streaming", writing.streaming(llm, streamed)),
            ("split characters", writing.split_characters(llm, [*whole, *streamed])),
            ("stop words", writing.stop_words(llm, whole)),
            *endings.parts(llm, whole, streamed),
        ]
        return Judgement(checklist.judge("text", parts))


def _refrains(oracle: Oracle) -> list[Prompt]:
    ends = oracle.info.end_ids
    verse = [token for token in oracle.encode(REFRAIN) if token not in ends]
    return [[*[*verse, end] * _REFRAINS, *verse[:-2]] for end in ends[:3]]


def _is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt[0], Mapping)


def _lead(step: Logprobs) -> float:
    """By how many nats the best token is ahead."""
    best, second, *_ = sorted(step.values(), reverse=True)
    return best - second


def _read(llm: LLM, given: Sequence[tuple[Mapping[str, Any], Sample]]) -> Finding:
    for row, sample in given:
        wanted, read = list(row["prompt"]), list(sample.output.prompt_token_ids)
        if read != wanted:
            at = writing.common_length(wanted, read)
            got, expected = (
                f"{ids[at : at + 3]} {llm.decode(ids[at : at + 3], special=True)!r}"
                for ids in (read, wanted)
            )
            return Finding(
                BROKEN,
                f"{sample.name} was read as {len(read)} tokens where the model has {len(wanted)}: "
                f"from position {at}, {got} in place of {expected}",
            )
    if not given:
        return Finding(UNCHECKED, "the model has none")
    return Finding(HELD, "the ids are the oracle's, special tokens included")


def _chosen(
    llm: LLM, given: Sequence[tuple[Mapping[str, Any], Sample]], noise: float | None
) -> Finding:
    """Whole or streamed, a text may part from the oracle's only where rounding could tip it."""
    if noise is None or llm.info.precision.quantized:
        return Finding(UNCHECKED, f"no bound is known on {llm.info.precision} error")
    least, clear = _LEAST_LEAD + 2 * noise, 0
    for row, sample in given:
        at = writing.common_length(row["tokens"], sample.tokens)
        clear += sum(lead > least for lead in row["leads"][:at])
        if at < min(len(row["tokens"]), len(sample.tokens)) and row["leads"][at] > least:
            got, wanted = (
                llm.decode([t[at]], special=True) for t in (sample.tokens, row["tokens"])
            )
            return Finding(
                BROKEN,
                f"{sample.name} has {got!r} at position {at}, where the oracle has {wanted!r} "
                f"ahead by {row['leads'][at]:.1f} nats",
            )
    if not clear:
        return Finding(UNCHECKED, f"no token that was reached leads by {least:.1f} nats")
    return Finding(HELD, f"{clear} tokens that lead by {least:.1f} nats or more were chosen")


def from_config(base: Path) -> Text:
    return Text()
