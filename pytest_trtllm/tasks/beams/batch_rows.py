"""Distinguish a faulty batch row from a beam search that rounding sent another way.

A search whose beams the oracle never scored has no logprobs to compare, and a healthy engine has
such a search now and then. Rounding follows the prompt, while a faulty row spoils whichever search
is in it. So the batch is sent again, rotated, to put other searches in the suspect row.

In this module, `batches[n]` holds the searches of the batch that was rotated by n rows, put back in
their original order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from ...core.verdict import INCONCLUSIVE, REGRESSION, Finding
from ...gates import outliers
from . import rules
from .rules import Search

Batches = Sequence[Sequence[Search]]
# So many searches that were sound at first must go wrong in one row. Even if a tenth of a healthy
# engine's searches did so by chance, 24 rows would give a false alarm in one run of 4,000.
CONFIRMATIONS = 4
MAX_ROTATIONS = 2 * CONFIRMATIONS


@dataclass(frozen=True)
class _Suspect:
    """A batch row whose first search was far from the oracle's, and that no rotation has cleared.

    `confirmations` counts the searches that were sound in their first row and went wrong in this.
    """

    row: int
    confirmations: int


def rotated(count: int, rotation: int) -> list[int]:
    """Return, for each row of a rotated batch, the index of the search that it contains."""
    return [(row + rotation) % count for row in range(count)]


def needs_rotation(batches: Batches) -> bool:
    """Return whether to send the batch once more, rotated, to convict or clear a suspect row."""
    suspect = _main_suspect(batches)
    return suspect is not None and suspect.confirmations < CONFIRMATIONS and _can_rotate(batches)


def judge(batches: Batches) -> list[Finding]:
    """Return a finding if one batch row spoils the searches in it, or is still suspected of that.

    A confirmed row is a regression, and a suspect one is inconclusive. Otherwise the list is empty.
    """
    suspect = _main_suspect(batches)
    if suspect is None:
        return []
    summary = (
        f"the search in row {suspect.row} of the batch is far from the oracle's, and so were "
        f"{suspect.confirmations} others that are sound in another row"
    )
    first_search = batches[0][suspect.row]
    details = [f"at {first_search.name}: {first_search.example}"]
    if suspect.confirmations >= CONFIRMATIONS:
        return [Finding(summary, details, REGRESSION, "bad-row")]
    if _can_rotate(batches):
        # These batches were measured against another baseline, under which no row was suspect.
        return [Finding(summary, details, INCONCLUSIVE, "suspect-row")]
    if not suspect.confirmations:
        return []
    advice = "to find out whether that row is faulty, raise the setting searches"
    return [Finding(f"{summary}; {advice}", details, INCONCLUSIVE, "suspect-row")]


def _can_rotate(batches: Batches) -> bool:
    """Return whether an untried rotation of the batch remains, within the limit on rotations."""
    return len(batches) <= min(len(batches[0]) - 1, MAX_ROTATIONS)


def _main_suspect(batches: Batches) -> _Suspect | None:
    """Return the suspect batch row that has spoiled the most searches, or None if there is none.

    A row is suspect if its first search is far from the oracle's. It is cleared as soon as a search
    that was sound in another row is sound in it too.
    """
    first_batch = batches[0]
    mean_floor = fmean(search.error_floor for search in first_batch)
    was_sound = [not _is_far(search, mean_floor, outliers.OUTLIER) for search in first_batch]
    if 2 * sum(was_sound) < len(first_batch):
        # No single row stands out, and the other rules judge the run as a whole.
        return None
    confirmations = {
        row: 0
        for row, search in enumerate(first_batch)
        if _is_far(search, mean_floor, rules.OUTLIER)
    }
    for rotation, batch in enumerate(batches[1:], 1):
        for row, index in enumerate(rotated(len(first_batch), rotation)):
            if row not in confirmations or not was_sound[index]:
                continue
            if _is_far(batch[index], mean_floor, outliers.OUTLIER):
                confirmations[row] += 1
            else:
                del confirmations[row]
    if not confirmations:
        return None
    worst_row = max(confirmations, key=confirmations.__getitem__)
    return _Suspect(worst_row, confirmations[worst_row])


def _is_far(search: Search, min_floor: float, limit: float) -> bool:
    """Return whether a search's error is over `limit` times its noise floor.

    The floor counts as at least `min_floor`. A search whose error is unknown is far if it missed
    all of the oracle's beams.
    """
    if search.error is None:
        return search.missed == 1
    return search.ratio(min_floor) > limit
