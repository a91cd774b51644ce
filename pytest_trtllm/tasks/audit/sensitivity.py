"""How small a fault an audit would have seen, in each head, matrix and expert."""

from __future__ import annotations

import math

import numpy as np

from ...core.parts import EXPERT, GAINS, HEAD, MATRIX, Part
from ...core.probes import POWER_MARGIN
from ..drift.direction import NEGLIGIBLE
from .suspects import LEAST_SHARE, SearchResult


def visible_errors(search: SearchResult) -> dict[Part, float]:
    """Return, for each gain, the smallest error that would have failed the audit: 0.05 for 5%.

    The estimate is linear in the error, and so only rough for large ones.
    """
    gains = [score for score in search.scores if score.part.kind in GAINS]
    needed = max(LEAST_SHARE * search.energy, NEGLIGIBLE**2 * search.total_weight)
    significant = search.critical_t**2 * search.chance
    return {
        score.part: POWER_MARGIN
        * max(
            math.sqrt(needed / score.information),
            search.least_gain_error + math.sqrt(significant / score.information),
        )
        for score in gains
    }


def visible_by_kind(search: SearchResult) -> dict[str, list[float]]:
    """Return the smallest visible errors of the model's heads, matrices and experts, by kind."""
    by_kind: dict[str, list[float]] = {}
    for part, error in visible_errors(search).items():
        by_kind.setdefault(part.kind, []).append(error)
    return by_kind


def describe(search: SearchResult) -> list[str]:
    """Return lines that say which faults would have failed an audit that passed."""
    by_kind = visible_by_kind(search)
    lines, phrases = [], []
    if errors := by_kind.get(MATRIX):
        median, high = np.quantile(errors, (0.5, 0.9))
        lines.append(
            f"this check would have caught one matrix whose scale is {percent(median)} off. That "
            f"is the median of {len(errors)} matrices, and the 90th percentile is {percent(high)}"
        )
    for kind in (HEAD, EXPERT):
        if errors := by_kind.get(kind):
            seen = sum(error <= 1 for error in errors)
            which = f"{seen} of the" if seen < len(errors) else "the"
            phrases.append(f"the loss of any one of {which} {len(errors)} {kind}s")
    for suspect in search.suspects:
        if suspect.probe and (seen_as := suspect.probe.probe.seen(suspect.smallest)):
            phrases.append(seen_as)
    if phrases:
        lines.append(f"other faults that it would have caught: {', '.join(phrases)}")
    return lines


def percent(fraction: float) -> str:
    """Return a fraction as a percentage with two significant digits, such as "2.5%" or "130%"."""
    return f"{float(f'{100 * fraction:.2g}'):g}%"
