"""Noticing that a model's own files changed since its references were recorded.

A reference that is recorded from damaged weights passes an engine that runs the same damage. So
`--trtllm-record`, which a CI job may pass on every run, refuses to record after such a change.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import StaleReference
from ..core.validation import listed
from ..store.references import Key, References, baselines_of

Fingerprint = Mapping[str, str]


@dataclass(frozen=True)
class ModelChange:
    """A change of a model's files, which is why the reference of `key` cannot be found.

    `parts` names those of the weights, config and tokenizer that differ from what the stored
    `reference` was recorded from.
    """

    key: Key
    reference: Path
    parts: list[str]

    def __str__(self) -> str:
        return f"the {listed(self.parts)} of {self.key.model} changed since {self.reference}"

    def error(self) -> StaleReference:
        """Return the error for a run that has no permission to record the changed model."""
        return StaleReference(
            f"{self}. A new reference would pass whatever the files now contain. To test the "
            "change, name the earlier files as the model and the new ones as the checkpoint. If it "
            "is intended, run once with --trtllm-update"
        )

    def notice(self) -> str:
        """Return what a run must say after it has recorded the changed model."""
        notice = f"{self}, so {self.key.check} was recorded anew, which does not test that change"
        if baselines := baselines_of(self.reference):
            notice += f". These baselines no longer apply: {', '.join(baselines)}"
        return notice


def model_change(
    references: References, key: Key, model: Fingerprint, namesakes: Collection[Fingerprint]
) -> ModelChange | None:
    """Return how the model's files differ from those of its references, if they fit none of them.

    The references of the same task decide. A task that has none goes by the model's other tasks.
    `namesakes` are the run's other models of the same name, whose references are not this one's.
    """
    stored = {
        path: other
        for path, other in references.keys_of(key.model).items()
        if not _changed_parts(model, other)
        or all(_changed_parts(namesake, other) for namesake in namesakes)
    }
    of_task = {path: other for path, other in stored.items() if other.task == key.check}
    changes = [
        ModelChange(key, path, _changed_parts(model, other))
        for path, other in (of_task or stored).items()
    ]
    nearest = min(changes, key=lambda change: len(change.parts), default=None)
    return nearest if nearest and nearest.parts else None


def _changed_parts(model: Fingerprint, key: Key) -> list[str]:
    """Return the names of the parts of a model's fingerprint that differ from those in `key`."""
    return sorted(part for part in model if key.fingerprint.get(part) != model[part])
