"""A reference's signatures: how each probe moves it, and what a tipped router can do to a step.

They lie beside its rows and outside its checksum, so adding them keeps its baselines.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from ...core.deployment import ModelShape
from ...core.frozen import thaw
from ...core.llm import Oracle
from ...core.precision import DTYPES
from ...core.probes import PROBES
from ...store.references import Reference
from ..task import JudgeInputs, Task
from . import oracle_paths, sharing
from .direction import Array, Direction, Residuals, gaps, noise_of, packed, unpacked
from .oracle_paths import OraclePath
from .resolution import HIGH_FLOOR
from .steps import MeasuredRequest

# A probe is dropped if a healthy run is, at this chance, surely half its least size along it.
_UNSTEADY = 0.01
# These act on each token by itself, so a long prompt shows them no better than a short one.
_BY_TOKEN = ("norm-epsilon", "embedding-scale", "activation", "logit-cap")
# Where length is the point, they get the prompts up to this long, and at least so many.
_SHORT, _FEWEST = 256, 8


def _unsigned(reference: Reference) -> list[str]:
    """The dtypes that have a floor, and no signatures yet."""
    every, old = reference.facts.get("variants", ()), reference.signatures
    signed = old.get("dtypes", every) if "rows" in old else ()
    return [dtype for dtype in DTYPES if dtype in every and dtype not in signed]


def lacking(task: Task, reference: Reference, shape: ModelShape) -> bool:
    """A trusted engine has no healthy variants, and cannot be probed."""
    due = oracle_paths.has_paths(reference) and _unsigned(reference)
    return bool(due and (task.probed or (shape.is_moe and task.planned(reference))))


def lack_dtype(reference: Reference, dtype: str) -> bool:
    """Return whether recording again would add signatures for this dtype, if a task uses any."""
    return oracle_paths.has_paths(reference) and dtype in _unsigned(reference)


def record(oracle: Oracle, task: Task, reference: Reference, shape: ModelShape) -> Reference:
    """Adds those that it lacks."""
    requests = oracle_paths.with_top_k(task.planned(reference))
    paths = [OraclePath.from_row(*pair) for pair in zip(reference.rows, requests, strict=True)]
    dtypes, old = _unsigned(reference), thaw(reference.signatures)
    probes = PROBES if task.probed and "rows" not in old else ()
    names = [*probes, *(dtypes if shape.is_moe else ())]
    if reference.facts.get("simulated"):
        # These are smaller roundings than the engine's own, or the very same.
        names = [name for name in names if name in PROBES and not PROBES[name].partial]
    rows = old.get("rows") or [{"probes": {}, "noise": {}, "rerouted": {}} for _ in paths]
    shortest, moved = sorted(range(len(paths)), key=lambda at: len(paths[at].prompt)), {}
    short = shortest[: max(_FEWEST, sum(len(path.prompt) <= _SHORT for path in paths))]
    few = [name for name in names if name in _BY_TOKEN and task.of_length and short != shortest]
    for places, own in ((shortest, [name for name in names if name not in few]), (short, few)):
        asked = [requests[at] for at in places], [reference.rows[at]["ids"] for at in places]
        for name, (number, each) in oracle.probe(*asked, own).items() if own else ():
            moved[name] = number
            for at, change in zip(places, each, strict=True):
                if change and name in PROBES:
                    rows[at]["probes"][name] = packed(np.array(change))
                elif change:
                    rows[at]["rerouted"][name] = packed(_drifts(paths[at], np.array(change)))
    numbers = old.get("numbers") or {name: moved[name] for name in PROBES if name in moved}
    dropped, expected = old.get("dropped", {}), [gaps(p.expected, p.expected) for p in paths]
    for dtype in dtypes if numbers else ():
        runs = oracle.force_decode(requests, [path.tokens for path in paths], dtype)
        # The first release had other runs in float32.
        kept = [name for name in runs if name in reference.facts["variants"][dtype]] or runs
        healthy = [
            [gaps(p.expected, s) - e for p, s, e in zip(paths, runs[name], expected, strict=True)]
            for name in kept
        ]
        noise = [noise_of(variants) for variants in zip(*healthy, strict=True)]
        for row, own in zip(rows, noise, strict=True):
            row["noise"][dtype] = packed(own)
        each = [Residuals(run, expected, noise, "top-k") for run in healthy]
        dropped[dtype] = [n for n in numbers if _unsteady(n, _signature(rows, n, expected), each)]
    signed = sorted(reference.facts["variants"])
    added = {"numbers": numbers, "dropped": dropped, "rows": rows, "dtypes": signed}
    return replace(reference, signatures={**old, **added})


def _drifts(path: OraclePath, change: Array) -> Array:
    """By step, about the total variation that such a change in the gaps makes."""
    own = np.exp([list(step.values()) for step in path.expected])
    first = own[:, :1] / (own[:, :1] + (1 - own[:, :1]) * np.exp(-change[:, :1].clip(-50, 50)))
    moved = own * first / own[:, :1] * np.exp(change.clip(-50, 50))
    moved[:, :1] = first
    away = moved.clip(0, 1) - own
    return (np.abs(away).sum(1) + np.abs(away.sum(1)))[:, None].clip(0, 2) / 2


def filled(changes: Sequence[Any], like: Sequence[Array]) -> list[Array]:
    """With zeros for the requests that did not move."""
    pairs = zip(changes, like, strict=True)
    return [np.zeros(other.shape) if own is None else np.array(own) for own, other in pairs]


def _signature(rows: Sequence[Mapping[str, Any]], name: str, like: Sequence[Array]) -> list[Array]:
    return filled(
        [unpacked(r["probes"][name]) if name in r["probes"] else None for r in rows], like
    )


def _unsteady(name: str, signature: Sequence[Array], healthy: Sequence[Residuals]) -> bool:
    fits = filter(None, (run.fit(signature) for run in healthy))
    return any(abs(fit.size) > fit.limit(PROBES[name].least / 2, _UNSTEADY) for fit in fits)


def rerouted(reference: Reference, index: int, dtype: str) -> list[float] | None:
    """By step, how far it drifts if the routers' near-ties all fall the other way."""
    rows = reference.signatures.get("rows")
    stored = rows and rows[index]["rerouted"].get(dtype)
    return unpacked(stored, 1)[:, 0].tolist() if stored else None


def residuals(
    reference: Reference, values: Sequence[Array], dtype: str, level: str, runs: int = 1
) -> Residuals:
    """`values` are from the oracle, or with two `runs` from another rounded run."""
    expected = [gaps(steps, steps) for steps in map(oracle_paths.expected_of, reference.rows)]
    noise = [unpacked(row["noise"][dtype], 1) * runs**0.5 for row in reference.signatures["rows"]]
    return Residuals(values, expected, noise, level)


def _with_dependence(independent: Residuals, paths: Sequence[OraclePath]) -> Residuals:
    """Return the residuals with what their requests have in common: prefixes and phrases."""
    phrases = sharing.phrase_labels([[*path.prompt[-1:], *path.tokens] for path in paths])
    steps = [len(path.tokens) for path in paths]
    shared = sharing.shared_context([path.prompt for path in paths], steps)
    return replace(independent, shared_context=shared, phrases=phrases)


def direction(
    measured: Sequence[MeasuredRequest],
    inputs: JudgeInputs,
    dtype: str,
    level: str,
    task: Task | None = None,
) -> Direction | None:
    """Return the fit of each probe. With `task`, its error allows for requests that are alike."""
    reference, baseline = inputs.reference, inputs.baseline
    signatures, values = reference.signatures, []
    lost = baseline and "residual" not in baseline.rows[0]
    if level == "tokens" or dtype not in signatures.get("dropped", ()) or lost:
        return None
    for index, (row, request) in enumerate(zip(reference.rows, measured, strict=True)):
        steps = oracle_paths.expected_of(row)
        own = gaps(steps, [step.actual for step in request.steps]) - gaps(steps, steps)
        values.append(own - unpacked(baseline.rows[index]["residual"]) if baseline else own)
    found, fits = residuals(reference, values, dtype, level, 2 if baseline else 1), {}
    if task:
        pairs = zip(reference.rows, task.planned(reference), strict=True)
        found = _with_dependence(found, [OraclePath.from_row(*pair) for pair in pairs])
    floors = (oracle_paths.unpack_drift(row["floors"][dtype]["top-k"]) for row in reference.rows)
    # There rounding has directions of its own, and another engine's are not those of the floor's.
    coarse = fmean(value or 0.0 for floor in floors for value in floor) > HIGH_FLOOR
    dropped = list(signatures["numbers"] if coarse else signatures["dropped"][dtype])
    for name in (n for n in signatures["numbers"] if n not in dropped):
        signature = _signature(signatures["rows"], name, values)
        for moves, request in zip(signature, measured, strict=True):
            anew = [step.position for step in request.steps[1:] if step.phase == "prefill"]
            moves[anew[0] if anew and PROBES[name].decode else len(moves) :] = 0
        if fit := found.fit(signature):
            fits[name] = fit
    return Direction(found, fits, signatures["numbers"], dropped)
