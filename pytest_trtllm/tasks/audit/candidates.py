"""Choosing, from the scores of all parts, the few that are worth a forward pass each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ...core.parts import GAINS, LEARNED, PartScore, held_out_requests
from ..drift.direction import NEGLIGIBLE
from .errors import Errors
from .suspects import least_share

# Each candidate costs a forward pass. One is tried only if its estimated share is at least half of
# the least, and this fraction of the best candidate's.
_NEAR_BEST = 1 / 3
# The most candidates that are gains, and the most of each other kind. Any fault lines up with
# damage in many layers, which must not crowd out the gains.
_MAX_GAINS, _MAX_OTHERS = 6, 2
# Gains whose scores agree within this fraction are the same change, as on queries and on keys.
_TWIN_TOLERANCE = 0.02
# A first estimate of a large fault can be far off. This keeps its gain between 0 and 3.
LOWEST_SIZE, HIGHEST_SIZE = -1.0, 2.0
# A gain matters if doubling it moves the logprobs by this many nats. One before a norm does not.
_LEAST_EFFECT = NEGLIGIBLE / 10


def moves_logprobs(score: PartScore, errors: Errors) -> bool:
    """Return whether a part has any effect on the logprobs, under the weights of `errors`."""
    if score.part.kind not in GAINS:
        return score.information > 0
    return score.information > _LEAST_EFFECT**2 * errors.total_weight


def estimated_share(score: PartScore, errors: Errors) -> float:
    """Return the share of the errors' variance that a part's score suggests it explains."""
    energy, requests = errors.energy, len(errors.values)
    if score.part.kind not in GAINS:
        # Neither a learned direction nor a rounding can be there with the opposite sign.
        if score.score < 0:
            return 0.0
        energy *= len(held_out_requests(requests)) / requests
    return min(score.score**2 / (score.information * energy), 1.0) if energy else 0.0


def first_size(score: PartScore) -> float:
    """Return the size at which to try a part first, which is its score's linear estimate."""
    size = score.score / score.information
    return size if score.part.kind in LEARNED else min(max(size, LOWEST_SIZE), HIGHEST_SIZE)


def most_promising(scores: Sequence[PartScore], shares: Sequence[float]) -> list[list[PartScore]]:
    """Return the parts that are worth a forward pass, the most promising first.

    Parts that cannot be told apart form one group, in the model's order.
    """
    best = max(shares, default=0.0)
    groups: list[list[PartScore]] = []
    tried = Counter[str]()
    for share, score in sorted(zip(shares, scores, strict=True), key=lambda pair: -pair[0]):
        if share < _NEAR_BEST * best:
            break
        kind = score.part.kind
        family, most = ("gain", _MAX_GAINS) if kind in GAINS else (kind, _MAX_OTHERS)
        is_listed = any(score in group for group in groups)
        if not is_listed and tried[family] < most and share >= least_share(kind) / 2:
            tried[family] += 1
            groups.append([other for other in scores if _are_twins(score, other)])
    return groups


def _are_twins(first: PartScore, second: PartScore) -> bool:
    """Return whether two scores are of the same part, or of gains that have the same effect."""
    if first.part.kind not in GAINS or second.part.kind not in GAINS:
        return first.part == second.part
    pairs = (first.score, second.score), (first.information, second.information)
    is_close = all(abs(a - b) <= _TWIN_TOLERANCE * abs(a) for a, b in pairs)
    return is_close and first.part.layer == second.part.layer
