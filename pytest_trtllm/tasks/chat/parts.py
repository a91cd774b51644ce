"""What must hold of a chat route's replies, whichever tokens the model chose."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...core.chat import ChatReply, ChatRequest
from ...core.frozen import thaw
from ...core.llm import EngineInfo
from ...gates.checklist import BROKEN, HELD, UNCHECKED, Found, Part, Test, part
from ..benchmarks.json_schema import fits
from ..text.task import misread

NAMES = (
    "prompt", "content", "tool parser", "reasoning parser", "response format", "streaming",
    "finish reasons", "token counts",
)  # fmt: skip


@dataclass(frozen=True)
class Sample:
    """`texts` spells the prompt's tokens, if the server read others.

    `unwrapped` is the same request with a bare JSON schema, if the reply did not fit its format.
    """

    name: str
    asked: ChatRequest
    reply: ChatReply
    texts: Mapping[int, str]
    unwrapped: Sample | None = None

    def after_reasoning(self, text: str) -> str:
        closing = self.reply.script.closing.strip()
        return (text.split(closing, 1)[-1] if closing else text).strip()

    @property
    def scripted(self) -> bool:
        """Whether the model wrote the answer that it was given."""
        answer, raw = self.reply.script.answer, self.reply.raw or ""
        return bool(answer) and _marks(self.after_reasoning(raw)) == _marks(answer)


def _marks(text: str) -> str:
    """Parsers trim white space, and raw text that comes by the token has split characters."""
    return re.sub(r"[^!-~]", "", text)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return NotImplemented


def _prompt(one: Sample) -> Found:
    reply, count = one.reply, one.reply.usage.get("prompt_tokens")
    if reply.refusal:
        # Other parts judge our own requests for tools and formats, but never a user's alone.
        special = one.asked.reply or one.asked.request.tools or one.asked.response_format
        return not (special and one.asked.optional) and f"is refused: {reply.refusal}"
    if reply.read is not None:
        return misread(reply.wanted, reply.read, one.texts) or True
    wrong = f"was read as {count} tokens where the model has {len(reply.wanted)}"
    return count is not None and (count == len(reply.wanted) or wrong)


def _content(one: Sample) -> Found:
    reply, script = one.reply, one.reply.script
    if reply.raw is None or one.asked.request.tools or one.asked.response_format:
        return False
    raw, kept = reply.raw, reply.reasoning + reply.content
    for mark in (script.opening.strip(), script.closing.strip()):
        raw, kept = raw.replace(mark, ""), kept.replace(mark, "")
    altered = one.scripted and one.after_reasoning(reply.content) != script.answer
    if altered or _marks(raw) != _marks(kept):
        return f"gives {reply.reasoning!r:.80} and {reply.content!r:.80} for {reply.raw!r:.160}"
    return bool(_marks(raw))


def _tools(one: Sample) -> Found:
    reply, due = one.reply, one.asked.reply or {}
    if reply.refusal:
        # What it may refuse of a forced request is our way of forcing.
        own = one.asked.request.tools and not (due and "HTTP 4" in reply.refusal)
        return bool(own) and f"is refused: {reply.refusal}"
    if "tool_calls" not in due:
        return False
    content = one.after_reasoning(reply.content)
    markup = reply.script.lead.split()
    if markup and markup[0] in content:
        return f"has a call's markup in its content, {content!r:.120}"
    wanted = [[c["function"]["name"], thaw(c["function"]["arguments"])] for c in due["tool_calls"]]
    calls = [[name, _parsed(arguments)] for name, arguments in reply.calls]
    if one.scripted and (calls, content) != (wanted, due["content"]):
        return f"gives {content!r:.80} and the calls {thaw(reply.calls)} for {reply.raw!r}"
    return one.scripted


def _reasoning(one: Sample) -> Found:
    reply, script = one.reply, one.reply.script
    closing = script.closing.strip()
    if not closing or not one.scripted or closing not in (reply.raw or ""):
        return False
    thought = (reply.raw or "").partition(closing)[0].strip().removeprefix(script.opening.strip())
    if closing in reply.content or _marks(reply.reasoning) != _marks(thought):
        return f"has the reasoning {reply.reasoning!r:.80} and the content {reply.content!r:.120}"
    return bool(_marks(thought))


def format_fault(sample: Sample) -> Found:
    """Return how a reply fails its JSON response format, or else whether it could be judged."""
    form, reply = thaw(sample.asked.response_format or {}), sample.reply
    if not str(form.get("type")).startswith("json"):
        return False
    if reply.refusal:
        return f"is refused: {reply.refusal}"
    schema = (form.get("json_schema") or form).get("schema", {"type": "object"})
    closing, text = reply.script.closing.strip(), sample.after_reasoning(reply.content)
    if reply.finish_reason != "stop":
        # Only the suite's own schema, a choice of words, shows an unfinished reply to be wrong.
        if not sample.asked.optional or closing not in (reply.raw or ""):
            return False
        if any(json.dumps(choice).startswith(text) for choice in schema["enum"]):
            return False
    elif reply.reasoning and not (text if reply.raw is None else closing in reply.raw):
        return False  # A format holds only after the reasoning, which the model never closed.
    value = _parsed(text)
    fitting = value is not NotImplemented and fits(value, schema)
    return fitting or f"has the content {reply.content!r:.120}, which does not fit its format"


def _format(sample: Sample) -> Found:
    fault = format_fault(sample)
    if isinstance(fault, str) and sample.unwrapped and format_fault(sample.unwrapped) is True:
        return (
            f"{fault}. The same schema is obeyed as {{type: json, schema: ...}}, so the server "
            "misreads OpenAI's json_schema wrapper, as trtllm-serve 1.2 does; upgrade it"
        )
    return fault


def _same_output(streamed: Sample, whole: Sample) -> bool:
    """Return whether the model wrote the same text, before any parser, for both requests."""
    if streamed.reply.raw is None:
        # A model that reasons freely may do so in two ways, although its answer is forced.
        forced = _marks(whole.reply.raw or "") == _marks(whole.reply.script.text)
        return whole.scripted and (forced or not whole.reply.thought_tokens)
    if streamed.scripted and whole.scripted:
        return _marks(streamed.reply.raw) == _marks(whole.reply.raw or "")
    return streamed.reply.raw == whole.reply.raw


def _streaming(wholes: Mapping[str, Sample], one: Sample) -> Found:
    whole = wholes.get(one.name.removeprefix("streamed, "))
    if not whole or whole is one or whole.reply.refusal:
        return False
    if one.reply.refusal:
        return f"is refused: {one.reply.refusal}"
    # Two runs may part at a near-tie, unless they are forced.
    if not _same_output(one, whole):
        return False
    got, wanted = (
        (r.reasoning.strip(), r.content.strip(), [(n, _parsed(a)) for n, a in r.calls])
        for r in (one.reply, whole.reply)
    )
    # What a cut leaves of a call is in a stream, and in no whole reply.
    if one.asked.request.tools and "length" in (whole.reply.finish_reason or ""):
        return False
    same = got == wanted and one.reply.finish_reason == whole.reply.finish_reason
    return same or f"is {(*got, one.reply.finish_reason)!r:.200}, and whole {wanted!r:.200}"


def _finish(ends: Sequence[int], one: Sample) -> Found:
    reply, reason = one.reply, one.reply.finish_reason
    if reply.refusal:
        return False
    if passed := [at for at, token in enumerate(reply.token_ids[:-1]) if token in ends]:
        return f"goes on after the end token at position {passed[0]}"
    count, most = reply.usage.get("completion_tokens"), one.asked.request.sampling.max_new_tokens
    if reason == "length":
        # A server may shorten the allowance for a thought to fit its window.
        reached = count is not None and most <= count <= most + reply.thought_tokens
        return reached or f"is cut for its length at {count} tokens of {most}"
    if reply.token_ids and reply.token_ids[-1] not in ends and not (reply.calls and count == most):
        return f"stopped at token {reply.token_ids[-1]}, where the model's end ids are {[*ends]}"
    due = "tool_calls" if reply.calls else "stop"
    return reason == due or f"finished for {reason!r}, where {due!r} is due"


def _counts(one: Sample) -> Found:
    reply = one.reply
    if reply.refusal:
        return False
    told = [reply.usage.get(f"{name}_tokens") or 0 for name in ("prompt", "completion", "total")]
    due = [len(reply.read or ()) or told[0], len(reply.token_ids) or told[1], told[0] + told[1]]
    most = one.asked.request.sampling.max_new_tokens + reply.thought_tokens
    if told != due or not 0 < told[1] <= most:
        return f"counts {told} tokens in its prompt, its reply and both, where {due} are due"
    return True


def _without_logged_text(test: Test, one: Sample) -> Found:
    """Cut a logged request's fault before its first quotation, which may repeat the prompt."""
    fault = test(one)
    if not one.asked.request.origin or not isinstance(fault, str):
        return fault
    return re.sub(r"""(?<!\w)['"(\[{].*""", "[not shown for a logged request]", fault, flags=re.S)


def of(info: EngineInfo, samples: Sequence[Sample]) -> dict[str, Part]:
    streaming = partial(_streaming, {one.name: one for one in samples})
    quoting: Sequence[Test] = (_prompt, _content, _tools, _reasoning, _format, streaming)
    tests: Sequence[Test] = (
        *(partial(_without_logged_text, test) for test in quoting),
        partial(_finish, info.end_ids),
        _counts,
    )
    possible = {
        "tool parser": any(one.asked.request.tools for one in samples),
        "reasoning parser": any(one.reply.script.closing for one in samples),
    }
    public = (one.reply.refusal for one in samples if not one.asked.request.origin)
    refusal = next((f": {text}" for text in public if text), "")
    tallied = part("in {} replies", f"the model could not be brought to write it{refusal}")
    found = {name: tallied(test)(samples) for name, test in zip(NAMES, tests, strict=True)}
    for name, one in found.items():
        if one.status == BROKEN and (flag := info.flag(name)):
            found[name] = Part(BROKEN, f"{one.note}. See the server's flags{flag}")
        elif one.status == UNCHECKED and not possible.get(name, True):
            found[name] = Part(UNCHECKED, "the model's template has none", required=False)
    if found["prompt"].status == HELD and all(one.reply.read is None for one in samples):
        found["prompt"] = Part(HELD, "in its length, which is all that the server tells")
    if found["finish reasons"].status == HELD and len({s.reply.finish_reason for s in samples}) < 2:
        found["finish reasons"] = Part(UNCHECKED, "every reply ended in the same way")
    return found
