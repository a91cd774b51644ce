"""Whether generation ends where it should, as told by the engine's own tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...core.generation import Request
from ...core.llm import LLM, EngineInfo
from ...gates.checklist import BROKEN, HELD, UNCHECKED, Part
from .writing import Sample, ask

_PROMPTS = 2
_SHORT_LIMITS = (1, 2)


def measure(llm: LLM, whole: Sequence[Sample]) -> dict[str, list[Sample]]:
    """The outputs with each setting, by its name."""

    def asked(feature: str, requests: Sequence[Request]) -> list[Sample]:
        return ask(llm, requests) if feature in llm.info.features else []

    short = ask(llm, [whole[0].again(max_new_tokens=limit) for limit in _SHORT_LIMITS])
    # A token that the engine has just written, so that any model gets to an end.
    long = [sample for sample in whole if len(sample.tokens) > 3][:_PROMPTS]
    custom = asked("end_id", [sample.again(end_id=sample.tokens[2]) for sample in long])
    # TensorRT-LLM's min_length holds back a model's first end token, and not its others.
    early = [
        sample
        for group in (whole, custom)
        for sample in [s for s in group if _ends_early(s, _ends(llm.info, s)[:1])][:_PROMPTS]
    ]
    return {
        "max_new_tokens": short,
        "end_id": custom,
        # Two more, as engines differ on whether the end token itself counts.
        "min_length": asked("min_length", [s.again(min_length=len(s.tokens) + 2) for s in early]),
        "ignore_eos": asked("ignore_eos", [s.again(ignore_eos=True) for s in early]),
    }


def parts(info: EngineInfo, samples: Mapping[str, Sequence[Sample]], ends: bool) -> dict[str, Part]:
    """`ends` says whether the oracle gets by clear choices to the end token."""
    streamed = [sample for sample in samples["streamed"] if sample.tokens]
    plain = [*samples["whole"], *streamed, *samples["max_new_tokens"]]
    found = {
        "max_new_tokens": _limit(plain),
        "end token": replace(_ending(info, plain), required=ends),
    }
    for name, test in (("end_id", _ending), ("min_length", _min_length), ("ignore_eos", _ignoring)):
        able = name in info.features
        found[name] = test(info, samples[name]) if able else Part(UNCHECKED, "the engine lacks it")
    return found


def _ends(info: EngineInfo, sample: Sample) -> Sequence[int]:
    end_id = sample.request.sampling.end_id
    return info.end_ids if end_id is None else (end_id,)


def _ends_early(sample: Sample, ends: Sequence[int]) -> bool:
    room = sample.request.sampling.max_new_tokens - len(sample.tokens)
    return room > 2 and any(token in ends for token in sample.tokens[-1:])


def _limit(samples: Sequence[Sample]) -> Part:
    cut = 0
    for sample in samples:
        count, most = len(sample.tokens), sample.request.sampling.max_new_tokens
        reason = sample.output.finish_reason
        if not 0 < count <= most or (reason == "length" and count < most):
            note = f"{sample.name} has {count} tokens of {most}, and finished for {reason!r}"
            return Part(BROKEN, note)
        cut += reason == "length"
    if not cut:
        return Part(UNCHECKED, "every text ended before its limit")
    return Part(HELD, f"{cut} outputs were cut at exactly their limit")


def _ending(info: EngineInfo, samples: Sequence[Sample]) -> Part:
    ended = 0
    for sample in filter(lambda sample: sample.tokens, samples):
        ends, (*body, last) = _ends(info, sample), sample.tokens
        if passed := [at for at, token in enumerate(body) if token in ends]:
            note = f"{sample.name} goes on after the end token at position {passed[0]}"
            return Part(BROKEN, note)
        if sample.output.finish_reason == "stop" and last not in (*ends, *info.end_ids):
            return Part(BROKEN, f"{sample.name} stopped at token {last}, which is no end token")
        ended += last in ends and len(sample.tokens) < sample.request.sampling.max_new_tokens
    if not ended:
        return Part(UNCHECKED, "the engine never chose the end token")
    return Part(HELD, f"{ended} outputs ended with it")


def _min_length(info: EngineInfo, early: Sequence[Sample]) -> Part:
    for sample in early:
        least = sample.request.sampling.min_length
        if len(sample.tokens) < least and _ends_early(sample, _ends(info, sample)[:1]):
            note = f"{sample.name} ended after {len(sample.tokens)} tokens, of at least {least}"
            return Part(BROKEN, note)
    if not early:
        return Part(UNCHECKED, "no output ended early without it")
    return Part(HELD, f"{len(early)} outputs that end early without it went on")


def _ignoring(info: EngineInfo, early: Sequence[Sample]) -> Part:
    passed = 0
    for sample in early:
        if len(sample.tokens) != (wanted := sample.request.sampling.max_new_tokens):
            return Part(BROKEN, f"{sample.name} has {len(sample.tokens)} tokens of {wanted}")
        passed += any(token in _ends(info, sample) for token in sample.tokens[:-1])
    if not passed:
        return Part(UNCHECKED, "the engine never chose the end token")
    return Part(HELD, f"{passed} outputs went on past the end token")
