"""The rules of the similarity gate, which asks whether each text is close to the expected one."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from statistics import fmean
from typing import Any

from ...core.credentials import contains_token
from ...core.statistics.similarity import SimilarityStats, TextMeasure, TextPair
from ...core.verdict import HARD_FAILURE, INCONCLUSIVE, NEEDS_REASON, PASSED, REGRESSION, Finding
from ...gates.rules import Rule, apply, with_cells

# Unrelated texts of one language score about 0.3.
FAR_TEXT = 0.5
# A pass needs this fraction of the expected characters to have been compared.
_MIN_COMPARED = 0.5
# White space alone, or a piece of up to eight characters that comes four times or more.
_DEGENERATE = re.compile(r"\s*|(.{1,8}?)\1{3,}.{0,8}", re.DOTALL)
_TEXTS_SHOWN = 5
_TEXTS_STORED = 8
_CHARACTERS_STORED = 1500


@dataclass(frozen=True)
class SimilaritySample:
    """One text that the engine generated, beside the text that is expected.

    A text that is not similar enough still passes if it has all the `keywords`, or if it passes as
    the fallback sample `otherwise`. If the two diverge at a near-tie, `before_tie` is the expected
    text up to there, and only that much has to match. The texts of a `logged` sample are never
    shown, as a model may repeat its prompt.
    """

    name: str
    expected: str
    actual: str
    keywords: Sequence[str] = ()
    before_tie: str | None = None
    otherwise: SimilaritySample | None = None
    logged: bool = False

    @property
    def is_private(self) -> bool:
        """Return whether its texts must stay out of reports: they are logged, or have an API token.

        This is asked before any text is cut short, as half a token would not be recognised.
        """
        return self.logged or contains_token(self.expected) or contains_token(self.actual)


def ratio(actual: str, expected: str) -> float:
    """Return the similarity of two texts by their matching characters, from 0 to 1.

    This is the ratio in TensorRT-LLM's `similar`, without difflib's junk heuristic, which breaks it
    from 200 characters on.
    """
    return SequenceMatcher(None, actual, expected, autojunk=False).ratio()


def _measure(sample: SimilaritySample) -> TextMeasure:
    """Reduce a sample's two texts to the numbers by which it can be judged at any threshold."""
    actual, keywords, before_tie = sample.actual, sample.keywords, sample.before_tie
    head_similarity = None
    if before_tie is not None and actual:
        head_similarity = ratio(actual[: len(before_tie)], before_tie)
    return TextMeasure(
        whole=ratio(actual, sample.expected),
        size=len(sample.expected),
        has_keywords=bool(keywords) and all(k.casefold() in actual.casefold() for k in keywords),
        head=head_similarity,
        head_size=len(before_tie or ""),
        blank=not (sample.expected or actual or keywords),
    )


@dataclass(frozen=True)
class _Match:
    """Whether one text matches an expected text at a threshold.

    `similarity` is that of the `compared` characters. `note` says why a text was not judged by its
    whole similarity. `alternative` is the index of the expected text among the sample's.
    """

    measure: TextMeasure
    similarity: float
    compared: int
    passed: bool
    note: str | None = None
    alternative: int = 0


def _match(measure: TextMeasure, threshold: float) -> _Match:
    """Judge one text by its whole similarity, else by its keywords, else up to its near-tie."""
    if measure.size and measure.whole >= threshold:
        return _Match(measure, measure.whole, measure.size, True)
    if measure.has_keywords:
        return _Match(measure, measure.whole, max(measure.size, 1), True, "has its keywords")
    if measure.head is not None:
        note = f"diverged at a near-tie after {measure.head_size} characters"
        return _Match(measure, measure.head, measure.head_size, measure.head >= threshold, note)
    # Two empty texts agree, but that compares nothing.
    return _Match(measure, measure.whole, 0, measure.blank)


def _first_passing_match(measures: Sequence[TextMeasure], threshold: float) -> _Match:
    """Return a text's match with the first expected text that it passes, or else with the first."""
    for alternative, measure in enumerate(measures):
        match = _match(measure, threshold)
        if match.passed:
            return replace(match, alternative=alternative)
    return _match(measures[0], threshold)


@dataclass(frozen=True)
class _Matches:
    """How each of a run's texts matches at one threshold, with the samples' `names` in step."""

    names: Sequence[str]
    matches: Sequence[_Match]
    threshold: float

    @classmethod
    def of(
        cls, names: Sequence[str], measures: Sequence[Sequence[TextMeasure]], threshold: float
    ) -> _Matches:
        """Judge each named sample, given its measure against each text that it may match."""
        matches = [_first_passing_match(alternatives, threshold) for alternatives in measures]
        return cls(names, matches, threshold)

    @property
    def failed(self) -> list[int]:
        """Return the indices of the samples that do not match."""
        return [index for index, match in enumerate(self.matches) if not match.passed]

    @property
    def compared_fraction(self) -> float:
        """Return the fraction of all the expected characters that could be compared."""
        total = sum(max(match.measure.size, match.compared) for match in self.matches)
        return sum(match.compared for match in self.matches) / (total or 1)

    @property
    def similarities(self) -> list[float]:
        """Return each sample's similarity, rounded as results.json stores it."""
        return [round(match.similarity, 4) for match in self.matches]

    @property
    def lowest_similarity(self) -> float | None:
        """Return the lowest similarity that the verdict rests on, or None if it rests on none.

        A text that passes by its keywords does not rest on its similarity.
        """
        if self.failed:
            return min(self.matches[index].similarity for index in self.failed)
        similarities = (match.similarity for match in self.matches)
        return min((value for value in similarities if value >= self.threshold), default=None)

    @property
    def table_cells(self) -> tuple[str, str]:
        """Return the lowest similarity and the threshold, as the verdict table prints them."""
        lowest = self.lowest_similarity
        measured = "-" if lowest is None else f"similarity {_rounded_down(lowest)}"
        return measured, f"{self.threshold:.2f}"

    def heading(self, index: int) -> str:
        """Return a line that gives one sample's name and similarity."""
        return f"{self.names[index]}: similarity {_rounded_down(self.matches[index].similarity)}"


def _rounded_down(similarity: float) -> str:
    """Return a similarity to two decimals, so that one under a threshold never reads as equal."""
    # The inner rounding keeps a float's last bit from moving an exact value by a whole digit.
    return f"{math.floor(round(100 * similarity, 6)) / 100:.2f}"


def _dissimilar(run: _Matches) -> Finding | None:
    """Return a finding that counts the texts which do not match, if there are any."""
    if not run.failed:
        return None
    summary = (
        f"{len(run.failed)} of {len(run.names)} texts differ from what is expected: their "
        f"similarity is under {run.threshold:g}"
    )
    return with_cells(summary, *run.table_cells)


def _little_compared(run: _Matches) -> Finding | None:
    """Return a finding if under half the expected text was compared, as after early near-ties."""
    if run.compared_fraction >= _MIN_COMPARED:
        return None
    summary = (
        f"only {run.compared_fraction:.0%} of the reference text could be compared; use more "
        "prompts, or ones on which the model is more confident"
    )
    compared = f"{run.compared_fraction:.0%} compared"
    return with_cells(summary, compared, f"at least {_MIN_COMPARED:.0%}")


def _similar(run: _Matches) -> str:
    """Return the summary of a run whose texts all match."""
    compared = f"{run.compared_fraction:.0%} of the reference text compared"
    return f"{len(run.names)} texts match, with {compared}"


RULES = (
    Rule("dissimilar", REGRESSION, _dissimilar, "A text is under the threshold", final=True),
    Rule("little-compared", INCONCLUSIVE, _little_compared, "Under half the text was compared"),
    Rule("similar", PASSED, _similar, "No rule above found anything"),
)


def _degenerate(samples: Sequence[SimilaritySample]) -> str | None:
    """Return a message if all texts are empty, or most are blank or repetitive.

    A text does not count if its expected text is blank or repetitive too.
    """
    countable = [sample for sample in samples if not _DEGENERATE.fullmatch(sample.expected)]
    degenerate = [sample for sample in countable if _DEGENERATE.fullmatch(sample.actual)]
    if 2 * len(degenerate) <= len(countable) and any(sample.actual for sample in samples):
        return None
    example = (degenerate or samples)[0]
    such_as = f"that of {example.name}" if example.is_private else f"{example.actual!r:.40}"
    return f"most texts are empty or repeat a few characters, such as {such_as}"


def _far_text(samples: Sequence[SimilaritySample]) -> str | None:
    """Return a message if the texts' mean similarity to the expected ones is under FAR_TEXT."""
    mean = fmean(ratio(sample.actual, sample.expected) for sample in samples)
    return f"the texts are only {mean:.2f} similar to the reference's" if mean < FAR_TEXT else None


# What speaks against accepting a run as a baseline, given its samples against the oracle's texts.
OBJECTIONS = (
    Rule("degenerate", HARD_FAILURE, _degenerate, "Most texts are empty, or one repeated piece"),
    Rule("far-text", NEEDS_REASON, _far_text, f"The texts' mean similarity is under {FAR_TEXT}"),
)


def judge(samples: Sequence[SimilaritySample], threshold: float) -> list[Finding]:
    """Return the rules' findings on the samples, and a note with statistics and failing texts."""
    alternatives = [[s, s.otherwise] if s.otherwise else [s] for s in samples]
    measures = [[_measure(sample) for sample in options] for options in alternatives]
    run = _Matches.of([sample.name for sample in samples], measures, threshold)
    judged_samples = [
        options[match.alternative] for options, match in zip(alternatives, run.matches, strict=True)
    ]
    stats = SimilarityStats(
        ratios=run.similarities,
        compared=run.compared_fraction,
        names=run.names,
        measures=measures,
        samples=_worst_pairs(judged_samples, run.matches),
    )
    details = []
    for index in run.failed[:_TEXTS_SHOWN]:
        details += _show_texts(run.heading(index), judged_samples[index])
    return _findings(run, stats, details)


def judge_again(data: Mapping[str, Any], threshold: float) -> list[Finding]:
    """Return the findings that a stored verdict's `data` gives at another similarity threshold.

    This uses the stored measures, as the stored texts are few and cut short. Raise
    DamagedStatistics if they cannot be parsed.
    """
    stored = SimilarityStats.from_data(data)
    run = _Matches.of(stored.names, stored.measures, threshold)
    stats = replace(stored, ratios=run.similarities, compared=run.compared_fraction)
    return _findings(run, stats, [run.heading(index) for index in run.failed[:_TEXTS_SHOWN]])


def _findings(run: _Matches, stats: SimilarityStats, failures: Sequence[str]) -> list[Finding]:
    """Return the rules' findings, and a note with the statistics and the lines in `failures`.

    If no text failed, the note instead lists the texts that passed by keywords or at a near-tie.
    """
    details = failures
    if not run.failed:
        named_matches = zip(run.names, run.matches, strict=True)
        details = [f"{name} {match.note}" for name, match in named_matches if match.note]
    lowest, shown = run.lowest_similarity, run.table_cells
    statistics_note = Finding(
        "", details, measured=lowest, limit=run.threshold, data=stats.to_data(), shown=shown
    )
    return [*apply(RULES, run), statistics_note]


def _show_texts(heading: str, sample: SimilaritySample) -> list[str]:
    """Return the heading and lines that quote a sample's texts, or say why they are private."""
    if sample.is_private:
        reason = "may repeat a logged prompt" if sample.logged else "contain an API token"
        return [f"{heading}; the texts are not shown, as they {reason}"]
    lines = [heading, f"  expected {sample.expected!r:.300}", f"  got      {sample.actual!r:.300}"]
    if sample.keywords:
        lines.append(f"  keywords {list(sample.keywords)}")
    return lines


def _worst_pairs(samples: Sequence[SimilaritySample], matches: Sequence[_Match]) -> list[TextPair]:
    """Return the few worst-matching pairs of texts for the report, leaving out private ones."""
    pairs = zip(samples, matches, strict=True)
    worst_first = sorted(pairs, key=lambda pair: (pair[1].passed, pair[1].measure.whole))
    public = [(sample, match) for sample, match in worst_first if not sample.is_private]
    return [
        TextPair(
            name=sample.name,
            similarity=round(match.measure.whole, 4),
            expected=_truncate(sample.expected),
            actual=_truncate(sample.actual),
        )
        for sample, match in public[:_TEXTS_STORED]
    ]


def _truncate(text: str) -> str:
    """Return a text cut to the length that results.json stores, with "..." if it was longer."""
    return text if len(text) <= _CHARACTERS_STORED else f"{text[:_CHARACTERS_STORED]}..."
