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

from ..commands.inventory.listing import listing
from ..commands.inventory.preview import copy_references, preview
from ..commands.inventory.pruning import prune
from ..core import validation as check
from ..core.errors import ConfigError
from ..plugin import driver, options, usage
from ..plugin.state import State
from ..report.wording import size_text, table
from ..store.engines import EngineCache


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
    own, rest = parser.parse_known_args(arguments)
    runs = [[f"--trtllm-config={config}", *rest] for config in own.trtllm_config or ()] or [rest]
    if own.prune:
        stocks = [driver.with_settings(flags, usage.stock_of_whole_run) for flags in runs]
        # The project's own tests run once.
        runs[1:] = [[driver.BUNDLED, *flags] for flags in runs[1:]]
        return prune(stocks, map(usage.watch, runs), own.yes)
    if own.yes or len(runs) > 1:
        raise ConfigError("--yes and a second --trtllm-config are for pruning; add --prune")
    if own.preview:
        return _preview(runs[0])
    # A listing is not worth a download.
    os.environ["HF_HUB_OFFLINE"] = "1"
    print(*driver.with_settings(runs[0], partial(_listing, own.bundled)), sep="\n")
    return 0


def _listing(with_bundled: bool, state: State) -> list[str]:
    cases = state.cases if state.option("config") or state.model else []
    return listing(usage.stock(state), state.session, cases, with_bundled)


def _preview(flags: Sequence[str]) -> int:
    """Accepts into a copy of the references."""

    def folders_of(state: State, _: object) -> Sequence[Path]:
        state.check_reads_only()
        return state.settings.references

    folders = driver.with_tests(flags, folders_of)
    with tempfile.TemporaryDirectory() as scratch:
        copy_references(folders, Path(scratch))
        accept = ["--trtllm-accept", f"--trtllm-references={scratch}"]
        with redirect_stdout(io.StringIO()) as log:
            run = usage.watch(options.with_flags(flags, *accept)).run
        if not run.complete or not run.results:
            raise ConfigError(f"no test ran to its end:\n{log.getvalue().strip()}")
        print("\n".join((*preview(Path(scratch), folders, run), "Nothing was written.")))
    return int(run.failed)


def cache(parser: ArgumentParser, arguments: Sequence[str]) -> int:
    """List the built engines, least recently used first. Takes --trtllm-cache and
    --trtllm-cache-size, and reads the project's settings."""
    add = parser.add_argument
    add("--prune", action="store_true", help="remove unused engines down to the cache's size")
    add("--keep", type=float, metavar="GIB", help="prune to this size instead")
    own, rest = parser.parse_known_args(arguments)
    check.number("--keep", own.keep, 0, optional=True)
    if own.keep is not None and not own.prune:
        raise ConfigError("--keep is the size to prune to; add --prune")
    settings = driver.with_settings(rest, lambda state: state.settings)
    cache = EngineCache(settings.cache, settings.cache_size)
    if own.prune:
        for entry in cache.prune(cache.cap if own.keep is None else int(own.keep * 2**30)):
            print(f"removed {entry.folder.name} ({size_text(entry.size)})")
    entries, rows = cache.entries(), []
    for entry in entries:
        used = f"{datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}"
        busy = "yes" if cache.in_use(entry) else "no"
        rows.append((size_text(entry.size), used, busy, entry.folder.name))
    for line in table(("size", "last used", "in use", "engine"), rows, "><<<"):
        print(line)
    total = size_text(sum(entry.size for entry in entries))
    print(f"{len(entries)} engines, {total} of {size_text(cache.cap)}, in {cache.folder}")
    return 0
