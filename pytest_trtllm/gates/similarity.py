"""The similarity gate: is each text close to the stored one?"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from difflib import SequenceMatcher
from typing import Any

from ..core import validation as check
from ..core.verdict import INCONCLUSIVE, PASSED, REGRESSION, Verdict

# A token is a near-tie when the oracle loses less by it than this many times the floor.
NEAR_TIE = 12.0
_TEXTS_KEPT = 8
_CHARACTERS_KEPT = 1500


@dataclass(frozen=True)
class Sample:
    """`before_tie` is the expected text up to the first differing token, if that was a near-tie.

    A sample that does not match still passes if `otherwise` does.
    """

    name: str
    expected: str
    actual: str
    keywords: Sequence[str] = ()
    before_tie: str | None = None
    otherwise: Sample | None = None


@dataclass(frozen=True)
class _Match:
    ratio: float
    compared: int
    ok: bool
    note: str | None = None


@dataclass(frozen=True)
class _Measure:
    """All that a verdict needs of two texts, at any threshold. `head` is up to a near-tie."""

    whole: float
    size: int
    has_keywords: bool
    head: float | None
    head_size: int
    blank: bool

    @classmethod
    def of(cls, sample: Sample) -> _Measure:
        actual, words, start = sample.actual, sample.keywords, sample.before_tie
        return cls(
            ratio(actual, sample.expected),
            len(sample.expected),
            bool(words) and all(word.casefold() in actual.casefold() for word in words),
            ratio(actual[: len(start)], start) if start is not None and actual else None,
            len(start or ""),
            not (sample.expected or actual or words),
        )

    def match(self, threshold: float) -> _Match:
        if self.size and self.whole >= threshold:
            return _Match(self.whole, self.size, True)
        if self.has_keywords:
            return _Match(self.whole, max(self.size, 1), True, "has its keywords")
        if self.head is not None:
            note = f"parted at a near-tie after {self.head_size} characters"
            return _Match(self.head, self.head_size, self.head >= threshold, note)
        # Two empty texts agree, but that compares nothing.
        return _Match(self.whole, 0, self.blank)


def ratio(actual: str, expected: str) -> float:
    """As TensorRT-LLM's `similar`, without the junk rule that breaks it from 200 characters on."""
    return SequenceMatcher(None, actual, expected, autojunk=False).ratio()


def judge(samples: Sequence[Sample], threshold: float) -> Verdict:
    options = [[one, one.otherwise] if one.otherwise else [one] for one in samples]
    measures = [[_Measure.of(option) for option in each] for each in options]
    names = [sample.name for sample in samples]
    verdict, picks, matches = _conclude(names, measures, threshold)
    chosen = [each[pick] for each, pick in zip(options, picks, strict=True)]
    failed = [pair for pair in zip(chosen, matches, strict=True) if not pair[1].ok]
    worst = sorted(range(len(names)), key=lambda i: (matches[i].ok, measures[i][picks[i]].whole))
    return replace(
        verdict,
        details=[line for pair in failed[:5] for line in _contrast(*pair)] or verdict.details,
        data={
            **verdict.data,
            "names": names,
            "measures": [[astuple(measure) for measure in each] for each in measures],
            "samples": [_kept(chosen[i], measures[i][picks[i]]) for i in worst[:_TEXTS_KEPT]],
        },
    )


def judge_again(verdict: Verdict, *, threshold: float | None = None) -> Verdict:
    """From the stored figures, as the stored texts are few and cut short."""
    threshold = verdict.limit if threshold is None else threshold
    check.number("threshold", threshold, 0, 1, above=True)
    measures = [[_Measure(*stored) for stored in each] for each in verdict.data["measures"]]
    again, _, _ = _conclude(verdict.data["names"], measures, threshold or 1.0)
    return replace(again, data={**verdict.data, **again.data})


def _conclude(
    names: Sequence[str], measures: Sequence[Sequence[_Measure]], threshold: float
) -> tuple[Verdict, list[int], list[_Match]]:
    """Also which of its measures counted for each sample, and how that matched."""
    picks = [next((i for i, m in enumerate(ms) if m.match(threshold).ok), 0) for ms in measures]
    chosen = [each[pick] for each, pick in zip(measures, picks, strict=True)]
    matches = [measure.match(threshold) for measure in chosen]
    pairs = list(zip(names, matches, strict=True))
    failed = [(name, found) for name, found in pairs if not found.ok]
    total = sum(max(one.size, found.compared) for one, found in zip(chosen, matches, strict=True))
    share = sum(found.compared for found in matches) / total if total else 0.0
    lowest = min((found.ratio for _, found in failed or pairs), default=0.0)
    details = [f"{name} {found.note}" for name, found in pairs if found.note and found.ok]
    if failed:
        status = REGRESSION
        summary = f"{len(failed)} of {len(names)} texts are under {threshold:g}"
        details = [_heading(name, found) for name, found in failed[:5]]
    elif share < 0.5:
        status = INCONCLUSIVE
        summary = (
            f"only {share:.0%} of the reference text could be compared; "
            "use more prompts, or ones that the model is surer of"
        )
    else:
        status = PASSED
        summary = f"{len(names)} texts match, with {share:.0%} of the reference text compared"
    data = {"ratios": [round(found.ratio, 4) for found in matches], "compared": share}
    return Verdict(status, "similarity", summary, lowest, threshold, details, data), picks, matches


def _heading(name: str, found: _Match) -> str:
    return f"{name}: similarity {found.ratio:.2f}"


def _contrast(sample: Sample, found: _Match) -> list[str]:
    keywords = [f"  keywords {list(sample.keywords)}"] if sample.keywords else []
    return [
        _heading(sample.name, found),
        f"  expected {sample.expected!r:.300}",
        f"  got      {sample.actual!r:.300}",
        *keywords,
    ]


def _kept(sample: Sample, measure: _Measure) -> Mapping[str, Any]:
    expected, actual = (
        text[:_CHARACTERS_KEPT] + "..." * (len(text) > _CHARACTERS_KEPT)
        for text in (sample.expected, sample.actual)
    )
    similarity = round(measure.whole, 4)
    return {"name": sample.name, "similarity": similarity, "expected": expected, "actual": actual}
