"""Whether a checkpoint's config.json describes the same computation as its model's."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from ...core.deployment import Deployment, EngineConfig
from ...core.validation import listed
from ...core.verdict import HARD_FAILURE, Finding
from ...formats.config_changes import (
    ConfigChange,
    agree_as_written,
    config_changes,
    engine_config_changes,
)
from ...formats.tensors import read_header
from ...formats.text import read_json_config
from ...pool.process import WorkerProcess
from ...store.checkpoint_files import weight_files

_OUTPUT_HEADS = ("lm_head", "embed_out", "output_layer")
_MOST_NAMED = 5


def config_difference(
    worker: Callable[[], WorkerProcess], deployment: Deployment
) -> Finding | None:
    """Return a failure that names each setting that the checkpoint changes, if there is one.

    Short prompts do not show a cut context or a lost RoPE scaling, so this cannot be left to them.
    """
    if deployment.spec.derived:
        return None
    changes = _changes(worker, deployment)
    if not changes:
        return None
    keys = [change.key for change in changes]
    if len(keys) > _MOST_NAMED:
        keys = [*keys[:_MOST_NAMED], f"{len(keys) - _MOST_NAMED} more keys"]
    return Finding(
        f"the checkpoint's config.json differs from the model's in {listed(keys)}",
        [
            *map(str, changes),
            f"No engine ran, and no baseline can excuse this. Correct {deployment.weights_dir}"
            "/config.json. If the change is intended, give the row `derived: true`, or name the "
            "checkpoint as the model.",
        ],
        HARD_FAILURE,
        "config-differs",
        gate="checkpoint config",
    )


def _changes(worker: Callable[[], WorkerProcess], deployment: Deployment) -> list[ConfigChange]:
    """Return the settings in which the checkpoint's config.json differs from the model's.

    If the files are spelled differently, `worker` gives a process that loads both with
    transformers.
    """
    folders = deployment.model_dir, deployment.weights_dir
    if not Path(deployment.weights_dir, "config.json").is_file():
        return []
    model, checkpoint = (read_json_config(Path(folder, "config.json")) for folder in folders)
    if isinstance(deployment.weights, EngineConfig):
        return engine_config_changes(model, checkpoint)
    if agree_as_written(model, checkpoint):
        return []
    # An exporter saves the config with its own transformers, which may write out every default.
    trust_remote_code = deployment.spec.trust_remote_code
    loaded = worker().call(
        "loaded_configs", folders, trust_remote_code, doing="comparing configs", phase="load"
    )
    changes = config_changes(*(loaded or (model, checkpoint)))
    if _stores_output_head(deployment):
        return [change for change in changes if not change.unties_embeddings]
    return changes


def _stores_output_head(deployment: Deployment) -> bool:
    """Return whether the checkpoint has the tensor that an untied output head is loaded from."""
    if deployment.weights.stored.rotated:
        return True
    files = weight_files(Path(deployment.weights_dir))
    names = (name for file in files if file.suffix == ".safetensors" for name in read_header(file))
    return any(part in _OUTPUT_HEADS for name in names for part in name.split("."))
