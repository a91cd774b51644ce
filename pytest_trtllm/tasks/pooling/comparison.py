"""An engine's vectors beside the oracle's, by stage, and the known fault that explains them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from ...core.pooling import EMBEDDING, Pooling, Vector
from .reference import Expected

ALONE, BATCHED, OVERLONG = "alone", "in ragged batches", "over the length limit"
PADDING = "padding that leaks, or another effect of the batch"
REORDERED = "outputs in the wrong order"
# A fault is named if it leaves less than this share of the distance from the oracle unexplained.
_UNEXPLAINED = 0.2
# The batch is blamed only if its worst error is this many times that of the texts sent alone.
_BATCH_EFFECT = 2


@dataclass(frozen=True)
class Compared:
    """One output of the engine, with its error and what rounding or a baseline explains of that."""

    expected: Expected
    vector: Vector
    error: float
    floor: float


@dataclass(frozen=True)
class Stage:
    """The outputs of one way to send the texts, and the limits that they are judged by.

    `highest_floor` is that of any text in any stage. `alpha` is the stage's share of false alarms.
    """

    pooling: Pooling
    outputs: Sequence[Compared]
    highest_floor: float
    alpha: float

    @property
    def error(self) -> float:
        """The mean error of the outputs."""
        return fmean(output.error for output in self.outputs)

    @property
    def floor(self) -> float:
        """The mean noise floor of the outputs."""
        return fmean(output.floor for output in self.outputs)

    def shown(self, error: float) -> str:
        """Return an error as text with its unit, which is percent for an embedding."""
        return f"{100 * error:.3g}%" if self.pooling.kind == EMBEDDING else f"{error:.3g} logits"


def known_fault(stages: Mapping[str, Stage], failed: Sequence[str]) -> str | None:
    """Return the name of the fault that explains the first of the `failed` stages, if one does."""
    outputs = stages[failed[0]].outputs
    names = sorted({name for output in outputs for name in output.expected.probes})
    shares = {name: _unexplained_share(outputs, name) for name in names}
    best = min(shares, key=shares.__getitem__)
    if shares[best] < _UNEXPLAINED:
        return best
    worst_alone = max(output.error for output in stages[ALONE].outputs)
    worst = max(output.error for output in outputs)
    if failed[0] != BATCHED or worst < _BATCH_EFFECT * worst_alone:
        return None
    return REORDERED if _are_reordered(outputs) else PADDING


def _unexplained_share(outputs: Sequence[Compared], probe: str) -> float:
    """Return the outputs' distance from a probe's vectors, as a share of that from the oracle's."""
    probed = [output for output in outputs if probe in output.expected.probes]
    from_probe = sum(math.dist(output.vector, output.expected.probes[probe]) for output in probed)
    from_oracle = sum(math.dist(output.vector, output.expected.vector) for output in probed)
    return from_probe / from_oracle if from_oracle else math.inf


def _are_reordered(outputs: Sequence[Compared]) -> bool:
    """Return whether the outputs are the oracle's, once each is matched with another text's.

    Each of the oracle's vectors is used once, as any score lies near some other text's.
    """
    actual = [output.vector for output in outputs]
    expected = [output.expected.vector for output in outputs]
    as_given = sum(map(math.dist, actual, expected))
    matched = 0.0
    for vector in actual:
        distances = [math.dist(vector, candidate) for candidate in expected]
        matched += min(distances)
        del expected[distances.index(min(distances))]
    return matched < _UNEXPLAINED**2 * as_given
