"""The components of a checkpoint that no check runs: towers, connectors and MTP heads."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ...core.components import (
    CONNECTOR,
    MTP_HEAD,
    VISION_TOWER,
    components_of,
    is_redundant,
    speculates_with_mtp,
)
from ...core.deployment import Deployment, EngineConfig
from ...core.shards import safetensors_files
from ...core.verdict import HARD_FAILURE, NOTICE, Finding
from ...formats.tensors import read_header
from ...pool.exports import ExportHandle
from ...pool.pool import Pool
from ...tasks.export.rules import damage_finding

# A quantised weight is stored under other endings than `weight`, and experts may be restacked.
_ENDING = re.compile(r"\.experts\..*|\.[^.]+$")
_WRAPPERS = re.compile(r"^((model|language_model)\.)+")


def component_findings(pool: Pool, deployment: Deployment) -> list[Finding]:
    """Return hard failures for damaged components, or else notices of what no check runs.

    Only the files' headers are read, unless the model has such components and the row has a
    checkpoint. Then their tensors are compared once, and the result is cached by content.
    """
    model, checkpoint = Path(deployment.model_dir), Path(deployment.weights_dir)
    components = _components(model, deployment.shape.layers)
    if not components:
        return []
    untested = set(components.values())
    speculates = speculates_with_mtp(deployment.spec)
    findings = []
    has_own_files = checkpoint.resolve() != model.resolve()
    if has_own_files and _is_comparable(deployment):
        if missing := _missing_mtp_modules(components, checkpoint, deployment.shape.layers):
            findings.append(_mtp_head_missing(checkpoint, missing, speculates))
            untested.remove(MTP_HEAD)
        # The `export` check compares every tensor of an export, these included.
        if untested and not deployment.is_export:
            findings += _damage(pool, deployment)
    if speculates:
        untested.discard(MTP_HEAD)
    if deployment.shape.takes_images:
        # Some checks run these. If none does, the run lists them among its blind spots.
        untested -= {VISION_TOWER, CONNECTOR}
    if untested:
        findings.append(_untested(sorted(untested), deployment, has_own_files))
    return findings


def _components(folder: Path, layers: int) -> dict[str, str]:
    """Return the component, such as the vision tower, of each tensor outside the language model.

    The tensors are those in the folder's safetensors files, by name.
    """
    names = [name for path in safetensors_files(folder) for name in read_header(path)]
    return components_of(names, layers)


def _is_comparable(deployment: Deployment) -> bool:
    """Return whether the checkpoint is in safetensors, with the model's names and layouts.

    A checkpoint converted for TensorRT or for MLX renames and transposes its tensors.
    """
    is_converted = isinstance(deployment.weights, EngineConfig)
    if is_converted or deployment.weights.stored.layout == "mlx":
        return False
    return bool(safetensors_files(Path(deployment.weights_dir)))


def _compares_values(deployment: Deployment) -> bool:
    """Return whether the values of the checkpoint's tensors can be compared with the model's."""
    readable = _is_comparable(deployment) and not deployment.original.stored.unknown
    return readable and not deployment.spec.derived


def _damage(pool: Pool, deployment: Deployment) -> list[Finding]:
    """Return a hard failure if the tensors of the components differ from the model's."""
    if not _compares_values(deployment):
        return []
    _, faults = ExportHandle(pool, deployment).tensors("components")
    if not faults:
        return []
    advice = "If the checkpoint was trained further, set `derived: true` in its row."
    return [replace(damage_finding(faults, advice), kind=HARD_FAILURE, rule="damaged-component")]


def _missing_mtp_modules(components: Mapping[str, str], checkpoint: Path, layers: int) -> list[str]:
    """Return the modules of the model's MTP head of which the checkpoint has no tensor."""
    kept = set(map(_module, _components(checkpoint, layers)))
    wanted = {
        _module(name)
        for name, component in components.items()
        if component == MTP_HEAD and not is_redundant(name, component)
    }
    return sorted(wanted - kept)


def _module(tensor: str) -> str:
    """Return the name of the module that a tensor belongs to, without wrappers such as `model.`."""
    return _ENDING.sub("", _WRAPPERS.sub("", tensor))


def _mtp_head_missing(checkpoint: Path, missing: list[str], speculates: bool) -> Finding:
    """Return a hard failure for an incomplete MTP head, or a notice if the row does not use it."""
    lacks = f"lacks {len(missing):,} modules of the model's MTP head, such as {missing[0]}"
    if not speculates:
        notice = f"the checkpoint {lacks}, so it cannot be used for MTP speculation"
        return Finding(notice, kind=NOTICE, rule="mtp-head-missing")
    advice = (
        f"No engine ran. Export the model again with the head, or copy its tensors to {checkpoint} "
        "and exclude them from quantisation in its config."
    )
    summary = f"this row speculates with MTP, but the checkpoint {lacks}"
    return Finding(summary, [advice], HARD_FAILURE, "mtp-head-missing", data={"tensors": missing})


def _untested(components: list[str], deployment: Deployment, has_own_files: bool) -> Finding:
    """Return a notice that no check ran these components, and what was compared of them."""
    notice = f"no check ran the {', the '.join(components)}"
    if not deployment.shape.takes_images:
        notice = f"only text generation was tested; {notice}"
    if has_own_files and not _compares_values(deployment):
        notice += ". Their tensors could not be compared with the model's either"
    elif has_own_files and deployment.weights.stored.unknown:
        notice += ". Those of their tensors that are not quantised were compared with the model's"
    elif has_own_files and deployment.weights.stored.rotated:
        notice += ". As the export is rotated, only a tower's values were compared with the model's"
    elif has_own_files:
        notice += ". Their tensors were compared with the model's"
    return Finding(notice, kind=NOTICE, rule="untested-components")
