"""Tasks that are a list of prompts."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.generation import Prompt, Request
from ..core.sampling import SamplingConfig
from ..core.spec import LLMSpec
from ..formats.prompts import PromptRow, read_prompts
from ..store.references import Reference
from .lora.sources import Given, room_for, with_room
from .task import DATA, Context, Task, request_name

PathLike = str | os.PathLike[str]
Samples = int | str | None
_Self = TypeVar("_Self", bound="Prompted")


class Prompted(Task):
    """Gives the engine room for the adapters of its `rows`, and its reference their `contents`."""

    # The keys of a row that it has no use for.
    unused: Sequence[str] = ("expected", "keywords", "response_format")
    contents: Sequence[str | None] = ()

    def __init__(self, rows: Sequence[PromptRow], name: str, sampling: SamplingConfig) -> None:
        check.text("name", name)
        self.name, self.rows = name, rows
        self.request_log = next((row.logged.path for row in rows if row.logged), None)
        self.notices = notices(rows, *self.unused)
        self.requests = [
            Request(
                row.prompt,
                replace(sampling, max_new_tokens=row.max_new_tokens or sampling.max_new_tokens),
                adapter=row.lora_request,
                origin=row.origin,
                **row.template,
            )
            for row in rows
        ]

    @classmethod
    def from_file(
        cls: type[_Self], path: PathLike, samples: Samples = None, **settings: Any
    ) -> _Self:
        rows = read_prompts(Path(path), samples)
        return cls(rows, **{"name": f"{cls.gate}-{Path(path).stem}", **settings})

    def planned(self, reference: Reference) -> Sequence[Request]:
        return self.requests

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        paths = sorted({row.lora_request.path for row in self.rows if row.lora_request})
        return with_room(spec, room_for([Given.at(Path(p)) for p in paths])) if paths else spec

    def prepare(self, context: Context) -> None:
        adapters = [request.adapter for request in self.requests]
        prints = {a: context.fingerprints.adapter(Path(a.path)) for a in set(adapters) if a}
        self.contents = [prints[one] if one else None for one in adapters] if prints else ()


def prompt_rows(prompts: Sequence[Prompt | PromptRow]) -> list[PromptRow]:
    if isinstance(prompts, str) or not prompts:
        raise ConfigError(f"prompts is {prompts!r:.60}; give a list of at least one prompt")
    return [p if isinstance(p, PromptRow) else PromptRow(p).without_credentials() for p in prompts]


def name_of(index: int, request: Request) -> str:
    """Return a request's name in reports. A logged one goes by its file and line, not its text."""
    if request.origin:
        return f"request {index} ({request.origin})"
    return request_name(index, request.prompt)


def notices(rows: Sequence[PromptRow], *unused: str) -> tuple[str, ...]:
    """Names the keys that no task reads, and those of the `unused` fields that rows have."""
    counts: Counter[str] = Counter()
    for row in rows:
        stated = (name for name in unused if name in row.template or getattr(row, name, None))
        counts.update([*row.unread, *stated])
    named = ", ".join(f"{key} (in {count} of {len(rows)})" for key, count in counts.items())
    lines = [f"these keys of the prompts are not used here: {named}"] if named else []
    if masked := [row.origin or f"request {n}" for n, row in enumerate(rows) if row.masked]:
        lines.append(
            f"credentials were replaced by *** in {len(masked)} of the {len(rows)} prompts before "
            f"they ran; the first is {masked[0]}"
        )
    lines += dict.fromkeys(notice for row in rows for notice in row.file_notices)
    return tuple(lines)


def chosen(base: Path, prompts: str | None, samples: Samples, bundled: str) -> Path:
    """The file that a suite's setting `prompts` names, or else one of ours."""
    if prompts is None and samples is not None:
        raise ConfigError("samples is for a file of your own; give prompts too, or leave it out")
    return DATA / bundled if prompts is None else anchored(base, "prompts", prompts)


def own_file(base: Path, file: str | None) -> Path | None:
    return None if file is None else anchored(base, "file", file)


def anchored(base: Path, name: str, value: object) -> Path:
    """A path from a suite's settings, which is relative to the config file."""
    check.text(name, value)
    return base / Path(str(value)).expanduser()
