"""The search for the smallest sets of features that fail. Each trial costs a load."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

FAILS, PASSES, NO_VERDICT = "fails", "passes", "gives no verdict"


@dataclass(frozen=True)
class Cause:
    """It fails with only `features` on. Without one of `unproven` there was no verdict."""

    features: Sequence[str]
    unproven: Sequence[str] = ()

    @property
    def suspects(self) -> Sequence[str]:
        return [name for name in self.features if name not in self.unproven] or self.features


class Narrowing:
    """`trial` is given the features to leave on. With all of them on, it is known to fail."""

    def __init__(self, features: Sequence[str], trial: Callable[[frozenset[str]], str]) -> None:
        self._features = features
        self._trial = trial
        self._known = {frozenset(features): FAILS}

    def _outcome(self, features: Iterable[str]) -> str:
        on = frozenset(features)
        if on not in self._known:
            self._known[on] = self._trial(on)
        return self._known[on]

    def run(self) -> tuple[list[Cause], str]:
        """The causes, and the outcome with the suspects of all of them off, and all else on."""
        causes, left = list[Cause](), list(self._features)
        while self._outcome(left) == FAILS:
            causes.append(self._proven(self._smallest(left)))
            if not causes[-1].features:
                break
            left = [name for name in left if name not in causes[-1].suspects]
        return causes, self._outcome(left)

    def _smallest(self, failing: Sequence[str]) -> list[str]:
        """The shortest start of the list that fails ends in a feature that is needed."""
        needed: list[str] = []

        def fails_with(count: int) -> bool:
            return self._outcome([*needed, *failing[:count]]) == FAILS

        while not fails_with(0):
            last = bisect_left(range(len(failing)), True, lo=1, key=fails_with) - 1
            needed.insert(0, failing[last])
            failing = failing[:last]
        return needed

    def _proven(self, needed: Sequence[str]) -> Cause:
        """Only a pass without a feature shows that it matters."""
        unproven = []
        for name in needed:
            others = [other for other in needed if other != name]
            passing = [on for on, outcome in self._known.items() if outcome == PASSES]
            if any(name not in on and on.issuperset(others) for on in passing):
                continue
            if self._outcome(others) == FAILS:
                return self._proven(others)
            if self._outcome(others) == NO_VERDICT:
                unproven.append(name)
        return Cause(needed, unproven)
