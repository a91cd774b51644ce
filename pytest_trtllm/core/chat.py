"""A request to a server's own chat route, and what comes back for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .conversation import Messages
from .frozen import FrozenMap
from .generation import Request

THOUGHT = "Tides follow the moon."


@dataclass(frozen=True)
class ChatRequest:
    """`messages` are those of `request` as they were written. The model is to say `reply`.

    An `optional` one is the suite's own, and is not sent if the model's template cannot take it.
    Any other is the user's.
    """

    request: Request
    messages: Messages
    response_format: Mapping[str, Any] | None = None
    reply: Mapping[str, Any] | None = None
    optional: bool = False


@dataclass(frozen=True)
class Script:
    """How the model writes a reply: `opening`, its reasoning, `closing`, then the `answer`.

    A template may open the reasoning itself, or have none. `lead` is the answer's first call, as
    far as its name. `ids` has the tokens of these, and of THOUGHT.
    """

    opening: str = ""
    closing: str = ""
    answer: str = ""
    lead: str = ""
    ids: Mapping[str, Sequence[int]] = field(default_factory=FrozenMap)

    @property
    def text(self) -> str:
        return (self.closing and self.opening + THOUGHT + self.closing) + self.answer


@dataclass(frozen=True, kw_only=True)
class ChatReply:
    """`wanted` is the prompt by the model's template, and `read` the server's, if it tells.

    `raw` is the text before any parser, if it tells. `calls` are names with their arguments.
    `thought_tokens` were added to the request's limit, for a model that had to reason first.
    """

    script: Script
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
