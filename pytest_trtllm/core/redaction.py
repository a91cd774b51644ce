"""Keeps API keys, tokens and passwords out of everything that is printed or stored."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

from .credentials import CUT_TOKEN, ISSUED_TOKEN, MASK, mask_matches
from .verdict import Result

# Shorter values would also match ordinary words and numbers.
_SHORTEST_SECRET = 6
_NOT_A_SPECIAL_TOKEN = "".join(
    f"(?<!{name}_)" for name in ("bos", "eos", "pad", "unk", "sep", "end")
)
_SECRET_NAME = (
    rf"(?:{_NOT_A_SPECIAL_TOKEN}token|key|secret|passw(?:or)?d|passphrase|credentials?|auth"
    r"|authorization)(?![a-z0-9])"
)
_VALUE = r"""(?P<secret>'[^'\n]*'|"[^"\n]*"|\S+?(?=['"]?(?:\s|$)))"""
# These match secrets wherever they appear.
_CERTAIN_PATTERNS = [
    re.compile(r"://(?P<secret>[^\s/@]+:\S{1,300}|[^\s/]+)@"),
    ISSUED_TOKEN,
    CUT_TOKEN,
]
# These match secrets in a log or a command, but also harmless code that a model has written.
_LIKELY_PATTERNS = [
    re.compile(pattern, re.I)
    for pattern in (
        r"(?<![^\s=/'\"])(?P<secret>[^\s/:@='\"]+:[^\s/@]{1,300})@(?!sha256:)",
        r"://[^\s?]{1,2000}\?(?P<secret>[^\s'\"]+)",
        rf"\b(?:bearer|authorization: *basic)\s+{_VALUE}",
        rf"(?:{_SECRET_NAME}=|{_SECRET_NAME}['\"]: *"
        rf"|(?:api.?key|[a-z]_token|secret|password): *){_VALUE}",
        rf"(?<![\w-])--[\w-]{{0,60}}{_SECRET_NAME}['\",]* +{_VALUE}",
    )
]
_ALL_PATTERNS = [*_CERTAIN_PATTERNS, *_LIKELY_PATTERNS]
# A known value of this form is hidden even where an excerpt has only its first characters. Paths
# and words are not, as they share their beginnings with harmless text.
_RANDOM_VALUE = re.compile(r"(?=.{0,9}[0-9A-Z])(?=.{0,9}[a-z])[\w+=-]{16,}")
_SHORTEST_PREFIX = 10
# This many characters of a server's API key are hidden even where the rest was cut off.
_API_KEY_PREFIX = 16


class Secrets:
    """Masks secrets in texts and results. It recognises them by their value or by their form.

    Values come from the environment and from `learn`. The values of the environment variables named
    in `variables`, and `api_key`, are secret however short they are.
    """

    def __init__(self, variables: Iterable[str] = (), *, api_key: str = "") -> None:
        self._api_key_pattern = _any_spelling(api_key) if api_key else None
        self._values = {os.environ.get(name, "").strip() for name in variables} - {""}
        self._longest_first = sorted(self._values, key=len, reverse=True)
        for name, value in os.environ.items():
            if _is_secret_name(name):
                self._remember(value)
            else:
                self._remember_matches(value, _CERTAIN_PATTERNS)

    def learn(self, value: Any, secret: bool = False) -> None:
        """Remember the secrets in options or a command, to hide them later without their names.

        With `secret`, every string in the value is one.
        """
        if isinstance(value, Mapping):
            for key, item in value.items():
                self.learn(item, secret or _is_secret_name(key))
        elif isinstance(value, list | tuple):
            for previous, item in zip((None, *value), value, strict=False):
                self.learn(item, secret or _is_secret_flag(previous))
        elif secret and isinstance(value, str):
            self._remember(value)
            # It may name the environment variable that has the secret, as api_key_env does.
            if value.isidentifier():
                self._remember(os.environ.get(value, ""))
        elif isinstance(value, str):
            self._remember_matches(value, _ALL_PATTERNS)

    def hide_api_key(self, text: str) -> str:
        """Return the text with `api_key` masked, even if escaped or cut short, and nothing else."""
        return self._api_key_pattern.sub(MASK, text) if self._api_key_pattern else text

    def hide(self, text: str, *, likely: bool = True) -> str:
        """Return the text with the known secret values, and what looks like a secret, masked.

        `likely=False` is for a model's own output: it leaves text such as `password=example`, which
        is only probably a secret.
        """
        text = self.hide_api_key(text)
        for value in self._longest_first:
            text = text.replace(value, MASK)
        if len(text) < _SHORTEST_SECRET:
            return text
        for value in self._longest_first:
            if value[:_SHORTEST_PREFIX] in text and _RANDOM_VALUE.fullmatch(value):
                for end in range(len(value) - 1, _SHORTEST_PREFIX - 1, -1):
                    text = text.replace(value[:end], MASK)
        return mask_matches(text, _ALL_PATTERNS if likely else _CERTAIN_PATTERNS)

    def result(self, result: Result) -> Result:
        """Return a copy of a check's result with the secrets masked in its texts and data.

        The names of tests stay, as pytest prints them and merging matches results by them.
        """
        # A verdict quotes the model's output, whereas an error may quote a log or a command.
        has_no_verdict = not result.gate
        return replace(
            result,
            device=self.hide(result.device),
            summary=self.hide(result.summary, likely=has_no_verdict),
            details=[self.hide(line, likely=has_no_verdict) for line in result.details],
            data=self._hide_nested(result.data, likely=False),
            provenance=self._hide_nested(result.provenance, likely=True),
        )

    def _remember_matches(self, text: str, patterns: Iterable[re.Pattern[str]]) -> None:
        """Remember as a secret value whatever one of the patterns finds in the text."""
        for pattern in patterns:
            for match in pattern.finditer(text):
                secret = match["secret"].strip("'\",")
                self._remember(secret)
                if match[0].endswith("@"):
                    password = secret.partition(":")[2]
                    self._remember(unquote(password))

    def _remember(self, value: str) -> None:
        """Remember each long enough line of a secret, as it is and as URLs or JSON escape it."""
        lines = (line.strip() for line in value.removeprefix("Bearer ").splitlines())
        for line in lines:
            if len(line) >= _SHORTEST_SECRET and line not in self._values:
                url_encoded = quote(line, safe="", errors="replace")
                self._values |= {line, url_encoded, json.dumps(line)[1:-1], repr(line)[1:-1]}
                self._longest_first = sorted(self._values, key=len, reverse=True)

    def _hide_nested(self, value: Any, *, likely: bool, secret: bool = False) -> Any:
        """Return a copy of a nested value with `hide` applied to every string in it.

        With `secret`, or with `likely` under a key that is named like a secret, strings are masked
        whole.
        """
        if isinstance(value, str):
            return MASK if secret and value else self.hide(value, likely=likely)
        if isinstance(value, list | tuple):
            return [self._hide_nested(item, likely=likely, secret=secret) for item in value]
        if isinstance(value, float | int | None):
            return value
        if not isinstance(value, Mapping):
            return self._hide_nested(str(value), likely=likely, secret=secret)
        masked = {}
        for key, item in value.items():
            is_secret = secret or (likely and _is_secret_name(key))
            masked[key] = self._hide_nested(item, likely=likely, secret=is_secret)
        return masked


def environment_secrets(variables: Iterable[str] = ()) -> Secrets:
    """Return a shared `Secrets` for the current environment. Do not call `learn` on it."""
    return _cached_secrets(tuple(variables), tuple(os.environ.items()))


@lru_cache(maxsize=1)
def _cached_secrets(variables: Iterable[str], _environment: object) -> Secrets:
    """Return a `Secrets` that is reused until the variables or the environment change."""
    return Secrets(variables)


def _is_secret_name(name: object) -> bool:
    """Return whether a variable or an option is named like a secret, as HF_TOKEN is."""
    return re.search(_SECRET_NAME, str(name), re.I) is not None


def _is_secret_flag(word: object) -> bool:
    """Return whether a word of a command is a flag that a secret follows, such as --api-key."""
    return isinstance(word, str) and bool(re.fullmatch(rf"-[\w-]*{_SECRET_NAME}", word, re.I))


def _any_spelling(key: str) -> re.Pattern[str]:
    """Return a pattern for a key or its start, as it is or as JSON, a URL or `repr` escapes it."""
    characters = [
        rf"(?:\\{{0,3}}{re.escape(char)}|(?i:%{ord(char):02x}|\\{{1,2}}u{ord(char):04x}))"
        for char in key
    ]
    required = characters[:_API_KEY_PREFIX]
    optional = [f"{character}?" for character in characters[_API_KEY_PREFIX:]]
    return re.compile("".join(required + optional))
