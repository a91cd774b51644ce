"""Loads model configs as transformers reads them, with every default filled in."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from transformers import AutoConfig


def loaded_configs(folders: Sequence[str], trusted: bool) -> list[Any] | None:
    """Return each folder's config as JSON values, or None if transformers cannot read them all.

    Two files that spell one model differently, as different releases save it, load as equals.
    `trusted` allows a model's own config class to run.
    """
    try:
        configs = [
            AutoConfig.from_pretrained(folder, trust_remote_code=trusted) for folder in folders
        ]
    except Exception:  # Each config class validates itself, and may raise anything.
        return None
    return [json.loads(json.dumps(config.to_dict(), default=str)) for config in configs]
