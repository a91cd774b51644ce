"""Measuring how each probe, and routing flips at near-ties, move the oracle's logits.

What is measured at a step is its *gaps*: the log-odds of the reference's token, and then each other
top token's logit minus that token's. A probe's signature is its change in these gaps.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, lru_cache, partial
from typing import Any

import torch

from ...core.generation import Request
from ...core.probes import NEAR_TIES
from ..transformers import anatomy
from ..transformers.batch import Row
from . import reading
from .jobs import BatchJob, key_of
from .probes import AppliedProbes
from .routing import Routing
from .runs import Runs

_CACHE_PROBES = ("fp8-kv", "int8-kv")
# These do not change a prefill.
_DECODE_PROBES = (*_CACHE_PROBES, "position")
# In place of a probe's name, this stands for the unchanged model.
_NO_PROBE = ""
# By request and step, the oracle's likeliest tokens. It generated the first of each.
TopTokens = Sequence[Sequence[Sequence[int]]]


class Probing:
    """Measures how changes to the model move the logits of `tokens`, with teacher forcing.

    A batch of up to `token_budget` tokens reuses one prefill for all probes that only affect
    decoding.
    """

    def __init__(
        self,
        runs: Runs,
        requests: Sequence[Request],
        tokens: TopTokens,
        is_moe: bool = False,
        token_budget: int = 0,
    ) -> None:
        self.engine = runs.engine
        self.jobs = runs.jobs
        self.is_moe = is_moe
        self.token_budget = token_budget
        paths = ([top[0] for top in steps] for steps in tokens)
        self.rows = list(map(reading.teacher_forced, map(self.engine.row, requests), paths))
        self._tokens = tokens
        self._index_of = {id(row): index for index, row in enumerate(self.rows)}
        self.is_recurrent = anatomy.is_recurrent(self.engine.model)
        # Only the latest batch's prefill stays in memory.
        self.shared_prefill = lru_cache(1)(lambda batch: reading.Prefill(runs.engine, batch.rows))

    @cached_property
    def _token_ids(self) -> list[Any]:
        """Each row's watched tokens on the device, where each copy would wait for all its work."""
        return [torch.tensor(steps, device=self.engine.model.device) for steps in self._tokens]

    def gaps(self, row: Row, logits: Any) -> Any:
        """Return a row's gaps as [steps, top tokens], from its [steps, vocabulary] logits.

        They are the generated token's log-odds, then each other top token's logit minus its logit.
        """
        ids = self._token_ids[self._index_of[id(row)]]
        top = logits.gather(1, ids)
        all_others = logits.scatter(1, ids[:, :1], -torch.inf).logsumexp(1, keepdim=True)
        return torch.cat([top[:, :1] - all_others, top[:, 1:] - top[:, :1]], dim=1)

    def key(self, name: str, row: Row) -> str:
        """Return the key under which the named probe's effect on the row is stored."""
        return key_of(name, row, self._tokens[self._index_of[id(row)]])

    def effects(self, names: Sequence[str]) -> Mapping[str, tuple[float, list[Any]]]:
        """Run the named probes, and return each one's original number and its effect by request.

        The number is the model's value of what the probe changes. An effect is the change in the
        logit gaps at each step, or None if there is none. A name may also be a dtype, for the
        routing flips that its rounding can cause. Probes that do not apply to the model, or change
        nothing, are left out.
        """
        originals = self._applicable(names)
        jobs = []
        for rows in reading.batches(self.engine, self.rows, passes=2):
            batch = _ProbedBatch(self, rows)
            probe_jobs = [batch.probe_job(name) for name in originals]
            if not all(map(self.jobs.is_done, probe_jobs)):
                jobs.append(batch.unchanged_job())
            jobs += probe_jobs
        self.jobs.finish(jobs)
        self.shared_prefill.cache_clear()
        effects: dict[str, tuple[float, list[Any]]] = {}
        for name, original in originals.items():
            changes = [self.jobs.results[self.key(name, row)] for row in self.rows]
            if None in changes:
                continue
            if name not in NEAR_TIES:
                changes = [change if any(map(any, change)) else None for change in changes]
            if any(changes):
                effects[name] = original, changes
        return effects

    def _applicable(self, names: Sequence[str]) -> dict[str, float]:
        """Return the named probes that apply to this model, with the value that each changes."""
        originals = {}
        self.engine.adapters.use([row.request.adapter for row in self.rows])
        for name in names:
            if self.is_recurrent and name in _CACHE_PROBES:
                continue
            with ignoring_misfit(), _with_probe(self.engine, (), name) as original:
                if original is not None:
                    originals[name] = original
        return originals


class _ProbedBatch:
    """Makes the jobs that run one batch: on the unchanged model, and with each probe."""

    def __init__(self, probing: Probing, rows: Sequence[Row]) -> None:
        self.probing = probing
        self.rows = rows
        self.size = reading.padded_size(rows)
        # The unchanged model's choices of experts in each of the two passes, and its gaps.
        self._prefill_routing = Routing()
        self._path_routing = Routing()
        self._unchanged_gaps: list[Any] = []

    def unchanged_job(self) -> BatchJob:
        """Return the job that runs the unchanged model, which the probes are compared with.

        It must be queued before them, so that it is a step ahead where they share layers.
        """
        return BatchJob((), self.size, self._run_unchanged)

    def _run_unchanged(self) -> Sequence[Any]:
        """Remember the unchanged model's logit gaps, and return no results for the journal."""
        self._unchanged_gaps = self._run(_NO_PROBE)
        return ()

    def probe_job(self, name: str) -> BatchJob:
        """Return the job that measures the named probe's effect on each row of this batch."""
        keys = [self.probing.key(name, row) for row in self.rows]
        changes = partial(_with_probe, self.probing.engine, self.rows, name)
        return BatchJob(keys, self.size, partial(self._run_probe, name), changes)

    def _run_probe(self, name: str) -> list[Any]:
        """Return each row's change in logit gaps under the probe, which must be applied already.

        Every row gets None if the model cannot run with that probe.
        """
        with ignoring_misfit():
            return gap_changes(self._run(name), self._unchanged_gaps)
        return [None] * len(self.rows)

    def _run(self, name: str) -> list[Any]:
        """Teacher-force the batch on the model as it is now, and return each row's logit gaps.

        `name` is the probe that is applied, or "". It decides the routing and the prefill's reuse.
        """
        probing, engine = self.probing, self.probing.engine
        prefill_routing = self._routing(name, self._prefill_routing)
        path_routing = self._routing(name, self._path_routing)
        is_shared = name in (_NO_PROBE, *_DECODE_PROBES) and self.size <= probing.token_budget
        with prefill_routing:
            if probing.is_recurrent:
                return list(map(probing.gaps, self.rows, reading.in_one_pass(engine, self.rows)))
            if is_shared:
                prefill = probing.shared_prefill(self)
            else:
                prefill = reading.Prefill(engine, self.rows)
        with path_routing:
            return list(map(probing.gaps, self.rows, prefill.path_logits(reusable=is_shared)))

    def _routing(self, name: str, unchanged: Routing) -> Any:
        """Return the context that controls the choice of experts in one pass with the named probe.

        The unchanged model records its choices in `unchanged`. A probe replays them, or it would
        flip the same near-ties as rounding does. Only those that are about routing choose anew.
        """
        if not self.probing.is_moe:
            return nullcontext()
        if name == _NO_PROBE:
            return unchanged
        if name in NEAR_TIES or name == "router-bias":
            return Routing(near_tie=NEAR_TIES.get(name, 0))
        return Routing(unchanged.choices)


def gap_changes(changed: Sequence[Any], intact: Sequence[Any]) -> list[Any]:
    """Return each row's changed gaps less its intact ones as lists, in one copy from the device."""
    changes = (torch.cat(list(changed)) - torch.cat(list(intact))).nan_to_num(0, 0, 0).cpu()
    return [row.tolist() for row in changes.split([len(row) for row in intact])]


@contextmanager
def ignoring_misfit() -> Iterator[None]:
    """Print and suppress the errors that a probe raises on a model family that it does not fit.

    Such a probe is no reason to have no reference, or to give up on the other probes.
    """
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError):
        traceback.print_exc()


@contextmanager
def _with_probe(engine: Any, rows: Sequence[Row], name: str) -> Iterator[float | None]:
    """Apply the named probe within the block, and yield the model's value of what it changes.

    None means that it does not apply. A dtype's name changes nothing here, and yields 1.0.
    """
    with AppliedProbes(engine, [len(row.tokens) for row in rows]) as changes:
        yield 1.0 if name in NEAR_TIES else changes.apply(name)
