"""Comparing a checkpoint's tokenizer, chat template and end ids with its model's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from filecmp import cmpfiles
from pathlib import Path

from ...core.deployment import Deployment
from ...core.verdict import HARD_FAILURE, Finding
from ...formats.model_config import end_ids_by_file
from ...pool.process import WorkerProcess
from ...store import checkpoint_files

# The files that may cause each kind of difference that the worker reports.
_SOURCES = {
    "tokenizer": [name for name in checkpoint_files.TOKENIZER if name != "chat_template.jinja"],
    "length": ["tokenizer.json"],
    "template": ["chat_template.jinja", "tokenizer_config.json", "special_tokens_map.json"],
}


@dataclass(frozen=True)
class _Difference:
    """One way in which the checkpoint treats text differently, and the files that may cause it."""

    files: list[str]
    description: str


def text_difference(worker: Callable[[], WorkerProcess], deployment: Deployment) -> Finding | None:
    """Return a hard failure if the checkpoint tokenises or ends text unlike its model."""
    model, checkpoint = Path(deployment.model_dir), Path(deployment.weights_dir)
    differences = _tokenizer_differences(worker, deployment)
    differences += _end_id_differences(model, checkpoint)
    if not differences:
        return None
    names = ", ".join(dict.fromkeys(name for entry in differences for name in entry.files))
    return Finding(
        f"the checkpoint treats text otherwise than its model; see {names}",
        [
            *(f"{' or '.join(entry.files)}: {entry.description}" for entry in differences),
            f"No engine ran, and no baseline can excuse this. Fix {checkpoint} with the files of "
            f"{model}; if the difference is intended, name the checkpoint as the model.",
        ],
        HARD_FAILURE,
        "differs",
        gate="checkpoint text",
    )


def _tokenizer_differences(
    worker: Callable[[], WorkerProcess], deployment: Deployment
) -> list[_Difference]:
    """Have a worker run the model's and the checkpoint's tokenizers, and return how they differ."""
    model, checkpoint = Path(deployment.model_dir), Path(deployment.weights_dir)
    if not (checkpoint_files.has_tokenizer(model) and checkpoint_files.has_tokenizer(checkpoint)):
        return []
    # The comparison takes seconds, and identical files cannot behave differently.
    if _differ_only_in_weights(model, checkpoint):
        return []
    arguments = (str(model), str(checkpoint), deployment.spec.trust_remote_code)
    reports = worker().call("compare_text", *arguments, doing="comparing text", phase="load")
    return [
        _Difference(_changed_files(model, checkpoint, _SOURCES[kind]), description)
        for kind, description in reports
    ]


def _differ_only_in_weights(model: Path, checkpoint: Path) -> bool:
    """Return whether two folders have the same files, byte for byte, apart from their weights."""
    names = set[str]()
    for folder in (model, checkpoint):
        own_names = checkpoint_files.names_in(folder)
        names |= set(own_names) - set(checkpoint_files.weights_among(own_names))
        # Named chat templates lie in a folder of their own.
        names |= {str(path.relative_to(folder)) for path in folder.glob("*/*.jinja")}
    return all(cmpfiles(model, checkpoint, [name], shallow=False)[0] for name in sorted(names))


def _changed_files(model: Path, checkpoint: Path, patterns: list[str]) -> list[str]:
    """Return the files matching `patterns` that differ between two folders, or else a guess."""
    all_names = {*checkpoint_files.names_in(model), *checkpoint_files.names_in(checkpoint)}
    names = checkpoint_files.matching(all_names, patterns)
    _, unequal, unpaired = cmpfiles(model, checkpoint, names, shallow=False)
    return [_file_label(checkpoint, name) for name in unequal + unpaired] or ["config.json or *.py"]


def _end_id_differences(model: Path, checkpoint: Path) -> list[_Difference]:
    """Return a difference if an engine could take other end-of-text ids from the checkpoint."""
    checkpoint_ids, model_ids = end_ids_by_file(model, checkpoint), end_ids_by_file(model, model)
    files = [
        _file_label(checkpoint, name)
        for name, ids in checkpoint_ids.items()
        if set(ids) != set(model_ids[name])
    ]
    for actual, expected in zip(_readings(checkpoint_ids), _readings(model_ids), strict=True):
        if actual != expected:
            return [_Difference(files, f"the end ids are {actual} where the model has {expected}")]
    return []


def _readings(ids_by_file: Mapping[str, Sequence[int]]) -> list[list[int]]:
    """Return the end ids in the two ways in which engines combine a model's two config files.

    Some take those of both files, and some let generation_config.json override config.json.
    """
    config, generation_config = ids_by_file.values()
    return [sorted({*config, *generation_config}), sorted(set(generation_config or config))]


def _file_label(checkpoint: Path, name: str) -> str:
    """Return a file's name for a message, as "the missing NAME" if the checkpoint lacks it."""
    return name if (checkpoint / name).exists() else f"the missing {name}"
