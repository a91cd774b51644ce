"""Makes texts and settings safe to publish, by masking secrets and escaping control characters."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from ..core.credentials import MASK
from ..core.frozen import plain
from ..core.redaction import environment_secrets
from .escapes import for_log


def redacted(text: str, variables: Iterable[str] = ()) -> str:
    """Return the text with secrets masked and control characters escaped, fit to paste in public.

    `variables` names further environment variables whose values are secret.
    """
    return for_log(environment_secrets(variables).hide(text))


def without_secrets(value: Any, name: str = "") -> Any:
    """Return options or a command as JSON values, with each secret replaced whole by the mask.

    A value counts as a secret if it is named like one, or if `redacted` would change it. `name` is
    the name of the value itself.
    """
    value = plain(value)
    if value is None or isinstance(value, bool):
        return value
    names = [name]
    # A number is seldom a secret, and often has "token" in its name.
    if not isinstance(value, int | float):
        names += re.split(r"[\W_]+", name)
    if any(_needs_redaction(f"{word}=x") for word in names):
        return MASK
    if isinstance(value, dict):
        return {redacted(key): without_secrets(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [
            without_secrets(item, previous if _names_next_word(previous) else "")
            for previous, item in zip(["", *value], value, strict=False)
        ]
    return MASK if isinstance(value, str) and _needs_redaction(value) else value


def _needs_redaction(text: str) -> bool:
    """Return whether the text contains a secret or anything that a log must escape."""
    return redacted(text) != text


def _names_next_word(word: object) -> bool:
    """Return whether a word of a command is a flag without "=", whose value is the next word."""
    return isinstance(word, str) and word.startswith("-") and "=" not in word
