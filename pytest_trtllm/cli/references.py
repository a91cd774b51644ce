"""`pytest-trtllm references`."""

from __future__ import annotations

import io
import os
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from ..commands.inventory.listing import listing
from ..commands.inventory.preview import copy_references, preview
from ..commands.inventory.pruning import prune
from ..core.errors import ConfigError
from ..plugin import driver, usage
from ..plugin.state import State
from . import parser_of


def main(arguments: Sequence[str]) -> int:
    parser = parser_of(
        "references",
        "List the stored references and baselines. Takes pytest's arguments, and reads the "
        "project's settings.",
    )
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
    stock = driver.with_settings(runs[0], partial(usage.stock, bind=True))
    print("\n".join(listing(stock, own.bundled)))
    return 0


def _preview(flags: Sequence[str]) -> int:
    """Accepts into a copy of the references."""

    def folders_of(state: State, _: object) -> Sequence[Path]:
        usage.check_reads_only(state)
        return state.settings.references

    folders = driver.with_tests(flags, folders_of)
    with tempfile.TemporaryDirectory() as scratch:
        copy_references(folders, Path(scratch))
        end = flags.index("--") if "--" in flags else len(flags)
        accept = ["--trtllm-accept", f"--trtllm-references={scratch}"]
        with redirect_stdout(io.StringIO()) as log:
            run = usage.watch([*flags[:end], *accept, *flags[end:]]).run
        if not run.complete or not run.results:
            raise ConfigError(f"no test ran to its end:\n{log.getvalue().strip()}")
        print("\n".join((*preview(Path(scratch), folders, run), "Nothing was written.")))
    return int(run.failed)
