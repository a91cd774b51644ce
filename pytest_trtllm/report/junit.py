"""Flat properties for JUnit XML."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..core.verdict import Result
from . import run_status

_FIELDS = ("status", "task", "gate", "backend", "device", "measured", "limit", "tokens", "seconds")


def properties(results: Sequence[Result]) -> Iterator[tuple[str, object]]:
    """A test's second check has the prefix `trtllm2_`, and so on."""
    for number, result in enumerate(results, 1):
        values = {name: getattr(result, name) for name in _FIELDS} | {
            "evidence": result.data.get("evidence"),
            "weaker_evidence": run_status.weaker_evidence(result),
            "notices": "\n".join(run_status.notices_of(result)),
        }
        for name, value in values.items():
            if value not in (None, ""):
                yield f"trtllm{number if number > 1 else ''}_{name}", value
