"""What a model's chat template says of a request: its prompt, and the markup of a reply."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date, timedelta
from itertools import product, starmap
from typing import Any

from ..core.chat import THOUGHT, ChatRequest, Script
from ..core.conversation import for_template
from ..core.frozen import freeze, thaw
from .tokenizer import Tokenizer

_THINK, _PLAIN = "<think>", "Two metres."


def prompts(tokenizer: Tokenizer, asked: ChatRequest) -> list[Sequence[int]]:
    """Each that is right. A server may be in another time zone, and servers join parts unalike."""
    days = [date.today() + timedelta(days) for days in (0, -1, 1)]
    chats = dict.fromkeys(for_template(asked.messages, gap) for gap in ("\n", "", " "))
    given = asked.request.template_arguments
    forms = [given]
    if tools := given.get("tools"):
        # vLLM and trtllm-serve write a function's keys in this order, and null for a missing one.
        keys = dict.fromkeys(("name", "description", "parameters"))
        dumped = [{"type": "function", "function": keys | t.get("function", {})} for t in tools]
        forms.append(given | {"tools": dumped})
    texts = starmap(tokenizer.checked_text, product(thaw([*chats]), forms, days))
    return [tokenizer.raw.encode(text, add_special_tokens=False) for text in dict.fromkeys(texts)]


def script(tokenizer: Tokenizer, asked: ChatRequest, end_ids: Sequence[int]) -> Script:
    """As the template writes the reply into a conversation. With no `answer` if it does not."""
    messages, arguments = thaw(asked.request.prompt), asked.request.template_arguments
    prompt = tokenizer.render(messages, arguments)
    ends = "|".join(re.escape(tokenizer.decode([end], special=True)) for end in end_ids) or r"\Z"

    def written(reply: Mapping[str, Any]) -> str:
        if asked.request.template_flags:
            return ""  # The reply is no turn of its own, so it has no markup.
        for thought in ({"reasoning_content": THOUGHT}, {}):
            turn = thaw(for_template([{"role": "assistant", **reply, **thought}]))
            whole = tokenizer.render([*messages, *turn], arguments)
            # Some open the reasoning in the prompt, and leave it out of earlier turns.
            if not whole.startswith(prompt) and prompt.rstrip().endswith(_THINK):
                bare = prompt.rstrip().removesuffix(_THINK)
                whole = whole.replace(bare, f"{prompt}{THOUGHT}\n</think>\n\n", 1)
            if whole.startswith(prompt):
                return re.split(ends, whole[len(prompt) :])[0].rstrip()
        return ""

    opening, thinks, rest = written({"content": _PLAIN}).partition(THOUGHT)
    found = Script(opening, rest.partition(_PLAIN)[0]) if thinks else Script()
    if asked.reply and (text := written(asked.reply)).startswith(found.text):
        found = replace(found, answer=text.removeprefix(found.text))
        if calls := asked.reply.get("tool_calls"):
            markup = found.answer.removeprefix(asked.reply["content"]).lstrip()
            found = replace(found, lead="".join(markup.partition(calls[0]["function"]["name"])[:2]))
    parts = {"opening": found.opening.strip(), "thought": THOUGHT, "closing": found.closing.strip()}
    parts |= {"lead": found.lead, "answer": found.answer}
    ids = {name: tokenizer.raw.encode(t, add_special_tokens=False) for name, t in parts.items()}
    return replace(found, ids=freeze(ids))
