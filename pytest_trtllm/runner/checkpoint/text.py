"""Whether a checkpoint treats text as its model does. No engine is needed to tell."""

from __future__ import annotations

from collections.abc import Callable
from filecmp import cmpfiles
from pathlib import Path

from ...core.deployment import Deployment
from ...core.verdict import HARD_FAILURE, Finding
from ...formats.model_config import end_ids_by_file
from ...pool.process import WorkerProcess
from ...store import checkpoint_files as files

_SOURCES = {
    "tokenizer": [name for name in files.TOKENIZER if name != "chat_template.jinja"],
    "length": ["tokenizer.json"],
    "template": ["chat_template.jinja", "tokenizer_config.json", "special_tokens_map.json"],
}
_Found = list[tuple[list[str], str]]


def text_difference(worker: Callable[[], WorkerProcess], deployment: Deployment) -> Finding | None:
    """Return a failure with a line for each way in which the checkpoint treats text otherwise."""
    model, checkpoint = Path(deployment.model_dir), Path(deployment.weights_dir)
    differences = _of_tokenizers(worker, model, checkpoint, deployment.spec.trust_remote_code)
    differences += _of_end_ids(model, checkpoint)
    if not differences:
        return None
    names = ", ".join(dict.fromkeys(name for sources, _ in differences for name in sources))
    return Finding(
        f"the checkpoint treats text otherwise than its model; see {names}",
        [
            *(f"{' or '.join(sources)}: {case}" for sources, case in differences),
            f"No engine ran, and no baseline can excuse this. Fix {checkpoint} with the files of "
            f"{model}; if the difference is intended, name the checkpoint as the model.",
        ],
        HARD_FAILURE,
        "differs",
        gate="checkpoint text",
    )


def _of_tokenizers(
    worker: Callable[[], WorkerProcess], model: Path, checkpoint: Path, trusted: bool
) -> _Found:
    if not (files.has_tokenizer(model) and files.has_tokenizer(checkpoint)):
        return []
    arguments = (str(model), str(checkpoint), trusted)
    cases = worker().call("compare_text", *arguments, doing="comparing text", phase="load")
    return [(_changed(model, checkpoint, _SOURCES[part]), case) for part, case in cases]


def _changed(model: Path, checkpoint: Path, patterns: list[str]) -> list[str]:
    names = files.matching({*files.names_in(model), *files.names_in(checkpoint)}, patterns)
    _, unequal, unpaired = cmpfiles(model, checkpoint, names, shallow=False)
    return [_named(checkpoint, name) for name in unequal + unpaired] or ["config.json or *.py"]


def _of_end_ids(model: Path, checkpoint: Path) -> _Found:
    stated = end_ids_by_file(model, checkpoint), end_ids_by_file(model, model)
    names = [_named(checkpoint, n) for n, ids in stated[0].items() if {*ids} != {*stated[1][n]}]
    # Some engines take the end ids of both files, and some let generation_config.json win.
    readings = [(config + extra, extra or config) for config, extra in map(dict.values, stated)]
    for pair in zip(*readings, strict=True):
        got, wanted = (sorted(set(ids)) for ids in pair)
        if got != wanted:
            return [(names, f"the end ids are {got} where the model has {wanted}")]
    return []


def _named(checkpoint: Path, name: str) -> str:
    return name if (checkpoint / name).exists() else f"the missing {name}"
