"""What a `-m` expression means for the tests that are marked `accuracy`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import product

# pytest has no public way to evaluate an expression, and a second parser would drift from it.
from _pytest.mark.expression import Expression

# Every combination of the other markers is tried, so only this many of them are varied.
_MOST_MARKERS = 12


def asks_for_accuracy(expression: str) -> bool:
    """Return whether the `accuracy` marker can be the reason why a test is selected."""
    return any(marked and not unmarked for marked, unmarked in _selections(expression))


def excludes_accuracy(expression: str) -> bool:
    """Return whether no test with the `accuracy` marker can be selected."""
    return not any(marked for marked, _ in _selections(expression))


def _selections(expression: str) -> Iterator[tuple[bool, bool]]:
    """Yield whether `-m` selects a test with `accuracy`, and whether it selects one without.

    There is one pair for each combination of the expression's other markers, and none if it is
    invalid.
    """
    try:
        compiled = Expression.compile(expression)
    except Exception:  # Its type differs between releases. pytest reports it when it collects.
        return
    words = set(re.findall(r"[\w:+\-.\[\]\\/]+", expression)) - {"accuracy", "and", "or", "not"}
    others = sorted(words)[:_MOST_MARKERS]
    for present in product((False, True), repeat=len(others)):
        markers = {name for name, is_present in zip(others, present, strict=True) if is_present}
        marked = compiled.evaluate(_matcher(markers | {"accuracy"}))
        yield marked, compiled.evaluate(_matcher(markers))


def _matcher(markers: set[str]) -> Callable[..., bool]:
    """Return the function by which pytest's expressions ask if a test has one of `markers`."""
    return lambda name, /, **keywords: name in markers
