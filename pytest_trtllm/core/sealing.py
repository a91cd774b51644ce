"""Encrypting text so that only someone who has the request log behind it can read it.

The secret is a digest of the log's own content, so there is no key to keep or to lose. This uses
the standard library alone, as the scripts that `bisect` writes contain this file: HMAC-SHA256 of
the text is both the nonce and the integrity check, and SHAKE-256 gives the key stream. The same
text always gives the same result, so recording again does not change a file.
"""

from __future__ import annotations

import base64
import hashlib
import hmac
from pathlib import Path

_TAG_BYTES = 16


def seal(secret: str, text: str) -> str:
    """Return the text encrypted under the secret, in base64."""
    plain = text.encode()
    tag = _tag(secret, plain)
    return base64.b64encode(tag + _xor_with_key_stream(secret, tag, plain)).decode()


def unseal(secret: str, sealed: str) -> str:
    """Decrypt base64 data and return its text. Raise ValueError if the secret is the wrong one."""
    data = base64.b64decode(sealed)
    tag = data[:_TAG_BYTES]
    plain = _xor_with_key_stream(secret, tag, data[_TAG_BYTES:])
    if not hmac.compare_digest(tag, _tag(secret, plain)):
        raise ValueError("the data was encrypted for another request log")
    return plain.decode()


def secret_of_file(path: str, size: int) -> str:
    """Return an encryption secret that is derived from the first `size` bytes of a request log.

    The size is fixed so that the secret stays the same when the log grows.
    """
    with Path(path).open("rb") as file:
        return hashlib.sha256(b"request log\0" + file.read(size)).hexdigest()


def _tag(secret: str, plain: bytes) -> bytes:
    """Return the truncated HMAC of the plaintext, which is both its nonce and integrity check."""
    return hmac.digest(secret.encode(), plain, "sha256")[:_TAG_BYTES]


def _xor_with_key_stream(secret: str, tag: bytes, data: bytes) -> bytes:
    """Encrypt or decrypt the data, by XOR with the key stream that the secret and tag give."""
    stream = hashlib.shake_256(secret.encode() + tag).digest(len(data))
    return bytes(byte ^ mask for byte, mask in zip(data, stream, strict=True))
