"""A test's results as flat properties for JUnit XML."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..core.verdict import Result
from . import run_status

_FIELDS = ("status", "task", "gate", "backend", "device", "measured", "limit", "tokens", "seconds")


def properties(results: Sequence[Result]) -> Iterator[tuple[str, object]]:
    """Yield the name and value of each JUnit property of one test's results, unless it is empty.

    The names of the first result start with `trtllm_`, those of the second `trtllm2_`, and so on.
    """
    for number, result in enumerate(results, 1):
        prefix = "trtllm" if number == 1 else f"trtllm{number}"
        texts = run_status.report_texts(result)
        values = {name: getattr(result, name) for name in _FIELDS} | {
            "evidence": texts.evidence,
            "weaker_evidence": run_status.evidence_warning(result),
            "notices": "\n".join(texts.notices or ()),
        }
        for name, value in values.items():
            if value not in (None, ""):
                yield f"{prefix}_{name}", value
