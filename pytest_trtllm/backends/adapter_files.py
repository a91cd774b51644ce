"""An adapter's files, as a worker reads them. Nothing is extracted, and no pickled code is run."""

from __future__ import annotations

import io
import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ..core import contents, input_limits, lora
from ..core.errors import ConfigError
from ..core.generation import Adapter


def paths(adapter: Adapter) -> list[Path]:
    path = Path(adapter.path)
    found = [path] if adapter.source == "nemo" else sorted(path.glob("adapter_*"))
    if not found or not found[0].is_file():
        raise ConfigError(f"there is no adapter at {path}; give its folder or .nemo file")
    return [part for part in found if part.is_file()]


def content(adapter: Adapter) -> str:
    """Engines cache adapters by name or id alone, so new content must get a new one."""
    return contents.sha256(paths(adapter))


def read_settings(adapter: Adapter) -> lora.LoraSettings:
    path = Path(adapter.path)
    if adapter.source == "nemo":
        data = contents.tar_member(path, lora.NEMO_CONFIG, input_limits.SETTINGS_BYTES)
        with contents.parsing(path, "YAML"):
            input_limits.check_yaml(yaml.parse(data, yaml.SafeLoader))
            return lora.LoraSettings.from_nemo(yaml.safe_load(data))
    data = contents.read_bytes(path / lora.HF_CONFIG, input_limits.SETTINGS_BYTES)
    with contents.parsing(path / lora.HF_CONFIG, "JSON"):
        input_limits.check_depth(config := json.loads(data))
        return lora.LoraSettings.from_hf(config)


def read(adapter: Adapter) -> tuple[lora.LoraSettings, Mapping[str, Any]]:
    """Its settings and its tensors."""
    paths(adapter)
    settings, path = read_settings(adapter), Path(adapter.path)
    with contents.parsing(f"the adapter {path}", "tensor data"):
        if adapter.source == "hf":
            return settings, _hf_tensors(path)
        data = contents.tar_member(path, lora.NEMO_WEIGHTS, input_limits.ADAPTER_BYTES)
        return settings, _torch_file(lora.NEMO_WEIGHTS, data)


def _hf_tensors(folder: Path) -> Mapping[str, Any]:
    from safetensors.torch import load

    plain, pickled = folder / lora.HF_WEIGHTS, folder / "adapter_model.bin"
    path = pickled if pickled.is_file() and not plain.is_file() else plain
    contents.check_whole(path)
    # Not mapped, so that writing the file again cannot change an adapter that is in use.
    data = contents.read_bytes(path, input_limits.ADAPTER_BYTES)
    return load(data) if path == plain else _torch_file(path.name, data)


def _torch_file(name: str, data: bytes) -> Mapping[str, Any]:
    import torch

    # Before torch 2.6, `weights_only` does not guard its older formats.
    contents.check_zip(name, data)
    try:
        found = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        found = None
    if not isinstance(found, Mapping) or not all(map(torch.is_tensor, found.values())):
        raise ConfigError("its weights hold more than tensors; save the plain state dict")
    return found
