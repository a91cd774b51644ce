"""The first steps of a run that has one of our flags, before a conftest or a typo can end it."""

from __future__ import annotations

import argparse
import os
import shlex
from itertools import pairwise

import pytest
from _pytest.config.findpaths import get_common_ancestor, get_dirs_from_args, locate_config

from . import options

# pytest's options under which no test runs.
_ONLY_LOOKING = (
    "collectonly", "help", "version", "markers", "showfixtures", "show_fixtures_per_test",
    "cacheshow",
)  # fmt: skip
COMMAND = "trtllm-command"


def only_looking(config: pytest.Config, arguments: argparse.Namespace) -> bool:
    """Return whether this run must leave an earlier report alone.

    That is so if no test will run, as under --collect-only, or if a command drives pytest.
    """
    is_command = config.pluginmanager.has_plugin(COMMAND)
    return is_command or any(getattr(arguments, name, None) for name in _ONLY_LOOKING)


def prepare(config: pytest.Config, arguments: argparse.Namespace) -> None:
    """Mark any report as unfinished, and check that pytest read the right config file.

    `arguments` are the flags as far as pytest has parsed them.
    """
    folder = options.value(config, "report", arguments)
    if folder and not only_looking(config, arguments):
        from ..report.files import start_report
        from .state import as_usage_error

        with as_usage_error():
            start_report(folder)
    if not arguments.inifilename:
        _check_config_file(config, arguments)


def _check_config_file(config: pytest.Config, arguments: argparse.Namespace) -> None:
    """Raise or warn if pytest missed its config file by taking a flag's value for a test path.

    It looks for that file before it knows our flags. It is an error if either file has our
    settings.
    """
    cwd = config.invocation_params.dir
    words = map(str, config.invocation_params.args)
    separate_pairs = [
        (flag, value)
        for flag, value in pairwise(words)
        if flag in options.WITH_VALUE and os.access(value, os.F_OK)
    ]
    if not separate_pairs:
        return
    # pytest has no public way to repeat its search, and a copy would drift from it.
    paths = get_dirs_from_args(arguments.file_or_dir)
    intended_file = locate_config(cwd, [get_common_ancestor(cwd, paths), *paths])[1]
    if intended_file is None or intended_file == config.inipath:
        return
    values = " and ".join(value for _, value in separate_pairs)
    joined = shlex.join("=".join(pair) for pair in separate_pairs)
    message = (
        f"pytest took {values} for a test path, and so did not read {intended_file}; write {joined}"
    )
    # Without our own settings, the run would test something else.
    if any(b"trtllm" in path.read_bytes() for path in (intended_file, config.inipath) if path):
        raise pytest.UsageError(message)
    config.issue_config_time_warning(pytest.PytestConfigWarning(message), stacklevel=2)
