"""Recognising credentials in prompts and in a model's output, and masking them.

A masked prompt is part of a reference's fingerprint. These rules therefore read nothing from the
environment, and a change to them makes the references of the prompts that it affects stale.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

MASK = "***"

# In JSON inside a string, a token can directly follow the letter of an escape such as \n.
_TOKEN_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))"
_TOKEN_FORMATS = (
    r"hf_[A-Za-z0-9]{20,}",
    # The digit or capital sets a key apart from a name such as sk-learn-compatible-estimator.
    r"(?:sk|nvapi|glpat|xox[abprs])-(?=[\w-]{0,200}[0-9A-Z])[\w-]{16,}",
    r"(?:gh[pousr]|github_pat|[sr]k_live)_\w{20,}",
    r"(?:AKIA|ASIA)[0-9A-Z]{16}",
    r"AIza[\w-]{35}",
    r"eyJ[\w-]{8,500}\.eyJ[\w-]{8,}\.[\w-]*",
    r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----(?:[\w+/=\s]|\\[nr])*(?:-----END [A-Z ]{0,41}-----)?",
)
# Tokens whose issuers give them a recognisable form.
ISSUED_TOKEN = re.compile(f"{_TOKEN_START}(?P<secret>{'|'.join(_TOKEN_FORMATS)})", re.ASCII)
# The start of such a token, where an excerpt or a model's output ends in the middle of it.
_TOKEN_BEGINNING = (
    rf"{_TOKEN_START}(?P<secret>(?:hf_|sk-|nvapi-|glpat-|xox[abprs]-|gh[pousr]_|github_pat_)"
    r"(?=[a-z-]{0,20}[0-9A-Z])[\w-]{4,40})"
)
CUT_TOKEN = re.compile(rf"{_TOKEN_BEGINNING}(?=\.\.\.)", re.ASCII)

_PASSWORD = r"(?:passw(?:or)?d|passphrase|pwd)"
_KEY = r"(?:(?:api|access|secret|private|license)[ _-]?key|secret|token)"
_QUOTE = r"""(?:\\?['"`])?"""
_ASSIGNMENT = rf"{_QUOTE} {{0,3}}[:=] {{0,3}}{_QUOTE}"
# Without quotes, backslashes and brackets, so that JSON and code keep their structure.
_CHARACTER = r"""[^\s'"`\\(){}\[\]<>]"""
_VALUE = rf"(?P<secret>{_CHARACTER}{{6,500}})(?!{_CHARACTER}|[(\[])"
_HAS_DIGIT = rf"(?={_CHARACTER}{{0,200}}\d)"
_IN_CONTEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"""://[^\s/@:'"\\]{0,200}:(?P<secret>[^\s/'"\\]{1,300})@""",
        rf"authorization{_ASSIGNMENT}(?:basic|bearer|token) {_VALUE}",
        rf"\bbearer {_HAS_DIGIT}{_VALUE}",
        rf"{_PASSWORD}{_ASSIGNMENT}{_VALUE}",
        # "The password is incorrect" contains no password.
        rf"{_PASSWORD} (?:is|was):? {_QUOTE}(?![a-z]+[.,;!?]?(?!{_CHARACTER})){_VALUE}",
        rf"{_KEY}(?:{_ASSIGNMENT}| (?:is|was):? {_QUOTE}){_HAS_DIGIT}{_VALUE}",
    )
]
_CREDENTIAL_NAME = re.compile(rf"(?:{_PASSWORD}|{_KEY}|authorization)$", re.IGNORECASE)


def mask_matches(text: str, patterns: Iterable[re.Pattern[str]]) -> str:
    """Return the text with `***` in place of the group named `secret` of each pattern's matches."""
    for pattern in patterns:
        text = pattern.sub(_without_secret, text)
    return text


def _without_secret(match: re.Match[str]) -> str:
    """Return the text of one regex match, with `***` in place of its group named `secret`."""
    start, end = (position - match.start() for position in match.span("secret"))
    return match[0][:start] + MASK + match[0][end:]


def contains_token(output: str) -> bool:
    """Return whether a model's output has an API token, or ends with the start of one."""
    return bool(ISSUED_TOKEN.search(output) or CUT_TOKEN.search(f"{output}..."))


def mask_tokens(value: Any) -> Any:
    """Return a string or JSON value with API tokens of well-known formats replaced by `***`.

    This is for prompts that were written as tests. There `password="example"` is most likely a
    piece of code, and stays.
    """
    return _map_strings(value, lambda _, text: mask_matches(text, [ISSUED_TOKEN]))


def mask_credentials(value: Any) -> Any:
    """Return a string or JSON value with API tokens, passwords and keys replaced by `***`.

    A password or key is recognised by the words before it, or by the name of its JSON field. This
    is for logged requests, into which people paste real credentials.
    """

    def mask(name: str, text: str) -> str:
        """Mask the whole text if its field's name means a credential, and else those within it."""
        if text and _CREDENTIAL_NAME.search(name):
            return MASK
        return mask_matches(text, [ISSUED_TOKEN, *_IN_CONTEXT])

    return _map_strings(value, mask)


def _map_strings(value: Any, change: Callable[[str, str], str], name: str = "") -> Any:
    """Return a copy of a JSON value in which each string is replaced by `change(key, string)`.

    The key is that of the mapping entry whose value the string is. It is `name` for `value`
    itself, and empty for an item of a list.
    """
    if isinstance(value, str):
        return change(name, value)
    if isinstance(value, Mapping):
        return {key: _map_strings(item, change, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value
