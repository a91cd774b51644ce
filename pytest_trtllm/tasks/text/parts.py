"""Whether an engine's text is what its own tokens spell, and ends where they say that it should.

None of this depends on which tokens it chose, so it holds in any precision.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...gates.checklist import BROKEN, HELD, UNCHECKED, Found, Part, part
from .samples import OPTIONAL_SPACE, UNREADABLE, Sample


def _same(text: str, truth: str) -> bool:
    """Where the tokens hold bytes that are no character, an engine may show or drop them."""
    if UNREADABLE in truth.rstrip(UNREADABLE):
        text, truth = text.replace(UNREADABLE, ""), truth.replace(UNREADABLE, "")
    elif truth.endswith(UNREADABLE):
        text, truth = text.rstrip(UNREADABLE), truth.rstrip(UNREADABLE)
    return OPTIONAL_SPACE.sub("", text) == OPTIONAL_SPACE.sub("", truth)


def _miswritten(sample: Sample, truth: str) -> str | None:
    text, chunks = sample.output.text, sample.output.beams[0].chunks
    if sample.tokens and not _same(text, truth):
        return f"has the text {text!r}, where {truth!r} is due"
    if sample.tokens and sample.request.stream and not _same("".join(chunks), truth):
        return f"came as {list(chunks)}, where {truth!r} is due"
    return None


@part("{} texts are what their tokens spell", "no token stood for any text")
def decoding(sample: Sample) -> Found:
    return _miswritten(sample, sample.spelled) or bool(sample.output.text)


@part(
    "the pieces of {} streams join up to what their tokens spell",
    "no text came in more than one piece",
)
def streaming(sample: Sample) -> Found:
    return _miswritten(sample, sample.spelled) or len(sample.output.beams[0].chunks) > 1


def split_characters(samples: Sequence[Sample]) -> Part:
    if not (split := [sample for sample in samples if sample.splits]):
        return Part(UNCHECKED, "the model wrote no character in several tokens", required=False)
    streams = sum(sample.request.stream for sample in split)
    held = f"they are whole in {len(split)} texts, of which {streams} were streamed"
    return found if (found := decoding(split)).status == BROKEN else Part(HELD, held)


@part(
    "{} texts ended at a stop word of several tokens, and left it out",
    "the engine wrote no word of several tokens twice",
)
def stop_words(sample: Sample) -> Found:
    stop = sample.stop
    assert stop
    if stop.word not in sample.request.sampling.stop_words:
        return _stopped_for_nothing(sample) or _miswritten(sample, sample.spelled) or False
    if sample.tokens[: len(stop.tokens)] != stop.tokens:  # It went another way at a near-tie.
        return stop.word not in sample.spelled and _stopped_for_nothing(sample)
    if sample.output.finish_reason != "stop":
        return f"did not stop there: {sample.output.text!r}"
    return _miswritten(sample, stop.before) or True


def _stopped_for_nothing(sample: Sample) -> Found:
    early = bool(sample.tokens) and sample.output.finish_reason == "stop"
    unended = early and sample.tokens[-1] not in sample.model_ends
    return unended and f"stopped without one, at {sample.spelled!r}"


@part("{} outputs were cut at exactly their limit", "every text ended before its limit")
def limit(sample: Sample) -> Found:
    count, most = len(sample.tokens), sample.request.sampling.max_new_tokens
    reason = sample.output.finish_reason
    if not 0 < count <= most or (reason == "length" and count < most):
        return f"has {count} tokens of {most}, and finished for {reason!r}"
    return reason == "length"


@part("{} outputs ended with it", "the engine never chose the end token")
def ending(sample: Sample) -> Found:
    if not sample.tokens:
        return False
    *body, last = sample.tokens
    if passed := [at for at, token in enumerate(body) if token in sample.ends]:
        return f"goes on after the end token at position {passed[0]}"
    if sample.output.finish_reason == "stop" and last not in (*sample.ends, *sample.model_ends):
        return f"stopped at token {last}, which is no end token"
    return last in sample.ends and len(sample.tokens) < sample.request.sampling.max_new_tokens


@part("{} outputs that end early without it went on", "no output ended early without it")
def min_length(sample: Sample) -> Found:
    count, least = len(sample.tokens), sample.request.sampling.min_length
    if count < least and sample.ends_early:
        return f"ended after {count} tokens, of at least {least}"
    return True


@part("{} outputs went on past the end token", "the engine never chose the end token")
def ignoring(sample: Sample) -> Found:
    if len(sample.tokens) != (wanted := sample.request.sampling.max_new_tokens):
        return f"has {len(sample.tokens)} tokens of {wanted}"
    return any(token in sample.ends for token in sample.tokens[:-1])
