"""The statistics of the check of a quantised export."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .record import Record


@dataclass(frozen=True, kw_only=True)
class ExportCostStats(Record):
    """What quantisation costs on a text.

    Attributes:
        tokens: How many tokens were scored.
        kl: The export's mean KL divergence from the original, in nats a token.
        top1: The share of positions at which both have the same likeliest token.
        before: The original's perplexity.
        after: The export's perplexity.
        limit: The rise of perplexity that the user allows, in percent, or None without a budget.
        rounding_kl: The KL of plain round-to-nearest quantisation, or None if it is not known.
        rounding_after: The perplexity of that quantisation, or None likewise.
    """

    MARKER = "kl"

    tokens: int
    kl: float
    top1: float
    before: float
    after: float
    limit: float | None
    rounding_kl: float | None = None
    rounding_after: float | None = None


@dataclass(frozen=True, kw_only=True)
class DamagedTensors(Record):
    """The names of the tensors that are wrong or missing in a checkpoint's files."""

    MARKER = "tensors"

    tensors: Sequence[str]
