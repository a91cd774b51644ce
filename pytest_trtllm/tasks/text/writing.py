"""Whether an engine's text is what its own tokens spell: whole, streamed, and at a stop word.

None of this depends on which tokens it chose, so it holds in any precision.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from ...core.generation import GenerationOutput, Request
from ...core.llm import LLM, EngineInfo
from ...gates.checklist import BROKEN, HELD, UNCHECKED, Part
from ..task import request_name

_UNREADABLE = "\N{REPLACEMENT CHARACTER}"
# Detokenizers fairly differ on a first space, and on tidying the spaces around punctuation.
_OPTIONAL_SPACE = re.compile(r"^ +| +(?=[.,!?']|n't)|(?<=') +")
_STOPPED_PROMPTS = 2
_NEVER_SAID = "§§§"


@dataclass(frozen=True)
class Stop:
    """`word` is due to be complete after `tokens`, and `before` is the text ahead of it."""

    word: str
    tokens: Sequence[int]
    before: str


@dataclass(frozen=True)
class Sample:
    """`spelled` is the text of its tokens. It `splits` if a character took several of them."""

    name: str
    request: Request
    output: GenerationOutput
    spelled: str
    splits: bool
    stop: Stop | None = None

    @property
    def tokens(self) -> Sequence[int]:
        return self.output.token_ids

    def again(self, stream: bool = False, **settings: Any) -> Request:
        sampling = replace(self.request.sampling, **settings)
        return replace(self.request, sampling=sampling, stream=stream)


def ask(llm: LLM, requests: Sequence[Request]) -> list[Sample]:
    outputs = llm.generate(requests) if requests else []
    return [_sample(llm, index, requests[index], output) for index, output in enumerate(outputs)]


def _sample(llm: LLM, index: int, request: Request, output: GenerationOutput) -> Sample:
    name = "streamed " * request.stream + request_name(index, request.prompt)
    tokens = output.token_ids
    ended = output.finish_reason == "stop" and set(tokens[-1:]) & set(llm.info.end_ids)
    splits = not output.text.isascii() and _splits(llm, tokens)
    return Sample(name, request, output, llm.decode(tokens[:-1] if ended else tokens), splits)


def _splits(llm: LLM, tokens: Sequence[int]) -> bool:
    whole = llm.decode(tokens).rstrip(_UNREADABLE)
    starts = (llm.decode(tokens[:count]) for count in range(1, len(tokens)))
    return _UNREADABLE not in whole and any(
        start.endswith(_UNREADABLE) and len(start.rstrip(_UNREADABLE)) < len(whole)
        for start in starts
    )


def _same(text: str, truth: str) -> bool:
    """Where the tokens hold bytes that are no character, an engine may show or drop them."""
    if _UNREADABLE in truth.rstrip(_UNREADABLE):
        text, truth = text.replace(_UNREADABLE, ""), truth.replace(_UNREADABLE, "")
    elif truth.endswith(_UNREADABLE):
        text, truth = text.rstrip(_UNREADABLE), truth.rstrip(_UNREADABLE)
    return _OPTIONAL_SPACE.sub("", text) == _OPTIONAL_SPACE.sub("", truth)


def _miswritten(sample: Sample, truth: str) -> Part | None:
    text, chunks = sample.output.text, sample.output.beams[0].chunks
    if not _same(text, truth):
        return Part(BROKEN, f"{sample.name} has the text {text!r}, where {truth!r} is due")
    if sample.request.stream and not _same("".join(chunks), truth):
        return Part(BROKEN, f"{sample.name} came as {list(chunks)}, where {truth!r} is due")
    return None


def _first_miswritten(samples: Sequence[Sample]) -> Part | None:
    faults = (_miswritten(sample, sample.spelled) for sample in samples if sample.tokens)
    return next(filter(None, faults), None)


def decoding(whole: Sequence[Sample]) -> Part:
    if fault := _first_miswritten(whole):
        return fault
    if not (written := sum(bool(sample.output.text) for sample in whole)):
        return Part(UNCHECKED, "no token stood for any text")
    return Part(HELD, f"{written} texts are what their tokens spell")


def streaming(streamed: Sequence[Sample]) -> Part:
    if not streamed:
        return Part(UNCHECKED, "the engine lacks stream")
    if fault := _first_miswritten(streamed):
        return fault
    if not (pieced := sum(len(s.output.beams[0].chunks) > 1 for s in streamed if s.tokens)):
        return Part(UNCHECKED, "no text came in more than one piece")
    return Part(HELD, f"the pieces of {pieced} streams join up to what their tokens spell")


def split_characters(samples: Sequence[Sample]) -> Part:
    split = [sample for sample in samples if sample.splits]
    if fault := _first_miswritten(split):
        return fault
    if not split:
        return Part(UNCHECKED, "the model wrote no character in several tokens", required=False)
    streams = sum(sample.request.stream for sample in split)
    return Part(HELD, f"they are whole in {len(split)} texts, of which {streams} were streamed")


def _stops(llm: LLM, sample: Sample) -> Iterator[Stop]:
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
                yield Stop(word, tokens[:end], through.removesuffix(word))


def ask_to_stop(llm: LLM, whole: Sequence[Sample]) -> list[Sample]:
    found = ((sample, stop) for sample in whole for stop in islice(_stops(llm, sample), 1))
    streams = (False, True) if "stream" in llm.info.features else (False,)
    # A word that starts but never ends must neither stop the text nor be held back from it.
    asked = [
        (stop, source.again(stream, stop_words=words))
        for source, stop in islice(found, _STOPPED_PROMPTS * ("stop_words" in llm.info.features))
        for words in ([_NEVER_SAID, stop.word], [stop.word + _NEVER_SAID])
        for stream in streams
    ]
    return [
        replace(
            s, name=f"{s.name} with the stop words {list(request.sampling.stop_words)}", stop=stop
        )
        for (stop, request), s in zip(asked, ask(llm, [r for _, r in asked]), strict=True)
    ]


def stop_words(info: EngineInfo, stopped: Sequence[Sample]) -> Part:
    if "stop_words" not in info.features:
        return Part(UNCHECKED, "the engine lacks stop_words")
    reached = 0
    for sample in stopped:
        stop = sample.stop
        assert stop
        if stop.word not in sample.request.sampling.stop_words:
            fault = _stopped_for_nothing(info, sample) or _first_miswritten([sample])
        elif sample.tokens[: len(stop.tokens)] == stop.tokens:
            fault, reached = _overran(sample) or _miswritten(sample, stop.before), reached + 1
        else:  # It went another way at a near-tie.
            fault = None if stop.word in sample.spelled else _stopped_for_nothing(info, sample)
        if fault:
            return fault
    if not reached:
        return Part(UNCHECKED, "the engine wrote no word of several tokens twice")
    return Part(HELD, f"{reached} texts ended at a stop word of several tokens, and left it out")


def _overran(sample: Sample) -> Part | None:
    if sample.output.finish_reason == "stop":
        return None
    return Part(BROKEN, f"{sample.name} did not stop there: {sample.output.text!r}")


def _stopped_for_nothing(info: EngineInfo, sample: Sample) -> Part | None:
    early = sample.tokens and sample.output.finish_reason == "stop"
    if not early or sample.tokens[-1] in info.end_ids:
        return None
    return Part(BROKEN, f"{sample.name} stopped without one, at {sample.spelled!r}")
