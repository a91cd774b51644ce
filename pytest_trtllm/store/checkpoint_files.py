"""Which files of a model's folder are its weights, its config and its tokenizer."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from ..formats.schema import validated
from ..formats.text import naming, read_json_object

CONFIG = ("config.json", "generation_config.json", "hf_quant_config.json")
TOKENIZER = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "*.model", "*.tiktoken",
)  # fmt: skip
# Repositories often hold the same weights several times; the first kind found is the one in use.
_WEIGHTS = ("model*.safetensors", "*.safetensors", "pytorch_model*.bin", "*.engine", "*.gguf")


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    return sorted(n for n in names if "/" not in n and any(fnmatch(n, p) for p in patterns))


def weights_among(names: Iterable[str]) -> list[str]:
    names = list(names)
    return next(filter(None, (matching(names, [pattern]) for pattern in _WEIGHTS)), [])


def names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if path.is_file()]


def weight_files(folder: Path) -> list[Path]:
    if folder.is_file():
        return [folder]
    places = (folder, folder / "encoder", folder / "decoder")
    return [p / name for p in places if p.is_dir() for name in weights_among(names_in(p))]


def missing_shards(folder: Path) -> list[str]:
    names = names_in(folder)
    used = {Path(name).suffix for name in weights_among(names)}
    indices = matching(names, [f"*model{suffix}.index.json" for suffix in used])
    return sorted({shard for index in indices for shard in _shards(folder / index)} - set(names))


def _shards(index: Path) -> Iterable[str]:
    found = read_json_object(index).get("weight_map", {})
    with naming(f"{index}, weight_map"):
        return validated(dict[str, str], found).values()


def has_tokenizer(folder: Path) -> bool:
    return folder.is_dir() and bool(matching(names_in(folder), TOKENIZER))
