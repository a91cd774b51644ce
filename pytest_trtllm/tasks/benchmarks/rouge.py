"""ROUGE scores for text in any writing system.

On ASCII text they are exactly those of the rouge-score package, without stemming.
"""

from __future__ import annotations

import functools
from typing import Any

import regex

KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
# Scripts that put no space between words count each character as one.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# Latin text goes by rouge-score's rule even where it has accents, so that English scores compare.
_WORD = regex.compile(
    rf"[a-z0-9]+|[{_UNSPACED}]|[[\p{{L}}\p{{Nd}}]--[\p{{Latin}}0-9{_UNSPACED}]]"
    rf"[[\p{{L}}\p{{M}}\p{{Nd}}]--[\p{{Latin}}0-9{_UNSPACED}]]*",
    regex.VERSION1,
)


class _WordSplitter:
    """A tokenizer for rouge-score, whose own drops everything but ASCII letters and digits."""

    def tokenize(self, text: str) -> list[str]:
        """Return a text's words in lower case. In scripts without spaces, each character is one."""
        return _WORD.findall(text.lower())


@functools.cache
def _scorer() -> Any:
    """Return the one shared RougeScorer. Its package is slow to import, so that is done here."""
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(KINDS, tokenizer=_WordSplitter())


def rouge(target: str, summary: str) -> list[float]:
    """Return a summary's ROUGE-1, -2, -L and -Lsum F-measures against a target, from 0 to 100."""
    scores = _scorer().score(target, summary)
    return [100 * scores[kind].fmeasure for kind in KINDS]
