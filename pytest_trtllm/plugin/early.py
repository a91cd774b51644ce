"""What comes first in a run that has one of our flags, before a conftest or a typo can end it."""

from __future__ import annotations

import argparse
import os
import shlex
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import pytest

from . import options

# pytest's config files in its order, each with the text that makes it one.
_CONFIG_FILES = {
    **dict.fromkeys(("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"), ""),
    "pyproject.toml": "[tool.pytest",
    "tox.ini": "[pytest]",
    "setup.cfg": "[tool:pytest]",
}
_ONLY_LOOKING = (
    "collectonly", "help", "version", "markers", "showfixtures", "show_fixtures_per_test",
    "cacheshow",
)  # fmt: skip
COMMAND = "trtllm-command"
_DONE = pytest.StashKey[bool]()


def only_looking(config: pytest.Config, given: argparse.Namespace) -> bool:
    """Whether an earlier report must stay, as no test will run or a command only watches them."""
    watched = config.pluginmanager.has_plugin(COMMAND)
    return watched or any(getattr(given, name, None) for name in _ONLY_LOOKING)


def prepare(config: pytest.Config, given: argparse.Namespace) -> None:
    if _DONE in config.stash:
        return
    config.stash[_DONE] = True
    folder = options.value(config, "report", given)
    if folder and not only_looking(config, given):
        from ..report.files import start_report
        from .state import as_usage_error

        with as_usage_error():
            start_report(folder)
    if not given.inifilename:
        _check_config_file(config, given)


def _check_config_file(config: pytest.Config, given: argparse.Namespace) -> None:
    """pytest looks for it before it knows our flags, and so takes their values for test paths."""
    here, words = config.invocation_params.dir, list(map(str, config.invocation_params.args))
    loose = [p for p in pairwise(words) if p[0] in options.WITH_VALUE and _exists(here / p[1])]
    if not loose:
        return
    paths = [here / str(path).partition("::")[0] for path in given.file_or_dir]
    paths = [Path(os.path.normpath(path)) for path in paths if _exists(path)] or [here]
    meant = _config_file([Path(os.path.commonpath(paths)), *paths])
    if meant is None or meant == config.inipath:
        return
    message = (
        f"pytest took {' and '.join(value for _, value in loose)} for a test path, and so did not "
        f"read {meant}; write {shlex.join('='.join(pair) for pair in loose)}"
    )
    # Without our own settings, the run would test something else.
    if any("trtllm" in _text(path) for path in (meant, config.inipath) if path):
        raise pytest.UsageError(message)
    config.issue_config_time_warning(pytest.PytestConfigWarning(message), stacklevel=2)


def _config_file(starts: Sequence[Path]) -> Path | None:
    folders = (folder for start in starts for folder in (start, *start.parents))
    files = ((folder / name, sign) for folder in folders for name, sign in _CONFIG_FILES.items())
    return next((path for path, sign in files if _exists(path) and sign in _text(path)), None)


def _exists(path: Path) -> bool:
    # Path.exists raises for a name that is too long, as a launcher's command may be.
    return os.access(path, os.F_OK)


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
