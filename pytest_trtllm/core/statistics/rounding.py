"""What a drift check has learnt about how the engine rounds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .record import Record


@dataclass(frozen=True, kw_only=True)
class FittingFloor(Record):
    """Says that the engine was judged by a finer noise floor than its export declares.

    `omitted` names what it seems not to quantise: "activations", "KV cache" or both.
    `simulated_floor` is the mean floor with all the declared roundings.
    """

    MARKER = "omitted"

    omitted: Sequence[str]
    simulated_floor: float


@dataclass(frozen=True, kw_only=True)
class BaselineMatch(Record):
    """How many steps a run shares with its baseline, and how many have its very logprobs."""

    MARKER = "identical_steps"

    identical_steps: int
    shared_steps: int
