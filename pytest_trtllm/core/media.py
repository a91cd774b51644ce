"""An encoded image or audio file that is part of a request.

An engine gets the file itself, so that its own decoding, resizing and resampling are under test.
A file comes from this machine or from a data URL. A remote URL is never fetched.
"""

from __future__ import annotations

import base64
import binascii
import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote, urlsplit

from . import input_limits
from .contents import read_bytes
from .errors import ConfigError

IMAGE, AUDIO = "image", "audio"
# A model's folder says in either of these files how such a file becomes its input.
PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
# How each format's files begin. A file's name says nothing that an engine would go by.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/bmp": rb"BM",
    "image/tiff": rb"II\*\x00|MM\x00\*",
    "audio/wav": rb"RIFF....WAVE",
    "audio/flac": rb"fLaC",
    "audio/ogg": rb"OggS",
    "audio/mpeg": rb"ID3|\xff[\xe0-\xfe]",
}
_URL_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_LONGEST_PATH = 4096


@dataclass(frozen=True)
class Media:
    """The bytes of an image or audio file, whose format is one that engines take.

    `kind` is "image" or "audio". `name` is what messages call the file, and plays no part in
    comparing requests. References store the `digest` alone.
    """

    kind: str
    data: bytes
    name: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        if not self.name:
            object.__setattr__(self, "name", f"the {self.kind} {self.digest[:12]}")
        if len(self.data) > input_limits.MEDIA_BYTES:
            limit = input_limits.MEDIA_BYTES // input_limits.MIB
            raise ConfigError(f"{self.name} is larger than {limit} MiB; give a smaller file")
        if not self.mime_type.startswith(f"{self.kind}/"):
            raise ConfigError(
                f"{self.name} is not in one of the {self.kind} formats "
                f"{', '.join(formats_of(self.kind))}; convert it, or copy it again if it is damaged"
            )

    @classmethod
    def of(cls, kind: str, source: Any) -> Media:
        """Return the file that `source` gives: as a path, a `file:` or `data:` URL, or bytes.

        A remote URL, an unreadable file and a file of another kind are ConfigErrors.
        """
        if isinstance(source, Media):
            return source if source.kind == kind else cls(kind, source.data, source.name)
        source = path_or_bytes(kind, source)
        if isinstance(source, bytes):
            return cls(kind, source)
        return cls(kind, read_bytes(source, input_limits.MEDIA_BYTES), str(source))

    def __repr__(self) -> str:
        # The oracle's journal keys its results by the repr of a request.
        return f"Media({self.kind!r}, sha256={self.digest})"

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the file, in hexadecimal."""
        return hashlib.sha256(self.data).hexdigest()

    @cached_property
    def mime_type(self) -> str:
        """The file's format, such as "image/png", going by its first bytes. Empty if unknown."""
        for mime_type, signature in _SIGNATURES.items():
            if re.match(signature, self.data, re.DOTALL):
                return mime_type
        return ""

    @property
    def data_url(self) -> str:
        """The file as a data URL, in which form servers take it."""
        return f"data:{self.mime_type};base64,{base64.b64encode(self.data).decode()}"


def formats_of(kind: str) -> list[str]:
    """Return the names of the formats that files of this kind may have, such as "PNG"."""
    prefix = f"{kind}/"
    return [name.removeprefix(prefix).upper() for name in _SIGNATURES if name.startswith(prefix)]


def path_or_bytes(kind: str, source: Any, base: Path | None = None) -> Path | bytes:
    """Return the path of the file that `source` names, or the bytes that it contains.

    A relative path starts from `base`, or else from the working directory. No file is read.
    """
    if isinstance(source, Media):
        return source.data
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str | os.PathLike) or not source:
        raise ConfigError(
            f"an {kind} is given as {type(source).__name__}; give the path of a file, a data URL "
            "or the file's bytes"
        )
    location = os.fsdecode(source)
    if location[:5].lower() == "data:":
        return _data_of_url(kind, location)
    return (base or Path()) / _local_path(kind, location)


def _data_of_url(kind: str, url: str) -> bytes:
    """Return the bytes in a base64 data URL. The error for any other does not quote the URL."""
    header, _, payload = url.partition(",")
    try:
        if header.lower().endswith(";base64"):
            return base64.b64decode("".join(payload.split()), validate=True)
    except (binascii.Error, ValueError):
        pass
    raise ConfigError(
        f"the data URL of an {kind} is not valid base64; write it as data:TYPE;base64,DATA, and "
        "check that it was not cut off"
    )


def _local_path(kind: str, location: str) -> Path:
    """Return the path that a location names on this machine, or raise a ConfigError."""
    if location.lower().startswith(("file:///", "file://localhost/")):
        return Path(unquote(urlsplit(location).path))
    if scheme := _URL_SCHEME.match(location):
        # The rest of a URL may have a signature or somebody's name in it.
        raise ConfigError(
            f"an {kind} is given by a remote URL ({scheme[0]:.20}...), which is never fetched; "
            "download the file and give its path, or give a data URL"
        )
    if len(location) > _LONGEST_PATH:
        raise ConfigError(
            f"an {kind} is given as {len(location):,} characters that are no path; if they are "
            "base64, put data:;base64, before them"
        )
    return Path(location).expanduser()


def media_files(kind: str, sources: Any) -> tuple[Media, ...]:
    """Return the files that a list of sources gives, or that a single source does."""
    if not isinstance(sources, list | tuple):
        sources = [sources]
    input_limits.at_most(len(sources), input_limits.MEDIA_FILES, f"{kind} files", "a request")
    return tuple(Media.of(kind, source) for source in sources)


# Fields that take whatever `Media.of` does, alone or in a list, and then hold Media.
ImageFiles = Annotated[Sequence[Media], lambda _, sources: media_files(IMAGE, sources)]
AudioFiles = Annotated[Sequence[Media], lambda _, sources: media_files(AUDIO, sources)]
