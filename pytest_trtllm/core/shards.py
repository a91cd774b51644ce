"""Choosing which of a folder's safetensors files contain the model."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path


def safetensors_files(folder: Path) -> list[Path]:
    """Return the paths of the safetensors files that make up the model in a folder.

    Those are the files named `model*`, and any other that the index lists, such as an MTP head's.
    The rest are left out, as a repository may have the same weights a second time under other
    names. If no file is named `model*`, all are returned.
    """
    present = sorted(folder.glob("*.safetensors"))
    shards = {path.name for path in present if path.name.startswith("model")}
    if not shards:
        return present
    # A damaged index is reported when the folder is located.
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        shards.update(index["weight_map"].values())
    return [path for path in present if path.name in shards]
