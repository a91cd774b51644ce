"""The Hugging Face tokenizer, used in the same way by every backend."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from ..core.contents import check_pointer
from ..core.errors import ConfigError
from ..core.frozen import thaw
from ..core.generation import Prompt, Request, is_token_ids

# Some templates print today's date, which would change the prompt every day.
_DAY = date(2025, 1, 1)
_OWN_FILE = re.compile(r"token|vocab|merges|\.model$")
# A tag of transformers' own, which marks the assistant's text and prints nothing.
_GENERATION_TAG = re.compile(r"{%[-+\s]*(end)?generation[-+\s]*%}")

# `apply_chat_template` takes these itself, whether or not the template reads them.
_RENDERING_ARGUMENTS = {"add_generation_prompt", "continue_final_message"}


class Tokenizer:
    def __init__(self, folder: str, trust_remote_code: bool = False) -> None:
        from transformers import AutoTokenizer

        try:
            self.raw = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # `tokenizers` raises the base class itself
            for path in sorted(Path(folder).glob("*")):
                if path.is_file() and _OWN_FILE.search(path.name):
                    check_pointer(path)
            raise ConfigError(
                f"cannot load a tokenizer from {folder}: {error}\nPut the model's tokenizer "
                "files there, fetch them again if they may be cut off, or set trust_remote_code "
                "if it needs its own code"
            ) from error
        self.folder = folder

    def encode(self, prompt: Prompt) -> tuple[int, ...]:
        return self.prompt_ids(Request(prompt))

    def prompt_ids(self, request: Request) -> tuple[int, ...]:
        prompt, limit = thaw(request.prompt), request.max_prompt_tokens
        kept = slice(-limit, None) if limit and request.truncate_left else slice(limit)
        if isinstance(prompt, str):
            raw = copy.copy(self.raw)
            if request.truncate_left:
                raw.truncation_side = "left"
            return tuple(raw.encode(prompt, truncation=bool(limit), max_length=limit))
        if is_token_ids(prompt):
            return tuple(prompt[kept])
        text = self.checked_text(prompt, request.template_arguments)
        # The template writes the special tokens itself.
        return tuple(self.raw.encode(text, add_special_tokens=False)[kept])

    def checked_text(self, messages: Any, arguments: Mapping[str, Any], day: date = _DAY) -> str:
        """What the template makes of the messages, if it takes them and leaves nothing out."""
        try:
            text = self.render(messages, arguments, day)
        except ConfigError:
            raise
        except Exception as error:  # a template is a program
            # The messages may come from a request log, so they are not quoted.
            roles = [turn["role"] for turn in messages]
            raise ConfigError(
                f"the chat template in {self.folder} fails on a chat with the roles "
                f"{roles!r:.200} ({error!r:.200}); fix that prompt, or remove it for this model"
            ) from None
        honoured = self.template_variables["load"] | _RENDERING_ARGUMENTS
        unread = [name for name in arguments if name not in honoured]
        if any(turn.get("tool_calls") for turn in messages):
            unread += [] if "tool_calls" in str(self.raw.chat_template) else ["tool_calls"]
        if unread:
            raise ConfigError(
                f"a prompt comes with {', '.join(unread)}, which the chat template in "
                f"{self.folder} does not use; remove that from the prompts for this model"
            )
        return text

    def render(self, messages: Any, arguments: Mapping[str, Any], day: date = _DAY) -> str:
        if not self.raw.chat_template:
            raise ConfigError(
                f"a prompt is a list of chat messages, but the tokenizer in {self.folder} has "
                "no chat template; give plain text for this model"
            )
        defaults = {"add_generation_prompt": True, "strftime_now": day.strftime}
        return self.raw.apply_chat_template(messages, tokenize=False, **{**defaults, **arguments})

    @cached_property
    def template_variables(self) -> Mapping[str, set[str]]:
        """Those that the chat templates read (`load`), assign (`store`) or take as a `param`."""
        import jinja2

        parser = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
        found: dict[str, set[str]] = {"load": set(), "store": set(), "param": set()}
        named = self.raw.chat_template or ""
        for source in named.values() if isinstance(named, dict) else [named]:
            with suppress(jinja2.TemplateSyntaxError):  # rendering reports it
                tree = parser.parse(_GENERATION_TAG.sub("", source))
                for node in tree.find_all(jinja2.nodes.Name):
                    found[node.ctx].add(node.name)
        return found

    def decode(self, token_ids: Sequence[int], special: bool = False) -> str:
        # A model's vocabulary is often padded beyond its tokenizer's.
        known = [token for token in token_ids if 0 <= token < self.size]
        return self.raw.decode(
            known, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    @cached_property
    def size(self) -> int:
        return len(self.raw)
