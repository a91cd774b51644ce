"""Watches whole test runs to their end, and then removes the references that none of them read."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...core.errors import ConfigError
from ...core.verdict import PASSED
from ...report.results import RunResults
from ...report.wording import short_list, size_text
from ...store.bundled import bundled
from ...store.files import explaining_write_errors
from ...store.references import file_name, files_in, read
from . import ProjectFiles, paths_not_in


@dataclass
class ObservedRun:
    """What was observed of one pytest run.

    Attributes:
        status: pytest's exit status.
        tests: The file of each collected test, by the test's id.
        skipped: The files that were skipped whole at collection.
        read: The paths of the references and baselines that the run read.
    """

    status: int = 0
    run: RunResults = field(default_factory=RunResults)
    tests: dict[str, str] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    read: list[str] = field(default_factory=list)

    @property
    def not_passed(self) -> list[str]:
        """The skipped files, and the collected tests that did not run or did not wholly pass."""
        results = self.run.results
        passed = {result.test for result in results}
        passed -= {result.test for result in results if result.status not in (PASSED, "ran")}
        return sorted({*self.skipped, *self.tests} - passed)


def prune(stocks: Sequence[ProjectFiles], runs: Iterable[ObservedRun], confirmed: bool) -> int:
    """Remove the project's references that none of the runs read, and return the exit status.

    Each config has one stock and one run, and the first run includes the project's own tests. If a
    config or a test was left out or did not pass, nothing is removed and the status is 1. Unless
    `confirmed`, the user is asked first.
    """
    project = stocks[0]
    configs_in_force = [stock.config for stock in stocks]
    folder = project.folders[0].resolve()
    if folder == bundled("references").resolve():
        raise ConfigError(f"{folder} contains the bundled references, which are never pruned")
    if not folder.is_relative_to(project.root.resolve()):
        raise ConfigError(
            f"{folder} is outside the project, so others may use it; remove its files yourself"
        )
    other_configs = paths_not_in(project.configs, configs_in_force)
    if other_configs:
        return _refuse(
            f"{short_list(other_configs)} would be left out; give each config with --trtllm-config"
        )

    start_time = time.time()
    finished_runs: list[ObservedRun] = []
    for watched in runs:
        if watched.status:
            return _refuse(f"the run ended with status {watched.status:d}; make it pass first")
        if watched.not_passed:
            names = short_list(watched.not_passed)
            return _refuse(f"{names} did not run and pass; prune where all can")
        if not finished_runs:
            uncollected = paths_not_in(project.own_tests, watched.tests.values())
            if uncollected:
                return _refuse(
                    f"{short_list(uncollected)} was not collected; run from the project's root, "
                    "with testpaths that include it"
                )
        finished_runs.append(watched)
    removable, kept = _sort_unused(
        project.folders[0], finished_runs, start_time, all(configs_in_force)
    )
    _list_and_remove(removable, kept, confirmed)
    return 0


def _refuse(reason: str) -> int:
    """Print why nothing was pruned, and return the exit status 1."""
    print(f"Nothing was pruned: {reason}.", file=sys.stderr)
    return 1


def _list_and_remove(removable: Sequence[Path], kept: Mapping[Path, str], confirmed: bool) -> None:
    """Print the unused files, and delete the removable ones if `confirmed` or the user agrees."""
    for path, reason in kept.items():
        print(f"kept {path}: {reason}")
    for path in removable:
        print(f"unused {path} ({size_text(path.stat().st_size)})", flush=True)
    if not removable:
        print("Nothing to prune.")
    elif confirmed or _ask_user("Remove what is unused? [y/N] "):
        for path in removable:
            with explaining_write_errors(path):
                path.unlink(missing_ok=True)
            with suppress(OSError):
                path.parent.rmdir()
        print(f"Files removed: {len(removable)}")
    else:
        print("Nothing was removed; --yes removes them without asking.")


def _ask_user(question: str) -> bool:
    """Ask a question at the terminal, and return whether the answer is yes; False without one."""
    with suppress(EOFError):
        return sys.stdin.isatty() and input(question).strip().lower() in ("y", "yes")
    return False


def _sort_unused(
    folder: Path, runs: Sequence[ObservedRun], start_time: float, has_config: bool
) -> tuple[list[Path], dict[Path, str]]:
    """Return the unread files in the folder that may be removed, and why each other one stays."""
    read_files = [Path(name) for watched in runs for name in watched.read]
    read_paths = {path.resolve() for path in read_files}
    read_names = {f"{path.parent.name}/{path.name}" for path in read_files}
    read_models = {path.parent.name for path in read_files}
    backends = {result.backend for watched in runs for result in watched.run.results}

    def reason_to_keep(path: Path) -> str | None:
        """Return why a file that no run read must stay, or None if it may be removed."""
        if path.is_symlink() or path.parent.is_symlink():
            return "it is a link, to what others may use"
        try:
            stored = read(path)
        except ConfigError:
            return "it cannot be read"
        if path.stat().st_mtime > start_time:
            return "it was written during the run"
        # Its model may be that of runs with --trtllm-model.
        if not has_config and path.parent.name not in read_models:
            return "no config is in force, and no test names its model"
        if not stored.baseline:
            return None
        reference_name = file_name(stored.key)
        if reference_name not in read_names:
            is_bundled = (bundled("references") / reference_name).exists()
            return "it is for a bundled suite" if is_bundled else None
        backend = stored.reference.provenance.get("backend")
        return None if backend in backends else f"no test ran on {backend}"

    unused = [path for path in files_in(folder) if path.resolve() not in read_paths]
    kept = {}
    for path in unused:
        reason = reason_to_keep(path)
        if reason:
            kept[path] = reason
    # A baseline is useless without its reference.
    for path in unused:
        baseline_prefix = f"{path.with_suffix('')}."
        if path not in kept and any(str(other).startswith(baseline_prefix) for other in kept):
            kept[path] = "a baseline of it stays"
    return [path for path in unused if path not in kept], kept
