"""Reads a LoRA adapter's files in a worker. Nothing is extracted, and no pickled code is run."""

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
from ..core.frozen import digest
from ..core.generation import Adapter


def paths(adapter: Adapter) -> list[Path]:
    """Return the adapter's files: its .nemo archive, or the `adapter_*` files in its folder.

    Raise ConfigError if there are none.
    """
    path = Path(adapter.path)
    candidates = [path] if adapter.source == "nemo" else sorted(path.glob("adapter_*"))
    if not candidates or not candidates[0].is_file():
        raise ConfigError(f"there is no adapter at {path}; give its folder or .nemo file")
    return [candidate for candidate in candidates if candidate.is_file()]


def content_digest(adapter: Adapter) -> str:
    """Return the SHA-256 digest of the adapter's files, in hex.

    Engines cache adapters by name or id alone, so we derive those from this digest. An adapter
    whose files change then gets a new one, and so does each further copy of the same files.
    """
    files_digest = contents.sha256(paths(adapter))
    return digest([files_digest, adapter.copy], len(files_digest)) if adapter.copy else files_digest


def read_settings(adapter: Adapter) -> lora.LoraSettings:
    """Parse the adapter's config, in either format, and return its rank, alpha and the like."""
    path = Path(adapter.path)
    if adapter.source == "nemo":
        data = contents.tar_member(path, lora.NEMO_CONFIG, input_limits.SETTINGS_BYTES)
        with contents.parser_errors(path, "YAML"):
            input_limits.check_yaml(yaml.parse(data, yaml.SafeLoader))
            return lora.LoraSettings.from_nemo(yaml.safe_load(data))
    data = contents.read_bytes(path / lora.HF_CONFIG, input_limits.SETTINGS_BYTES)
    with contents.parser_errors(path / lora.HF_CONFIG, "JSON"):
        config = json.loads(data)
        input_limits.check_depth(config)
        return lora.LoraSettings.from_hf(config)


def read(adapter: Adapter) -> tuple[lora.LoraSettings, Mapping[str, Any]]:
    """Load the adapter from disk, and return its settings and its tensors by name."""
    paths(adapter)  # This gives a clear error if there is no adapter.
    settings, path = read_settings(adapter), Path(adapter.path)
    with contents.parser_errors(f"the adapter {path}", "tensor data"):
        if adapter.source == "hf":
            return settings, _load_hf_tensors(path)
        data = contents.tar_member(path, lora.NEMO_WEIGHTS, input_limits.ADAPTER_BYTES)
        return settings, _load_state_dict(lora.NEMO_WEIGHTS, data)


def _load_hf_tensors(folder: Path) -> Mapping[str, Any]:
    """Return the tensors of a Hugging Face adapter, from its safetensors file or else its .bin."""
    from safetensors.torch import load

    safetensors, pickled = folder / lora.HF_WEIGHTS, folder / "adapter_model.bin"
    path = pickled if pickled.is_file() and not safetensors.is_file() else safetensors
    contents.check_complete(path)
    # The file is not memory-mapped, so that rewriting it cannot change an adapter that is in use.
    data = contents.read_bytes(path, input_limits.ADAPTER_BYTES)
    return load(data) if path == safetensors else _load_state_dict(path.name, data)


def _load_state_dict(name: str, data: bytes) -> Mapping[str, Any]:
    """Return the tensors in the bytes of a `torch.save` file, which messages call `name`.

    Raise ConfigError if the file contains anything but a mapping of tensors.
    """
    import torch

    # Before torch 2.6, `weights_only` does not guard the formats that are older than zip.
    contents.check_zip(name, data)
    try:
        state = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        state = None
    if not isinstance(state, Mapping) or not all(map(torch.is_tensor, state.values())):
        raise ConfigError("its weights hold more than tensors; save the plain state dict")
    return state
