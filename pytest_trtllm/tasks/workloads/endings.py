"""Whether generation ends where it should, as told by the engine's own tokens."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.llm import LLM
from ...gates.checklist import BROKEN, HELD, UNCHECKED, Finding
from .writing import Sample, ask

_PROMPTS = 2
_SHORT_LIMITS = (1, 2)


def parts(
    llm: LLM, whole: Sequence[Sample], streamed: Sequence[Sample]
) -> list[tuple[str, Finding]]:
    features = llm.info.features
    plain = [*whole, *(sample for sample in streamed if sample.tokens)]
    short = ask(llm, [whole[0].again(max_new_tokens=limit) for limit in _SHORT_LIMITS])
    custom = []
    if "end_id" in features:
        # A token that the engine has just written, so that any model gets to an end.
        long = [sample for sample in whole if len(sample.tokens) > 3][:_PROMPTS]
        custom = ask(llm, [sample.again(end_id=sample.tokens[2]) for sample in long])
    # TensorRT-LLM's min_length holds back a model's first end token, and not its others.
    early = [
        sample
        for group in (whole, custom)
        for sample in [s for s in group if _ends_early(s, _ends(llm, s)[:1])][:_PROMPTS]
    ]
    lacking = Finding(UNCHECKED, "the engine lacks it")
    return [
        ("max_new_tokens", _limit([*plain, *short])),
        ("end token", _ending(llm, [*plain, *short])),
        ("end_id", _ending(llm, custom) if "end_id" in features else lacking),
        ("min_length", _min_length(llm, early) if "min_length" in features else lacking),
        ("ignore_eos", _ignoring(llm, early) if "ignore_eos" in features else lacking),
    ]


def _ends(llm: LLM, sample: Sample) -> Sequence[int]:
    end_id = sample.request.sampling.end_id
    return llm.info.end_ids if end_id is None else (end_id,)


def _ends_early(sample: Sample, ends: Sequence[int]) -> bool:
    room = sample.request.sampling.max_new_tokens - len(sample.tokens)
    return room > 2 and any(token in ends for token in sample.tokens[-1:])


def _limit(samples: Sequence[Sample]) -> Finding:
    cut = 0
    for sample in samples:
        count, most = len(sample.tokens), sample.request.sampling.max_new_tokens
        reason = sample.output.finish_reason
        if not 0 < count <= most or (reason == "length" and count < most):
            note = f"{sample.name} has {count} tokens of {most}, and finished for {reason!r}"
            return Finding(BROKEN, note)
        cut += reason == "length"
    if not cut:
        return Finding(UNCHECKED, "every text ended before its limit")
    return Finding(HELD, f"{cut} outputs were cut at exactly their limit")


def _ending(llm: LLM, samples: Sequence[Sample]) -> Finding:
    ended = 0
    for sample in filter(lambda sample: sample.tokens, samples):
        ends, (*body, last) = _ends(llm, sample), sample.tokens
        if passed := [at for at, token in enumerate(body) if token in ends]:
            note = f"{sample.name} goes on after the end token at position {passed[0]}"
            return Finding(BROKEN, note)
        if sample.output.finish_reason == "stop" and last not in (*ends, *llm.info.end_ids):
            return Finding(BROKEN, f"{sample.name} stopped at token {last}, which is no end token")
        ended += last in ends and len(sample.tokens) < sample.request.sampling.max_new_tokens
    if not ended:
        return Finding(UNCHECKED, "the engine never chose the end token")
    return Finding(HELD, f"{ended} outputs ended with it")


def _min_length(llm: LLM, early: Sequence[Sample]) -> Finding:
    # Two more, as engines differ on whether the end token itself counts.
    for sample in ask(llm, [s.again(min_length=len(s.tokens) + 2) for s in early]):
        least = sample.request.sampling.min_length
        if len(sample.tokens) < least and _ends_early(sample, _ends(llm, sample)[:1]):
            note = f"{sample.name} ended after {len(sample.tokens)} tokens, of at least {least}"
            return Finding(BROKEN, note)
    if not early:
        return Finding(UNCHECKED, "no output ended early without it")
    return Finding(HELD, f"{len(early)} outputs that end early without it went on")


def _ignoring(llm: LLM, early: Sequence[Sample]) -> Finding:
    passed = 0
    for sample in ask(llm, [sample.again(ignore_eos=True) for sample in early]):
        if len(sample.tokens) != (wanted := sample.request.sampling.max_new_tokens):
            return Finding(BROKEN, f"{sample.name} has {len(sample.tokens)} tokens of {wanted}")
        passed += any(token in _ends(llm, sample) for token in sample.tokens[:-1])
    if not passed:
        return Finding(UNCHECKED, "the engine never chose the end token")
    return Finding(HELD, f"{passed} outputs went on past the end token")
