"""The oracle's passes that score every part of the model at once, and that test single parts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.checkpoint import checkpoint

from ....core.parts import LEARNED, GapChanges, Part, PartScore, held_out_requests
from ...transformers import anatomy
from ...transformers.batch import Row
from .. import reading
from ..jobs import BatchJob
from ..routing import Routing
from ..signatures import Probing, gap_changes
from . import sites
from .damage import LearnedSite, learned_sites
from .sites import Site

# About how many forward passes' worth of time a batch takes, which decides how far it is padded.
_PASSES = 4


@dataclass
class _Batch:
    """Rows that run together, with the `indices` of their requests.

    `gaps` and `routing` are the intact model's logit gaps and choice of experts, once it has run.
    """

    indices: Sequence[int]
    rows: Sequence[Row]
    is_held_out: bool
    gaps: Sequence[Any] = ()
    routing: Routing = field(default_factory=Routing)


class PartPasses:
    """Runs the teacher-forced requests of a `Probing` with parts of the model changed.

    With `tests_input_rounding`, the rounding of a matrix's inputs is among the parts. `memory` is
    the bytes that the directions of damage may take.
    """

    def __init__(self, probing: Probing, tests_input_rounding: bool, memory: float) -> None:
        self._probing = probing
        self._model = probing.engine.model
        self._sites = list(sites.gain_sites(self._model))
        # Rounding every input is slow, and half of the requests show it well enough.
        self._roundings = list(sites.rounding_sites(self._model)) if tests_input_rounding else []
        self._damage = learned_sites(self._model, memory)
        count = len(probing.rows)
        held_out = held_out_requests(count)
        learning = [index for index in range(count) if index not in held_out]
        self._batches = [*self._batched(learning, False), *self._batched(held_out, True)]

    def _batched(self, indices: Sequence[int], is_held_out: bool) -> Iterator[_Batch]:
        """Yield the requests with these indices in batches."""
        rows = [self._probing.rows[index] for index in indices]
        index_of = {id(row): index for index, row in zip(indices, rows, strict=True)}
        for batch in reading.batches(self._probing.engine, rows, _PASSES):
            yield _Batch([index_of[id(row)] for row in batch], batch, is_held_out)

    @property
    def largest_batch(self) -> int:
        """The most tokens that one of the batches has, padding included."""
        return max(reading.padded_size(batch.rows) for batch in self._batches)

    def _gaps(self, batch: _Batch) -> list[Any]:
        """Run the batch on the model as it is now, and return each row's logit gaps."""
        logits = reading.in_one_pass(self._probing.engine, batch.rows, use_cache=False)
        return list(map(self._probing.gaps, batch.rows, logits))

    def scores(
        self, weights: Sequence[GapChanges], null_weights: Sequence[GapChanges], recompute: bool
    ) -> list[PartScore]:
        """Return every part's score, from two backward passes over each batch.

        Both sets of weights are indexed by request, step and watched token. The gradient of the
        gaps times `weights` gives the score, and that times the random `null_weights` gives the
        information. With `recompute`, each layer runs again in the backward pass, so that neither
        its activations nor its converted weights stay in memory.
        """
        totals = defaultdict[Site, Any](float)

        def run(
            batches: Sequence[_Batch], scored: Sequence[Site], damage: Sequence[LearnedSite]
        ) -> None:
            """Add these batches' gradients at the `scored` sites to the totals."""
            jobs = []
            for batch in batches:
                backward = _Backward(self._model.device, len(batch.rows), scored, damage)
                job = partial(add_gradients, batch, backward)
                jobs.append(BatchJob((), reading.padded_size(batch.rows), job, backward.hooked))
            self._probing.jobs.finish(jobs)

        def add_gradients(batch: _Batch, backward: _Backward) -> Sequence[Any]:
            """Run one batch forwards and backwards, and return no results for the journal."""
            # Jobs take turns in their own threads, so the backward pass must stay in this one.
            with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
                gaps = self._gaps(batch)
                sums = _weighted_sum(gaps, batch, weights), _weighted_sum(gaps, batch, null_weights)
                for site, sums_of_site in backward.run(*sums):
                    totals[site] += sums_of_site
            return ()

        with _approximate_products(), _recomputing(self._model) if recompute else nullcontext():
            learning = [batch for batch in self._batches if not batch.is_held_out]
            run(learning, self._sites, self._damage)
            self._damage = [damage for damage in self._damage if damage.is_learned]
            for damage in self._damage:
                damage.finish()
            held_out = [batch for batch in self._batches if batch.is_held_out]
            run(held_out, [*self._sites, *self._roundings, *self._damage], ())
        parts = [part for site in totals for part in site.parts]
        columns = torch.cat(list(totals.values()), dim=1).tolist()
        return list(map(PartScore, parts, *columns))

    def effects(self, changes: Sequence[tuple[Part, float]]) -> list[list[GapChanges | None]]:
        """Change each part by its size in turn, and return how that moves each request's gaps.

        A request on which the direction of damage was learned gets None for such a part. A mixture
        of experts keeps the intact model's routing, as a flipped near-tie is no effect of the part.
        """
        effects: list[list[GapChanges | None]] = [[None] * len(self._probing.rows) for _ in changes]

        def run_intact(batch: _Batch) -> Sequence[Any]:
            """Remember the intact model's gaps and routing for one batch."""
            with batch.routing if self._probing.is_moe else nullcontext():
                batch.gaps = self._gaps(batch)
            return ()

        def run_changed(batch: _Batch, effect: list[GapChanges | None]) -> Sequence[Any]:
            """Fill in the effect on one batch's requests of the change that is applied."""
            with Routing(batch.routing.choices) if self._probing.is_moe else nullcontext():
                gaps = self._gaps(batch)
            for index, change in zip(batch.indices, gap_changes(gaps, batch.gaps), strict=True):
                effect[index] = change
            return ()

        intact_jobs, changed_jobs = [], []
        for batch in self._batches:
            tokens = reading.padded_size(batch.rows)
            jobs = [
                BatchJob((), tokens, partial(run_changed, batch, effect), self._changer(part, size))
                for (part, size), effect in zip(changes, effects, strict=True)
                if batch.is_held_out or part.kind not in LEARNED
            ]
            if jobs and not batch.gaps:
                intact_jobs.append(BatchJob((), tokens, partial(run_intact, batch)))
            changed_jobs += jobs
        self._probing.jobs.finish(intact_jobs)
        self._probing.jobs.finish(changed_jobs)
        return effects

    def _changer(self, part: Part, size: float) -> Any:
        """Return a function whose result is a context in which this part has this size."""
        all_sites = *self._sites, *self._roundings, *self._damage
        site = next(site for site in all_sites if part in site.parts)
        sizes = [[size if other == part else 0.0 for other in site.parts]]
        return partial(site.apply, torch.tensor(sizes, device=self._model.device))


class _Backward:
    """One batch's sizes at the `scored` sites, all zero, and the gradients in them.

    The sites in `learning` learn their direction from the same passes.
    """

    def __init__(
        self, device: Any, rows: int, scored: Sequence[Site], learning: Sequence[LearnedSite]
    ) -> None:
        self._sizes = {
            site: torch.zeros(rows, len(site.parts), device=device, requires_grad=True)
            for site in scored
        }
        self._learning = learning
        self._is_real_pass = True

    def hooked(self) -> ExitStack:
        """Hook the model with this batch's sizes, until the returned stack closes."""
        hooks = ExitStack()
        for site, sizes in self._sizes.items():
            hooks.enter_context(site.apply(sizes))
        for damage in self._learning:
            hooks.enter_context(damage.learn(lambda: self._is_real_pass))
        return hooks

    def run(self, total: Any, null_total: Any) -> Iterator[tuple[Site, Any]]:
        """Yield each site that the totals depend on, with a row of scores and one of information.

        A score is the sum of the rows' gradients of `total`. The information is the sum of the
        squares of their gradients of `null_total`.
        """
        sizes = list(self._sizes.values())
        gradients = torch.autograd.grad(total, sizes, retain_graph=True, allow_unused=True)
        self._is_real_pass = False
        null_gradients = torch.autograd.grad(null_total, sizes, allow_unused=True)
        for site, gradient, null in zip(self._sizes, gradients, null_gradients, strict=True):
            if gradient is not None:
                sums = torch.stack([gradient.double().sum(0), null.double().square().sum(0)])
                yield site, sums.nan_to_num(0, 0, 0)


def _weighted_sum(gaps: Sequence[Any], batch: _Batch, weights: Sequence[GapChanges]) -> Any:
    """Return the sum of a batch's gaps, each times its weight among all requests' `weights`."""
    flat_weights = [step for index in batch.indices for step in weights[index]]
    return (torch.cat(list(gaps)) * gaps[0].new_tensor(flat_weights)).sum()


@contextmanager
def _approximate_products() -> Iterator[None]:
    """Let a GPU multiply matrices in TF32 within the block. Scores only rank the parts."""
    if torch.cuda.is_initialized():
        torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def _recomputing(model: Any) -> ExitStack:
    """Run each layer with activation checkpointing, until the returned stack closes."""

    def checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
        """Call `forward` so that the backward pass calls it again."""
        layer = partial(forward, **kwargs)
        return checkpoint(layer, *args, use_reentrant=False, preserve_rng_state=False)

    patches = ExitStack()
    for layer in anatomy.layers(model):
        patches.enter_context(patch.object(layer, "forward", partial(checkpointed, layer.forward)))
    return patches
