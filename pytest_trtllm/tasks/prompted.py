"""Tasks that are a list of prompts."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.generation import Prompt
from ..formats.prompts import PromptRow, read_prompts

PathLike = str | os.PathLike[str]


def prompt_rows(prompts: Sequence[Prompt | PromptRow]) -> list[PromptRow]:
    if isinstance(prompts, str) or not prompts:
        raise ConfigError(f"prompts is {prompts!r:.60}; give a list of at least one prompt")
    return [p if isinstance(p, PromptRow) else PromptRow(p) for p in prompts]


def notices(rows: Sequence[PromptRow], *unused: str) -> tuple[str, ...]:
    """Names the keys that no task reads, and those of the `unused` fields that rows have."""
    counts: Counter[str] = Counter()
    for row in rows:
        stated = {**vars(row), **row.template}
        counts.update([*row.unread, *(name for name in unused if stated.get(name))])
    named = ", ".join(f"{key} (in {count} of {len(rows)})" for key, count in counts.items())
    return (f"these keys of the prompts are not used here: {named}",) if named else ()


def from_file(path: PathLike, kind: str) -> tuple[list[PromptRow], str]:
    """The file's prompts, and a name for a task on them."""
    return read_prompts(Path(path)), f"{kind}-{Path(path).stem}"


def anchored(base: Path, name: str, value: object) -> Path:
    """A path from a suite's settings, which is relative to the config file."""
    check.text(name, value)
    return base / Path(str(value)).expanduser()
