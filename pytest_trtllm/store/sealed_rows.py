"""Keeping users' text out of the rows of references and baselines, which get committed.

On disk, the row of a logged request has a `prompt_digest` in place of its prompt's token ids. What
the model generated is `sealed`, since models repeat their prompts. Both depend on a secret that
is derived from all of the task's prompts, so a short prompt cannot be guessed from its digest.
In memory a row has these two fields and also the plain ones.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..core.credentials import holds_token
from ..core.frozen import digest, thaw
from ..core.sealing import seal, unseal

Row = Mapping[str, Any]
_GENERATED = ("ids", "text")


def prompt_digest(secret: str, token_ids: Sequence[int]) -> str:
    """Return what is stored for a logged prompt's token ids."""
    return digest([secret, token_ids], 32)


def sealed(row: Row, secret: str, *, logged: bool) -> Row:
    """Add the fields for the disk to a row that is logged, or whose text holds an API token."""
    generated = {name: row[name] for name in _GENERATED if name in row}
    is_private = logged or holds_token(str(row.get("text", "")))
    if "sealed" in row or not generated or not is_private:
        return row
    fields = {"sealed": seal(secret, json.dumps(thaw(generated), separators=(",", ":")))}
    if logged and "prompt" in row:
        fields["prompt_digest"] = prompt_digest(secret, row["prompt"])
    return {**row, **fields}


def as_stored(row: Row) -> Row:
    """Return the row as it is written and checksummed: a sealed one without its plain fields."""
    if "sealed" not in row:
        return row
    plain = (*_GENERATED, "prompt") if "prompt_digest" in row else _GENERATED
    return {name: value for name, value in row.items() if name not in plain}


def opened(row: Row, secret: str) -> Row:
    """Return a stored row with what was generated. Its prompt's ids need a tokenizer too."""
    return {**row, **json.loads(unseal(secret, row["sealed"]))} if "sealed" in row else row
