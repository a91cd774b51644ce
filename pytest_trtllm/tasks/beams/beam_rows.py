"""Tell a bad batch row from a beam search that rounding led astray.

A search whose beams the oracle never met has no totals to compare, and a healthy engine has such
a search now and then. Rounding follows the prompt, while a bad row spoils whichever search is in
it. So the batch is sent again, rotated, to put other searches in the suspect row.
"""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean

from ...core.verdict import INCONCLUSIVE, REGRESSION, Finding
from ...gates import outliers
from . import rules as beams
from .rules import Search

# So many searches that were sound at first must go wrong in one row. Even if a tenth of a healthy
# engine's searches did so by chance, 24 rows would give a false alarm in one run of 4,000.
CONFIRMATIONS = 4
MOST_ROTATIONS = 2 * CONFIRMATIONS


def rotated(count: int, rotation: int) -> list[int]:
    """Return, for each row of a rotated batch, the index of the search that it holds."""
    return [(row + rotation) % count for row in range(count)]


def judge(runs: Sequence[Sequence[Search]]) -> list[Finding]:
    """Return a finding if a row is bad, or if the batch must be sent again to find that out.

    `runs[n]` holds the searches of the batch that was rotated by n, in their original order.
    """
    first, count = runs[0], len(runs[0])
    floor = fmean(search.error_floor for search in first)

    def is_far(search: Search, limit: float) -> bool:
        return search.missed == 1 if search.error is None else search.ratio(floor) > limit

    sound = [not is_far(search, outliers.OUTLIER) for search in first]
    if 2 * sum(sound) < count:
        # No single row stands out, and the other rules judge the run as a whole.
        return []
    # By row that is still suspect, how many sound searches have gone wrong in it.
    spoiled = {row: 0 for row, search in enumerate(first) if is_far(search, beams.OUTLIER)}
    for rotation, searches in enumerate(runs[1:], 1):
        for row, index in enumerate(rotated(count, rotation)):
            if row not in spoiled or not sound[index]:
                continue
            if is_far(searches[index], outliers.OUTLIER):
                spoiled[row] += 1
            else:
                del spoiled[row]
    if not spoiled:
        return []
    row = max(spoiled, key=spoiled.__getitem__)
    summary = (
        f"the search in row {row} of the batch is far from the oracle's, and so were "
        f"{spoiled[row]} others that are sound in another row"
    )
    details = [f"at {first[row].name}: {first[row].example}"]
    if spoiled[row] >= CONFIRMATIONS:
        return [Finding(summary, details, REGRESSION, "bad-row")]
    if len(runs) <= min(count - 1, MOST_ROTATIONS):
        return [Finding(summary, details, INCONCLUSIVE, "suspect-row", repeat=str(len(runs)))]
    advice = f"{summary}; to tell whether that row is bad, raise the setting searches"
    return [Finding(advice, details, INCONCLUSIVE, "suspect-row")] if spoiled[row] else []
