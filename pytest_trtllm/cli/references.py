"""`pytest-trtllm references`."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..commands.inventory.demand import Wanted
from ..commands.inventory.listing import listing
from ..commands.inventory.preview import preview
from ..core.errors import ConfigError
from ..report.files import read_run
from ..report.results import HARMLESS
from ..store.bundled import bundled
from .pruning import left_out, prune
from .queries import ask, command, joined


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="pytest-trtllm references",
        description="List the stored references and baselines. Takes pytest's arguments, and "
        "reads the project's settings.",
        allow_abbrev=False,
    )
    verbs = parser.add_mutually_exclusive_group()
    verbs.add_argument("--bundled", action="store_true", help="list the bundled ones too")
    verbs.add_argument(
        "--preview", action="store_true", help="run, and show what --trtllm-accept would change"
    )
    verbs.add_argument(
        "--prune", action="store_true", help="run every test, and remove the files that none read"
    )
    parser.add_argument("--yes", action="store_true", help="prune without asking")
    parser.add_argument(
        "--trtllm-config",
        action="append",
        default=[],
        metavar="FILE",
        help="to prune, give each of the project's configs",
    )
    own, rest = parser.parse_known_args(arguments)
    configs = [f"--trtllm-config={config}" for config in own.trtllm_config]
    if own.prune:
        return prune(configs, joined(rest), own.yes)
    if own.yes or len(configs) > 1:
        raise ConfigError("--yes and a second --trtllm-config are for pruning; add --prune")
    flags = [*configs, *joined(rest)]
    return _preview(flags) if own.preview else _list(flags, own.bundled)


def _list(flags: Sequence[str], with_bundled: bool) -> int:
    # A listing is not worth a download.
    os.environ["HF_HUB_OFFLINE"] = "1"
    stock = ask("references", flags)
    wanted, folders = Wanted(**stock["wanted"]), list(map(Path, stock["folders"]))
    others = [*left_out(stock["configs"], [stock["config"]]), *stock["own_tests"]]
    certain = bool(stock["config"]) and not others
    if with_bundled:
        folders.append(bundled("references"))
    else:
        del folders[1:]
    for folder in dict.fromkeys(folders):
        print("\n".join(listing(folder, wanted, certain)))
    if others:
        print(f"? These may use more: {', '.join(others)}")
    elif not certain:
        print("? No config is in force, so runs with other flags may use more.")
    for model, why in wanted.unknown.items():
        print(f"? {model}: {why}")
    return 0


def _preview(flags: Sequence[str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        scratch, report = Path(folder), Path(folder, "results.json")
        done = subprocess.run(
            command("preview", [*flags, f"--trtllm-answer={scratch}"]),
            stdout=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        run = read_run(report) if report.exists() else None
        if not run or not run.complete or not run.results:
            raise ConfigError(f"no test ran to its end:\n{done.stdout.strip()}")
        folders = list(map(Path, json.loads((scratch / "folders.json").read_text())))
        print("\n".join((*preview(scratch, folders, run), "Nothing was written.")))
    return int(any(result.status not in HARMLESS for result in run.results))
