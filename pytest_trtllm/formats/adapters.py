"""Reading the settings of LoRA adapters, and writing adapters, in Hugging Face's and NeMo's
formats.
"""

from __future__ import annotations

import io
import json
import tarfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core import contents, input_limits, lora
from ..core.generation import Adapter
from ..core.lora import LoraSettings
from . import tensors
from .text import decode_text, parse_yaml, prefix_errors, read_json_object


def read_settings(adapter: Adapter) -> LoraSettings:
    """Return a LoRA adapter's settings, such as its rank and target modules, read from its files.

    For a Hugging Face adapter in safetensors, the targets come from the tensors' names, as the
    config may list more modules than have weights, or none.
    """
    path = Path(adapter.path)
    if adapter.source == "nemo":
        data = contents.tar_member(path, lora.NEMO_CONFIG, input_limits.SETTINGS_BYTES)
        config = parse_yaml(decode_text(data, path / lora.NEMO_CONFIG), path / lora.NEMO_CONFIG)
        with prefix_errors(path):
            return LoraSettings.from_nemo(config)
    config = read_json_object(path / lora.HF_CONFIG)
    with prefix_errors(path / lora.HF_CONFIG):
        settings = LoraSettings.from_hf(config)
    if not (path / lora.HF_WEIGHTS).is_file():
        for pickled in path.glob("adapter_model.bin"):
            contents.check_complete(pickled)
        return settings
    tensor_names = tensors.read_header(path / lora.HF_WEIGHTS)
    modules = {name.partition(".lora_")[0] for name in tensor_names if ".lora_" in name}
    targets = {lora.last_part(name) for name in modules if not lora.is_stacked_experts(name)}
    return replace(settings, targets=tuple(sorted({*targets, *settings.parameters})))


def hf_files(config: Mapping[str, Any], matrices: tensors.Matrices) -> dict[str, bytes]:
    """Return the contents of a Hugging Face adapter folder with this config and weights, by file
    name.
    """
    return {lora.HF_CONFIG: _json_bytes(config), lora.HF_WEIGHTS: tensors.as_safetensors(matrices)}


def nemo_archive(config: Mapping[str, Any], matrices: tensors.Matrices) -> bytes:
    """Return the bytes of a `.nemo` tar archive with this config and these weights."""
    # JSON is valid YAML, and unlike YAML it is written in only one way.
    members = {
        lora.NEMO_CONFIG: _json_bytes(config),
        lora.NEMO_WEIGHTS: tensors.as_torch_file(matrices),
    }
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def _json_bytes(config: Mapping[str, Any]) -> bytes:
    """Return a config as the bytes of an indented JSON file."""
    return json.dumps(config, indent=2).encode() + b"\n"
