"""The similarity gate: is each text close to the stored one?"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from difflib import SequenceMatcher
from statistics import fmean
from typing import Any

from ...core.credentials import holds_token
from ...core.verdict import HARD_FAILURE, INCONCLUSIVE, NEEDS_REASON, PASSED, REGRESSION, Finding
from ...gates.rules import Rule, apply, note

# A token is a near-tie when the oracle loses less by it than this many times the floor.
NEAR_TIE = 12.0
# Unrelated texts of one language score about 0.3.
FAR_TEXT = 0.5
_DEGENERATE = re.compile(r"\s*|(.{1,8}?)\1{3,}.{0,8}", re.DOTALL)
_TEXTS_SHOWN = 5
_TEXTS_KEPT = 8
_CHARACTERS_KEPT = 1500


@dataclass(frozen=True)
class Sample:
    """`before_tie` is the expected text up to the first differing token, if that was a near-tie.

    A sample that does not match still passes if `otherwise` does. The texts of a `logged` one are
    not shown, as a model may repeat its prompt.
    """

    name: str
    expected: str
    actual: str
    keywords: Sequence[str] = ()
    before_tie: str | None = None
    otherwise: Sample | None = None
    logged: bool = False

    @property
    def is_private(self) -> bool:
        """Whether its texts must stay out of reports. This is asked before any is cut short."""
        return self.logged or holds_token(self.expected) or holds_token(self.actual)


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
            parted = f"parted at a near-tie after {self.head_size} characters"
            return _Match(self.head, self.head_size, self.head >= threshold, parted)
        # Two empty texts agree, but that compares nothing.
        return _Match(self.whole, 0, self.blank)


def ratio(actual: str, expected: str) -> float:
    """As TensorRT-LLM's `similar`, without the junk rule that breaks it from 200 characters on."""
    return SequenceMatcher(None, actual, expected, autojunk=False).ratio()


class _Matches:
    """`picks` says which of each sample's measures counts."""

    def __init__(
        self, names: Sequence[str], measures: Sequence[Sequence[_Measure]], threshold: float
    ) -> None:
        self.names, self.threshold = names, threshold
        self.picks = [
            next((i for i, m in enumerate(each) if m.match(threshold).ok), 0) for each in measures
        ]
        self.chosen = [each[pick] for each, pick in zip(measures, self.picks, strict=True)]
        self.matches = [measure.match(threshold) for measure in self.chosen]
        self.failed = [index for index, match in enumerate(self.matches) if not match.ok]
        pairs = zip(self.chosen, self.matches, strict=True)
        total = sum(max(measure.size, match.compared) for measure, match in pairs)
        self.share = sum(match.compared for match in self.matches) / (total or 1)

    def findings(self) -> list[Finding]:
        ratios = [match.ratio for match in self.matches]
        # A text that passes by its keywords does not rest on its ratio.
        telling = [ratios[i] for i in self.failed] or [r for r in ratios if r >= self.threshold]
        pairs = zip(self.names, self.matches, strict=True)
        notes = [f"{name} {match.note}" for name, match in pairs if match.note and not self.failed]
        data = {"ratios": [round(one, 4) for one in ratios], "compared": self.share}
        lowest = min(telling, default=None)
        shown = "-" if lowest is None else f"similarity {lowest:.2f}", f"{self.threshold:.2f}"
        figures = Finding("", notes, measured=lowest, limit=self.threshold, data=data, shown=shown)
        return [*apply(RULES, self), figures]


def _dissimilar(run: _Matches) -> str | None:
    differ = f"{len(run.failed)} of {len(run.names)} texts differ from what is expected"
    return f"{differ}: their similarity is under {run.threshold:g}" if run.failed else None


def _little_compared(run: _Matches) -> str | None:
    little = f"only {run.share:.0%} of the reference text could be compared"
    advice = "use more prompts, or ones that the model is surer of"
    return f"{little}; {advice}" if run.share < 0.5 else None


def _similar(run: _Matches) -> str:
    return f"{len(run.names)} texts match, with {run.share:.0%} of the reference text compared"


RULES = (
    Rule("dissimilar", REGRESSION, _dissimilar, "A text is under the threshold", final=True),
    Rule("little-compared", INCONCLUSIVE, _little_compared, "Under half the text was compared"),
    Rule("similar", PASSED, _similar, "No rule above found anything"),
)


def _degenerate(samples: Sequence[Sample]) -> str | None:
    sound = [sample for sample in samples if not _DEGENERATE.fullmatch(sample.expected)]
    found = [sample for sample in sound if _DEGENERATE.fullmatch(sample.actual)]
    if 2 * len(found) <= len(sound) and any(sample.actual for sample in samples):
        return None
    example = (found or samples)[0]
    such_as = f"that of {example.name}" if example.is_private else f"{example.actual!r:.40}"
    return f"most texts are empty or repeat a few characters, such as {such_as}"


def _far(samples: Sequence[Sample]) -> str | None:
    mean = fmean(ratio(sample.actual, sample.expected) for sample in samples)
    return f"the texts are only {mean:.2f} similar to the reference's" if mean < FAR_TEXT else None


# To a run as a baseline, on its samples against the oracle's texts.
OBJECTIONS = (
    Rule("degenerate", HARD_FAILURE, _degenerate, "Most texts are empty, or one repeated piece"),
    Rule("far-text", NEEDS_REASON, _far, f"The texts' mean similarity is under {FAR_TEXT}"),
)


def judge(samples: Sequence[Sample], threshold: float) -> list[Finding]:
    options = [[one, one.otherwise] if one.otherwise else [one] for one in samples]
    measures = [[_Measure.of(option) for option in each] for each in options]
    run = _Matches([sample.name for sample in samples], measures, threshold)
    chosen = [each[pick] for each, pick in zip(options, run.picks, strict=True)]
    worst = sorted(range(len(samples)), key=lambda i: (run.matches[i].ok, run.chosen[i].whole))
    public = [index for index in worst if not chosen[index].is_private]
    shown = note(
        *(line for i in run.failed[:_TEXTS_SHOWN] for line in _contrast(chosen[i], run.matches[i])),
        names=run.names,
        measures=[[astuple(measure) for measure in each] for each in measures],
        samples=[_kept(chosen[i], run.chosen[i]) for i in public[:_TEXTS_KEPT]],
    )
    return [*run.findings(), shown]


def judge_again(data: Mapping[str, Any], threshold: float) -> list[Finding]:
    """From the stored figures, as the stored texts are few and cut short."""
    measures = [[_Measure(*stored) for stored in each] for each in data["measures"]]
    run = _Matches(data["names"], measures, threshold)
    headings = (_heading(run.names[i], run.matches[i]) for i in run.failed[:_TEXTS_SHOWN])
    return [*run.findings(), note(*headings)]


def _heading(name: str, found: _Match) -> str:
    return f"{name}: similarity {found.ratio:.2f}"


def _contrast(sample: Sample, found: _Match) -> list[str]:
    if sample.is_private:
        reason = "may repeat a logged prompt" if sample.logged else "hold an API token"
        return [f"{_heading(sample.name, found)}; the texts are not shown, as they {reason}"]
    return [
        _heading(sample.name, found),
        f"  expected {sample.expected!r:.300}",
        f"  got      {sample.actual!r:.300}",
        f"  keywords {list(sample.keywords)}" if sample.keywords else "",
    ]


def _kept(sample: Sample, measure: _Measure) -> Mapping[str, Any]:
    expected, actual = (
        text[:_CHARACTERS_KEPT] + "..." * (len(text) > _CHARACTERS_KEPT)
        for text in (sample.expected, sample.actual)
    )
    similarity = round(measure.whole, 4)
    return {"name": sample.name, "similarity": similarity, "expected": expected, "actual": actual}
