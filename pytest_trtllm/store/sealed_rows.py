"""Keeping users' text out of the rows of references and baselines, which get committed.

On disk, the row of a logged request has a `prompt_digest` in place of its prompt's token ids. What
the model generated is encrypted into the field `sealed`, since models repeat their prompts. Both
depend on a secret that is derived from all of the task's prompts, so a short prompt cannot be
guessed from its digest. In memory a row has these two fields and also the plain ones.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..core.credentials import contains_token
from ..core.frozen import digest, thaw
from ..core.sealing import seal, unseal

StoredRow = Mapping[str, Any]
_GENERATED = ("ids", "text", "vectors", "probes")  # A text can be worked out from its embedding.


def prompt_digest(secret: str, token_ids: Sequence[int]) -> str:
    """Return the keyed digest that is stored in place of a logged prompt's token ids."""
    return digest([secret, token_ids], 32)


def sealed(row: StoredRow, secret: str, *, logged: bool) -> StoredRow:
    """Return a private row with an encrypted copy of its output added, and any other unchanged.

    A row is private if its request is `logged`, or if its text contains an API token. A logged
    row also gets a digest of its prompt. The plain fields stay until the row is written.
    """
    generated = {name: row[name] for name in _GENERATED if name in row}
    is_private = logged or contains_token(str(row.get("text", "")))
    if "sealed" in row or not generated or not is_private:
        return row
    fields = {"sealed": seal(secret, json.dumps(thaw(generated), separators=(",", ":")))}
    if logged and "prompt" in row:
        fields["prompt_digest"] = prompt_digest(secret, row["prompt"])
    return {**row, **fields}


def as_stored(row: StoredRow) -> StoredRow:
    """Return a row as it is written to disk and checksummed.

    A row with encrypted output loses the plain fields that this replaces. Any other is unchanged.
    """
    if "sealed" not in row:
        return row
    plain = (*_GENERATED, "prompt") if "prompt_digest" in row else _GENERATED
    return {name: value for name, value in row.items() if name not in plain}


def decrypted(row: StoredRow, secret: str) -> StoredRow:
    """Return a stored row with its generated ids and text decrypted, if they are encrypted.

    A logged prompt's token ids are not restored here, as that takes the log and a tokenizer.
    """
    if "sealed" not in row:
        return row
    return {**row, **json.loads(unseal(secret, row["sealed"]))}
