"""TensorRT-LLM's accuracy references: for each model, a list of entries with one score each."""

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
from .text import naming, read_yaml

# An absent selector has this value. It is no wildcard.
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
class Entry:
    """`overrides` replace the task's own settings of the test."""

    place: str
    score: float
    overrides: Mapping[str, Any]


@dataclass(frozen=True)
class AccuracyReferences:
    """Only the entry that is picked must be sound, as in TensorRT-LLM."""

    path: Path
    models: Mapping[str, Sequence[Mapping[str, Any]]]

    def pick(self, model: str, selectors: Mapping[str, Any]) -> Entry:
        """The first entry whose selectors all equal these."""
        name, wanted = self._name(model), SELECTORS | dict(selectors)
        for number, entry in enumerate(self.models[name], 1):
            if all(entry.get(key, SELECTORS[key]) == wanted[key] for key in SELECTORS):
                return _entry(f"{self.path.name}, {name}, entry {number}", entry)
        known = "; ".join(dict.fromkeys(map(_described, self.models[name])))
        raise MissingReference(
            f"{self.path} has no entry of {name} for {_described(wanted)}. It has: {known}. "
            "Add one, or choose one with the suite's `select`"
        )

    def _name(self, model: str) -> str:
        """A local folder stands for the one model of that name."""
        alike = [name for name in self.models if short_name(name) == short_name(model)]
        if model in self.models or len(alike) == 1:
            return model if model in self.models else alike[0]
        raise MissingReference(
            f"{self.path} has no model {model!r}; add it, or name one with the suite's `model`. "
            f"{check.suggestion(model, alike or self.models):.400}"
        )


def read_accuracy_references(path: Path) -> AccuracyReferences:
    stored = read_yaml(path)
    with naming(f"{path} should map models to lists of entries such as `- accuracy: 68.2`"):
        validated(_Models, stored)
    return AccuracyReferences(path, {str(model): entries for model, entries in stored.items()})


def _described(entry: Mapping[str, Any]) -> str:
    given = [
        f"{key}: {entry[key]}" for key, unset in SELECTORS.items() if entry.get(key, unset) != unset
    ]
    return "{" + ", ".join(given) + "}"


def _entry(place: str, entry: Mapping[str, Any]) -> Entry:
    with naming(place):
        # A mistyped selector would make this the entry of a configuration that it is not for.
        check.known_keys(entry, {*SELECTORS, *_SCORES, *_OVERRIDES})
        key = next((name for name in _SCORES if name in entry), _SCORES[0])
        check.number(key, entry.get(key), 0)
        overrides = {name: entry[name] for name in _OVERRIDES if name in entry}
        for rate in ("alpha", "beta"):
            check.number(rate, overrides.get(rate, 0.5), 0, 0.5, above=True)
        check.number("sigma", overrides.get("sigma", 0), 0)
        check.whole("num_samples", overrides.get("num_samples", 1), 1)
        check.flag("higher_is_better", overrides.get("higher_is_better", True))
    lower = {"higher_is_better": False} if key == "wer" else {}
    return Entry(place, float(entry[key]), lower | overrides)
