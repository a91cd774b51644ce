"""`pytest-trtllm references --prune`: watch whole runs, then remove what none of them read."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..commands.inventory.pruning import Usage, unused
from ..report.sizes import size_text
from ..store.files import writing
from .queries import ask, command

_MOST_NAMED = 5


def left_out(found: Iterable[str], covered: Iterable[str | None]) -> list[str]:
    known = {Path(path).resolve() for path in covered if path}
    return list(dict.fromkeys(path for path in found if Path(path).resolve() not in known))


def prune(configs: Sequence[str], flags: Sequence[str], confirmed: bool) -> int:
    """`configs` are flags, one for each run."""
    runs = [[config, *flags] for config in configs] or [list(flags)]
    stocks = [ask("whole run", run) for run in runs]
    stock, in_force = stocks[0], [each["config"] for each in stocks]
    if others := left_out(stock["configs"], in_force):
        return _refuse(f"{_some(others)} would be left out; give each config with --trtllm-config")
    started, seen = time.time(), defaultdict[str, set[str]](set)
    for number, run in enumerate(runs):
        # The project's own tests run once.
        code, watched = _watched([*run, *["--trtllm-bundled"] * (number > 0)])
        if code:
            return _refuse(f"the run ended with status {code}; mend it first")
        if missed := watched["skipped"] | (watched["tests"] - watched["passed"]):
            return _refuse(f"{_some(sorted(missed))} did not run and pass; prune where all can")
        for name, found in watched.items():
            seen[name] |= found
        if missed_files := left_out(stock["own_tests"], seen["test_files"]):
            return _refuse(
                f"{_some(missed_files)} was not collected; run from the project's root, "
                "with testpaths that hold it"
            )
    usage = Usage(list(map(Path, seen["files"])), seen["backends"], all(in_force), started)
    return _remove(*unused(Path(stock["folders"][0]), usage), confirmed)


def _watched(flags: Sequence[str]) -> tuple[int, Mapping[str, set[str]]]:
    seen = defaultdict[str, set[str]](set)
    with tempfile.TemporaryDirectory() as folder:
        code = subprocess.run(command("usage", [*flags, f"--trtllm-answer={folder}"])).returncode
        for path in Path(folder).iterdir():
            for name, found in json.loads(path.read_text()).items():
                seen[name].update(found)
    return code if code or seen["passed"] else 5, seen


def _remove(going: Sequence[Path], kept: Mapping[Path, str], confirmed: bool) -> int:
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
    return 0


def _agreed(question: str) -> bool:
    with suppress(EOFError):
        return sys.stdin.isatty() and input(question).strip().lower() in ("y", "yes")
    return False


def _refuse(why: str) -> int:
    print(f"Nothing was pruned: {why}.", file=sys.stderr)
    return 1


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
