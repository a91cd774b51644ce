"""The `text` task: text is read and written faithfully, and generation ends where it should."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...core.generation import Request, is_chat
from ...core.llm import LLM, EngineInfo, Oracle
from ...core.precision import Precision
from ...core.sampling import SamplingConfig
from ...core.verdict import Finding
from ...gates import checklist
from ...gates.checklist import BROKEN, HELD, UNCHECKED, SubCheck
from ..task import JudgeInputs, Measurements, Recording, Task, common_length
from . import parts, reference, samples
from .reference import STEPS, Continuation, TextReference
from .samples import SampleGroups, TextSample

PARTS = (
    "prompt tokens", "chat template", "clear choices", "decoding", "streaming", "split characters",
    "stop words", "max_new_tokens", "end token", "end_id", "min_length", "ignore_eos",
)  # fmt: skip
# The engine feature that each of these sub-checks needs.
_REQUIRED_FEATURES = {
    "streaming": "stream",
    "stop words": "stop_words",
    "end_id": "end_id",
    "min_length": "min_length",
    "ignore_eos": "ignore_eos",
}
# A choice is clear if it leads the runner-up by this many nats, beyond what rounding can move.
_CLEAR_LEAD = 1.0
_TOKENS_QUOTED = 3
# The oracle's and the engine's outputs for the same prompts.
_Pairs = Sequence[tuple[Continuation, TextSample]]


@dataclass(frozen=True)
class TextOutputs:
    """What the engine returned, with the text of each token id that a message may quote."""

    groups: SampleGroups
    token_texts: Mapping[int, str]


class Text(Task):
    """Checks an engine's tokenisation, detokenisation, streaming and stopping conditions.

    `leave_out` names the sub-checks in PARTS that do not count towards the verdict.
    """

    name = gate = "text"

    def __init__(self, leave_out: Sequence[str] = ()) -> None:
        self.leave_out = checklist.checked_leave_out(leave_out, PARTS)

    def identity(self) -> Mapping[str, Any]:
        """Return the prompts and output length, a change in which makes a reference stale."""
        return reference.identity()

    def first_requests(self, oracle: Oracle) -> Sequence[Request]:
        """Return the prompts' requests as `record` first sends them to the oracle."""
        return reference.oracle_requests(oracle)

    def record(self, oracle: Oracle) -> Recording:
        """Return the oracle's tokenisation and greedy continuation of each of the prompts."""
        return reference.record(oracle).to_recording()

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        """Return a message if the engine does not report token ids, which every sub-check needs."""
        if "token_ids" in info.features:
            return None
        return "the engine does not report which tokens it chose; use the similarity suite"

    def measure(self, llm: LLM, inputs: JudgeInputs) -> TextOutputs:
        """Send the reference's prompts whole, streamed and with each stopping condition."""
        continuations = TextReference.parse(inputs.reference).continuations
        sampling = SamplingConfig(max_new_tokens=STEPS)
        requests = [Request(row.prompt, sampling, engine_text=True) for row in continuations]
        groups = samples.measure(llm, requests)
        quotable_ids: list[int] = []
        for continuation in continuations:
            quotable_ids += [*continuation.prompt_ids, *continuation.token_ids]
        for sample in (*groups.whole, *groups.streamed):
            quotable_ids += [*sample.output.prompt_token_ids, *sample.tokens]
        return TextOutputs(groups, llm.token_texts(quotable_ids))

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        """Run every sub-check on the engine's outputs, and return the checklist's findings."""
        outputs: TextOutputs = measured.output
        groups, token_texts, precision = (
            outputs.groups,
            outputs.token_texts,
            measured.info.precision,
        )
        expected = TextReference.parse(inputs.reference)
        whole_pairs = list(zip(expected.continuations, groups.whole, strict=True))
        streamed_pairs = list(zip(expected.continuations, groups.streamed, strict=False))
        text_pairs = [(row, sample) for row, sample in whole_pairs if isinstance(row.prompt, str)]
        chat_pairs = [(row, sample) for row, sample in whole_pairs if is_chat(row.prompt)]
        streamed = [sample for sample in groups.streamed if sample.tokens]
        plain = [*groups.whole, *streamed, *groups.short]
        lead_noise = expected.lead_noise.get(precision.lowest)
        must_end = any(map(_clearly_ends, expected.continuations))
        results = {
            "prompt tokens": _check_prompt_ids(text_pairs, token_texts),
            "chat template": _check_prompt_ids(chat_pairs, token_texts),
            "clear choices": _check_clear_choices(
                [*whole_pairs, *streamed_pairs], token_texts, precision, lead_noise
            ),
            "decoding": parts.decoding(groups.whole),
            "streaming": parts.streaming(streamed),
            "split characters": parts.split_characters([*groups.whole, *streamed]),
            "stop words": parts.stop_words(groups.stop_words),
            "max_new_tokens": parts.length_limit(plain),
            "end token": replace(parts.end_token(plain), required=must_end),
            "end_id": parts.end_token(groups.end_id),
            "min_length": parts.min_length(groups.min_length),
            "ignore_eos": parts.ignore_eos(groups.ignore_eos),
        }
        for name, feature in _REQUIRED_FEATURES.items():
            if feature not in measured.info.features:
                results[name] = SubCheck(UNCHECKED, f"the engine lacks {feature}")
        return checklist.judge(results, self.leave_out)


def describe_misread_prompt(
    expected_ids: Sequence[int], actual_ids: Sequence[int], token_texts: Mapping[int, str]
) -> str | None:
    """Return a phrase that shows where an engine's prompt ids first differ from the model's own.

    Return None if they are the same. `token_texts` has the text of each id in either.
    """
    if list(actual_ids) == list(expected_ids):
        return None
    position = common_length(expected_ids, actual_ids)
    quoted = slice(position, position + _TOKENS_QUOTED)
    return (
        f"was read as {len(actual_ids)} tokens where the model has {len(expected_ids)}: "
        f"from position {position}, {_quote(actual_ids[quoted], token_texts)} "
        f"in place of {_quote(expected_ids[quoted], token_texts)}"
    )


def _quote(token_ids: Sequence[int], token_texts: Mapping[int, str]) -> str:
    """Return token ids followed by their quoted text, for a message."""
    text = "".join(token_texts[token] for token in token_ids)
    return f"{list(token_ids)} {text!r}"


def _clearly_ends(continuation: Continuation) -> bool:
    """Return whether the oracle ended before the length limit, with no near-tie on the way."""
    return len(continuation.token_ids) < STEPS and min(continuation.leads) > _CLEAR_LEAD


def _check_prompt_ids(pairs: _Pairs, token_texts: Mapping[int, str]) -> SubCheck:
    """Check that the engine tokenised each prompt as the oracle did; not required without any."""
    if not pairs:
        return SubCheck(UNCHECKED, "the model has none", required=False)
    for expected, sample in pairs:
        if fault := describe_misread_prompt(
            expected.prompt_ids, sample.output.prompt_token_ids, token_texts
        ):
            return SubCheck(BROKEN, f"{sample.name} {fault}")
    return SubCheck(HELD, "the ids are the model's own, special tokens included")


def _check_clear_choices(
    pairs: _Pairs, token_texts: Mapping[int, str], precision: Precision, lead_noise: float | None
) -> SubCheck:
    """Check that each output diverges from the oracle's only at a near-tie that rounding can flip.

    `lead_noise` is how many nats rounding may move the gap between the two likeliest tokens. If it
    is None, or the engine is quantised, the sub-check cannot be made.
    """
    if lead_noise is None or precision.quantized:
        return SubCheck(UNCHECKED, f"no bound is known on {precision} error")
    clear_lead = _CLEAR_LEAD + 2 * lead_noise
    clear_choices = 0
    for expected, sample in pairs:
        position = common_length(expected.token_ids, sample.tokens)
        clear_choices += sum(lead > clear_lead for lead in expected.leads[:position])
        diverges = position < min(len(expected.token_ids), len(sample.tokens))
        if diverges and expected.leads[position] > clear_lead:
            actual_text = token_texts[sample.tokens[position]]
            expected_text = token_texts[expected.token_ids[position]]
            return SubCheck(
                BROKEN,
                f"{sample.name} has {actual_text!r} at position {position}, where the reference "
                f"has {expected_text!r} ahead by {expected.leads[position]:.1f} nats",
            )
    if not clear_choices:
        return SubCheck(UNCHECKED, f"no token that was reached leads by {clear_lead:.1f} nats")
    note = f"{clear_choices} tokens that lead by {clear_lead:.1f} nats or more were chosen"
    return SubCheck(HELD, note)
