"""The search for the smallest sets of features that fail. Each trial costs a load of the engine."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

# The outcomes of a trial.
FAILS = "fails"
PASSES = "passes"
NO_VERDICT = "gives no verdict"


@dataclass(frozen=True)
class Cause:
    """A smallest set of `features` that fails with all other features off.

    `unproven` are those of them without which there was no verdict, rather than a pass.
    """

    features: Sequence[str]
    unproven: Sequence[str] = ()

    @property
    def suspects(self) -> Sequence[str]:
        """The features that are proven to matter, or all of them if none is."""
        proven = [name for name in self.features if name not in self.unproven]
        return proven or self.features


class FeatureSearch:
    """Finds which features a failure needs, given that it fails with all of them on.

    `run_trial` takes the features to leave on, and returns FAILS, PASSES or NO_VERDICT.
    """

    def __init__(self, features: Sequence[str], run_trial: Callable[[frozenset[str]], str]) -> None:
        self._features = features
        self._run_trial = run_trial
        self._outcomes = {frozenset(features): FAILS}

    def run(self) -> tuple[list[Cause], str]:
        """Return every independent cause, and the outcome with only their suspects switched off.

        A last cause without features means that it fails with everything off.
        """
        causes: list[Cause] = []
        remaining = list(self._features)
        while self._outcome(remaining) == FAILS:
            cause = self._confirm(self._minimise(remaining))
            causes.append(cause)
            if not cause.features:
                break
            remaining = [name for name in remaining if name not in cause.suspects]
        return causes, self._outcome(remaining)

    def _outcome(self, features: Iterable[str]) -> str:
        """Return the outcome with only these features on, running a trial only the first time."""
        enabled = frozenset(features)
        if enabled not in self._outcomes:
            self._outcomes[enabled] = self._run_trial(enabled)
        return self._outcomes[enabled]

    def _minimise(self, candidates: Sequence[str]) -> list[str]:
        """Return a small subset of the failing `candidates` that still fails, by binary search.

        The shortest prefix of the list that fails ends in a feature that is needed. That feature is
        kept, and the search is repeated on those before it.
        """
        needed: list[str] = []

        def fails_with_prefix(length: int) -> bool:
            """Return whether it fails with the needed features and the first `length` others."""
            return self._outcome([*needed, *candidates[:length]]) == FAILS

        while not fails_with_prefix(0):
            shortest = bisect_left(range(len(candidates)), True, lo=1, key=fails_with_prefix)
            needed.insert(0, candidates[shortest - 1])
            candidates = candidates[: shortest - 1]
        return needed

    def _confirm(self, needed: Sequence[str]) -> Cause:
        """Return these failing features as a Cause, after trying to do without each of them.

        Only a pass without a feature proves that it matters. One without which it still fails is
        dropped, and one without which there is no verdict is marked as unproven.
        """
        unproven = []
        for name in needed:
            others = [other for other in needed if other != name]
            passing = [enabled for enabled, outcome in self._outcomes.items() if outcome == PASSES]
            if any(name not in enabled and enabled.issuperset(others) for enabled in passing):
                continue
            if self._outcome(others) == FAILS:
                return self._confirm(others)
            if self._outcome(others) == NO_VERDICT:
                unproven.append(name)
        return Cause(needed, unproven)
