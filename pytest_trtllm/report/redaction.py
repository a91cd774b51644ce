"""Text made fit to paste in public."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from urllib.parse import quote

_SECRET = r"(?:token|key|secret|passw(?:or)?d|credentials?|auth|authorization)(?![a-z0-9])"
_SHORTEST = 6
_RULES = [
    (re.compile(pattern, re.I), replacement)
    for pattern, replacement in (
        (r"(://)\S+@", r"\1***@"),
        (r"[^\s/:@'\"]+:[^\s/@]+@", "***@"),
        (r"(://[^\s?]+\?)[^\s'\"]+", r"\1***"),
        (r"\b(bearer\s+)\S+", r"\1***"),
        (
            rf"({_SECRET}=|{_SECRET}['\"]: *|(?:api.?key|password): *)('[^']*'|\"[^\"]*\"|\S+)",
            r"\1***",
        ),
        (rf"(--[\w-]*{_SECRET}['\",]* +)\S+", r"\1***"),
        (r"\b(?:hf_[a-z0-9]{20,}|(?:sk|nvapi)-[\w-]{16,}|gh[pousr]_\w{20,})", "***"),
    )
]


def redacted(text: str, variables: Iterable[str] = ()) -> str:
    """Without what looks like a secret, or is the value of `variables` or of one named like it."""
    named = {name for name in os.environ if re.search(_SECRET, name, re.I)}
    values = {os.environ[name].strip() for name in named}
    values = {value for value in values if len(value) >= _SHORTEST}
    values |= {os.environ.get(name, "").strip() for name in variables} - {""}
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, "***").replace(quote(value, safe=""), "***")
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
