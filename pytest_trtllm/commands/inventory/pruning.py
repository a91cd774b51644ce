"""Watch whole runs to their end, and then remove the files that none of them read."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...core.errors import ConfigError
from ...core.verdict import PASSED
from ...report.results import Run
from ...report.wording import size_text, some
from ...store.bundled import bundled
from ...store.files import writing
from ...store.references import file_name, files_in, read
from . import Stock, left_out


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
    started, finished = time.time(), list[Watched]()
    for watched in runs:
        if watched.status:
            return _refuse(f"the run ended with status {watched.status:d}; make it pass first")
        if watched.missed:
            return _refuse(f"{some(watched.missed)} did not run and pass; prune where all can")
        if not finished and (files := left_out(stock.own_tests, watched.tests.values())):
            return _refuse(
                f"{some(files)} was not collected; run from the project's root, "
                "with testpaths that hold it"
            )
        finished.append(watched)
    _remove(*_unused(stock.folders[0], finished, started, all(in_force)), confirmed)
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


def _unused(
    folder: Path, runs: Sequence[Watched], started: float, has_config: bool
) -> tuple[list[Path], dict[Path, str]]:
    """The files that may go, and why the other unused ones stay."""
    files = [Path(name) for watched in runs for name in watched.read]
    used, names = {p.resolve() for p in files}, {f"{p.parent.name}/{p.name}" for p in files}
    backends = {result.backend for watched in runs for result in watched.run.results}

    def spared(path: Path) -> str | None:
        if path.is_symlink() or path.parent.is_symlink():
            return "it is a link, to what others may use"
        try:
            stored = read(path)
        except ConfigError:
            return "it cannot be read"
        if path.stat().st_mtime > started:
            return "it was written during the run"
        # Its model may be that of runs with --trtllm-model.
        if not has_config and path.parent.name not in (file.parent.name for file in files):
            return "no config is in force, and no test names its model"
        if not stored.baseline:
            return None
        backend, name = stored.reference.provenance.get("backend"), file_name(stored.key)
        if name not in names:
            return "it is for a bundled suite" if (bundled("references") / name).exists() else None
        return None if backend in backends else f"no test ran on {backend}"

    unused = {path: spared(path) for path in files_in(folder) if path.resolve() not in used}
    kept = {path: why for path, why in unused.items() if why}
    # A baseline is nothing without its reference.
    for path in unused:
        if path not in kept and any(str(k).startswith(f"{path.with_suffix('')}.") for k in kept):
            kept[path] = "a baseline of it stays"
    return [path for path in unused if path not in kept], kept
