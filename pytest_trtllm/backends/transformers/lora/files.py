"""An adapter's files as tensors. Nothing is extracted, and no pickled code is run."""

from __future__ import annotations

import io
import json
import pickle
import tarfile
import zipfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import yaml
from safetensors import SafetensorError
from safetensors.torch import load

from ....core import lora
from ....core.errors import ConfigError
from ....core.generation import Adapter
from ....core.lora import LoraSettings

_DAMAGE = (
    OSError, EOFError, ValueError, RuntimeError, SafetensorError, tarfile.TarError, yaml.YAMLError,
)  # fmt: skip


def paths(adapter: Adapter) -> list[Path]:
    path = Path(adapter.path)
    found = [path] if adapter.source == "nemo" else sorted(path.glob("adapter_*"))
    if not found or not found[0].is_file():
        raise ConfigError(f"there is no adapter at {path}; give its folder or .nemo file")
    return found


def read(adapter: Adapter) -> tuple[LoraSettings, Mapping[str, Any]]:
    paths(adapter)
    try:
        return (_nemo if adapter.source == "nemo" else _hf)(Path(adapter.path))
    except ConfigError as error:
        raise ConfigError(f"the adapter {adapter.path}: {error}") from None
    except _DAMAGE as error:
        raise ConfigError(
            f"cannot read the adapter {adapter.path} ({error!s:.200}); fetch or export it again"
        ) from None


def _hf(folder: Path) -> tuple[LoraSettings, Mapping[str, Any]]:
    settings = LoraSettings.from_hf(json.loads((folder / lora.HF_CONFIG).read_bytes()))
    weights, pickled = folder / lora.HF_WEIGHTS, folder / "adapter_model.bin"
    if pickled.is_file() and not weights.is_file():
        return settings, _torch_file(pickled.read_bytes())
    # Not mapped, so that writing the file again cannot change an adapter that is in use.
    return settings, load(weights.read_bytes())


def _nemo(path: Path) -> tuple[LoraSettings, Mapping[str, Any]]:
    with tarfile.open(path) as archive:
        config, weights = (_member(archive, name) for name in (lora.NEMO_CONFIG, lora.NEMO_WEIGHTS))
    return LoraSettings.from_nemo(yaml.safe_load(config)), _torch_file(weights)


def _member(archive: tarfile.TarFile, name: str) -> bytes:
    for member in archive:
        if member.isfile() and PurePosixPath(member.name) == PurePosixPath(name):
            return archive.extractfile(member).read()  # type: ignore[union-attr]
    raise ConfigError(f"the archive has no file {name} at its top; export it unsharded")


def _torch_file(data: bytes) -> Mapping[str, Any]:
    # Before torch 2.6, `weights_only` does not guard its older formats.
    if not (data.startswith(b"PK\x03\x04") and zipfile.is_zipfile(io.BytesIO(data))):
        raise ConfigError("its weights are not a whole zip file of torch's; save them again")
    try:
        found = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        found = None
    if not isinstance(found, Mapping) or not all(map(torch.is_tensor, found.values())):
        raise ConfigError("its weights hold more than tensors; save the plain state dict")
    return found
