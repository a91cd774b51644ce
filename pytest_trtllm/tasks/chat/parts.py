"""Sub-checks on the replies of a server's chat route, which apply whichever tokens the model chose.

Each test of one sample returns a phrase that describes its fault, True if it passed, or False if
the sample does not exercise that behaviour.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...core.chat import ChatReply, ChatRequest
from ...core.frozen import thaw
from ...core.llm import EngineInfo
from ...gates.checklist import BROKEN, HELD, UNCHECKED, SampleResult, SubCheck, tally
from ..benchmarks.json_schema import fits_schema
from ..text.task import describe_misread_prompt

NAMES = (
    "prompt", "content", "tool parser", "reasoning parser", "response format", "streaming",
    "finish reasons", "token counts",
)  # fmt: skip
# The name of a streamed sample is this, followed by the name of the same request sent whole.
STREAMED_PREFIX = "streamed, "
_INVALID_JSON = NotImplemented
# Everything from the first quotation mark or bracket that is not an apostrophe within a word.
_FROM_FIRST_QUOTATION = re.compile(r"""(?<!\w)['"(\[{].*""", re.DOTALL)


@dataclass(frozen=True)
class ChatSample:
    """One request to the chat route, with the server's reply.

    `token_texts` has the text of the prompt's tokens, if the server tokenised it differently. If
    the reply did not fit its response format, `with_bare_schema` is the same request sent again
    with the JSON schema outside OpenAI's wrapper.
    """

    name: str
    chat_request: ChatRequest
    reply: ChatReply
    token_texts: Mapping[int, str]
    with_bare_schema: ChatSample | None = None

    def after_reasoning(self, text: str) -> str:
        """Return what follows the closing tag of the reasoning in `text`, or else all; stripped."""
        closing = self.reply.script.closing.strip()
        if closing:
            text = text.split(closing, 1)[-1]
        return text.strip()

    @property
    def followed_script(self) -> bool:
        """Return whether the model was forced to write an answer, and its raw text shows it did."""
        answer = self.reply.script.answer
        if not answer:
            return False
        return _visible_ascii(self.after_reasoning(self.reply.raw or "")) == _visible_ascii(answer)


_Test = Callable[[ChatSample], SampleResult]


def check_all(info: EngineInfo, samples: Sequence[ChatSample]) -> dict[str, SubCheck]:
    """Run every sub-check on the server's replies, and return the results by name."""
    samples_by_name = {sample.name: sample for sample in samples}
    tests: dict[str, _Test] = {
        "prompt": _hiding_logged_text(_judge_prompt),
        "content": _hiding_logged_text(_judge_content),
        "tool parser": _hiding_logged_text(_judge_tool_parser),
        "reasoning parser": _hiding_logged_text(_judge_reasoning_parser),
        "response format": _hiding_logged_text(_judge_format_with_cause),
        "streaming": _hiding_logged_text(partial(_judge_streaming, samples_by_name)),
        "finish reasons": partial(_judge_finish_reason, info.end_ids),
        "token counts": _judge_token_counts,
    }
    template_supports = {
        "tool parser": any(sample.chat_request.request.tools for sample in samples),
        "reasoning parser": any(sample.reply.script.closing for sample in samples),
    }
    if_unchecked = "the model could not be made to write it"
    if refusal := _first_quotable_refusal(samples):
        if_unchecked += f": {refusal}"
    results = {}
    for name in NAMES:
        if_passed = "tested in {} of the replies"
        part = tally(tests[name], samples, if_passed=if_passed, if_unchecked=if_unchecked)
        if part.status == BROKEN and info.flag(name):
            part = SubCheck(BROKEN, f"{part.note}. See the server's flags{info.flag(name)}")
        elif part.status == UNCHECKED and not template_supports.get(name, True):
            part = SubCheck(UNCHECKED, "the model's template has none", required=False)
        results[name] = part
    if results["prompt"].status == HELD and all(sample.reply.read is None for sample in samples):
        results["prompt"] = SubCheck(HELD, "in its length, which is all that the server reports")
    finish_reasons = {sample.reply.finish_reason for sample in samples}
    if results["finish reasons"].status == HELD and len(finish_reasons) < 2:
        results["finish reasons"] = SubCheck(UNCHECKED, "every reply ended in the same way")
    return results


def _first_quotable_refusal(samples: Sequence[ChatSample]) -> str | None:
    """Return the server's first refusal of a request that is not from a log, if there is one."""
    for sample in samples:
        if sample.reply.refusal and not sample.chat_request.request.origin:
            return sample.reply.refusal
    return None


def _hiding_logged_text(test: _Test) -> _Test:
    """Wrap a test so that its faults quote no text of a request that comes from a log."""

    def test_without_quoting(sample: ChatSample) -> SampleResult:
        """Run the test, and cut a logged request's fault off before its first quotation."""
        result = test(sample)
        if sample.chat_request.request.origin and isinstance(result, str):
            return _FROM_FIRST_QUOTATION.sub("[not shown for a logged request]", result)
        return result

    return test_without_quoting


def _judge_prompt(sample: ChatSample) -> SampleResult:
    """Test that the server takes the request, and tokenises it as the model's chat template does.

    If the server reports no prompt ids, only the number of tokens is compared.
    """
    chat_request, reply = sample.chat_request, sample.reply
    if reply.refusal:
        # Other parts judge our own requests for tools and formats, but never a user's alone.
        is_special = (
            chat_request.reply or chat_request.request.tools or chat_request.response_format
        )
        if is_special and chat_request.optional:
            return False
        return f"is refused: {reply.refusal}"
    if reply.read is not None:
        return describe_misread_prompt(reply.wanted, reply.read, sample.token_texts) or True
    count = reply.usage.get("prompt_tokens")
    if count is None:
        return False
    if count != len(reply.wanted):
        return f"was read as {count} tokens where the model has {len(reply.wanted)}"
    return True


def _judge_content(sample: ChatSample) -> SampleResult:
    """Test that a plain reply's reasoning and content add up to the model's raw text.

    A forced answer must also come through exactly.
    """
    chat_request, reply, script = sample.chat_request, sample.reply, sample.reply.script
    if reply.raw is None or chat_request.request.tools or chat_request.response_format:
        return False
    raw, parsed = reply.raw, reply.reasoning + reply.content
    for tag in (script.opening.strip(), script.closing.strip()):
        raw, parsed = raw.replace(tag, ""), parsed.replace(tag, "")
    is_altered = sample.followed_script and sample.after_reasoning(reply.content) != script.answer
    if is_altered or _visible_ascii(raw) != _visible_ascii(parsed):
        return f"gives {reply.reasoning!r:.80} and {reply.content!r:.80} for {reply.raw!r:.160}"
    return bool(_visible_ascii(raw))


def _judge_tool_parser(sample: ChatSample) -> SampleResult:
    """Judge whether the server took the request's tools, and parsed the calls in its reply.

    A grammar forced the model to write known calls. Nothing is sent here: the sample has the reply.
    """
    reply, forced = sample.reply, sample.chat_request.reply or {}
    if reply.refusal:
        # A client error on a forced request may only reject our way of forcing the reply.
        rejects_forcing = bool(forced) and "HTTP 4" in reply.refusal
        if sample.chat_request.request.tools and not rejects_forcing:
            return f"is refused: {reply.refusal}"
        return False
    if "tool_calls" not in forced:
        return False
    content = sample.after_reasoning(reply.content)
    call_markup = reply.script.lead.split()
    if call_markup and call_markup[0] in content:
        return f"has a call's markup in its content, {content!r:.120}"
    if not sample.followed_script:
        return False
    functions = [call["function"] for call in forced["tool_calls"]]
    expected_calls = [(function["name"], thaw(function["arguments"])) for function in functions]
    if _parsed_calls(reply) != expected_calls or content != forced["content"]:
        return f"gives {content!r:.80} and the calls {thaw(reply.calls)} for {reply.raw!r}"
    return True


def _judge_reasoning_parser(sample: ChatSample) -> SampleResult:
    """Test that the text before the closing tag comes back as reasoning, and not as content."""
    reply, script = sample.reply, sample.reply.script
    raw, closing = reply.raw or "", script.closing.strip()
    if not closing or not sample.followed_script or closing not in raw:
        return False
    thought = raw.partition(closing)[0].strip().removeprefix(script.opening.strip())
    if closing in reply.content or _visible_ascii(reply.reasoning) != _visible_ascii(thought):
        return f"has the reasoning {reply.reasoning!r:.80} and the content {reply.content!r:.120}"
    return bool(_visible_ascii(thought))


def check_format(sample: ChatSample) -> SampleResult:
    """Test that a reply's content fits the JSON response format of its request.

    Return the fault in words, True if it fits, or False if there is nothing to judge.
    """
    response_format, reply = thaw(sample.chat_request.response_format or {}), sample.reply
    if not str(response_format.get("type")).startswith("json"):
        return False
    if reply.refusal:
        return f"is refused: {reply.refusal}"
    wrapper = response_format.get("json_schema") or response_format
    schema = wrapper.get("schema", {"type": "object"})
    closing, answer = reply.script.closing.strip(), sample.after_reasoning(reply.content)
    if reply.finish_reason != "stop":
        # Only the suite's own schema, a choice of words, shows an unfinished reply to be wrong.
        if not sample.chat_request.optional or closing not in (reply.raw or ""):
            return False
        if any(json.dumps(choice).startswith(answer) for choice in schema["enum"]):
            return False
    elif reply.reasoning:
        # A format applies only after the reasoning, which the model may never have closed.
        closed_reasoning = bool(answer) if reply.raw is None else closing in reply.raw
        if not closed_reasoning:
            return False
    value = _parse_json(answer)
    if value is _INVALID_JSON or not fits_schema(value, schema):
        return f"has the content {reply.content!r:.120}, which does not fit its format"
    return True


def _judge_format_with_cause(sample: ChatSample) -> SampleResult:
    """Test a reply's response format, and blame OpenAI's wrapper if the bare schema was obeyed."""
    result = check_format(sample)
    retry = sample.with_bare_schema
    if isinstance(result, str) and retry and check_format(retry) is True:
        return (
            f"{result}. The same schema is obeyed as {{type: json, schema: ...}}, so the server "
            "misreads OpenAI's json_schema wrapper, as trtllm-serve 1.2 does; upgrade it"
        )
    return result


def _judge_streaming(samples_by_name: Mapping[str, ChatSample], sample: ChatSample) -> SampleResult:
    """Test that a streamed reply is parsed in the same way as the whole reply to its request."""
    whole = samples_by_name.get(sample.name.removeprefix(STREAMED_PREFIX))
    if not whole or whole is sample or whole.reply.refusal:
        return False
    if sample.reply.refusal:
        return f"is refused: {sample.reply.refusal}"
    # Two runs may diverge at a near-tie, unless they are forced.
    if not _has_same_raw_text(sample, whole):
        return False
    # What the length limit leaves of a call is in a stream, and in no whole reply.
    if sample.chat_request.request.tools and "length" in (whole.reply.finish_reason or ""):
        return False
    actual, expected = _parsed_message(sample.reply), _parsed_message(whole.reply)
    if actual != expected or sample.reply.finish_reason != whole.reply.finish_reason:
        return f"is {(*actual, sample.reply.finish_reason)!r:.200}, and whole {expected!r:.200}"
    return True


def _has_same_raw_text(streamed: ChatSample, whole: ChatSample) -> bool:
    """Return whether the model wrote the same text, before any parser, for both requests.

    If the stream has no raw text, that is assumed only where all that the model wrote was forced.
    """
    whole_raw = _visible_ascii(whole.reply.raw or "")
    if streamed.reply.raw is None:
        # A model that reasons freely may do so in two ways, although its answer is forced.
        is_all_forced = whole_raw == _visible_ascii(whole.reply.script.text)
        return whole.followed_script and (is_all_forced or not whole.reply.thought_tokens)
    if streamed.followed_script and whole.followed_script:
        return _visible_ascii(streamed.reply.raw) == whole_raw
    return streamed.reply.raw == whole.reply.raw


def _judge_finish_reason(end_ids: Sequence[int], sample: ChatSample) -> SampleResult:
    """Test that a reply ends at an end token or its length limit, with the right finish reason."""
    reply, reason = sample.reply, sample.reply.finish_reason
    if reply.refusal:
        return False
    for position, token in enumerate(reply.token_ids[:-1]):
        if token in end_ids:
            return f"goes on after the end token at position {position}"
    count = reply.usage.get("completion_tokens")
    limit = sample.chat_request.request.sampling.max_new_tokens
    if reason == "length":
        # A server may shorten the allowance for reasoning to fit its context window.
        if count is not None and limit <= count <= limit + reply.thought_tokens:
            return True
        return f"is cut for its length at {count} tokens of {limit}"
    has_calls_at_limit = bool(reply.calls) and count == limit
    if reply.token_ids and reply.token_ids[-1] not in end_ids and not has_calls_at_limit:
        last = reply.token_ids[-1]
        return f"stopped at token {last}, where the model's end ids are {list(end_ids)}"
    expected_reason = "tool_calls" if reply.calls else "stop"
    if reason != expected_reason:
        return f"finished for {reason!r}, where {expected_reason!r} is expected"
    return True


def _judge_token_counts(sample: ChatSample) -> SampleResult:
    """Test that a reply's `usage` adds up, and agrees with its token ids and its length limit."""
    reply = sample.reply
    if reply.refusal:
        return False
    prompt, completion, total = (
        reply.usage.get(f"{name}_tokens") or 0 for name in ("prompt", "completion", "total")
    )
    reported = [prompt, completion, total]
    # Where the server returns no ids, its own count is all that there is.
    expected = [
        len(reply.read) if reply.read else prompt,
        len(reply.token_ids) if reply.token_ids else completion,
        prompt + completion,
    ]
    limit = sample.chat_request.request.sampling.max_new_tokens + reply.thought_tokens
    if reported != expected or not 0 < completion <= limit:
        return (
            f"counts {reported} tokens in its prompt, its reply and both, where {expected} are "
            "expected"
        )
    return True


def _parsed_message(reply: ChatReply) -> tuple[str, str, list[tuple[str, Any]]]:
    """Return a reply's reasoning, content and tool calls, in a form that can be compared."""
    return reply.reasoning.strip(), reply.content.strip(), _parsed_calls(reply)


def _parsed_calls(reply: ChatReply) -> list[tuple[str, Any]]:
    """Return the name of each tool call in a reply, with its arguments parsed as JSON."""
    return [(name, _parse_json(arguments)) for name, arguments in reply.calls]


def _parse_json(text: str) -> Any:
    """Return the value of a JSON text, or the marker _INVALID_JSON if it does not parse."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return _INVALID_JSON


def _visible_ascii(text: str) -> str:
    """Return a text without its white space and non-ASCII characters, for comparing.

    Parsers trim white space, and raw text that comes token by token has split characters.
    """
    return re.sub(r"[^!-~]", "", text)
