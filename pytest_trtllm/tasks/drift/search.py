"""Naming the cause of a failed drift check by the oracle's search over known faults.

A signature names a small fault with no oracle. The search is for the failures that no signature
explains, and for faults that are too large for one to give their size. Like `locate`, it works from
the residuals in the check's findings, so the engine is not asked again.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...core.fault_fit import FaultFit
from ...core.generation import Logprobs, Request
from ...core.llm import Oracle
from ...core.precision import Precision
from ...core.probes import PROBES
from ...core.statistics.drift import DriftDiagnosis, DriftStats, ProbeFit, ProbeStats
from ...core.verdict import ADVICE, CAUSE, REGRESSION, Finding
from ...gates.distance import EPSILON
from ...gates.rules import deciding_finding, note
from ...store.references import Reference
from ..task import Task
from . import naming, oracle_paths, signatures
from .direction import Array, Residuals, unpacked
from .rules import DIRECTION_RULES

# Up to this many times its probe, a signature gives a fault's size to within about a tenth.
_LINEAR_SIZE = 3.0
# For each kind of undeclared quantisation, the key of a config's row that declares it.
_DECLARATIONS = {"fp8-weights": "quantization: fp8", "fp8-kv": "kv_cache_dtype: fp8"}
_NOTHING_FITS = "the oracle tried each known fault at many sizes, and none explains this"


@dataclass(frozen=True)
class Failure:
    """A failed drift check's `findings`, with what the search needs of the stage that failed.

    `residuals` are the engine's errors along the `paths` of the `requests`. If `has_baseline`,
    the baseline's errors have been subtracted from them. `rounding_share` is the share of their
    variance that a healthy engine has too. `probes` are the fits to the reference's signatures.
    """

    findings: Sequence[Finding]
    requests: Sequence[Request]
    paths: Sequence[oracle_paths.OraclePath]
    residuals: Residuals
    has_baseline: bool
    rounding_share: float
    probes: Mapping[str, ProbeFit]

    @classmethod
    def to_search(
        cls, task: Task, reference: Reference, findings: Sequence[Finding]
    ) -> Failure | None:
        """Return the failure in a check's findings, or None if a search could add nothing to them.

        It cannot without a regression that has residuals, or if a signature gave a reliable name.
        """
        decisive = deciding_finding(findings)
        data: dict[str, Any] = {}
        for finding in findings:
            if finding.part in ("", decisive.part):
                data.update(finding.data)
        if decisive.kind != REGRESSION or not ProbeStats.is_in(data):
            return None
        stats, named = ProbeStats.from_data(data), DriftDiagnosis.from_data(decisive.data).fault
        if named and (PROBES[named].fault or abs(stats.probes[named].size) <= _LINEAR_SIZE):
            return None
        requests, stored = task.planned(reference), stats.residuals
        errors = [unpacked(values) for values in stored.values]
        drift = DriftStats.from_data(data)
        residuals = signatures.residuals(
            reference, errors, stored.dtype, drift.evidence, stored.runs
        )
        # The check may have been judged by a lower floor than the noise that the reference stores.
        by_floor = ((drift.floor + EPSILON) / (drift.drift + EPSILON)) ** 2
        rounding_share = min(residuals.rounding_share, by_floor)
        paths = oracle_paths.paths_of(reference.rows, requests)
        return cls(
            findings, requests, paths, residuals, stored.runs > 1, rounding_share, stats.probes
        )

    def searched(self, oracle: Oracle, precision: Precision, seconds: float) -> list[Finding]:
        """Have the oracle search, and return the findings with the fault that it names, if any.

        `precision` is what the engine is declared to run in. The verdict's status does not change.
        """
        gaps = zip(self.residuals.expected, self.residuals.values, strict=True)
        logprobs = [
            _logprobs(path, expected + errors)
            for path, (expected, errors) in zip(self.paths, gaps, strict=True)
        ]
        tokens = [path.tokens for path in self.paths]
        fit = oracle.search_faults(self.requests, tokens, logprobs, precision, seconds)
        if fit and fit.explains(self.rounding_share):
            return self._with_fault(fit)
        if DriftDiagnosis.from_data(deciding_finding(self.findings).data).fault:
            return list(self.findings)
        return [*self.findings, note(_NOTHING_FITS)]

    def _with_fault(self, fit: FaultFit) -> list[Finding]:
        """Return the findings headed by a named fault, without the guesses that it supersedes."""
        decisive = deciding_finding(self.findings)
        signature = self.probes.get(fit.name)
        if signature and abs(fit.size) > signature.limit:
            fit = replace(fit, limit=signature.limit)
        # A fault with no limit of its own leaves the row to the test that failed.
        shown = decisive.shown
        if decisive.rule in DIRECTION_RULES:
            shown = naming.bias_cells(self.probes)
        named = replace(
            decisive,
            summary=naming.summary_of(fit, self.has_baseline),
            rule="known-fault",
            data={**decisive.data, **fit.diagnosis().to_data()},
            shown=fit.table_cells() or shown,
        )
        findings = [named]
        if fit.name in _DECLARATIONS:
            advice = f"if that is intended, declare it in the row with `{_DECLARATIONS[fit.name]}`"
            findings.append(Finding(advice, kind=ADVICE))
        for finding in self.findings:
            is_bias = finding.rule in DIRECTION_RULES and finding.part == decisive.part
            if not is_bias and finding.kind != CAUSE and finding.summary != naming.LOCATE:
                findings.append(finding)
        return findings


def _logprobs(path: oracle_paths.OraclePath, gaps: Array) -> list[Logprobs]:
    """Return the logprobs by step that have these gaps between the path's top tokens.

    A token whose gap is NaN is left out. So is any step at which all of them are.
    """
    steps: list[Logprobs] = []
    for expected, (log_odds, *rivals) in zip(path.expected, gaps.tolist(), strict=True):
        # A token that is all but certain has no log-odds.
        top = 0.0 if math.isnan(log_odds) else -float(np.logaddexp(0, -log_odds))
        pairs = zip(expected, [0.0, *rivals], strict=False)
        step = {token: top + gap for token, gap in pairs if not math.isnan(gap)}
        steps.append({} if math.isnan(log_odds) and len(step) == 1 else step)
    return steps
