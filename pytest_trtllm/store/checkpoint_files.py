"""Recognising which files of a model's folder are its weights, its config and its tokenizer."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from ..core.media import PROCESSOR_CONFIGS
from ..formats.schema import validated
from ..formats.text import prefix_errors, read_json_object

CONFIG = ("config.json", "generation_config.json", "hf_quant_config.json")
TOKENIZER = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "*.model", "*.tiktoken",
)  # fmt: skip
PROCESSOR = (*PROCESSOR_CONFIGS, "chat_template.json")
# In order of preference.
_WEIGHTS = ("model*.safetensors", "*.safetensors", "pytorch_model*.bin", "*.engine", "*.gguf")


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """Return, sorted, the file names that match any glob pattern and are not in a subfolder."""
    return sorted(
        name
        for name in names
        if "/" not in name and any(fnmatch(name, pattern) for pattern in patterns)
    )


def weights_among(names: Iterable[str]) -> list[str]:
    """Return those of a repository's file names that contain the weights in use, if any.

    Repositories often have the same weights in several formats. Only the preferred one counts.
    """
    names = list(names)
    for pattern in _WEIGHTS:
        if weights := matching(names, [pattern]):
            return weights
    return []


def names_in(folder: Path) -> list[str]:
    """Return the names of the files that are directly in a folder."""
    return [path.name for path in folder.iterdir() if path.is_file()]


def weight_files(folder: Path) -> list[Path]:
    """Return the paths of a model's weight files, with those in `encoder` and `decoder` folders.

    If `folder` is itself a file, as a GGUF model is, that file is the only one.
    """
    if folder.is_file():
        return [folder]
    places = [place for place in (folder, folder / "encoder", folder / "decoder") if place.is_dir()]
    return [place / name for place in places for name in weights_among(names_in(place))]


def missing_shards(folder: Path) -> list[str]:
    """Return the names of the weight files that a model's index lists and its folder lacks."""
    names = names_in(folder)
    suffixes = {Path(name).suffix for name in weights_among(names)}
    indices = matching(names, [f"*model{suffix}.index.json" for suffix in suffixes])
    listed = {shard for index in indices for shard in _listed_shards(folder / index)}
    return sorted(listed - set(names))


def _listed_shards(index: Path) -> Iterable[str]:
    """Return the name of the file of each tensor in a checkpoint's index, with repeats."""
    weight_map = read_json_object(index).get("weight_map", {})
    with prefix_errors(f"{index}, weight_map"):
        return validated(dict[str, str], weight_map).values()


def has_tokenizer(folder: Path) -> bool:
    """Return whether the path is a folder with at least one file of a tokenizer."""
    return folder.is_dir() and bool(matching(names_in(folder), TOKENIZER))


def weights_gib(folder: Path) -> float:
    """Return the size on disk, in GiB, of the weight files in a model's folder."""
    return sum(path.stat().st_size for path in weight_files(folder)) / 2**30
