"""A reference's signatures: how each probe, and a routing flip, moves the oracle's logprobs.

A probe is a small known fault that is planted in the oracle. Signatures are stored beside the
reference's rows and outside its checksum, so adding them keeps its baselines valid.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...core.deployment import ModelShape
from ...core.frozen import thaw
from ...core.generation import Logprobs, Request
from ...core.llm import Oracle
from ...core.precision import DTYPES
from ...core.probes import PROBES
from ...store.references import Reference
from ..task import Task
from . import oracle_paths
from .direction import Array, Residuals, gaps, noise_of, packed, residuals_of, unpacked
from .oracle_paths import OraclePath

# A probe is dropped if a healthy run significantly follows it, at this level of significance, by
# half the smallest size that counts as a fault.
_DROP_ALPHA = 0.01
# These act on each token by itself, so a long prompt shows them no better than a short one.
_PER_TOKEN_PROBES = ("norm-epsilon", "embedding-scale", "activation", "logit-cap")
# Where length is the point, they get only the prompts of up to this many tokens, but at least
# this many prompts.
_SHORT_PROMPT_TOKENS, _MINIMUM_SHORT_PROMPTS = 256, 8
# In nats. Keeps an exponential from overflowing.
_LARGEST_CHANGE = 50
# An array, as `direction.packed` stores it.
_Packed = Sequence[Any]


@dataclass(frozen=True)
class RequestSignatures:
    """One request's signatures, as packed arrays with a row for each step.

    `probes` has the change in the oracle's gaps, for each probe that moves this request. By dtype,
    `noise` has the residuals' size in healthy runs, and `rerouted` the drift of a routing flip.
    """

    probes: dict[str, _Packed] = field(default_factory=dict)
    noise: dict[str, _Packed] = field(default_factory=dict)
    rerouted: dict[str, _Packed] = field(default_factory=dict)


@dataclass(frozen=True)
class Signatures:
    """The signatures of all of a reference's requests. All fields are empty if it has none.

    `model_values` has, for each probe that applies to the model, the model's own value of what the
    probe changes. For each dtype in which probes can be fitted, `dropped` names those that healthy
    runs follow too.
    """

    model_values: Mapping[str, float] = field(default_factory=dict)
    dropped: Mapping[str, Sequence[str]] = field(default_factory=dict)
    requests: Sequence[RequestSignatures] = ()

    @classmethod
    def parse(cls, reference: Reference) -> Signatures:
        """Parse a stored reference's signatures into a copy that shares no dict with it."""
        stored = reference.signatures
        requests = [
            RequestSignatures(dict(row["probes"]), dict(row["noise"]), dict(row["rerouted"]))
            for row in stored.get("rows", ())
        ]
        return cls(dict(stored.get("numbers", {})), dict(stored.get("dropped", {})), requests)

    def to_stored(self) -> dict[str, Any]:
        """Return the signatures as the plain JSON values that a reference stores."""
        rows = [vars(request) for request in self.requests]
        return dict(thaw({"numbers": self.model_values, "dropped": self.dropped, "rows": rows}))

    @property
    def has_probes(self) -> bool:
        """Whether the signature of any probe is recorded."""
        return bool(self.model_values)

    def of_probe(self, name: str, like: Sequence[Array]) -> list[Array]:
        """Return a probe's signature by request, or zeros shaped as in `like` if unmoved."""
        changes = [
            unpacked(request.probes[name]) if name in request.probes else None
            for request in self.requests
        ]
        return filled(changes, like)

    def routing_flip_drift(self, index: int, dtype: str) -> list[float] | None:
        """Return how far each step of a request drifts if all its routers' near-ties flip.

        Return None if that is not recorded for the dtype, as for a dense model.
        """
        stored = self.requests[index].rerouted.get(dtype) if self.requests else None
        return unpacked(stored, 1)[:, 0].tolist() if stored else None

    def with_noise(
        self,
        errors: Sequence[Array],
        expected: Sequence[Sequence[Logprobs]],
        dtype: str,
        level: str,
        rounded_runs: int,
    ) -> Residuals:
        """Return each request's signed errors together with the healthy noise of the dtype.

        `expected` has the oracle's logprobs. `rounded_runs` is 1 for errors against the oracle,
        and 2 for errors against a baseline, which has rounding noise of its own.
        """
        oracle_gaps = [gaps(steps, steps) for steps in expected]
        noise = [unpacked(request.noise[dtype], 1) * rounded_runs**0.5 for request in self.requests]
        return Residuals(errors, oracle_gaps, noise, level)


def unsigned_dtypes(reference: Reference) -> list[str]:
    """Return the dtypes for which the reference's paths have a noise floor, but no signatures."""
    if not oracle_paths.has_paths(reference):
        return []
    with_floor = reference.facts["variants"]
    signed = ()
    if "rows" in reference.signatures:
        signed = reference.signatures.get("dtypes", with_floor)
    return [dtype for dtype in DTYPES if dtype in with_floor and dtype not in signed]


def are_missing(task: Task, reference: Reference, shape: ModelShape) -> bool:
    """Return whether recording again would add signatures that this task can use.

    A task uses them if it fits probes, or if the model is a mixture of experts. A reference from a
    trusted engine never lacks any: that engine has no healthy variants, and cannot be probed.
    """
    if not unsigned_dtypes(reference):
        return False
    return bool(task.probed or (shape.is_moe and task.planned(reference)))


def record(oracle: Oracle, task: Task, reference: Reference, shape: ModelShape) -> Reference:
    """Return the reference with the signatures that it lacks, which the oracle computes."""
    requests = oracle_paths.with_top_k(task.planned(reference))
    paths = oracle_paths.paths_of(reference.rows, requests)
    dtypes = unsigned_dtypes(reference)
    existing = Signatures.parse(reference)
    by_request = existing.requests or [RequestSignatures() for _ in paths]

    # The oracle takes a dtype's name to mean flipping the near-ties that its rounding could flip.
    names = list(PROBES) if task.probed and not existing.requests else []
    if shape.is_moe:
        names += dtypes
    if reference.facts.get("simulated"):
        # Routing flips and partial probes are smaller roundings than the engine's, or the same.
        names = [name for name in names if name in PROBES and not PROBES[name].partial]

    probed_values = {}
    for indices, batch_names in _probe_batches(task, requests, paths, names):
        batch = [requests[index] for index in indices]
        top_tokens = [reference.rows[index]["ids"] for index in indices]
        for name, (value, changes) in oracle.probe(batch, top_tokens, batch_names).items():
            probed_values[name] = value
            for index, change in zip(indices, changes, strict=True):
                if change and name in PROBES:
                    by_request[index].probes[name] = packed(np.array(change))
                elif change:
                    drift = _drift_of_change(paths[index], np.array(change))
                    by_request[index].rerouted[name] = packed(drift)

    model_values = existing.model_values or {
        name: probed_values[name] for name in PROBES if name in probed_values
    }
    signatures = Signatures(model_values, existing.dropped, by_request)
    if signatures.has_probes:
        for dtype in dtypes:
            variants = reference.facts["variants"][dtype]
            healthy_runs = _healthy_residuals(oracle, requests, paths, dtype, variants)
            signatures = _with_dtype(signatures, dtype, healthy_runs)
    added = {**signatures.to_stored(), "dtypes": sorted(reference.facts["variants"])}
    return replace(reference, signatures={**thaw(reference.signatures), **added})


def _probe_batches(
    task: Task, requests: Sequence[Request], paths: Sequence[OraclePath], names: Sequence[str]
) -> Iterator[tuple[list[int], list[str]]]:
    """Yield the indices of requests, shortest first, with the names of the probes to run on them.

    In a task about length, probes that act on each token alone run only on the short prompts.
    Probes are faults of the decoder, so beside plain text they do not run on images. Nor do they
    run on the task's `unprobed` requests.
    """
    by_length = sorted(range(len(paths)), key=lambda index: len(paths[index].prompt))
    short_count = sum(len(path.prompt) <= _SHORT_PROMPT_TOKENS for path in paths)
    short = by_length[: max(_MINIMUM_SHORT_PROMPTS, short_count)]
    on_short = []
    if task.of_length and short != by_length:
        on_short = [name for name in names if name in _PER_TOKEN_PROBES]
    text = [index for index in by_length if not (requests[index].images or index in task.unprobed)]
    if text and text != by_length:
        short, on_short = text, [name for name in names if name in PROBES]
    on_all = [name for name in names if name not in on_short]
    if on_all:
        yield by_length, on_all
    if on_short:
        yield short, on_short


def _healthy_residuals(
    oracle: Oracle,
    requests: Sequence[Request],
    paths: Sequence[OraclePath],
    dtype: str,
    variants: Sequence[str],
) -> list[Residuals]:
    """Teacher-force healthy variants of the model in this dtype, and return each one's residuals.

    `variants` names those behind the noise floor. If the oracle has none of them, all are used.
    """
    runs = oracle.force_decode(requests, [path.tokens for path in paths], dtype)
    names = [name for name in runs if name in variants] or list(runs)
    errors_by_run = [
        [residuals_of(path.expected, steps) for path, steps in zip(paths, runs[name], strict=True)]
        for name in names
    ]
    noise = [noise_of(request_errors) for request_errors in zip(*errors_by_run, strict=True)]
    oracle_gaps = [gaps(path.expected, path.expected) for path in paths]
    return [Residuals(errors, oracle_gaps, noise, "top-k") for errors in errors_by_run]


def _with_dtype(
    signatures: Signatures, dtype: str, healthy_runs: Sequence[Residuals]
) -> Signatures:
    """Return the signatures with a dtype's healthy noise, and the probes to drop in that dtype."""
    # All the runs have the same noise and the same gaps of the oracle.
    noise, oracle_gaps = healthy_runs[0].noise, healthy_runs[0].expected
    requests = [
        replace(request, noise={**request.noise, dtype: packed(request_noise)})
        for request, request_noise in zip(signatures.requests, noise, strict=True)
    ]
    dropped = [
        name
        for name in signatures.model_values
        if _is_followed(name, signatures.of_probe(name, oracle_gaps), healthy_runs)
    ]
    return replace(signatures, dropped={**signatures.dropped, dtype: dropped}, requests=requests)


def _is_followed(name: str, signature: Sequence[Array], healthy_runs: Sequence[Residuals]) -> bool:
    """Return whether any healthy run's errors significantly follow this probe's signature."""
    fits = filter(None, (run.fit(signature) for run in healthy_runs))
    return any(abs(fit.size) > fit.limit(PROBES[name].least / 2, _DROP_ALPHA) for fit in fits)


def _drift_of_change(path: OraclePath, change: Array) -> Array:
    """Return, as a column by step, about the drift that this change in the path's gaps causes."""
    before = np.exp([list(step.values()) for step in path.expected])
    change = change.clip(-_LARGEST_CHANGE, _LARGEST_CHANGE)
    first_before = before[:, :1]
    first_after = first_before / (first_before + (1 - first_before) * np.exp(-change[:, :1]))
    after = before * first_after / first_before * np.exp(change)
    after[:, :1] = first_after
    difference = after.clip(0, 1) - before
    # The total variation over the top tokens, and all the others as one.
    return (np.abs(difference).sum(1) + np.abs(difference.sum(1)))[:, None].clip(0, 2) / 2


def filled(changes: Sequence[Any], like: Sequence[Array]) -> list[Array]:
    """Return each request's change as an array, with zeros shaped as in `like` in place of None."""
    return [
        np.zeros(template.shape) if change is None else np.array(change)
        for change, template in zip(changes, like, strict=True)
    ]


def rerouted(reference: Reference, index: int, dtype: str) -> list[float] | None:
    """Return how far each step of a stored request drifts if all its routers' near-ties flip.

    Return None if the reference does not record that for the dtype, as for a dense model.
    """
    rows = reference.signatures.get("rows")
    if not rows:
        return None
    only_request = RequestSignatures(rerouted=dict(rows[index]["rerouted"]))
    return Signatures(requests=[only_request]).routing_flip_drift(0, dtype)


def residuals(
    reference: Reference, values: Sequence[Array], dtype: str, level: str, runs: int = 1
) -> Residuals:
    """Return a run's signed errors together with the healthy noise that the reference stores.

    `runs` is 1 if the `values` are errors against the oracle, and 2 if against a baseline.
    """
    expected = [oracle_paths.oracle_logprobs(row) for row in reference.rows]
    return Signatures.parse(reference).with_noise(values, expected, dtype, level, runs)
