"""The `locate` command, which finds the head or matrix that best explains a run's drift.

It asks which single gain, a factor on the output of one attention head or weight matrix, would move
the oracle's logprobs as the engine's have moved. Only the oracle is loaded.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.errors import ConfigError
from ..core.generation import Request
from ..core.llm import Oracle
from ..core.precision import DTYPES
from ..core.probes import MATRIX_GAIN
from ..core.statistics.drift import DriftStats, LayerFindings, LocateStats, ProbeStats
from ..core.statistics.record import UNUSABLE_STATISTICS, DamagedStatistics
from ..core.verdict import REGRESSION, Result
from ..report.escapes import one_line
from ..report.results import RunResults
from ..runner.cases import Case
from ..runner.session import Session
from ..store.references import Reference
from ..tasks.drift import signatures
from ..tasks.drift.direction import Fit, Residuals, unpacked

# Each candidate costs a forward pass of the oracle.
_MAX_CANDIDATES = 6
# The probability of naming a head or matrix that is not at fault.
_FALSE_LEAD_RATE = 0.01
# Keeps a division by a spread of zero finite.
_TINY = 1e-30

_Array = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Location:
    """The outcome of the search for a faulty head or matrix.

    Attributes:
        suspects: The label and the fit of each candidate, the best fit first.
        found: Whether the best fit is statistically significant and explains the residuals.
        layers: For each layer, the highest t value of a head or matrix in it.
    """

    suspects: Sequence[tuple[str, Fit]]
    found: bool
    layers: Sequence[float]

    def lines(self) -> list[str]:
        """Return lines that name the located part and two runners-up, or say that none fits."""
        texts = [_describe_suspect(label, fit) for label, fit in self.suspects]
        if self.found:
            return [f"located in {texts[0]}", *(f"  fits less well: {text}" for text in texts[1:3])]
        nearest = f"; the nearest is {texts[0]}" if texts else ""
        return [f"no single head or matrix explains the drift{nearest}"]


def _describe_suspect(label: str, fit: Fit) -> str:
    """Return a head's or matrix's label with the gain that its fit implies, and the t value."""
    gain = 1 - fit.size if ", head " in label else 1 + fit.size * (MATRIX_GAIN - 1)
    t_value = abs(fit.size) / fit.error
    return f"{label}: its output acts like {gain:.2f} times what it should be (t = {t_value:.1f})"


def locate(
    oracle: Oracle, requests: Sequence[Request], reference: Reference, residuals: Residuals
) -> Location:
    """Find the attention head or weight matrix whose gain best explains an engine's residuals.

    Backward passes of the oracle rank every gain. The best few are then changed in forward passes,
    and their effects on the logprobs are fitted to the residuals as a probe's are.
    """
    tokens = [row["ids"] for row in reference.rows]
    labels, gradients, null_gradients = _gain_gradients(oracle, requests, tokens, residuals)
    request_count = gradients.shape[1]
    spread = gradients.std(1, ddof=1) + _TINY
    t_values = np.abs(gradients.mean(1)) / spread * np.sqrt(request_count)
    alignments = np.abs(gradients.sum(1)) / (np.linalg.norm(null_gradients, axis=1) + _TINY)
    groups = _candidate_groups(labels, gradients, alignments, t_values)

    effects = oracle.probe(requests, tokens, [group[0] for group in groups])
    suspects = []
    for group in map(sorted, groups):
        changes = next((effects[label][1] for label in group if label in effects), None)
        fit = residuals.fit(signatures.filled(changes, residuals.values)) if changes else None
        if fit:
            without_layer = [label.partition(", ")[2] for label in group[1:]]
            suspects.append((" or ".join((group[0], *without_layer)), fit))
    suspects.sort(key=lambda suspect: suspect[1].left)

    is_found = False
    if suspects:
        _, best = suspects[0]
        is_significant = abs(best.size) > best.limit(0, _FALSE_LEAD_RATE / len(labels))
        is_found = bool(is_significant and residuals.explains(best))
    return Location(suspects, is_found, _highest_by_layer(labels, t_values))


def _gain_gradients(
    oracle: Oracle, requests: Sequence[Request], tokens: Sequence[Any], residuals: Residuals
) -> tuple[list[str], _Array, _Array]:
    """Return the label of every gain, and two arrays of gradients by gain and by request.

    The first array is of the logprobs weighted by the residuals. In the second, each step's weights
    have a random sign, so it shows how far a gain moves the logprobs in any direction.
    """
    weights = residuals.pulls()
    generator = np.random.default_rng(0)
    null_weights = [steps * generator.choice((-1, 1), (len(steps), 1)) for steps in weights]
    as_lists = [[steps.tolist() for steps in weighting] for weighting in (weights, null_weights)]
    by_label, null_by_label = oracle.slopes(requests, tokens, as_lists)
    gradients = np.nan_to_num(np.array(list(by_label.values())))
    null_gradients = np.nan_to_num(np.array(list(null_by_label.values())))
    return list(by_label), gradients, null_gradients


def _candidate_groups(
    labels: Sequence[str], gradients: _Array, alignments: _Array, t_values: _Array
) -> list[list[str]]:
    """Return the labels of the few most promising gains, taken in turn by alignment and t value.

    Gains with the same gradients, such as those of the queries and the keys, cannot be told apart.
    They form one group, whose first label is the one that ranked best.
    """
    groups: dict[int, list[str]] = {}
    rankings = np.column_stack([np.argsort(-alignments), np.argsort(-t_values)])
    for index in dict.fromkeys(map(int, rankings.flat)):
        tolerance = 1e-3 * np.abs(gradients[index]).max()
        twins = (
            leader
            for leader in groups
            if np.abs(gradients[leader] - gradients[index]).max() <= tolerance
        )
        leader = next(twins, index)
        if leader in groups or len(groups) < _MAX_CANDIDATES:
            groups.setdefault(leader, []).append(labels[index])
    return list(groups.values())


def _highest_by_layer(labels: Sequence[str], t_values: _Array) -> list[float]:
    """Return each layer's highest t value, for gains with labels such as "layer 3, head 2"."""
    layers = np.array([int(label.partition(",")[0].split()[1]) for label in labels])
    return [
        round(float(t_values[layers == layer].max(initial=0)), 1)
        for layer in range(layers.max() + 1)
    ]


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
    stats = LocateStats(located=LayerFindings(lines=location.lines(), layers=location.layers))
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
