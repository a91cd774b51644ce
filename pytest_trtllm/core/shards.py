"""Which safetensors files of a folder hold the model."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path


def safetensors_files(folder: Path) -> list[Path]:
    """Return the model's shards, with any other file that its index lists, such as an MTP head's.

    A repository may hold the same weights a second time under other names. Those are left out.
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
