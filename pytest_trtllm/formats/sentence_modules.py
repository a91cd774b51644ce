"""Reading how a model pools from the files that sentence-transformers saves beside it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError, Unsupported
from ..core.frozen import FrozenMap
from ..core.pooling import EMBEDDING, RERANK, Pooling
from .text import parse_json, prefix_errors, read_json_config, read_text

# sentence-transformers saves this beside a model, whose class may still be a language model's.
SENTENCE_MODULES = "modules.json"
_LENGTH_FILE, _PROMPTS_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
POOLING_FOLDER = "1_Pooling"
# The files that say how a model pools, by their paths in its folder.
SENTENCE_FILES = (SENTENCE_MODULES, _LENGTH_FILE, _PROMPTS_FILE, f"{POOLING_FOLDER}/config.json")
_MODULES = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
# The folders of the first two modules.
_PLACES = ["", POOLING_FOLDER]
_MODES = ("mean", "cls", "lasttoken", "max")
# These families count positions from after their padding token's id, which costs them two.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")


def read_embedding(name: str, folder: Path) -> Pooling:
    """Return how the embedding model in the folder pools, normalises and prefixes its inputs.

    Raise Unsupported for a step that the oracle does not have. The error calls the model `name`.
    """
    path = folder / SENTENCE_MODULES
    modules = parse_json(read_text(path), path)
    if not isinstance(modules, list) or not all(isinstance(entry, dict) for entry in modules):
        raise ConfigError(f"{path} is not a list of modules; fetch or save the model again")
    steps = [str(module.get("type")).rpartition(".")[2] for module in modules]
    if steps not in _MODULES or [module.get("path") for module in modules[:2]] != _PLACES:
        raise _unsupported(name, f"the modules {steps}")
    settings = read_json_config(folder / POOLING_FOLDER / "config.json")
    if not settings:
        raise ConfigError(f"{folder} lacks {POOLING_FOLDER}/config.json; finish the download")
    modes = _pooling_modes(settings)
    if len(modes) != 1 or modes[0] not in _MODES:
        raise _unsupported(name, f"the pooling {modes}")
    prompts = read_json_config(folder / _PROMPTS_FILE)
    with prefix_errors(folder / _PROMPTS_FILE):
        stated = check.section(prompts, "prompts")
    prefixes = {prompt: str(prefix or "") for prompt, prefix in stated.items()}
    if any(prefixes.values()) and not settings.get("include_prompt", True):
        raise _unsupported(name, "include_prompt: false")
    is_uncased = read_json_config(folder / "tokenizer_config.json").get("do_lower_case")
    if read_json_config(folder / _LENGTH_FILE).get("do_lower_case") and not is_uncased:
        raise _unsupported(name, "do_lower_case before a cased tokenizer")
    return Pooling(
        kind=EMBEDDING,
        max_tokens=_max_tokens(folder),
        mode=modes[0],
        normalised="Normalize" in steps,
        prefixes=FrozenMap(prefixes),
        default_prompt=prompts.get("default_prompt_name"),
    )


def read_reranker(name: str, folder: Path) -> Pooling:
    """Return the length limit and the activation of the cross-encoder in the folder."""
    config = read_json_config(folder / "config.json")
    section = config.get("sentence_transformers")
    stated = (
        read_json_config(folder / _PROMPTS_FILE).get("activation_fn")
        or (section.get("activation_fn") if isinstance(section, dict) else None)
        or config.get("sbert_ce_default_activation_function")
    )
    activation = str(stated or "Sigmoid").rpartition(".")[2]
    if activation not in ("Sigmoid", "Identity"):
        raise Unsupported(
            f"{name} is a reranker with the activation {activation}, which pytest-trtllm cannot "
            "test. Name one whose score is its logit or the sigmoid of that"
        )
    return Pooling(kind=RERANK, max_tokens=_max_tokens(folder), sigmoid=activation == "Sigmoid")


def _pooling_modes(settings: Mapping[str, Any]) -> list[str]:
    """Return the pooling modes that are on, whether the file names them or has a flag for each."""
    if named := settings.get("pooling_mode"):
        return list(map(str, named)) if isinstance(named, list) else [str(named)]
    flags = [key for key, value in settings.items() if key.startswith("pooling_mode_") and value]
    return [
        flag.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for flag in flags
    ]


def _max_tokens(folder: Path) -> int:
    """Return the model's longest input: its max_seq_length, or else its tokenizer's limit.

    Neither may exceed the positions that the model has.
    """
    config = read_json_config(folder / "config.json")
    positions = config.get("max_position_embeddings")
    if isinstance(positions, int) and config.get("model_type") in _OFFSET_POSITIONS:
        positions -= 2
    stated = read_json_config(folder / _LENGTH_FILE).get("max_seq_length")
    stated = stated or read_json_config(folder / "tokenizer_config.json").get("model_max_length")
    limits = [limit for limit in (positions, stated) if isinstance(limit, int) and limit > 0]
    if not limits:
        raise ConfigError(f"{folder} states no length limit; set max_seq_length in {_LENGTH_FILE}")
    return min(limits)


def _unsupported(name: str, trait: str) -> Unsupported:
    """Return the error for an embedding model with a trait that the oracle cannot compute."""
    return Unsupported(
        f"{name} is an embedding model with {trait}, which pytest-trtllm cannot test. Name one "
        "that pools by the mean, the maximum, or the first or last token, and at most normalises"
    )
