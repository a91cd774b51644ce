"""The `text` workload: text is read and written faithfully, and generation ends where it should."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from ...core.errors import ConfigError
from ...core.generation import Logprobs, Prompt, Request, is_chat
from ...core.llm import LLM, EngineInfo, Oracle
from ...core.sampling import OutputConfig, SamplingConfig
from ...core.verdict import Finding
from ...gates import checklist, floors
from ...gates.checklist import BROKEN, HELD, UNCHECKED, Part
from ..task import JudgeInputs, Measurements, Recording, Task, common_length
from . import parts, samples
from .samples import Sample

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
PARTS = (
    "prompt tokens", "chat template", "clear choices", "decoding", "streaming", "split characters",
    "stop words", "max_new_tokens", "end token", "end_id", "min_length", "ignore_eos",
)  # fmt: skip
# What an engine must have for these parts.
_FEATURES = {
    "streaming": "stream",
    "stop words": "stop_words",
    **{name: name for name in ("end_id", "min_length", "ignore_eos")},
}
# The samples by how they were asked for, and the text of each token.
_Run = tuple[Mapping[str, Sequence[Sample]], Mapping[int, str]]
_Given = Sequence[tuple[Mapping[str, Any], Sample]]


class Text(Task):
    name = gate = "text"

    def __init__(self, leave_out: Sequence[str] = ()) -> None:
        self.leave_out = checklist.left_out(leave_out, PARTS)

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
            variants = oracle.force_decode(requests, paths, dtype).values()
            if runs := list(filter(floors.is_healthy, variants)):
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

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        untold = "the engine does not tell which tokens it chose; use the similarity suite"
        return None if "token_ids" in info.features else untold

    def measure(self, llm: LLM, inputs: JudgeInputs, repeat: str) -> _Run:
        rows, sampling = inputs.reference.rows, SamplingConfig(max_new_tokens=STEPS)
        requests = [Request(row["given"], sampling, engine_text=True) for row in rows]
        found = samples.measure(llm, requests)
        named = [(*row["prompt"], *row["tokens"]) for row in rows]
        plain = (*found["whole"], *found["streamed"])
        named += [(*sample.output.prompt_token_ids, *sample.tokens) for sample in plain]
        return found, llm.token_texts(chain(*named))

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        info, (asked, texts), rows = measured.info, measured.first, inputs.reference.rows
        whole, streamed = asked["whole"], [one for one in asked["streamed"] if one.tokens]
        plain = [*whole, *streamed, *asked["short"]]
        given = list(zip(rows, whole, strict=True))
        both = [*given, *zip(rows, asked["streamed"], strict=False)]
        noise = inputs.reference.facts["noise"].get(info.precision.lowest)
        # Whether the oracle gets by clear choices to the end token.
        ends = any(len(row["tokens"]) < STEPS and min(row["leads"]) > _LEAST_LEAD for row in rows)
        found = {
            "prompt tokens": _read(texts, [p for p in given if isinstance(p[0]["given"], str)]),
            "chat template": _read(texts, [p for p in given if is_chat(p[0]["given"])]),
            "clear choices": _chosen(info, texts, both, noise),
            "decoding": parts.decoding(whole),
            "streaming": parts.streaming(streamed),
            "split characters": parts.split_characters([*whole, *streamed]),
            "stop words": parts.stop_words(asked["stopped"]),
            "max_new_tokens": parts.limit(plain),
            "end token": replace(parts.ending(plain), required=ends),
            "end_id": parts.ending(asked["end_id"]),
            "min_length": parts.min_length(asked["min_length"]),
            "ignore_eos": parts.ignoring(asked["ignore_eos"]),
        }
        for name, feature in _FEATURES.items():
            if feature not in info.features:
                found[name] = Part(UNCHECKED, f"the engine lacks {feature}")
        return checklist.judge(found, self.leave_out)


def _refrains(oracle: Oracle) -> list[Prompt]:
    ends = oracle.info.end_ids
    verse = [token for token in oracle.encode(REFRAIN) if token not in ends]
    return [[*[*verse, end] * _REFRAINS, *verse[:-2]] for end in ends[:3]]


def _lead(step: Logprobs) -> float:
    """By how many nats the best token is ahead."""
    best, second, *_ = sorted(step.values(), reverse=True)
    return best - second


def misread(wanted: Sequence[int], read: Sequence[int], texts: Mapping[int, str]) -> str | None:
    if [*read] == [*wanted]:
        return None
    at = common_length(wanted, read)
    got, expected = (
        f"{[*ids[at : at + 3]]} {''.join(texts[t] for t in ids[at : at + 3])!r}"
        for ids in (read, wanted)
    )
    return (
        f"was read as {len(read)} tokens where the model has {len(wanted)}: "
        f"from position {at}, {got} in place of {expected}"
    )


def _read(texts: Mapping[int, str], given: _Given) -> Part:
    for row, sample in given:
        if fault := misread(row["prompt"], sample.output.prompt_token_ids, texts):
            return Part(BROKEN, f"{sample.name} {fault}")
    if not given:
        return Part(UNCHECKED, "the model has none", required=False)
    return Part(HELD, "the ids are the model's own, special tokens included")


def _chosen(info: EngineInfo, texts: Mapping[int, str], given: _Given, noise: float | None) -> Part:
    """Whole or streamed, a text may part from the oracle's only where rounding could tip it."""
    if noise is None or info.precision.quantized:
        return Part(UNCHECKED, f"no bound is known on {info.precision} error")
    least, clear = _LEAST_LEAD + 2 * noise, 0
    for row, sample in given:
        at = common_length(row["tokens"], sample.tokens)
        clear += sum(lead > least for lead in row["leads"][:at])
        if at < min(len(row["tokens"]), len(sample.tokens)) and row["leads"][at] > least:
            got, wanted = texts[sample.tokens[at]], texts[row["tokens"][at]]
            return Part(
                BROKEN,
                f"{sample.name} has {got!r} at position {at}, where the reference has {wanted!r} "
                f"ahead by {row['leads'][at]:.1f} nats",
            )
    if not clear:
        return Part(UNCHECKED, f"no token that was reached leads by {least:.1f} nats")
    return Part(HELD, f"{clear} tokens that lead by {least:.1f} nats or more were chosen")
