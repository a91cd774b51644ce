"""The base class of tasks that send a list of prompts, and helpers for their settings."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.frozen import FrozenMap
from ..core.generation import Prompt, Request
from ..core.pooling import SPEECH
from ..core.sampling import SamplingConfig
from ..core.spec import LLMSpec
from ..formats.prompts import PromptRow, read_prompts
from ..store.references import Reference
from .images import processor_hashes
from .lora.sources import UserAdapter, slots_for, with_slots
from .task import DATA, Context, Task, request_name

PathLike = str | os.PathLike[str]
# The setting `samples`: a number of rows, "all", or None for the file format's default.
Samples = int | str | None
_Self = TypeVar("_Self", bound="Prompted")


class Prompted(Task):
    """A task that makes one request of each of its prompt `rows`, with the row's LoRA adapter."""

    # The keys of a row that this task has no use for. A notice names them if a row has them.
    unused: Sequence[str] = ("expected", "keywords", "response_format")
    # The fingerprint of each request's adapter, once prepared. Empty if no request has one.
    contents: Sequence[str | None] = ()
    # What a reference depends on beyond the requests, if they have files, once prepared.
    processor_identity: Mapping[str, Any] = FrozenMap()
    # Whether the task's rows may have images or clips.
    takes_files = False
    # On the bundled texts, this makes the same task on the bundled clips.
    on_clips: Callable[[], Prompted] | None = None

    def __init__(self, rows: Sequence[PromptRow], name: str, sampling: SamplingConfig) -> None:
        check.text("name", name)
        self.name, self.rows = name, rows
        if any(row.audio for row in rows):
            self.model_kind = SPEECH
        self.request_log = next((row.logged.path for row in rows if row.logged), None)
        self.notices = notices(rows, *self.unused)
        self.requests = [
            Request(
                row.prompt,
                replace(sampling, max_new_tokens=row.max_new_tokens or sampling.max_new_tokens),
                adapter=row.lora_request,
                origin=row.origin,
                audio=row.audio,
                **row.template,
            )
            for row in rows
        ]
        if not self.takes_files and any(request.media for request in self.requests):
            raise ConfigError(
                f"{name} takes no images or audio; give such rows to drift, audit or similarity"
            )

    @classmethod
    def from_file(
        cls: type[_Self], path: PathLike, samples: Samples = None, **settings: Any
    ) -> _Self:
        """Return this task for the prompts in a file, named after the file by default.

        `samples` is how many of its rows to take, or "all". `settings` go to the constructor.
        """
        rows = read_prompts(Path(path), samples)
        settings.setdefault("name", f"{cls.gate}-{Path(path).stem}")
        return cls(rows, **settings)

    def planned(self, reference: Reference) -> Sequence[Request]:
        """Return this task's requests, one for each row of its reference."""
        return self.requests

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """Return the user's spec with LoRA slots for the adapters that the rows name, if any."""
        paths = sorted({row.lora_request.path for row in self.rows if row.lora_request})
        if not paths:
            return spec
        return with_slots(spec, slots_for([UserAdapter.read(Path(path)) for path in paths]))

    def prepare(self, context: Context) -> None:
        """Fingerprint any adapters and image processor, whose change makes a reference stale."""
        if any(request.media for request in self.requests):
            self.processor_identity = {"processor": processor_hashes(context)}
        adapters = [request.adapter for request in self.requests]
        fingerprints = {
            adapter: context.fingerprints.adapter(Path(adapter.path))
            for adapter in set(adapters)
            if adapter
        }
        self.contents = ()
        if fingerprints:
            self.contents = [fingerprints[adapter] if adapter else None for adapter in adapters]


def bundled_clips(max_new_tokens: int | None) -> list[PromptRow]:
    """Return the bundled clips' rows, each with enough tokens for it unless a number is given."""
    rows = read_prompts(DATA / "clips.jsonl")
    return [replace(row, max_new_tokens=max_new_tokens or row.max_new_tokens) for row in rows]


def prompt_rows(prompts: Sequence[Prompt | PromptRow]) -> list[PromptRow]:
    """Return the prompts as rows, with credentials masked in those that were not rows yet.

    Raise ConfigError for an empty list, or for one string in place of a list.
    """
    if isinstance(prompts, str) or not prompts:
        raise ConfigError(f"prompts is {prompts!r:.60}; give a list of at least one prompt")
    return [
        prompt if isinstance(prompt, PromptRow) else PromptRow(prompt).without_credentials()
        for prompt in prompts
    ]


def name_of(index: int, request: Request) -> str:
    """Return a request's name in reports. A logged one goes by its file and line, not its text."""
    if request.origin:
        return f"request {index} ({request.origin})"
    if request.media:
        return f"request {index} ({', '.join(Path(file.name).name for file in request.media)})"
    return request_name(index, request.prompt)


def notices(rows: Sequence[PromptRow], *unused: str) -> tuple[str, ...]:
    """Return what the user should know about how their prompt rows were read.

    That is which keys are ignored (those that no task reads, and those in `unused`), where
    credentials were masked, and any notices on the file itself.
    """
    ignored: Counter[str] = Counter()
    for row in rows:
        ignored.update(list(row.unread))
        ignored.update(key for key in unused if key in row.template or getattr(row, key, None))
    lines = []
    if ignored:
        listed = ", ".join(f"{key} (in {count} of {len(rows)})" for key, count in ignored.items())
        lines.append(f"these keys of the prompts are not used here: {listed}")
    masked = [row.origin or f"request {index}" for index, row in enumerate(rows) if row.masked]
    if masked:
        lines.append(
            f"credentials were replaced by *** in {len(masked)} of the {len(rows)} prompts before "
            f"they ran; the first is {masked[0]}"
        )
    lines += dict.fromkeys(notice for row in rows for notice in row.file_notices)
    return tuple(lines)


def prompts_path(base: Path, prompts: str | None, samples: Samples, bundled: str) -> Path:
    """Return the path of the file in a suite's setting `prompts`, or else of the `bundled` file.

    `base` is the config's folder. Raise ConfigError if `samples` is set without `prompts`.
    """
    if prompts is not None:
        return setting_path(base, "prompts", prompts)
    if samples is not None:
        raise ConfigError("samples is for a file of your own; give prompts too, or leave it out")
    return DATA / bundled


def optional_file_path(base: Path, file: str | None) -> Path | None:
    """Return the path in a suite's setting `file`, relative to the folder `base`; None if unset."""
    return None if file is None else setting_path(base, "file", file)


def setting_path(base: Path, name: str, value: object) -> Path:
    """Return the path in the setting `name`, resolved against the config's folder `base`.

    Raise ConfigError if `value` is not text.
    """
    check.text(name, value)
    return base / Path(str(value)).expanduser()
