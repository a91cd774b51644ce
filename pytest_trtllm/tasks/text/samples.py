"""What the text suite asks of an engine. Later requests are made of its own first outputs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from ...core.generation import GenerationOutput, Request
from ...core.llm import LLM, features_used
from ..task import request_name

UNREADABLE = "\N{REPLACEMENT CHARACTER}"
# Detokenizers fairly differ on a first space, and on tidying the spaces around punctuation.
OPTIONAL_SPACE = re.compile(r"^ +| +(?=[.,!?']|n't)|(?<=') +")
# How many outputs are asked for again with each setting.
_PROMPTS = 2
_SHORT_LIMITS = (1, 2)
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
    model_ends: Sequence[int]
    stop: Stop | None = None

    @property
    def tokens(self) -> Sequence[int]:
        return self.output.token_ids

    @property
    def ends(self) -> Sequence[int]:
        end_id = self.request.sampling.end_id
        return self.model_ends if end_id is None else (end_id,)

    @property
    def ends_early(self) -> bool:
        """TensorRT-LLM's min_length holds back a model's first end token, and not its others."""
        room = self.request.sampling.max_new_tokens - len(self.tokens)
        return room > 2 and any(token in self.ends[:1] for token in self.tokens[-1:])

    def again(self, stream: bool = False, **settings: Any) -> Request:
        sampling = replace(self.request.sampling, **settings)
        return replace(self.request, sampling=sampling, stream=stream)


def measure(llm: LLM, requests: Sequence[Request]) -> dict[str, list[Sample]]:
    """The samples by how they were asked for."""
    whole = _ask(llm, requests)
    # A token that the engine has just written, so that any model gets to an end.
    long = [sample for sample in whole if len(sample.tokens) > 3][:_PROMPTS]
    found = {
        "whole": whole,
        "streamed": _ask(llm, [sample.again(stream=True) for sample in whole]),
        "stopped": _ask_to_stop(llm, whole) if "stop_words" in llm.info.features else [],
        "short": _ask(llm, [whole[0].again(max_new_tokens=limit) for limit in _SHORT_LIMITS]),
        "end_id": _ask(llm, [sample.again(end_id=sample.tokens[2]) for sample in long]),
    }
    groups = ([one for one in found[name] if one.ends_early] for name in ("whole", "end_id"))
    early = [one for group in groups for one in group[:_PROMPTS]]
    return found | {
        # Two more, as engines differ on whether the end token itself counts.
        "min_length": _ask(llm, [one.again(min_length=len(one.tokens) + 2) for one in early]),
        "ignore_eos": _ask(llm, [one.again(ignore_eos=True) for one in early]),
    }


def _ask(llm: LLM, requests: Sequence[Request]) -> list[Sample]:
    """Requests that the engine cannot honour are left out."""
    requests = [one for one in requests if features_used(one) <= set(llm.info.features)]
    outputs = llm.generate(requests) if requests else []
    return [_sample(llm, index, requests[index], output) for index, output in enumerate(outputs)]


def _sample(llm: LLM, index: int, request: Request, output: GenerationOutput) -> Sample:
    name = "streamed " * request.stream + request_name(index, request.prompt)
    if words := request.sampling.stop_words:
        name += f" with the stop words {list(words)}"
    tokens, ends = output.token_ids, llm.info.end_ids
    ended = output.finish_reason == "stop" and set(tokens[-1:]) & set(ends)
    splits = not output.text.isascii() and _splits(llm, tokens)
    return Sample(name, request, output, llm.decode(tokens[:-1] if ended else tokens), splits, ends)


def _splits(llm: LLM, tokens: Sequence[int]) -> bool:
    whole = llm.decode(tokens).rstrip(UNREADABLE)
    starts = (llm.decode(tokens[:count]) for count in range(1, len(tokens)))
    return UNREADABLE not in whole and any(
        start.endswith(UNREADABLE) and len(start.rstrip(UNREADABLE)) < len(whole)
        for start in starts
    )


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
        if UNREADABLE in through or not span.strip() or OPTIONAL_SPACE.search(f"a{through}"):
            continue
        for word in dict.fromkeys((span, span.lstrip(" "))):
            own = tuple(token for token in llm.encode(word) if token not in added)
            first = through.index(word) == len(through) - len(word)
            if own == tokens[start:end] and first and word not in llm.decode(tokens[: end - 1]):
                yield Stop(word, tokens[:end], through.removesuffix(word))


def _ask_to_stop(llm: LLM, whole: Sequence[Sample]) -> list[Sample]:
    found = ((sample, stop) for sample in whole for stop in islice(_stops(llm, sample), 1))
    streams = (False, True) if "stream" in llm.info.features else (False,)
    # A word that starts but never ends must neither stop the text nor be held back from it.
    asked = [
        (stop, source.again(stream, stop_words=words))
        for source, stop in islice(found, _PROMPTS)
        for words in ([_NEVER_SAID, stop.word], [stop.word + _NEVER_SAID])
        for stream in streams
    ]
    samples = _ask(llm, [request for _, request in asked])
    return [replace(one, stop=stop) for (stop, _), one in zip(asked, samples, strict=True)]
