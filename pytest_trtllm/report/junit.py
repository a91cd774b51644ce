"""Flat properties for JUnit XML."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.verdict import Result

_FIELDS = ("status", "task", "gate", "backend", "device", "measured", "limit", "tokens", "seconds")


def properties(results: Sequence[Result]) -> list[tuple[str, object]]:
    """A test's second check has the prefix `trtllm2_`, and so on."""
    return [
        (f"trtllm{number if number > 1 else ''}_{name}", getattr(result, name))
        for number, result in enumerate(results, 1)
        for name in _FIELDS
        if getattr(result, name) not in (None, "")
    ]
