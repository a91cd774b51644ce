"""The Hugging Face tokenizer, wrapped so that every backend encodes a prompt in the same way."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.contents import check_pointer
from ..core.errors import ConfigError
from ..core.frozen import thaw
from ..core.generation import Prompt, Request, is_token_ids
from ..core.media import PROCESSOR_CONFIGS

if TYPE_CHECKING:
    import tokenizers

    from .speech import Frontend
    from .template_syntax import TemplateVariables
    from .vision import ImageProcessor

# Some templates print today's date, which would change the prompt every day.
_FIXED_DAY = date(2025, 1, 1)
_TOKENIZER_FILE = re.compile(r"token|vocab|merges|\.model$")
# `apply_chat_template` takes these itself, whether or not the template reads them.
_RENDERING_ARGUMENTS = {"add_generation_prompt", "continue_final_message"}


def read_tokenizer_file(folder: str) -> tokenizers.Tokenizer:
    """Return the tokenizer in a folder's tokenizer.json, without its saved padding and truncation.

    This takes a fraction of a second, where importing transformers takes several. But transformers
    also reads tokenizer_config.json, so on rare text its ids and its decoding can differ.
    """
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


class Tokenizer:
    """The tokenizer and chat template in a model's folder.

    Attributes:
        raw: The transformers tokenizer itself.
        folder: The folder that it was loaded from.
        model_folder: The model's own folder, whose processor serves if `folder` has none.
    """

    def __init__(
        self, folder: str, trust_remote_code: bool = False, model_folder: str = ""
    ) -> None:
        from transformers import AutoTokenizer

        try:
            self.raw = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # `tokenizers` raises the base class itself.
            # A Git LFS pointer in place of a file is a common cause, and has its own message.
            for path in sorted(Path(folder).glob("*")):
                if path.is_file() and _TOKENIZER_FILE.search(path.name):
                    check_pointer(path)
            raise ConfigError(
                f"cannot load a tokenizer from {folder}: {error}\nPut the model's tokenizer "
                "files there, fetch them again if they may be cut off, or set trust_remote_code "
                "if it needs its own code"
            ) from error
        self.folder = folder
        self.model_folder = model_folder or folder

    @cached_property
    def vision(self) -> ImageProcessor:
        """Return the processor of requests with images, which is loaded on first use."""
        from .vision import ImageProcessor

        return ImageProcessor(self._processor_folder, self)

    @cached_property
    def speech(self) -> Frontend:
        """Return what turns clips into a speech model's input, which is loaded on first use."""
        from .speech import Frontend

        return Frontend(self._processor_folder)

    @property
    def _processor_folder(self) -> str:
        """Return the folder whose files say how images or audio are prepared."""
        has_own = any(Path(self.folder, name).is_file() for name in PROCESSOR_CONFIGS)
        return self.folder if has_own else self.model_folder

    def encode(self, prompt: Prompt) -> tuple[int, ...]:
        """Return the token ids of text, ids or chat messages, with the model's special tokens."""
        return self.prompt_ids(Request(prompt))

    def prompt_ids(self, request: Request) -> tuple[int, ...]:
        """Return the token ids of the request's prompt, truncated to its `max_prompt_tokens`.

        Chat messages go through the chat template first. The request's `prefix` is not included.
        Each image takes as many placeholder tokens as the model makes of it.
        """
        if request.images:
            return self.vision.prompt_ids(request)
        prompt, limit = thaw(request.prompt), request.max_prompt_tokens
        if request.audio and isinstance(prompt, str):
            # Whisper's prompt spells its special tokens out, and must not get an end token.
            return request.truncated(self.raw.encode(prompt, add_special_tokens=False))
        if isinstance(prompt, str):
            # The tokenizer truncates text itself, so that it keeps its special tokens.
            raw = copy.copy(self.raw)
            if request.truncate_left:
                raw.truncation_side = "left"
            return tuple(raw.encode(prompt, truncation=bool(limit), max_length=limit))
        if is_token_ids(prompt):
            return request.truncated(prompt)
        text = self.checked_text(prompt, request.template_arguments)
        # The template writes the special tokens itself.
        return request.truncated(self.raw.encode(text, add_special_tokens=False))

    def checked_text(
        self, messages: Any, arguments: Mapping[str, Any], day: date = _FIXED_DAY
    ) -> str:
        """Render the messages with the chat template, and make sure that nothing was ignored.

        Raise ConfigError if the template fails on them, or has no use for one of the `arguments`
        or for their tool calls. `day` is the date that the template sees as today.
        """
        try:
            text = self.render(messages, arguments, day)
        except ConfigError:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            # The messages may come from a request log, so they are not quoted.
            roles = [turn["role"] for turn in messages]
            raise ConfigError(
                f"the chat template in {self.folder} fails on a chat with the roles "
                f"{roles!r:.200} ({error!r:.200}); fix that prompt, or remove it for this model"
            ) from None
        honoured = self.template_variables.read | _RENDERING_ARGUMENTS
        ignored = [name for name in arguments if name not in honoured]
        has_tool_calls = any(turn.get("tool_calls") for turn in messages)
        if has_tool_calls and "tool_calls" not in str(self.raw.chat_template):
            ignored.append("tool_calls")
        if ignored:
            raise ConfigError(
                f"a prompt comes with {', '.join(ignored)}, which the chat template in "
                f"{self.folder} does not use; remove that from the prompts for this model"
            )
        return text

    def render(self, messages: Any, arguments: Mapping[str, Any], day: date = _FIXED_DAY) -> str:
        """Return the chat template's text for the messages, by default with a generation prompt.

        `arguments` go to the template, which sees `day` as today's date. Raise ConfigError if
        there is no template. The template's own exceptions pass through.
        """
        if not self.raw.chat_template:
            raise ConfigError(
                f"a prompt is a list of chat messages, but the tokenizer in {self.folder} has "
                "no chat template; give plain text for this model"
            )
        defaults = {"add_generation_prompt": True, "strftime_now": day.strftime}
        return self.raw.apply_chat_template(messages, tokenize=False, **{**defaults, **arguments})

    @cached_property
    def template_variables(self) -> TemplateVariables:
        """Return the names of the variables that the chat templates read and define."""
        # A worker imports this module as it starts, and should not pay for Jinja until now.
        from .template_syntax import variables

        return variables(self.raw.chat_template or "")

    def decode(self, token_ids: Sequence[int], special: bool = False) -> str:
        """Return the text of these token ids, with special tokens only if `special`.

        Ids that the tokenizer lacks are skipped, as a model's vocabulary is often padded.
        """
        known = [token for token in token_ids if 0 <= token < self.size]
        return self.raw.decode(
            known, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    @cached_property
    def size(self) -> int:
        """Return the number of tokens in the tokenizer's vocabulary, added tokens included."""
        return len(self.raw)
