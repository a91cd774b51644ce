"""Sub-checks that an engine's text matches its own tokens, and ends where it should.

None of them depends on which tokens the engine chose, so they apply in any precision. Each public
function judges many samples, with a private test of one sample.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...gates.checklist import BROKEN, HELD, UNCHECKED, SampleResult, SubCheck, tally
from .samples import OPTIONAL_SPACE, UNREADABLE, TextSample


def decoding(samples: Sequence[TextSample]) -> SubCheck:
    """Check that each sample's text is what its own tokens decode to."""
    return tally(
        _test_decoding,
        samples,
        if_passed="{} texts are what their tokens decode to",
        if_unchecked="no token decoded to any text",
    )


def _test_decoding(sample: TextSample) -> SampleResult:
    """Return how a sample's text differs from its decoded tokens, or else whether it has text."""
    return _describe_wrong_text(sample, sample.decoded) or bool(sample.output.text)


def streaming(samples: Sequence[TextSample]) -> SubCheck:
    """Check that each streamed sample's chunks join up to what its tokens decode to."""
    return tally(
        _test_streaming,
        samples,
        if_passed="the chunks of {} streams join up to what their tokens decode to",
        if_unchecked="no text came in more than one chunk",
    )


def _test_streaming(sample: TextSample) -> SampleResult:
    """Return how a stream differs from its decoded tokens, or else whether it came in pieces."""
    return _describe_wrong_text(sample, sample.decoded) or len(sample.output.beams[0].chunks) > 1


def split_characters(samples: Sequence[TextSample]) -> SubCheck:
    """Check that characters which span several tokens arrive intact.

    The sub-check is not required if the model generated no such character.
    """
    split = [sample for sample in samples if sample.has_split_character]
    if not split:
        return SubCheck(UNCHECKED, "the model wrote no character in several tokens", required=False)
    decoded = decoding(split)
    if decoded.status == BROKEN:
        return decoded
    streams = sum(sample.request.stream for sample in split)
    return SubCheck(HELD, f"they are whole in {len(split)} texts, of which {streams} were streamed")


def stop_words(samples: Sequence[TextSample]) -> SubCheck:
    """Check that generation stops at a complete stop word only, and that the text leaves it out."""
    return tally(
        _test_stop_word,
        samples,
        if_passed="{} texts ended at a stop word of several tokens, and left it out",
        if_unchecked="the engine wrote no word of several tokens twice",
    )


def _test_stop_word(sample: TextSample) -> SampleResult:
    """Return how a sample mishandles its stop words, or else whether it stopped at one."""
    stop = sample.stop
    assert stop
    if stop.word not in sample.request.sampling.stop_words:
        # This request's stop word never completes.
        fault = _describe_false_stop(sample) or _describe_wrong_text(sample, sample.decoded)
        return fault or False
    if sample.tokens[: len(stop.tokens)] != stop.tokens:
        # It diverged from the first output at a near-tie.
        if stop.word in sample.decoded:
            return False
        return _describe_false_stop(sample) or False
    if sample.output.finish_reason != "stop":
        return f"did not stop there: {sample.output.text!r}"
    return _describe_wrong_text(sample, stop.before) or True


def _describe_false_stop(sample: TextSample) -> str | None:
    """Return a fault if a sample that met no stop word stopped without the model's end token."""
    if not sample.tokens or sample.output.finish_reason != "stop":
        return None
    if sample.tokens[-1] in sample.model_end_ids:
        return None
    return f"stopped without one, at {sample.decoded!r}"


def length_limit(samples: Sequence[TextSample]) -> SubCheck:
    """Check that no output exceeds `max_new_tokens`, and that none is cut short of it."""
    return tally(
        _test_length_limit,
        samples,
        if_passed="{} outputs were cut at exactly their limit",
        if_unchecked="every text ended before its limit",
    )


def _test_length_limit(sample: TextSample) -> SampleResult:
    """Return a fault if an output is empty, too long or cut early.

    Otherwise return whether it was cut at its length limit.
    """
    count, limit = len(sample.tokens), sample.request.sampling.max_new_tokens
    reason = sample.output.finish_reason
    if not 0 < count <= limit or (reason == "length" and count < limit):
        return f"has {count} tokens of {limit}, and finished for {reason!r}"
    return reason == "length"


def end_token(samples: Sequence[TextSample]) -> SubCheck:
    """Check that generation stops at the end token, and at no other token."""
    return tally(
        _test_end_token,
        samples,
        if_passed="{} outputs ended with it",
        if_unchecked="the engine never chose the end token",
    )


def _test_end_token(sample: TextSample) -> SampleResult:
    """Return a fault if an output runs past an end token, or stops at a token that is none.

    Otherwise return whether it ended with an end token before its length limit.
    """
    if not sample.tokens:
        return False
    *body, last = sample.tokens
    for position, token in enumerate(body):
        if token in sample.end_ids:
            return f"goes on after the end token at position {position}"
    is_end_token = last in sample.end_ids or last in sample.model_end_ids
    if sample.output.finish_reason == "stop" and not is_end_token:
        return f"stopped at token {last}, which is no end token"
    return last in sample.end_ids and len(sample.tokens) < sample.request.sampling.max_new_tokens


def min_length(samples: Sequence[TextSample]) -> SubCheck:
    """Check that `min_length` keeps outputs going that end early without it."""
    return tally(
        _test_min_length,
        samples,
        if_passed="{} outputs that end early without it went on",
        if_unchecked="no output ended early without it",
    )


def _test_min_length(sample: TextSample) -> SampleResult:
    """Return a fault if an output ends with the end token before its `min_length`, or else True."""
    count, minimum = len(sample.tokens), sample.request.sampling.min_length
    if count < minimum and sample.ends_early:
        return f"ended after {count} tokens, of at least {minimum}"
    return True


def ignore_eos(samples: Sequence[TextSample]) -> SubCheck:
    """Check that with `ignore_eos` an output goes on past the end token, to its length limit."""
    return tally(
        _test_ignore_eos,
        samples,
        if_passed="{} outputs went on past the end token",
        if_unchecked="the engine never chose the end token",
    )


def _test_ignore_eos(sample: TextSample) -> SampleResult:
    """Return a fault unless an output has exactly `max_new_tokens` tokens.

    Otherwise return whether it went on past an end token.
    """
    limit = sample.request.sampling.max_new_tokens
    if len(sample.tokens) != limit:
        return f"has {len(sample.tokens)} tokens of {limit}"
    return any(token in sample.end_ids for token in sample.tokens[:-1])


def _describe_wrong_text(sample: TextSample, expected: str) -> str | None:
    """Return a fault if a sample's text, or its joined stream, is not `expected`; else None."""
    if not sample.tokens:
        return None
    text, chunks = sample.output.text, sample.output.beams[0].chunks
    if not _is_same_text(text, expected):
        return f"has the text {text!r}, where {expected!r} is expected"
    if sample.request.stream and not _is_same_text("".join(chunks), expected):
        return f"came as {list(chunks)}, where {expected!r} is expected"
    return None


def _is_same_text(text: str, expected: str) -> bool:
    """Return whether two texts are equal, apart from what correct detokenizers differ on.

    That is some spaces, and bytes that form no character, which an engine may show or drop.
    """
    if UNREADABLE in expected.rstrip(UNREADABLE):
        text, expected = text.replace(UNREADABLE, ""), expected.replace(UNREADABLE, "")
    elif expected.endswith(UNREADABLE):
        text, expected = text.rstrip(UNREADABLE), expected.rstrip(UNREADABLE)
    return OPTIONAL_SPACE.sub("", text) == OPTIONAL_SPACE.sub("", expected)
