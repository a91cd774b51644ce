"""Telling from a model's files whether it can be tested with images."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.media import PROCESSOR_CONFIGS
from .text import read_json_config, read_text


def takes_images(folder: Path, config: Mapping[str, Any]) -> bool:
    """Return whether the model, with this config.json, has a vision tower that a chat can reach.

    That needs its processor's files, and a chat template that places images. A model that brings
    its own code has its own way to take them, which we cannot know.
    """
    if not config.get("vision_config") or "auto_map" in config or config.get("is_encoder_decoder"):
        return False
    has_processor = any((folder / name).is_file() for name in PROCESSOR_CONFIGS)
    return has_processor and "image" in _chat_templates(folder)


def _chat_templates(folder: Path) -> str:
    """Return the text of every chat template that the folder has."""
    texts = [
        str(read_json_config(folder / name).get("chat_template"))
        for name in ("chat_template.json", "tokenizer_config.json")
    ]
    if (path := folder / "chat_template.jinja").is_file():
        texts.append(read_text(path))
    return "".join(texts)
