"""How each probe, and tipping the near-ties of routers, moves the oracle's logprobs."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...core.generation import Request
from ...core.probes import NEAR_TIES
from . import anatomy
from .batch import Row
from .engine import Engine
from .gains import Gains
from .jobs import Job, Jobs
from .probes import Changes
from .routing import Routing

# Bounds the logits of one pass: 1 GiB with the largest vocabularies.
READ_TOKENS = 1024
# For these the paths are read apart from their prompts.
_OF_THE_CACHE = ("fp8-kv", "int8-kv")
# By request and step, the oracle's likeliest tokens, of which it chose the first.
Tokens = Sequence[Sequence[Sequence[int]]]


def along(row: Row, path: Sequence[int]) -> Row:
    """The row whose last positions predict the path."""
    return Row(replace(row.request, prefix=(*row.request.prefix, *path[:-1])), row.prompt)


def _gaps(logits: Any, tokens: Sequence[Sequence[int]]) -> Any:
    """By step: the first token's log-odds, then how far each other token lies from it."""
    ids = torch.tensor(tokens, device=logits.device)
    own = logits[-len(ids) :].gather(1, ids)
    rest = logits[-len(ids) :].scatter(1, ids[:, :1], -torch.inf).logsumexp(1, keepdim=True)
    return torch.cat([own[:, :1] - rest, own[:, 1:] - own[:, :1]], dim=1)


def _rows(engine: Engine, requests: Sequence[Request], tokens: Tokens) -> list[Row]:
    pairs = zip(requests, tokens, strict=True)
    return [along(engine.row(request), [top[0] for top in steps]) for request, steps in pairs]


def batches(engine: Engine, rows: Sequence[Row], tokens: Sequence[Any]) -> Iterator[list[int]]:
    order = sorted(range(len(rows)), key=lambda index: len(rows[index].tokens))
    size = max(1, READ_TOKENS // max(map(len, tokens)))
    for group in engine.groups([rows[index] for index in order]):
        for start in range(0, len(group), size):
            yield [order[at] for at in group[start : start + size]]


class _Passes:
    """Of one batch, as it is and with each change."""

    def __init__(self, engine: Engine, rows: Sequence[Row], tokens: Tokens, is_moe: bool) -> None:
        self.engine, self.rows, self.tokens, self.is_moe = engine, rows, tokens, is_moe
        self.size = len(rows) * max(len(row.tokens) for row in rows)
        self._routes, self._plain = {False: Routing(), True: Routing()}, dict[bool, list[Any]]()

    def _read(self, routing: Routing, in_two_passes: bool) -> list[Any]:
        batch, steps = self.engine.batch(self.rows), max(map(len, self.tokens))
        with routing if self.is_moe else nullcontext():
            logits = batch.prefill_and_continue(steps) if in_two_passes else batch.prefill(steps)
        return [_gaps(*pair) for pair in zip(logits, self.tokens, strict=True)]

    def plain(self, two: bool) -> Job:
        """It comes before the probes, so it is a step ahead of them where they share layers."""
        read = partial(self._read, self._routes[two], two)
        return Job(None, self.size, lambda: self._plain.update({two: read()}))

    def probe(self, name: str) -> Job:
        changes = partial(_changed, self.engine, list(map(len, self.tokens)), name)
        return Job((name, self.rows), self.size, partial(self._moved, name), changes)

    def _moved(self, name: str) -> list[Any] | None:
        two = name in _OF_THE_CACHE
        # A probe keeps the oracle's experts, or it would tip the ties that rounding tips.
        kept = () if name in NEAR_TIES or name == "router-bias" else self._routes[two].made
        with _fitting():
            pairs = zip(
                self._read(Routing(kept, NEAR_TIES.get(name, 0)), two),
                self._plain[two],
                strict=True,
            )
            return [(new - old).nan_to_num(0, 0, 0).tolist() for new, old in pairs]
        return None


@contextmanager
def _fitting() -> Iterator[None]:
    """A probe that does not fit this family is no reason to have no reference."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError):
        traceback.print_exc()


@contextmanager
def _changed(engine: Engine, steps: Sequence[int], name: str) -> Iterator[float | None]:
    with Changes(engine, steps) as changes:
        yield 1.0 if name in NEAR_TIES else changes.make(name)


def movements(
    engine: Engine,
    jobs: Jobs,
    requests: Sequence[Request],
    tokens: Tokens,
    names: Sequence[str],
    is_moe: bool,
) -> Mapping[str, tuple[float, list[Any]]]:
    """By probe, the model's own number and each request's change in `_gaps`.

    A name may also be a dtype, whose near-ties are tipped. Probes that move nothing are left out.
    """
    rows, numbers = _rows(engine, requests, tokens), {}
    engine.adapters.use([request.adapter for request in requests])
    for name in names:
        with _fitting(), _changed(engine, (), name) as own:
            if own is not None and not (
                name in _OF_THE_CACHE and anatomy.is_recurrent(engine.model)
            ):
                numbers[name] = own
    work: list[tuple[Job, str, list[int]]] = []
    for group in batches(engine, rows, tokens):
        passes = _Passes(engine, [rows[i] for i in group], [tokens[i] for i in group], is_moe)
        probes = {name: passes.probe(name) for name in numbers}
        due = {name in _OF_THE_CACHE for name, job in probes.items() if not jobs.is_done(job)}
        work += [(passes.plain(two), "", []) for two in due]
        work += [(job, name, group) for name, job in probes.items()]
    found, unfit = dict[str, tuple[float, list[Any]]](), set()
    for (_, name, group), changes in zip(work, jobs.results([w[0] for w in work]), strict=True):
        unfit |= {name} if changes is None else set()
        for index, change in zip(group, changes or (), strict=False):
            if any(map(any, change)) or name in NEAR_TIES:
                found.setdefault(name, (numbers[name], [None] * len(rows)))[1][index] = change
    return {name: moves for name, moves in found.items() if name not in unfit}


def slopes(
    engine: Engine, requests: Sequence[Request], tokens: Tokens, weights: Sequence[Any]
) -> list[dict[str, list[float]]]:
    """For each set of `weights` on the `_gaps`: by head and matrix, each request's slope."""
    rows, found = _rows(engine, requests, tokens), [dict[str, list[float]]() for _ in weights]
    for group in batches(engine, rows, tokens):
        batch = engine.batch([rows[index] for index in group])
        batch.use_cache = False
        with Gains(engine.model, len(group)) as gains:
            logits = batch.prefill(max(len(tokens[index]) for index in group))
            gaps = [_gaps(own, tokens[index]) for index, own in zip(group, logits, strict=True)]
            for by_label, given in zip(found, weights, strict=True):
                total = sum(
                    (g * g.new_tensor(given[i])).sum() for i, g in zip(group, gaps, strict=True)
                )
                for label, each in gains.slopes(total).items():
                    for index, slope in zip(group, each, strict=True):
                        by_label.setdefault(label, [0.0] * len(rows))[index] = slope
    return found
