"""Watch whole runs to their end, and then remove the files that none of them read."""

from __future__ import annotations

import sys
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...core.errors import ConfigError
from ...core.verdict import PASSED
from ...report.escapes import some
from ...report.results import Run
from ...report.sizes import size_text
from ...store.bundled import bundled
from ...store.files import writing
from ...store.references import Stored, file_name, files_in, read
from .demand import Stock, left_out


@dataclass
class Watched:
    """`tests` were collected, each from its file. Whole files may have been `skipped`."""

    status: int = 0
    run: Run = field(default_factory=Run)
    tests: dict[str, str] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    read: list[str] = field(default_factory=list)

    @property
    def missed(self) -> list[str]:
        passed = {result.test for result in self.run.results}
        passed -= {r.test for r in self.run.results if r.status not in (PASSED, "ran")}
        return sorted({*self.skipped, *self.tests} - passed)


@dataclass(frozen=True)
class _Usage:
    """`files` were read, on `backends`, by runs that began at `started`.

    Without a `config`, models that no test named may be those of runs with --trtllm-model.
    """

    files: list[Path]
    backends: set[str]
    config: bool
    started: float


def prune(stocks: Sequence[Stock], runs: Iterable[Watched], confirmed: bool) -> int:
    """Each config has a stock and a run. The first run has the project's own tests."""
    stock, in_force = stocks[0], [each.config for each in stocks]
    folder = stock.folders[0].resolve()
    if folder == bundled("references").resolve():
        raise ConfigError(f"{folder} holds the bundled references, which are never pruned")
    if not folder.is_relative_to(stock.root.resolve()):
        raise ConfigError(
            f"{folder} is outside the project, so others may use it; remove its files yourself"
        )
    if others := left_out(stock.configs, in_force):
        return _refuse(f"{some(others)} would be left out; give each config with --trtllm-config")
    usage = _Usage([], set(), all(in_force), time.time())
    for number, watched in enumerate(runs):
        if watched.status:
            return _refuse(f"the run ended with status {watched.status:d}; mend it first")
        if watched.missed:
            return _refuse(f"{some(watched.missed)} did not run and pass; prune where all can")
        if number == 0 and (files := left_out(stock.own_tests, watched.tests.values())):
            return _refuse(
                f"{some(files)} was not collected; run from the project's root, "
                "with testpaths that hold it"
            )
        usage.files.extend(map(Path, watched.read))
        usage.backends.update(result.backend for result in watched.run.results)
    _remove(*_unused(stock.folders[0], usage), confirmed)
    return 0


def _refuse(why: str) -> int:
    print(f"Nothing was pruned: {why}.", file=sys.stderr)
    return 1


def _remove(going: Sequence[Path], kept: Mapping[Path, str], confirmed: bool) -> None:
    for path, why in kept.items():
        print(f"kept {path}: {why}")
    for path in going:
        print(f"unused {path} ({size_text(path.stat().st_size)})", flush=True)
    if not going:
        print("Nothing to prune.")
    elif confirmed or _agreed("Remove what is unused? [y/N] "):
        for path in going:
            with writing(path):
                path.unlink(missing_ok=True)
            with suppress(OSError):
                path.parent.rmdir()
        print(f"Files removed: {len(going)}")
    else:
        print("Nothing was removed; --yes removes them without asking.")


def _agreed(question: str) -> bool:
    with suppress(EOFError):
        return sys.stdin.isatty() and input(question).strip().lower() in ("y", "yes")
    return False


def _unused(folder: Path, usage: _Usage) -> tuple[list[Path], dict[Path, str]]:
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


def _spared(stored: Stored, usage: _Usage, names: Collection[str]) -> str | None:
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
