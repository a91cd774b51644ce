"""Reading TensorRT-LLM's accuracy references: YAML with a list of scores for each model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ..core import validation as check
from ..core.errors import MissingReference
from ..core.spec import short_name
from .schema import validated
from .text import prefix_errors, read_yaml

# The keys that say which configuration an entry is for. An absent key has the value given here; it
# is not a wildcard.
SELECTORS = {
    "dtype": "auto",
    "quant_algo": None,
    "kv_cache_quant_algo": None,
    "spec_dec_algo": None,
    "extra_acc_spec": None,
}
_SCORES = ("accuracy", "wer")
_OVERRIDES = ("alpha", "beta", "sigma", "num_samples", "higher_is_better")
_Models: Any = Annotated[dict[Any, list[dict[Any, Any]]], Field(min_length=1)]


@dataclass(frozen=True)
class AccuracyEntry:
    """One reference score from an accuracy references file.

    `place` says where it is in the file, for messages. `overrides` are settings of the statistical
    test, such as `alpha` or `num_samples`, that replace the task's own.
    """

    place: str
    score: float
    overrides: Mapping[str, Any]


@dataclass(frozen=True)
class AccuracyReferences:
    """An accuracy references file, with the unvalidated entries of each model by its name.

    As in TensorRT-LLM, only an entry that is picked has to be valid.
    """

    path: Path
    models: Mapping[str, Sequence[Mapping[str, Any]]]

    def pick(self, model: str, selectors: Mapping[str, Any]) -> AccuracyEntry:
        """Return the model's first entry whose selectors (dtype, quantisation and so on) all equal
        these.

        A selector that is left out has its default value. If no entry matches, raise
        MissingReference.
        """
        name = self._name_in_file(model)
        requested = SELECTORS | dict(selectors)
        for number, entry in enumerate(self.models[name], 1):
            if all(entry.get(key, SELECTORS[key]) == requested[key] for key in SELECTORS):
                return _parse_entry(f"{self.path.name}, {name}, entry {number}", entry)
        available = "; ".join(dict.fromkeys(map(_describe_selectors, self.models[name])))
        raise MissingReference(
            f"{self.path} has no entry of {name} for {_describe_selectors(requested)}. "
            f"It has: {available}. Add one, or choose one with the suite's `select`"
        )

    def _name_in_file(self, model: str) -> str:
        """Return the name under which the file lists this model, or raise MissingReference.

        Without an exact match, the last part of the name decides if only one model has it. That
        lets a local folder stand for the hub model.
        """
        if model in self.models:
            return model
        namesakes = [name for name in self.models if short_name(name) == short_name(model)]
        if len(namesakes) == 1:
            return namesakes[0]
        raise MissingReference(
            f"{self.path} has no model {model!r}; add it, or name one with the suite's `model`. "
            f"{check.suggestion(model, namesakes or self.models):.400}"
        )


def read_accuracy_references(path: Path) -> AccuracyReferences:
    """Read an accuracy references file, checking only that it maps models to lists of entries."""
    document = read_yaml(path)
    with prefix_errors(f"{path} should map models to lists of entries such as `- accuracy: 68.2`"):
        validated(_Models, document)
    return AccuracyReferences(path, {str(model): entries for model, entries in document.items()})


def _describe_selectors(entry: Mapping[str, Any]) -> str:
    """Return an entry's non-default selectors as text for a message, such as "{quant_algo:
    FP8}".
    """
    pairs = [
        f"{key}: {entry[key]}"
        for key, default in SELECTORS.items()
        if entry.get(key, default) != default
    ]
    return "{" + ", ".join(pairs) + "}"


def _parse_entry(place: str, entry: Mapping[str, Any]) -> AccuracyEntry:
    """Return a raw entry as a validated record, or raise a ConfigError that names `place`.

    The score is its `accuracy`, or else its `wer` (word error rate), for which lower is better.
    """
    with prefix_errors(place):
        # With a mistyped selector, the entry would be picked for the wrong configuration.
        check.known_keys(entry, {*SELECTORS, *_SCORES, *_OVERRIDES})
        score_key = next((name for name in _SCORES if name in entry), _SCORES[0])
        check.number(score_key, entry.get(score_key), 0)
        overrides = {name: entry[name] for name in _OVERRIDES if name in entry}
        for rate in ("alpha", "beta"):
            check.number(rate, overrides.get(rate, 0.5), 0, 0.5, above=True)
        check.number("sigma", overrides.get("sigma", 0), 0)
        check.whole("num_samples", overrides.get("num_samples", 1), 1)
        check.flag("higher_is_better", overrides.get("higher_is_better", True))
    if score_key == "wer":
        overrides = {"higher_is_better": False} | overrides
    return AccuracyEntry(place, float(entry[score_key]), overrides)
