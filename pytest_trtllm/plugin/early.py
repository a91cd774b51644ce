"""What comes first in a run that has one of our flags, before a conftest or a typo can end it."""

from __future__ import annotations

import argparse
import os
import shlex
from itertools import pairwise

import pytest
from _pytest.config.findpaths import get_common_ancestor, get_dirs_from_args, locate_config

from . import options

_ONLY_LOOKING = (
    "collectonly", "help", "version", "markers", "showfixtures", "show_fixtures_per_test",
    "cacheshow",
)  # fmt: skip
COMMAND = "trtllm-command"


def only_looking(config: pytest.Config, given: argparse.Namespace) -> bool:
    """Whether an earlier report must stay, as no test will run or a command only watches them."""
    watched = config.pluginmanager.has_plugin(COMMAND)
    return watched or any(getattr(given, name, None) for name in _ONLY_LOOKING)


def prepare(config: pytest.Config, given: argparse.Namespace) -> None:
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
    loose = [p for p in pairwise(words) if p[0] in options.WITH_VALUE and os.access(p[1], os.F_OK)]
    if not loose:
        return
    # pytest has no public way to repeat its search, and a copy would drift from it.
    paths = get_dirs_from_args(given.file_or_dir)
    meant = locate_config(here, [get_common_ancestor(here, paths), *paths])[1]
    if meant is None or meant == config.inipath:
        return
    message = (
        f"pytest took {' and '.join(value for _, value in loose)} for a test path, and so did not "
        f"read {meant}; write {shlex.join('='.join(pair) for pair in loose)}"
    )
    # Without our own settings, the run would test something else.
    if any(b"trtllm" in path.read_bytes() for path in (meant, config.inipath) if path):
        raise pytest.UsageError(message)
    config.issue_config_time_warning(pytest.PytestConfigWarning(message), stacklevel=2)
