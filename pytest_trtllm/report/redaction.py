"""Keeping tokens and keys out of what is printed and stored."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

from ..core.credentials import CUT_TOKEN, ISSUED_TOKEN, MASK, substitute
from ..core.verdict import Result
from .escapes import for_log

HIDDEN = MASK
# Shorter values would also match ordinary words and numbers.
_SHORTEST = 6
_SPECIAL_TOKENS = "".join(f"(?<!{name}_)" for name in ("bos", "eos", "pad", "unk", "sep", "end"))
_NAME = (
    rf"(?:{_SPECIAL_TOKENS}token|key|secret|passw(?:or)?d|passphrase|credentials?|auth"
    r"|authorization)(?![a-z0-9])"
)
_VALUE = r"""(?P<secret>'[^'\n]*'|"[^"\n]*"|\S+?(?=['"]?(?:\s|$)))"""
# Wherever they stand, these are secrets.
_SURE = [re.compile(r"://(?P<secret>[^\s/@]+:\S{1,300}|[^\s/]+)@"), ISSUED_TOKEN, CUT_TOKEN]
# A known value of this form is hidden even where an excerpt has only its first characters. Paths
# and words are not, as they share their beginnings with harmless text.
_RANDOM_VALUE = re.compile(r"(?=.{0,9}[0-9A-Z])(?=.{0,9}[a-z])[\w+=-]{16,}")
_SHORTEST_BEGINNING = 10
# These are in a log or a command, but a model that writes code may mean nothing by them.
_LIKELY = [
    re.compile(pattern, re.I)
    for pattern in (
        r"(?<![^\s=/'\"])(?P<secret>[^\s/:@='\"]+:[^\s/@]{1,300})@(?!sha256:)",
        r"://[^\s?]{1,2000}\?(?P<secret>[^\s'\"]+)",
        rf"\b(?:bearer|authorization: *basic)\s+{_VALUE}",
        rf"(?:{_NAME}=|{_NAME}['\"]: *|(?:api.?key|[a-z]_token|secret|password): *){_VALUE}",
        rf"(?<![\w-])--[\w-]{{0,60}}{_NAME}['\",]* +{_VALUE}",
    )
]


def _named_like_one(name: object) -> bool:
    return re.search(_NAME, str(name), re.I) is not None


class Secrets:
    """Knows secrets by their values, from the environment and `learn`, and others by their looks.

    The values of `variables` are secret however short they are.
    """

    def __init__(self, variables: Iterable[str] = ()) -> None:
        self._values = {os.environ.get(name, "").strip() for name in variables} - {""}
        self._longest_first = sorted(self._values, key=len, reverse=True)
        for name, value in os.environ.items():
            if _named_like_one(name):
                self._add(value)
            else:
                self._find(value, _SURE)

    def learn(self, value: Any, secret: bool = False) -> None:
        """From options or a command, so that it is known again without its name, as in a log."""
        if isinstance(value, Mapping):
            for key, item in value.items():
                self.learn(item, secret or _named_like_one(key))
        elif isinstance(value, list | tuple):
            for flag, item in zip((None, *value), value, strict=False):
                follows = isinstance(flag, str) and re.fullmatch(rf"-[\w-]*{_NAME}", flag, re.I)
                self.learn(item, secret or bool(follows))
        elif secret and isinstance(value, str):
            self._add(value)
            # As with api_key_env.
            self._add(os.environ.get(value, "") if value.isidentifier() else "")
        elif isinstance(value, str):
            self._find(value, (*_SURE, *_LIKELY))

    def _find(self, text: str, rules: Iterable[re.Pattern[str]]) -> None:
        for rule in rules:
            for found in rule.finditer(text):
                secret = found["secret"].strip("'\",")
                self._add(secret)
                if found[0].endswith("@"):
                    self._add(unquote(secret.partition(":")[2]))

    def _add(self, value: str) -> None:
        lines = (line.strip() for line in value.removeprefix("Bearer ").splitlines())
        for line in lines:
            if len(line) >= _SHORTEST and line not in self._values:
                encoded = quote(line, safe="", errors="replace")
                self._values |= {line, encoded, json.dumps(line)[1:-1], repr(line)[1:-1]}
                self._longest_first = sorted(self._values, key=len, reverse=True)

    def hide(self, text: str, *, likely: bool = True) -> str:
        """Without `likely`, only what is surely a secret goes: for a model's own text."""
        for value in self._longest_first:
            text = text.replace(value, HIDDEN)
        if len(text) < _SHORTEST:
            return text
        for value in self._longest_first:
            if value[:_SHORTEST_BEGINNING] in text and _RANDOM_VALUE.fullmatch(value):
                for end in range(len(value) - 1, _SHORTEST_BEGINNING - 1, -1):
                    text = text.replace(value[:end], HIDDEN)
        return substitute(text, (*_SURE, *_LIKELY) if likely else _SURE)

    def result(self, result: Result) -> Result:
        """The names of tests stay, as pytest prints them and merging goes by them."""
        unjudged = not result.gate
        return replace(
            result,
            device=self.hide(result.device),
            summary=self.hide(result.summary, likely=unjudged),
            details=[self.hide(line, likely=unjudged) for line in result.details],
            data=self._within(result.data, False),
            provenance=self._within(result.provenance, True),
        )

    def _within(self, value: Any, likely: bool, secret: bool = False) -> Any:
        if isinstance(value, str):
            return HIDDEN if secret and value else self.hide(value, likely=likely)
        if isinstance(value, list | tuple):
            return [self._within(item, likely, secret) for item in value]
        if isinstance(value, float | int | None):
            return value
        if not isinstance(value, Mapping):
            return self._within(str(value), likely, secret)
        return {
            key: self._within(item, likely, secret or (likely and _named_like_one(key)))
            for key, item in value.items()
        }


def redacted(text: str, variables: Iterable[str] = ()) -> str:
    """Fit to paste in public."""
    return for_log(_known(tuple(variables), tuple(os.environ.items())).hide(text))


@lru_cache(maxsize=1)
def _known(variables: Iterable[str], _environment: object) -> Secrets:
    return Secrets(variables)
