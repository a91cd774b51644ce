"""The `references` command: what is stored, what an accept would change, and what is unused."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ProjectFiles:
    """A project's folders of references, and everything in the project that may read them.

    Attributes:
        root: The project's root folder.
        folders: The folders that are searched for references. New files go into the first.
        config: The config file in force, or None.
        configs: Every config file that was found in the project.
        own_tests: The project's own test files that may use references.
    """

    root: Path
    folders: Sequence[Path]
    config: Path | None
    configs: Sequence[Path]
    own_tests: Sequence[Path]


def paths_not_in(paths: Iterable[Path], covered: Iterable[Path | str | None]) -> list[str]:
    """Return, as strings without repeats, the paths that do not resolve to a `covered` one."""
    real_paths = {Path(path).resolve() for path in covered if path}
    return list(dict.fromkeys(str(path) for path in paths if path.resolve() not in real_paths))
