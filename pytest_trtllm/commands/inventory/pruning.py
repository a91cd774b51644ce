"""Which files may go, after runs that were watched to their end."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import ConfigError
from ...store.bundled import bundled
from ...store.references import Stored, file_name, files_in, read


@dataclass(frozen=True)
class Usage:
    """`files` were read, on `backends`, by runs that began at `started`.

    Without a `config`, models that no test named may be those of runs with --trtllm-model.
    """

    files: Collection[Path]
    backends: Collection[str]
    config: bool
    started: float


def unused(folder: Path, usage: Usage) -> tuple[list[Path], dict[Path, str]]:
    """The files that may go, and why the other unused ones stay."""
    going, kept = [], {}
    used = {path.resolve() for path in usage.files}
    names = {f"{path.parent.name}/{path.name}" for path in usage.files}
    for path in files_in(folder):
        if path.resolve() in used:
            continue
        why: str | None = "it cannot be read"
        with suppress(ConfigError):
            why = _spared(read(path), usage, names)
        if path.is_symlink() or path.parent.is_symlink():
            why = "it is a link, to what others may use"
        if why:
            kept[path] = why
        else:
            going.append(path)
    # A baseline is nothing without its reference.
    needed = {path.parent: [p.name for p in kept if p.parent == path.parent] for path in going}
    for path in list(going):
        if any(name.startswith(f"{path.stem}.") for name in needed[path.parent]):
            going.remove(path)
            kept[path] = "a baseline of it stays"
    return going, kept


def _spared(stored: Stored, usage: Usage, names: Collection[str]) -> str | None:
    if stored.path.stat().st_mtime > usage.started:
        return "it was written during the run"
    if not usage.config and not any(n.startswith(f"{stored.path.parent.name}/") for n in names):
        return "no config is in force, and no test names its model"
    if not stored.baseline:
        return None
    backend, reference = stored.reference.provenance.get("backend"), file_name(stored.key)
    if reference not in names:
        return "it is for a bundled suite" if (bundled("references") / reference).exists() else None
    return None if backend in usage.backends else f"no test ran on {backend}"
