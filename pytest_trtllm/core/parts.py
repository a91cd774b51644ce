"""The parts of a model that an audit can blame, and what the oracle reports about each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

# A gain is a factor on the output of one attention head, weight matrix or expert.
HEAD, MATRIX, EXPERT = "head", "matrix", "expert"
GAINS = (HEAD, MATRIX, EXPERT)
# A change of one matrix that is no gain, such as a transposed tile or a coarser rounding.
DAMAGE = "damage"
# Gains on single output channels of one matrix, as from misread scales or an unwritten last tile.
CHANNELS = "channels"
# Nobody knows the direction of these beforehand, so it is learned from the engine's errors.
LEARNED = (DAMAGE, CHANNELS)
# The rounding of one matrix's inputs in every layer, with a scale for each token.
FP8_INPUTS, INT8_INPUTS = "FP8", "INT8"

# A change in the logit gaps of one request, by step and watched token.
GapChanges = Sequence[Sequence[float]]


@dataclass(frozen=True)
class Part:
    """One way in which a model can be wrong, by an amount that is called its size.

    A size of 0 is the intact model. For a gain, the size is the gain minus 1.

    Attributes:
        kind: One of the kinds above.
        name: "head 3", "expert 7", or a matrix's name within its layer, such as "mlp.up_proj".
        place: "layer 12", "encoder layer 2" or "every layer".
        layer: The layer's index, counting an encoder's layers first, or None for every layer.
    """

    kind: str
    name: str
    place: str = "every layer"
    layer: int | None = None


@dataclass(frozen=True)
class PartScore:
    """How well a small change of one part lines up with an engine's errors.

    Let the part's *effect* be the derivative of the logprobs in its size. Then `score` is the
    weighted product of the effect with the errors, and `information` estimates the effect's
    weighted product with itself. Their quotient is a first estimate of the size.
    """

    part: Part
    score: float
    information: float


def held_out_requests(count: int) -> range:
    """Return the indices of the requests that score the parts which are no gains.

    The direction of damage is learned from the rest of the `count`, on which it would fit even
    pure noise.
    """
    return range(1, count, 2)
