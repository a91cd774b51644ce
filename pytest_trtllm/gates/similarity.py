"""The similarity gate: is each text close to the stored one?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from ..core.verdict import INCONCLUSIVE, PASSED, REGRESSION, Verdict

# A token is a near-tie when the oracle loses less by it than this many times the floor.
NEAR_TIE = 12.0


@dataclass(frozen=True)
class Sample:
    """`before_tie` is the expected text up to the first differing token, if that was a near-tie."""

    name: str
    expected: str
    actual: str
    keywords: Sequence[str] = ()
    before_tie: str | None = None


@dataclass(frozen=True)
class Match:
    ratio: float
    compared: int
    ok: bool
    note: str | None = None


def ratio(actual: str, expected: str) -> float:
    """As TensorRT-LLM's `similar`, without the junk rule that breaks it from 200 characters on."""
    return SequenceMatcher(None, actual, expected, autojunk=False).ratio()


def match(sample: Sample, threshold: float) -> Match:
    whole = ratio(sample.actual, sample.expected)
    size = len(sample.expected)
    if sample.expected and whole >= threshold:
        return Match(whole, size, True)
    if sample.keywords and all(w.casefold() in sample.actual.casefold() for w in sample.keywords):
        return Match(whole, max(size, 1), True, "has its keywords")
    if sample.before_tie is not None and sample.actual:
        head = ratio(sample.actual[: len(sample.before_tie)], sample.before_tie)
        note = f"parted at a near-tie after {len(sample.before_tie)} characters"
        return Match(head, len(sample.before_tie), head >= threshold, note)
    # Two empty texts agree, but that compares nothing.
    return Match(whole, 0, not sample.expected and not sample.actual and not sample.keywords)


def judge(samples: Sequence[Sample], threshold: float) -> Verdict:
    matches = [match(sample, threshold) for sample in samples]
    pairs = list(zip(samples, matches, strict=True))
    failed = [(sample, found) for sample, found in pairs if not found.ok]
    total = sum(max(len(sample.expected), found.compared) for sample, found in pairs)
    share = sum(found.compared for found in matches) / total if total else 0.0
    lowest = min((found.ratio for _, found in failed or pairs), default=0.0)
    details = [f"{sample.name} {found.note}" for sample, found in pairs if found.note and found.ok]
    if failed:
        status = REGRESSION
        summary = f"{len(failed)} of {len(samples)} texts are under {threshold:g}"
        details = [line for sample, found in failed[:5] for line in _contrast(sample, found)]
    elif share < 0.5:
        status = INCONCLUSIVE
        summary = (
            f"only {share:.0%} of the reference text could be compared; "
            "use more prompts, or ones that the model is surer of"
        )
    else:
        status = PASSED
        summary = f"{len(samples)} texts match, with {share:.0%} of the reference text compared"
    data = {"ratios": [round(found.ratio, 4) for found in matches], "compared": share}
    return Verdict(status, "similarity", summary, lowest, threshold, details, data)


def _contrast(sample: Sample, found: Match) -> list[str]:
    keywords = [f"  keywords {list(sample.keywords)}"] if sample.keywords else []
    return [
        f"{sample.name}: similarity {found.ratio:.2f}",
        f"  expected {sample.expected!r:.300}",
        f"  got      {sample.actual!r:.300}",
        *keywords,
    ]
