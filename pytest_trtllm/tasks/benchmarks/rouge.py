"""ROUGE in any script. On ASCII text it is exactly rouge-score's, without stemming."""

from __future__ import annotations

import functools
from types import SimpleNamespace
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


@functools.cache
def _scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    words = SimpleNamespace(tokenize=lambda text: _WORD.findall(text.lower()))
    return RougeScorer(KINDS, tokenizer=words)


def rouge(target: str, summary: str) -> list[float]:
    """The F-measure of each of KINDS, from 0 to 100."""
    scores = _scorer().score(target, summary)
    return [100 * scores[kind].fmeasure for kind in KINDS]
