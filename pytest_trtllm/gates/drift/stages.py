"""The findings of a task's stages as one list, with its coverage and the pattern of a failure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...core.verdict import CAUSE, INCONCLUSIVE, PASSED, Finding, Verdict
from ..rules import decide, deciding, fails, note
from .patterns import EVERYWHERE

_STORED = ("ratios", "margin", "floor")


@dataclass(frozen=True)
class Coverage:
    """How far a run got into its situation. `missed` is why it cannot pass."""

    notes: Sequence[str] = ()
    missed: str | None = None


def combined(
    stages: Mapping[str, Sequence[Finding]], signs: Mapping[str, str], coverage: Coverage
) -> list[Finding]:
    several = len(stages) > 1
    findings = [replace(one, part=name * several) for name in stages for one in stages[name]]
    verdicts = {name: decide("drift", found) for name, found in stages.items()}
    if fails(findings):
        findings += _pattern(deciding(findings).part or next(iter(stages)), verdicts, signs)
    if any(stages):
        overview = f"by stage: {', '.join(f'{n} {_figure(v)}' for n, v in verdicts.items())}"
        figures = {
            name: {"status": verdict.status, "measured": verdict.measured, "limit": verdict.limit}
            | {key: verdict.data[key] for key in _STORED if key in verdict.data}
            for name, verdict in verdicts.items()
        }
        findings.append(note(overview * several, stages=figures))
    missed = (
        [Finding(coverage.missed, kind=INCONCLUSIVE, rule="coverage")] if coverage.missed else []
    )
    return [*missed, *findings, note(*coverage.notes)]


def _pattern(name: str, verdicts: Mapping[str, Verdict], signs: Mapping[str, str]) -> list[Finding]:
    pattern = verdicts[name].data.get("pattern")
    healthy = [other for other, verdict in verdicts.items() if verdict.status == PASSED]
    if signs[name] and not all(map(signs.get, healthy)):
        pattern = signs[name]
    elif pattern == EVERYWHERE and (sign := max(signs.values())):
        # No stage is there to show that plain requests are right.
        pattern = f"all through this workload: if the drift suite passes, {sign.partition(': ')[2]}"
    if not pattern:
        return []
    where, _, causes = pattern.rpartition(": ")
    # A fault that a probe has named needs no guess beside it.
    guess = [] if "fault" in verdicts[name].data else [f"{causes} (it shows: {where})"]
    return [note(pattern=pattern), *(Finding(one, kind=CAUSE) for one in guess)]


def _figure(verdict: Verdict) -> str:
    ratio = "" if verdict.measured is None else f"{verdict.measured:.2f}x"
    return ratio if verdict.status == PASSED else f"{ratio} ({verdict.status})".lstrip()
