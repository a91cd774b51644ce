"""An adapter's files, as a worker reads them. Nothing is extracted, and no pickled code is run."""

from __future__ import annotations

import hashlib
import io
import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError

from ..core import archives, contents, input_limits, lora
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
    hashed = hashlib.sha256()
    for path in paths(adapter):
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                hashed.update(block)
    return hashed.hexdigest()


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


def read(adapter: Adapter) -> tuple[lora.LoraSettings, Mapping[str, Any]]:
    paths(adapter)
    config, path = read_config(adapter), Path(adapter.path)
    try:
        if adapter.source == "nemo":
            data = archives.tar_member(path, lora.NEMO_WEIGHTS, input_limits.ADAPTER_BYTES)
            return lora.LoraSettings.from_nemo(config), _torch_file(lora.NEMO_WEIGHTS, data)
        tensors = _hf_tensors(path)
        with input_limits.matching("rank_pattern or alpha_pattern"):
            return lora.LoraSettings.from_hf(config), tensors
    except ConfigError as error:
        raise ConfigError(f"the adapter {path}: {error}") from None
    except (EOFError, ValueError, RuntimeError, SafetensorError) as error:
        raise ConfigError(
            f"cannot read the adapter {path} ({error!s:.200}); fetch or export it again"
        ) from None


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
    archives.check_zip(name, data)
    try:
        found = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        found = None
    if not isinstance(found, Mapping) or not all(map(torch.is_tensor, found.values())):
        raise ConfigError("its weights hold more than tensors; save the plain state dict")
    return found
