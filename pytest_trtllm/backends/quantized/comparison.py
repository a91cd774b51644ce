"""Comparing an export's tensors with its original's, a layer at a time and with few in memory."""

from __future__ import annotations

from collections import defaultdict

import torch

from ...core.components import MTP_HEAD, components_of, is_redundant
from ...core.deployment import ModelShape
from ...core.quantization import Scope, TensorFault
from . import declarations, rotation
from .checkpoint import HEAD, Checkpoint
from .layer_comparison import LayerComparison, layer_prefix


def compare(
    original: Checkpoint,
    export: Checkpoint,
    shape: ModelShape,
    scope: Scope = "values",
    on_gpu: bool = False,
) -> tuple[int, list[TensorFault]]:
    """Compare an export with its original. Return the number of matrices checked, and the faults.

    The `scope` is every tensor's "values", only their "structure", or only the "components" outside
    the text model, such as a vision tower. With `on_gpu`, a GPU does the work if it has room.
    """
    if on_gpu and torch.cuda.is_available():
        try:
            return _compare_on("cuda", original, export, shape, scope)
        except RuntimeError as error:
            # A running server may have taken nearly all of the GPU's memory.
            if "out of memory" not in str(error):
                raise
    return _compare_on("cpu", original, export, shape, scope)


@torch.no_grad()
def _compare_on(
    device: str, original: Checkpoint, export: Checkpoint, shape: ModelShape, scope: Scope
) -> tuple[int, list[TensorFault]]:
    """Return what `compare` does, from a comparison on this device."""
    components = _components(original, shape) | _components(export, shape)
    names = [
        name
        for name in {**original.entries, **export.entries}
        if name in export.entries or not _may_be_omitted(original, name, components.get(name))
    ]
    if scope == "components":
        unreadable = _unreadable_weights(export)
        names = [name for name in names if name in components and name not in unreadable]
    layers = defaultdict[tuple[str, str | None], list[str]](list)
    for name in names:
        layers[layer_prefix(name), components.get(name)].append(name)
    faults: list[TensorFault] = []
    for (_, component), members in layers.items():
        # A rotation of the text model reaches what reads or writes its hidden states, not a tower.
        is_rotated = export.quantization.rotated and not (component or "").endswith("tower")
        by_value = scope != "structure" and not is_rotated
        comparison = LayerComparison(original, export, shape, by_value, device)
        layer_faults = list(comparison.faults(members))
        # An MTP head fuses two norms into one matrix, which `size_faults` would not follow.
        if is_rotated and scope != "structure" and not layer_faults and component != MTP_HEAD:
            layer_faults += rotation.size_faults(original, export, members)
        faults += layer_faults
    if scope != "components":
        faults += declarations.cache_faults(export)
        damaged = {fault.tensor for fault in faults}
        text_model = [
            name
            for name, entry in export.entries.items()
            if name not in components and entry.label not in damaged
        ]
        faults += declarations.unquantised_faults(export, text_model)
        faults += declarations.fusion_faults(export, damaged)
    count = sum(name.endswith("weight") and export.dimensions(name) > 1 for name in names)
    return count, list(dict.fromkeys(faults))


def _components(checkpoint: Checkpoint, shape: ModelShape) -> dict[str, str]:
    """Return, by name, the component (such as a vision tower) of entries outside the text model."""
    entries = checkpoint.entries
    by_tensor = components_of({entry.tensor for entry in entries.values()}, shape.layers)
    return {
        name: by_tensor[entry.tensor]
        for name, entry in entries.items()
        if entry.tensor in by_tensor
    }


def _may_be_omitted(original: Checkpoint, name: str, component: str | None) -> bool:
    """Return whether an export may lack this tensor: a tied head, an MTP head or a redundant one.

    A missing MTP head is judged with the row, which says whether the head is used.
    """
    if name == HEAD:
        return _is_tied(original)
    return component == MTP_HEAD or is_redundant(name, component)


def _is_tied(original: Checkpoint) -> bool:
    """Return whether the stored head is a copy of another matrix, as tied embeddings are."""
    head = original.weight(original.entries[HEAD]).codes
    outside_layers = (
        original.weight(entry).codes
        for name, entry in original.entries.items()
        if name != HEAD and not any(map(str.isdigit, name.split(".")))
    )
    return any(other.dtype == head.dtype and torch.equal(other, head) for other in outside_layers)


def _unreadable_weights(export: Checkpoint) -> set[str]:
    """Return the names of the weights that are quantised in a format that we do not read."""
    names = set()
    for name, entry in export.entries.items():
        if export.is_quantised(entry) and not export.recipe(entry):
            # Such a format may keep its codes under a name of its own, as in `fc1.W_q`.
            owner = name.removesuffix(".weight").rpartition(".")[0]
            names |= {name, f"{owner}.weight"}
    return names
