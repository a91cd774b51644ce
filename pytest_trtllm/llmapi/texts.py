"""Comparing two texts as TensorRT-LLM's tests do, so that their thresholds keep their meaning."""

from __future__ import annotations

from difflib import SequenceMatcher


def similarity_score(a: str, b: str) -> float:
    """Return difflib's ratio for two texts: 1 if they are equal, and 0 if they share nothing.

    Unlike the `similarity` suite, it keeps difflib's default of discounting the frequent
    characters of a long text.
    """
    return SequenceMatcher(a=a, b=b).ratio()


def similar(a: str, b: str, threshold: float = 0.8) -> bool:
    """Return whether the `similarity_score` of two texts reaches the threshold."""
    return threshold <= similarity_score(a, b)
