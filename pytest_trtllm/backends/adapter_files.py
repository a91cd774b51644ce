"""What the backends read alike of an adapter, which a request may name without pytest seeing it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import yaml

from ..core import archives, contents, input_limits, lora
from ..core.errors import ConfigError
from ..core.generation import Adapter


def paths(adapter: Adapter) -> list[Path]:
    path = Path(adapter.path)
    found = [path] if adapter.source == "nemo" else sorted(path.glob("adapter_*"))
    if not found or not found[0].is_file():
        raise ConfigError(f"there is no adapter at {path}; give its folder or .nemo file")
    return [part for part in found if part.is_file()]


def read_config(adapter: Adapter) -> dict[str, Any]:
    path, nemo = Path(adapter.path), adapter.source == "nemo"
    if nemo:
        data = archives.tar_member(path, lora.NEMO_CONFIG, input_limits.SETTINGS_BYTES)
    else:
        data = contents.read_bytes(path := path / lora.HF_CONFIG, input_limits.SETTINGS_BYTES)
    with contents.parsing(path, "YAML" if nemo else "JSON"):
        if nemo:
            input_limits.check_yaml(yaml.parse(data, yaml.SafeLoader))
            return dict(yaml.safe_load(data))
        input_limits.check_depth(config := json.loads(data))
        return dict(config)
