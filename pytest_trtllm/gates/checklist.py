"""One verdict from several separate properties."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..core.verdict import INCONCLUSIVE, PASSED, REGRESSION, Verdict

HELD = "held"
BROKEN = "broken"
UNCHECKED = "not checked"


@dataclass(frozen=True)
class Finding:
    """A part has only `HELD` if the engine was in a situation in which it could have broken."""

    status: str
    note: str


def judge(gate: str, parts: Sequence[tuple[str, Finding]]) -> Verdict:
    def named(status: str) -> list[str]:
        return [name for name, finding in parts if finding.status == status]

    held, broken, unchecked = named(HELD), named(BROKEN), named(UNCHECKED)
    if broken:
        status, summary = REGRESSION, f"broken: {', '.join(broken)}"
    elif held:
        status, summary = PASSED, f"{len(held)} of {len(parts)} parts held"
        summary += f"; not checked: {', '.join(unchecked)}" if unchecked else ""
    else:
        status, summary = INCONCLUSIVE, "no part could be checked on this engine"
    worst_first = sorted(parts, key=lambda part: (BROKEN, UNCHECKED, HELD).index(part[1].status))
    return Verdict(
        status,
        gate,
        summary,
        details=[f"{name} {finding.status}: {finding.note}" for name, finding in worst_first],
        data={"parts": {name: finding.status for name, finding in parts}},
    )
