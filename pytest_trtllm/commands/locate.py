"""The `locate` command, which finds the head, matrix or expert that best explains a run's drift.

It is the audit's search, on the errors that a drift check has stored. Only the oracle is loaded.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..core.errors import ConfigError
from ..core.generation import Request
from ..core.llm import Oracle
from ..core.precision import DTYPES
from ..core.statistics.drift import DriftStats, LayerFindings, LocateStats, ProbeStats
from ..core.statistics.record import UNUSABLE_STATISTICS, DamagedStatistics
from ..core.verdict import REGRESSION, Result
from ..report.escapes import one_line
from ..report.results import RunResults
from ..runner.cases import Case
from ..runner.session import Session
from ..store.references import Reference
from ..tasks.audit import wording
from ..tasks.audit.errors import Errors
from ..tasks.audit.search import Search
from ..tasks.audit.suspects import SearchResult
from ..tasks.drift import signatures
from ..tasks.drift.direction import Residuals, unpacked

# The probability of naming a part that is not at fault.
_FALSE_LEAD_RATE = 0.01


@dataclass(frozen=True)
class Location:
    """The outcome of the search for a faulty part."""

    search: SearchResult

    @property
    def found(self) -> bool:
        """Whether one part is statistically significant and explains the drift."""
        return self.search.cause is not None

    def lines(self) -> list[str]:
        """Return lines that name the located part and two runners-up, or say that none fits."""
        texts = [wording.describe(suspect) for suspect in self.search.suspects]
        if self.found:
            return [f"located in {texts[0]}", *(f"  fits less well: {text}" for text in texts[1:3])]
        nearest = f"; the nearest is {texts[0]}" if texts else ""
        return [f"no single head, matrix or expert explains the drift{nearest}"]


def locate(
    oracle: Oracle, requests: Sequence[Request], reference: Reference, residuals: Residuals
) -> Location:
    """Find the part of the model that best explains an engine's residuals against a reference."""
    tokens = [row["ids"] for row in reference.rows]
    return Location(
        Search(oracle, requests, tokens, Errors.of(residuals), None, _FALSE_LEAD_RATE).run()
    )


def locate_in_run(session: Session, cases: Mapping[str, Case], run: RunResults) -> bool:
    """Search the run's drift regressions, or all its drift results if it has none, for a fault.

    The outcome is printed and added to each result in `run`. Returns whether any fault was located.
    """
    searchable = [
        result for result in run.results if result.case in cases and ProbeStats.is_in(result.data)
    ]
    if not searchable:
        raise ConfigError(
            "these results have no per-token drift for the selected suites. Give the flags of that "
            "run; it needs drift, long or lora, with logprobs and a reference that has signatures"
        )
    regressions = [result for result in searchable if result.status == REGRESSION]
    any_found = False
    for result in regressions or searchable:
        location = _locate_in_result(session, cases[result.case], result)
        any_found |= location.found
        print(*map(one_line, (f"{result.case}:", *location.lines())), sep="\n  ", flush=True)
        run.results[run.results.index(result)] = _with_location(result, location)
    return any_found


def _with_location(result: Result, location: Location) -> Result:
    """Return the result with the location in its details and data, in place of any earlier one."""
    try:
        earlier_lines = LocateStats.from_data(result.data).located.lines
    except DamagedStatistics:
        earlier_lines = ()
    details = [line for line in result.details if line not in earlier_lines]
    layers = [round(t, 1) for t in location.search.t_by_layer()]
    stats = LocateStats(located=LayerFindings(lines=location.lines(), layers=layers))
    return replace(
        result, details=[*details, *location.lines()], data={**result.data, **stats.to_data()}
    )


def _locate_in_result(session: Session, case: Case, result: Result) -> Location:
    """Load the oracle and search for the fault behind the residuals that one result stores.

    Raises ConfigError if they are damaged, or were measured against another reference.
    """
    assert case.task
    deployment = session.resolver.deployment(case.spec)
    task, key = session.bind(deployment, case.task)
    reference = session.references.find(key) if key else None
    if (
        not reference
        or result.provenance.get("reference") not in reference.checksums
        or not reference.signatures
    ):
        raise ConfigError(
            f"{result.case} was judged against another reference than the one here; give the "
            "config and the references of that run"
        )
    try:
        stored = ProbeStats.from_data(result.data).residuals
        evidence = DriftStats.from_data(result.data).evidence
        if evidence not in ("top-k", "chosen") or stored.dtype not in DTYPES:
            raise DamagedStatistics(f"no run has {evidence!r:.20} evidence in {stored.dtype!r:.20}")
        values = [unpacked(request) for request in stored.values]
        residuals = signatures.residuals(reference, values, stored.dtype, evidence, stored.runs)
        # This fails now, before the oracle is loaded, if they do not have the reference's shape.
        residuals.pulls()
    except UNUSABLE_STATISTICS as error:
        raise ConfigError(
            f"the figures of {result.case} are damaged ({error!s:.100}); run it again"
        ) from None
    with session.oracle(deployment, key) as oracle:
        return locate(oracle, task.planned(reference), reference, residuals)
