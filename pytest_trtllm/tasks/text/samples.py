"""The requests of the `text` suite. Later ones are built from the engine's first outputs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...core.generation import GenerationOutput, Request
from ...core.llm import LLM, features_used
from ..task import request_name

UNREADABLE = "\N{REPLACEMENT CHARACTER}"
# Correct detokenizers differ on a first space, and on tidying the spaces around punctuation.
OPTIONAL_SPACE = re.compile(r"^ +| +(?=[.,!?']|n't)|(?<=') +")
# How many of the first requests are sent again with each setting.
_REQUESTS_PER_SETTING = 2
_SHORT_LIMITS = (1, 2)
_NEVER_GENERATED = "§§§"


@dataclass(frozen=True)
class Stop:
    """A stop word taken from an engine's own output.

    `tokens` is that output up to and including `word`, and `before` is the text ahead of the word.
    """

    word: str
    tokens: Sequence[int]
    before: str


@dataclass(frozen=True)
class TextSample:
    """One request of the `text` suite, with the engine's output.

    `decoded` is what our own tokenizer makes of the output's tokens, and `has_split_character` is
    true if a character took several of them. `model_end_ids` are the model's end tokens. `stop` is
    set on the requests that test stop words.
    """

    name: str
    request: Request
    output: GenerationOutput
    decoded: str
    has_split_character: bool
    model_end_ids: Sequence[int]
    stop: Stop | None = None

    @property
    def tokens(self) -> Sequence[int]:
        """Return the ids of the tokens that the engine generated."""
        return self.output.token_ids

    @property
    def end_ids(self) -> Sequence[int]:
        """Return the tokens that should end this output: the request's `end_id`, or the model's."""
        end_id = self.request.sampling.end_id
        return self.model_end_ids if end_id is None else (end_id,)

    @property
    def ends_early(self) -> bool:
        """Return whether the output ends with the first end token, over two tokens from its limit.

        Only the first counts, as TensorRT-LLM's min_length suppresses that one and not the others.
        """
        if not self.tokens or not self.end_ids:
            return False
        unused_tokens = self.request.sampling.max_new_tokens - len(self.tokens)
        return unused_tokens > 2 and self.tokens[-1] == self.end_ids[0]

    def request_with(self, stream: bool = False, **settings: Any) -> Request:
        """Return this sample's request with other sampling settings, streamed or not."""
        sampling = replace(self.request.sampling, **settings)
        return replace(self.request, sampling=sampling, stream=stream)


@dataclass(frozen=True)
class SampleGroups:
    """The engine's outputs, grouped by how they were requested.

    `whole` and `streamed` have every prompt, and `short` has the first with tiny length limits. The
    others repeat a few prompts with the setting of that name. A group is empty if the engine lacks
    its feature, or if no first output was suitable.
    """

    whole: Sequence[TextSample]
    streamed: Sequence[TextSample]
    stop_words: Sequence[TextSample]
    short: Sequence[TextSample]
    end_id: Sequence[TextSample]
    min_length: Sequence[TextSample]
    ignore_eos: Sequence[TextSample]


def measure(llm: LLM, requests: Sequence[Request]) -> SampleGroups:
    """Send the requests, and then variants of them that exercise streaming and each way to stop."""
    whole = _send(llm, requests)
    streamed = _send(llm, [sample.request_with(stream=True) for sample in whole])
    stop_words = _send_with_stop_words(llm, whole) if "stop_words" in llm.info.features else []
    short = _send(llm, [whole[0].request_with(max_new_tokens=limit) for limit in _SHORT_LIMITS])
    # The end token is one that the engine has just generated, so that any model gets to an end.
    long = [sample for sample in whole if len(sample.tokens) > 3][:_REQUESTS_PER_SETTING]
    end_id = _send(llm, [sample.request_with(end_id=sample.tokens[2]) for sample in long])
    early = [*_ending_early(whole), *_ending_early(end_id)]
    # Two more, as engines differ on whether the end token itself counts.
    longer = [sample.request_with(min_length=len(sample.tokens) + 2) for sample in early]
    min_length = _send(llm, longer)
    ignore_eos = _send(llm, [sample.request_with(ignore_eos=True) for sample in early])
    return SampleGroups(whole, streamed, stop_words, short, end_id, min_length, ignore_eos)


def _ending_early(samples: Sequence[TextSample]) -> list[TextSample]:
    """Return the first few samples that ended with the end token well before their length limit."""
    return [sample for sample in samples if sample.ends_early][:_REQUESTS_PER_SETTING]


def _send(llm: LLM, requests: Sequence[Request]) -> list[TextSample]:
    """Send the requests that the engine has the features for, and return a sample for each."""
    features = set(llm.info.features)
    supported = [request for request in requests if features_used(request) <= features]
    outputs = llm.generate(supported) if supported else []
    return [_sample(llm, index, supported[index], output) for index, output in enumerate(outputs)]


def _sample(llm: LLM, index: int, request: Request, output: GenerationOutput) -> TextSample:
    """Return a request and its output as a named sample, with our own decoding of its tokens."""
    name = request_name(index, request.prompt)
    if request.stream:
        name = f"streamed {name}"
    if request.sampling.stop_words:
        name += f" with the stop words {list(request.sampling.stop_words)}"
    tokens, end_ids = output.token_ids, llm.info.end_ids
    has_split_character = not output.text.isascii() and _has_split_character(llm, tokens)
    if output.finish_reason == "stop" and tokens and tokens[-1] in end_ids:
        tokens = tokens[:-1]
    return TextSample(name, request, output, llm.decode(tokens), has_split_character, end_ids)


def _has_split_character(llm: LLM, tokens: Sequence[int]) -> bool:
    """Return whether the tokens decode to valid text in which a character spans several tokens."""
    text = llm.decode(tokens).rstrip(UNREADABLE)
    prefixes = (llm.decode(tokens[:count]) for count in range(1, len(tokens)))
    return UNREADABLE not in text and any(
        prefix.endswith(UNREADABLE) and len(prefix.rstrip(UNREADABLE)) < len(text)
        for prefix in prefixes
    )


def _possible_stops(llm: LLM, sample: TextSample) -> Iterator[Stop]:
    """Yield the spans of three or two tokens in a sample's output that can serve as stop words.

    A span qualifies at its first occurrence, if the tokenizer would split its text into the same
    tokens. TensorRT-LLM matches a stop word by its tokens, so it need not stop at any other.
    """
    # The tokens that the tokenizer adds to every text, such as BOS.
    added_ids = set(llm.encode("the")) & set(llm.encode("and"))
    tokens = sample.tokens
    for size in (3, 2):
        # No span has the last token, on which the length limit may take precedence.
        for start in range(1, len(tokens) - size):
            end = start + size
            before, through = llm.decode(tokens[:start]), llm.decode(tokens[:end])
            span = through[len(before) :]
            if UNREADABLE in through or not span.strip() or OPTIONAL_SPACE.search(f"a{through}"):
                continue
            for word in dict.fromkeys((span, span.lstrip(" "))):
                word_ids = tuple(token for token in llm.encode(word) if token not in added_ids)
                is_first = through.index(word) == len(through) - len(word)
                if word_ids != tokens[start:end] or not is_first:
                    continue
                if word not in llm.decode(tokens[: end - 1]):
                    yield Stop(word, tokens[:end], through.removesuffix(word))


def _send_with_stop_words(llm: LLM, whole: Sequence[TextSample]) -> list[TextSample]:
    """Send a few of the samples' requests again, with stop words taken from their own outputs.

    Each goes once with a stop word that its output contains, and once with one that begins there
    but never completes, which must neither stop the text nor be withheld from it. Both are also
    streamed, if the engine can stream.
    """
    sources: list[tuple[TextSample, Stop]] = []
    for sample in whole:
        if stop := next(_possible_stops(llm, sample), None):
            sources.append((sample, stop))
        if len(sources) == _REQUESTS_PER_SETTING:
            break
    stream_modes = (False, True) if "stream" in llm.info.features else (False,)
    planned = [
        (stop, source.request_with(stream, stop_words=words))
        for source, stop in sources
        for words in ([_NEVER_GENERATED, stop.word], [stop.word + _NEVER_GENERATED])
        for stream in stream_modes
    ]
    samples = _send(llm, [request for _, request in planned])
    return [replace(sample, stop=stop) for (stop, _), sample in zip(planned, samples, strict=True)]
