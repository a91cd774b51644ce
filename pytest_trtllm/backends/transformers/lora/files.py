"""An adapter's files as tensors. Nothing is extracted, and no pickled code is run."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load

from ....core import archives, contents, input_limits, lora
from ....core.errors import ConfigError
from ....core.generation import Adapter
from ....core.lora import LoraSettings
from ...adapter_files import paths, read_config


def read(adapter: Adapter) -> tuple[LoraSettings, Mapping[str, Any]]:
    paths(adapter)
    config, path = read_config(adapter), Path(adapter.path)
    try:
        if adapter.source == "nemo":
            data = archives.tar_member(path, lora.NEMO_WEIGHTS, input_limits.ADAPTER_BYTES)
            return LoraSettings.from_nemo(config), _torch_file(lora.NEMO_WEIGHTS, data)
        tensors = _hf_tensors(path)
        return _hf_settings(config, tensors), tensors
    except ConfigError as error:
        raise ConfigError(f"the adapter {path}: {error}") from None
    except (EOFError, ValueError, RuntimeError, SafetensorError) as error:
        raise ConfigError(
            f"cannot read the adapter {path} ({error!s:.200}); fetch or export it again"
        ) from None


def _hf_tensors(folder: Path) -> Mapping[str, Any]:
    plain, pickled = folder / lora.HF_WEIGHTS, folder / "adapter_model.bin"
    path = pickled if pickled.is_file() and not plain.is_file() else plain
    contents.check_whole(path)
    # Not mapped, so that writing the file again cannot change an adapter that is in use.
    data = contents.read_bytes(path, input_limits.ADAPTER_BYTES)
    return load(data) if path == plain else _torch_file(path.name, data)


def _hf_settings(config: Mapping[str, Any], tensors: Mapping[str, Any]) -> LoraSettings:
    """Each pattern is tried here, where there is a limit on how long that takes."""
    names = (str(name).removeprefix("base_model.model.") for name in tensors)
    with input_limits.matching("rank_pattern or alpha_pattern"):
        settings = LoraSettings.from_hf(config)
    for module in {name.partition(".lora_")[0] for name in names}:
        with input_limits.matching("rank_pattern or alpha_pattern"):
            settings.rank_of(module), settings.alpha_of(module)
    return settings


def _torch_file(name: str, data: bytes) -> Mapping[str, Any]:
    # Before torch 2.6, `weights_only` does not guard its older formats.
    archives.check_zip(name, data)
    try:
        found = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        found = None
    if not isinstance(found, Mapping) or not all(map(torch.is_tensor, found.values())):
        raise ConfigError("its weights hold more than tensors; save the plain state dict")
    return found
