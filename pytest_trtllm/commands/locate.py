"""`locate`: the head or matrix whose gain best explains a run's residuals. No engine is loaded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.errors import ConfigError
from ..core.generation import Request
from ..core.llm import Oracle
from ..core.probes import MATRIX_GAIN
from ..core.verdict import REGRESSION, Result
from ..report.escapes import one_line
from ..report.results import Run
from ..runner.cases import Case
from ..runner.session import Session
from ..store.references import Reference
from ..tasks.drift import signatures
from ..tasks.drift.direction import Fit, Residuals, unpacked

# Each costs a pass of the oracle.
_TRIED = 6
_FALSE_LEADS = 0.01


@dataclass(frozen=True)
class Location:
    """`suspects` come best first. `layers` has each layer's highest t value."""

    suspects: Sequence[tuple[str, Fit]]
    found: bool
    layers: Sequence[float]

    def lines(self) -> list[str]:
        told = [f"{label}{_gain(label, fit)}" for label, fit in self.suspects]
        if self.found:
            return [f"located in {told[0]}", *(f"  fits less well: {one}" for one in told[1:3])]
        nearest = f"; the nearest is {told[0]}" if told else ""
        return [f"no single head or matrix explains the drift{nearest}"]


def _gain(label: str, fit: Fit) -> str:
    gain = 1 - fit.size if ", head " in label else 1 + fit.size * (MATRIX_GAIN - 1)
    t = abs(fit.size) / fit.error
    return f": its output acts like {gain:.2f} times what it should be (t = {t:.1f})"


def locate(
    oracle: Oracle, requests: Sequence[Request], reference: Reference, residuals: Residuals
) -> Location:
    """Backward passes rank every gain. The best few are then changed, and fitted like probes."""
    tokens = [row["ids"] for row in reference.rows]
    pulls, draw = residuals.pulls(), np.random.default_rng(0)
    # With each step's sign drawn, the slopes tell how far a gain moves the logprobs at all.
    drawn = [pull * draw.choice((-1, 1), (len(pull), 1)) for pull in pulls]
    slopes = oracle.slopes(requests, tokens, [[p.tolist() for p in one] for one in (pulls, drawn)])
    each, chance = (np.nan_to_num(np.array(list(one.values()))) for one in slopes)
    t = np.abs(each.mean(1)) / (each.std(1, ddof=1) + 1e-30) * np.sqrt(each.shape[1])
    likeness = np.abs(each.sum(1)) / (np.linalg.norm(chance, axis=1) + 1e-30)
    labels, alike = list(slopes[0]), dict[int, list[str]]()
    ranks = np.column_stack([np.argsort(-likeness), np.argsort(-t)])
    for index in dict.fromkeys(map(int, ranks.flat)):
        # Such as the gains of the queries and the keys, which do the same.
        near = 1e-3 * np.abs(each[index]).max()
        twin = next((i for i in alike if np.abs(each[i] - each[index]).max() <= near), index)
        if twin in alike or len(alike) < _TRIED:
            alike.setdefault(twin, []).append(labels[index])
    moves = oracle.probe(requests, tokens, [labels[index] for index in alike])
    suspects = []
    for first, *others in map(sorted, alike.values()):
        changes = next((moves[name][1] for name in (first, *others) if name in moves), None)
        if changes and (fit := residuals.fit(signatures.filled(changes, residuals.values))):
            suspects.append((" or ".join((first, *(n.partition(", ")[2] for n in others))), fit))
    suspects.sort(key=lambda suspect: suspect[1].left)
    found = any(
        abs(fit.size) > fit.limit(0, _FALSE_LEADS / len(labels)) and residuals.explains(fit)
        for _, fit in suspects[:1]
    )
    layers = np.array([int(label.partition(",")[0].split()[1]) for label in labels])
    highest = [round(float(t[layers == n].max(initial=0)), 1) for n in range(layers.max() + 1)]
    return Location(suspects, found, highest)


def main(session: Session, cases: Mapping[str, Case], run: Run) -> bool:
    """Adds to `run` what it finds for the regressions, or for all if there is none. True if any."""
    able = [r for r in run.results if r.case in cases and "residuals" in r.data]
    if not able:
        raise ConfigError(
            "these results have no per-token drift for the selected suites. Give the flags of that "
            "run; it needs drift, long or lora, with logprobs and a reference that has signatures"
        )
    found = False
    for result in [r for r in able if r.status == REGRESSION] or able:
        location = _of_result(session, cases[result.case], result)
        found |= location.found
        lines = location.lines()
        print(*map(one_line, (f"{result.case}:", *lines)), sep="\n  ", flush=True)
        earlier = result.data.get("located", {}).get("lines", ())
        run.results[run.results.index(result)] = replace(
            result,
            details=[*(line for line in result.details if line not in earlier), *lines],
            data={**result.data, "located": {"lines": lines, "layers": location.layers}},
        )
    return found


def _of_result(session: Session, case: Case, result: Result) -> Location:
    assert case.task
    deployment = session.resolver.deployment(case.spec)
    task, key = session.bind(deployment, case.task)
    reference = session.references.find(key) if key else None
    same = reference and result.provenance.get("reference") in reference.checksums
    if not reference or not same or not reference.signatures:
        raise ConfigError(
            f"{result.case} was judged against another reference than the one here; give the "
            "config and the references of that run"
        )
    stored: Mapping[str, Any] = result.data["residuals"]
    try:
        values = [unpacked(request) for request in stored["values"]]
        how = stored["dtype"], result.data["evidence"], stored["runs"]
        residuals = signatures.residuals(reference, values, *how)
        residuals.pulls()
    except (LookupError, TypeError, ValueError) as error:
        raise ConfigError(
            f"the figures of {result.case} are damaged ({error!r:.100}); run it again"
        ) from None
    with session.oracle(deployment, key) as oracle:
        return locate(oracle, task.planned(reference), reference, residuals)
