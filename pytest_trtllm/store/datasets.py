"""Loading datasets from a local folder where there is one, and else from the Hugging Face hub."""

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

_BINARY_SUFFIXES = (".parquet", ".arrow", ".gz", ".zip", ".zst")
_TEXT_SUFFIXES = (".json", ".jsonl", ".csv", ".txt")
# How alike, from 0 to 1, a column's name must be to a missing one to be taken for a misspelling.
_MISSPELLING_SIMILARITY = 0.75


class Datasets:
    """The source of benchmark data, for the folders that the user's settings name."""

    def __init__(self, settings: Settings, progress: TextIO) -> None:
        self.settings = settings
        self.progress = progress

    def folder(self, name: str, *also: str) -> Path | None:
        """Return the dataset's local folder, or None if it has to come from the hub.

        It is looked for under `name` and then under each of `also`, in --trtllm-datasets or else
        in LLM_MODELS_ROOT/datasets. Raise ConfigError if that flag is given and it is not there.
        """
        base = self.settings.datasets
        if not base and self.settings.models_root:
            base = self.settings.models_root / "datasets"
        if not base:
            return None
        places = [base / folder_name for folder_name in (name, *also)]
        for place in places:
            if place.is_dir():
                return place
        if self.settings.datasets:
            raise ConfigError(
                f"cannot find the dataset {name} in {' or '.join(map(str, places))}; "
                "correct --trtllm-datasets, or leave it out to use the hub"
            )
        return None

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
        """Return the rows of one split of a dataset, each with at least the given columns.

        They come from `name/split.jsonl`, else from a local copy of the repository `hub`, else
        from the hub. `config` is the subset's name there, and `also` has other local folder names.
        """
        folder = self.folder(name, hub, *also)
        if folder and (folder / f"{split}.jsonl").exists():
            return checked_rows(folder / f"{split}.jsonl", columns)
        import datasets

        source = str(folder or hub)
        data_folder, subset = folder, {"name": config}
        if folder and config and (folder / config).is_dir():
            data_folder = folder / config
            # A copy without its dataset card has its configs only as folders.
            if not any(folder.glob("README*")):
                subset = {"data_dir": config}
        # A Git LFS pointer in place of plain text would load without an error, as three rows.
        _require_whole_files(data_folder, (".txt",))
        try:
            with downloading(None if folder else self.progress, source):
                dataset = datasets.load_dataset(source, split=split, **subset)
                return dataset.select_columns(list(columns))
        except Exception as error:  # `datasets` has no common base for its errors
            _require_whole_files(data_folder, (*_BINARY_SUFFIXES, *_TEXT_SUFFIXES))
            raise ConfigError(
                f"cannot load the {split} split of {source}: {str(error).strip():.200}\n"
                f"Pass --trtllm-datasets with a folder that contains {name}/{split}.jsonl"
            ) from None


def _require_whole_files(folder: Path | None, suffixes: Sequence[str]) -> None:
    """Raise ConfigError if a file under the folder is a Git LFS pointer, or binary and cut off.

    Only files with one of the suffixes are checked, and no hidden ones. None checks nothing.
    """
    if folder is None:
        return
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.suffix not in suffixes or not path.is_file() or is_hidden:
            continue
        if path.suffix in _BINARY_SUFFIXES:
            contents.check_complete(path)
        else:
            contents.check_pointer(path)


def checked_rows(path: Path, columns: Sequence[str]) -> list[dict[str, Any]]:
    """Return the rows of a table file, such as JSON Lines or CSV.

    Raise ConfigError, naming the line, if a row lacks a value for one of `columns`.
    """
    numbered_rows = read_table(path, columns)
    for line, row in numbered_rows:
        for column in columns:
            if row.get(column) not in (None, ""):
                continue
            advice = f"give each row {', '.join(columns)}"
            if column not in row:
                misspelt = check.nearest(column, row.keys() - columns, _MISSPELLING_SIMILARITY)
                if misspelt:
                    advice = f"rename {misspelt!r}, or {advice}"
            raise ConfigError(f"{path}, line {line}: {column!r} is missing or empty; {advice}")
    return [row for _, row in numbered_rows]


def shuffled_indices(count: int) -> list[int]:
    """Return the indices below `count` in the order that `Dataset.shuffle(seed=0)` gives.

    TensorRT-LLM's own tests take their rows in that order.
    """
    return [int(index) for index in np.random.default_rng(0).permutation(count)]
