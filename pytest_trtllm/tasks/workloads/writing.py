"""Whether an engine's text is what its own tokens spell: whole, streamed, and at a stop word.

None of this depends on which tokens it chose, so it holds in any precision.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Any

from ...core.generation import GenerationOutput, Request
from ...core.llm import LLM
from ...gates.checklist import BROKEN, HELD, UNCHECKED, Finding
from ..task import request_name

_UNREADABLE = "\N{REPLACEMENT CHARACTER}"
# Detokenizers fairly differ on a first space, and on tidying the spaces around punctuation.
_OPTIONAL_SPACE = re.compile(r"^ +| +(?=[.,!?']|n't)|(?<=') +")
_STOPPED_PROMPTS = 2
_NEVER_SAID = "§§§"


@dataclass(frozen=True)
class Sample:
    name: str
    request: Request
    output: GenerationOutput

    @property
    def tokens(self) -> Sequence[int]:
        return self.output.token_ids

    def again(self, stream: bool = False, **settings: Any) -> Request:
        sampling = replace(self.request.sampling, **settings)
        return replace(self.request, sampling=sampling, stream=stream)


def ask(llm: LLM, requests: Sequence[Request]) -> list[Sample]:
    outputs = llm.generate(requests) if requests else []
    return [
        Sample("streamed " * request.stream + request_name(index, request.prompt), request, output)
        for index, (request, output) in enumerate(zip(requests, outputs, strict=True))
    ]


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))))


def _same(text: str, truth: str) -> bool:
    """Where the tokens hold bytes that are no character, an engine may show or drop them."""
    if _UNREADABLE in truth.rstrip(_UNREADABLE):
        text, truth = text.replace(_UNREADABLE, ""), truth.replace(_UNREADABLE, "")
    elif truth.endswith(_UNREADABLE):
        text, truth = text.rstrip(_UNREADABLE), truth.rstrip(_UNREADABLE)
    return _OPTIONAL_SPACE.sub("", text) == _OPTIONAL_SPACE.sub("", truth)


def _spelled(llm: LLM, sample: Sample) -> str:
    ended = sample.output.finish_reason == "stop" and sample.tokens[-1] in llm.info.end_ids
    return llm.decode(sample.tokens[:-1] if ended else sample.tokens)


def _miswritten(sample: Sample, truth: str) -> Finding | None:
    text, chunks = sample.output.text, sample.output.beams[0].chunks
    if not _same(text, truth):
        return Finding(BROKEN, f"{sample.name} has the text {text!r}, where {truth!r} is due")
    if sample.request.stream and not _same("".join(chunks), truth):
        return Finding(BROKEN, f"{sample.name} came as {list(chunks)}, where {truth!r} is due")
    return None


def _first_miswritten(llm: LLM, samples: Sequence[Sample]) -> Finding | None:
    faults = (_miswritten(sample, _spelled(llm, sample)) for sample in samples if sample.tokens)
    return next(filter(None, faults), None)


def decoding(llm: LLM, whole: Sequence[Sample]) -> Finding:
    if fault := _first_miswritten(llm, whole):
        return fault
    if not (written := sum(bool(sample.output.text) for sample in whole)):
        return Finding(UNCHECKED, "no token stood for any text")
    return Finding(HELD, f"{written} texts are what their tokens spell")


def streaming(llm: LLM, streamed: Sequence[Sample]) -> Finding:
    if not streamed:
        return Finding(UNCHECKED, "the engine lacks stream")
    if fault := _first_miswritten(llm, streamed):
        return fault
    if not (pieced := sum(len(s.output.beams[0].chunks) > 1 for s in streamed if s.tokens)):
        return Finding(UNCHECKED, "no text came in more than one piece")
    return Finding(HELD, f"the pieces of {pieced} streams join up to what their tokens spell")


def split_characters(llm: LLM, samples: Sequence[Sample]) -> Finding:
    def has_one(sample: Sample) -> bool:
        whole = llm.decode(sample.tokens).rstrip(_UNREADABLE)
        starts = (llm.decode(sample.tokens[:count]) for count in range(1, len(sample.tokens)))
        return _UNREADABLE not in whole and any(
            start.endswith(_UNREADABLE) and len(start.rstrip(_UNREADABLE)) < len(whole)
            for start in starts
        )

    split = [sample for sample in samples if not sample.output.text.isascii() and has_one(sample)]
    if fault := _first_miswritten(llm, split):
        return fault
    if not split:
        return Finding(UNCHECKED, "the model wrote no character in several tokens")
    streams = sum(sample.request.stream for sample in split)
    return Finding(HELD, f"they are whole in {len(split)} texts, of which {streams} were streamed")


@dataclass(frozen=True)
class _Stop:
    """`word` is due to be complete after `tokens`, and `before` is the text ahead of it."""

    source: Sample
    word: str
    tokens: Sequence[int]
    before: str


def _stops(llm: LLM, sample: Sample) -> Iterator[_Stop]:
    """Words of two tokens or more that the engine wrote just as the tokenizer would split them.

    TensorRT-LLM matches a stop word by its tokens, so it owes a stop for no other.
    """
    added = set(llm.encode("the")) & set(llm.encode("and"))
    tokens = sample.tokens
    # Not the last token, on which the length limit may take precedence.
    for start, end in ((s, s + size) for size in (3, 2) for s in range(1, len(tokens) - size)):
        before, through = llm.decode(tokens[:start]), llm.decode(tokens[:end])
        span = through[len(before) :]
        if _UNREADABLE in through or not span.strip() or _OPTIONAL_SPACE.search(f"a{through}"):
            continue
        for word in dict.fromkeys((span, span.lstrip(" "))):
            own = tuple(token for token in llm.encode(word) if token not in added)
            first = through.index(word) == len(through) - len(word)
            if own == tokens[start:end] and first and word not in llm.decode(tokens[: end - 1]):
                yield _Stop(sample, word, tokens[:end], through.removesuffix(word))


def stop_words(llm: LLM, whole: Sequence[Sample]) -> Finding:
    if "stop_words" not in llm.info.features:
        return Finding(UNCHECKED, "the engine lacks stop_words")
    stops = islice(filter(None, (next(_stops(llm, s), None) for s in whole)), _STOPPED_PROMPTS)
    streams = (False, True) if "stream" in llm.info.features else (False,)
    # A word that starts but never ends must neither stop the text nor be held back from it.
    asked = [
        (stop, stop.source.again(stream, stop_words=words))
        for stop in stops
        for words in ([_NEVER_SAID, stop.word], [stop.word + _NEVER_SAID])
        for stream in streams
    ]
    reached = 0
    for (stop, request), sample in zip(asked, ask(llm, [r for _, r in asked]), strict=True):
        words = list(request.sampling.stop_words)
        sample = replace(sample, name=f"{sample.name} with the stop words {words}")
        if stop.word not in words:
            fault = _stopped_for_nothing(llm, sample) or _first_miswritten(llm, [sample])
        elif sample.tokens[: len(stop.tokens)] == stop.tokens:
            fault, reached = _overran(sample) or _miswritten(sample, stop.before), reached + 1
        elif stop.word not in llm.decode(sample.tokens):  # It went another way at a near-tie.
            fault = _stopped_for_nothing(llm, sample)
        else:
            fault = None
        if fault:
            return fault
    if not reached:
        return Finding(UNCHECKED, "the engine wrote no word of several tokens twice")
    return Finding(HELD, f"{reached} texts ended at a stop word of several tokens, and left it out")


def _overran(sample: Sample) -> Finding | None:
    if sample.output.finish_reason == "stop":
        return None
    return Finding(BROKEN, f"{sample.name} did not stop there: {sample.output.text!r}")


def _stopped_for_nothing(llm: LLM, sample: Sample) -> Finding | None:
    early = sample.tokens and sample.output.finish_reason == "stop"
    if not early or sample.tokens[-1] in llm.info.end_ids:
        return None
    return Finding(BROKEN, f"{sample.name} stopped without one, at {llm.decode(sample.tokens)!r}")
