"""A request to a server's chat route, and the reply that comes back for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .conversation import Messages
from .frozen import FrozenMap
from .generation import Request

# The reasoning that a reasoning model is steered to write, to test the server's reasoning parser.
THOUGHT = "Tides follow the moon."


@dataclass(frozen=True)
class ChatRequest:
    """One request to a server's chat route.

    Attributes:
        request: The request with its settings. Its messages are in the form for a chat template.
        messages: The same messages as they were written, which is how the server gets them.
        response_format: The value of the OpenAI API's field of that name, if any.
        reply: An assistant message that the model is forced to write, to test the server's
            parsers. None lets the model answer freely.
        optional: True for the suite's own requests, which are not sent if the model's template
            cannot render them. For a user's request, that is an error.
    """

    request: Request
    messages: Messages
    response_format: Mapping[str, Any] | None = None
    reply: Mapping[str, Any] | None = None
    optional: bool = False


@dataclass(frozen=True)
class ReplyScript:
    """The raw text with which a model writes a given reply, according to its chat template.

    In order, that is `opening`, the reasoning (THOUGHT), `closing` and `answer`.

    Attributes:
        opening: The markup before the reasoning. It is empty if the prompt already opens it.
        closing: The markup after the reasoning. It is empty for a model that does not reason.
        answer: The reply's content and tool calls, with their markup. It is empty if there is no
            reply to force, or the template cannot write it.
        lead: The answer's first tool call, up to and including the function's name.
        ids: The token ids of each of these, by field name, and of THOUGHT under "thought".
    """

    opening: str = ""
    closing: str = ""
    answer: str = ""
    lead: str = ""
    ids: Mapping[str, Sequence[int]] = field(default_factory=FrozenMap)

    @property
    def text(self) -> str:
        """Return the whole raw reply: the reasoning in its markup, if any, and then the answer."""
        if not self.closing:
            return self.answer
        return self.opening + THOUGHT + self.closing + self.answer


@dataclass(frozen=True, kw_only=True)
class ChatReply:
    """A server's reply to a chat request, with what we expected of it.

    Attributes:
        script: The raw text that the model was steered to write.
        wanted: The prompt's token ids according to the model's chat template.
        read: The prompt's token ids according to the server, or None if it does not report them.
        refusal: The server's error message, if it refused the request.
        content: The reply's text, after the server's parsers.
        reasoning: The reasoning that the server's parser took out of the text.
        calls: The tool calls, each as the function's name and its arguments in JSON.
        raw: The generated text before any parser, or None if the server does not report it.
        token_ids: The generated token ids, if the server reports them.
        thought_tokens: The tokens added to the request's limit, for a model that had to reason
            before it answered.
        usage: The server's token counts.
    """

    script: ReplyScript
    wanted: Sequence[int] = ()
    read: Sequence[int] | None = None
    refusal: str = ""
    content: str = ""
    reasoning: str = ""
    calls: Sequence[Sequence[str]] = ()
    finish_reason: str | None = None
    raw: str | None = None
    token_ids: Sequence[int] = ()
    thought_tokens: int = 0
    usage: Mapping[str, Any] = field(default_factory=FrozenMap)
