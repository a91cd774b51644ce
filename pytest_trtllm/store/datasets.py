"""Datasets: from a local folder where one is given, else from the hub through `datasets`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from ..core import contents
from ..core import validation as check
from ..core.errors import ConfigError
from ..core.settings import Settings
from ..formats.tables import read_table
from .progress import downloading

_BINARY = (".parquet", ".arrow", ".gz", ".zip", ".zst")
_TEXT = (".json", ".jsonl", ".csv", ".txt")


class Datasets:
    def __init__(self, settings: Settings, progress: TextIO) -> None:
        self.settings = settings
        self.progress = progress

    def folder(self, name: str, *also: str) -> Path | None:
        """The dataset's local folder. `also` are its names under LLM_MODELS_ROOT/datasets."""
        given, root = self.settings.datasets, self.settings.models_root
        base = given or (root and root / "datasets")
        places = [base / entry for entry in (name, *also)] if base else []
        found = next((place for place in places if place.is_dir()), None)
        if given and not found:
            raise ConfigError(
                f"cannot find the dataset {name} in {' or '.join(map(str, places))}; "
                "correct --trtllm-datasets, or leave it out to use the hub"
            )
        return found

    def rows(
        self,
        name: str,
        split: str,
        columns: Sequence[str],
        *,
        hub: str,
        config: str | None = None,
        also: Sequence[str] = (),
    ) -> Sequence[dict[str, Any]]:
        """From `name/split.jsonl`, a local copy of the hub's repository, or the hub."""
        folder = self.folder(name, hub, *also)
        if folder and (path := folder / f"{split}.jsonl").exists():
            return checked_rows(path, columns)
        import datasets

        source = str(folder or hub)
        # A copy without its dataset card has its configs only as folders.
        bare = folder and config and (folder / config).is_dir() and not any(folder.glob("README*"))
        which = {"data_dir": config} if bare else {"name": config}
        own = folder / config if folder and config and (folder / config).is_dir() else folder
        # A pointer in place of plain text would load as three rows.
        _check_files(own, (".txt",))
        try:
            with downloading(None if folder else self.progress, source):
                loaded = datasets.load_dataset(source, split=split, **which)
                return loaded.select_columns(list(columns))
        except Exception as error:  # `datasets` has no common base for its errors
            _check_files(own, (*_BINARY, *_TEXT))
            raise ConfigError(
                f"cannot load the {split} split of {source}: {str(error).strip():.200}\n"
                f"Pass --trtllm-datasets with a folder that holds {name}/{split}.jsonl"
            ) from None


def _check_files(folder: Path | None, suffixes: Sequence[str]) -> None:
    for path in sorted(folder.rglob("*")) if folder else ():
        hidden = folder and any(part[0] == "." for part in path.relative_to(folder).parts)
        if path.suffix in suffixes and path.is_file() and not hidden:
            (contents.check_whole if path.suffix in _BINARY else contents.check_pointer)(path)


def checked_rows(path: Path, columns: Sequence[str]) -> list[dict[str, Any]]:
    rows = read_table(path, columns)
    for line, row in rows:
        for column in columns:
            if row.get(column) in (None, ""):
                near = column not in row and check.nearest(column, row.keys() - columns, 0.75)
                raise ConfigError(
                    f"{path}, line {line}: {column!r} is missing or empty; "
                    + (f"rename {near!r}, or " if near else "")
                    + f"give each row {', '.join(columns)}"
                )
    return [row for _, row in rows]


def shuffled(count: int) -> list[int]:
    """The order of `Dataset.shuffle(seed=0)`, in which TensorRT-LLM's own tests take rows."""
    return [int(index) for index in np.random.default_rng(0).permutation(count)]
