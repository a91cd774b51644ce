"""The commands that list and prune what is stored: `references` and `cache`."""

from __future__ import annotations

import io
import os
import tempfile
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import redirect_stdout
from datetime import datetime
from functools import partial
from pathlib import Path

from ..commands.inventory.listing import list_references
from ..commands.inventory.preview import copy_references, describe_accepted
from ..commands.inventory.pruning import prune
from ..core import validation as check
from ..core.errors import ConfigError
from ..plugin import driver, options, usage
from ..plugin.state import State
from ..report.wording import size_text, table
from ..store.engines import EngineCache

_GIB = 2**30


def references(parser: ArgumentParser, arguments: Sequence[str]) -> int:
    """List the stored references and baselines. Takes pytest's arguments, and reads the project's
    settings."""
    add = parser.add_mutually_exclusive_group().add_argument
    add("--bundled", action="store_true", help="list the bundled ones too")
    add("--preview", action="store_true", help="run, and show what --trtllm-accept would change")
    add("--prune", action="store_true", help="run every test, and remove the files that none read")
    add = parser.add_argument
    add("--yes", action="store_true", help="prune without asking")
    add("--trtllm-config", action="append", metavar="FILE", help="to prune, give each config")
    parsed, pytest_flags = parser.parse_known_args(arguments)
    flags_by_run = [pytest_flags]
    if parsed.trtllm_config:
        flags_by_run = [[f"--trtllm-config={path}", *pytest_flags] for path in parsed.trtllm_config]

    if parsed.prune:
        return _prune_references(flags_by_run, parsed.yes)
    if parsed.yes or len(flags_by_run) > 1:
        raise ConfigError("--yes and a second --trtllm-config are for pruning; add --prune")
    if parsed.preview:
        return _preview_accept(flags_by_run[0])
    # A listing is not worth a download.
    os.environ["HF_HUB_OFFLINE"] = "1"
    lines = driver.with_settings(flags_by_run[0], partial(_listing_lines, parsed.bundled))
    print(*lines, sep="\n")
    return 0


def _prune_references(flags_by_run: Sequence[list[str]], confirmed: bool) -> int:
    """Run pytest for each config, remove the references that no run read, and return a status."""
    stocks = [driver.with_settings(flags, usage.stock_of_whole_run) for flags in flags_by_run]
    # The project's own tests run only with the first config.
    first_run, *later_runs = flags_by_run
    runs = [first_run, *([driver.BUNDLED, *flags] for flags in later_runs)]
    return prune(stocks, map(usage.watch, runs), confirmed)


def _listing_lines(with_bundled: bool, state: State) -> list[str]:
    """Return the lines that list the project's references, and which of them its config uses."""
    cases = state.cases if state.option("config") or state.model else []
    return list_references(usage.stock(state), state.session, cases, with_bundled)


def _preview_accept(pytest_flags: Sequence[str]) -> int:
    """Run with --trtllm-accept on a temporary copy of the references, and print what changed.

    Returns 1 if that run failed, and otherwise 0.
    """

    def reference_folders(state: State, _items: object) -> Sequence[Path]:
        """Return the folders of references, after refusing any flag that would write to them."""
        state.refuse_writing_flags()
        return state.settings.references

    folders = driver.with_tests(pytest_flags, reference_folders)
    with tempfile.TemporaryDirectory() as scratch:
        copy_references(folders, Path(scratch))
        accept_flags = ["--trtllm-accept", f"--trtllm-references={scratch}"]
        with redirect_stdout(io.StringIO()) as log:
            run = usage.watch(options.with_flags(pytest_flags, *accept_flags)).run
        if not run.complete or not run.results:
            raise ConfigError(f"no test ran to its end:\n{log.getvalue().strip()}")
        print(*describe_accepted(Path(scratch), folders, run), "Nothing was written.", sep="\n")
    return int(run.failed)


def cache(parser: ArgumentParser, arguments: Sequence[str]) -> int:
    """List the built engines, least recently used first. Takes --trtllm-cache and
    --trtllm-cache-size, and reads the project's settings."""
    add = parser.add_argument
    add("--prune", action="store_true", help="remove unused engines down to the cache's size")
    add("--keep", type=float, metavar="GIB", help="prune to this size instead")
    parsed, pytest_flags = parser.parse_known_args(arguments)
    check.number("--keep", parsed.keep, 0, optional=True)
    if parsed.keep is not None and not parsed.prune:
        raise ConfigError("--keep is the size to prune to; add --prune")
    settings = driver.with_settings(pytest_flags, lambda state: state.settings)
    cache = EngineCache(settings.cache, settings.cache_size)
    if parsed.prune:
        max_bytes = cache.cap if parsed.keep is None else int(parsed.keep * _GIB)
        for entry in cache.prune(max_bytes):
            print(f"removed {entry.folder.name} ({size_text(entry.size)})")

    entries = cache.entries()
    rows = []
    for entry in entries:
        last_used = f"{datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}"
        in_use = "yes" if cache.in_use(entry) else "no"
        rows.append((size_text(entry.size), last_used, in_use, entry.folder.name))
    for line in table(("size", "last used", "in use", "engine"), rows, "><<<"):
        print(line)
    total = size_text(sum(entry.size for entry in entries))
    print(f"{len(entries)} engines, {total} of {size_text(cache.cap)}, in {cache.folder}")
    return 0
