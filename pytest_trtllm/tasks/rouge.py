"""ROUGE in any script. On ASCII text it is exactly rouge-score's, without stemming."""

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


class _Words:
    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(text.lower())


@functools.cache
def _scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(KINDS, tokenizer=_Words())


def rouge(target: str, summary: str) -> list[float]:
    """The F-measure of each of KINDS, from 0 to 100."""
    scores = _scorer().score(target, summary)
    return [100 * scores[kind].fmeasure for kind in KINDS]
