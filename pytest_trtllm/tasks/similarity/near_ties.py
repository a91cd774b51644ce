"""Keep the similarity gate's allowance for near-ties from excusing a gross fault."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...core.verdict import NEEDS_BASELINE, Finding
from ...gates.rules import fails
from ..drift.resolution import HIGH_FLOOR
from . import rules
from .rules import SimilaritySample


def judge(
    samples: Sequence[SimilaritySample], threshold: float, noise_floor: float
) -> list[Finding]:
    """Return a finding if the noise floor is high and the texts fail without near-ties excused.

    The allowance grows with the floor, until any of the oracle's likeliest tokens counts as a
    near-tie. Then the texts must match the oracle's or the baseline's without it.
    """
    if noise_floor <= HIGH_FLOOR:
        return []
    strict_samples = [_without_allowance(sample) for sample in samples]
    if not fails(rules.judge(strict_samples, threshold)):
        return []
    summary = (
        f"some texts are not those expected, and the noise floor is so high ({noise_floor:.2g}) "
        "that rounding cannot be distinguished from a gross fault; use a finer precision, or run a "
        "version that you trust once with --trtllm-accept"
    )
    return [Finding(summary, kind=NEEDS_BASELINE, rule="high-floor")]


def _without_allowance(sample: SimilaritySample) -> SimilaritySample:
    """Return the sample with no near-tie marked in it or its fallback, so whole texts count."""
    fallback = _without_allowance(sample.otherwise) if sample.otherwise else None
    return replace(sample, before_tie=None, otherwise=fallback)
