"""How each probe, and tipping the near-ties of routers, moves the oracle's logprobs."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any

import torch

from ...core.generation import Request
from ...core.probes import NEAR_TIES
from ..transformers import anatomy
from ..transformers.batch import Row
from . import reading
from .gains import Gains
from .jobs import Job, key_of
from .probes import Changes
from .routing import Routing
from .runs import Runs

_OF_THE_CACHE = ("fp8-kv", "int8-kv")
# These leave a prefill as it is.
_OF_THE_DECODE = (*_OF_THE_CACHE, "position")
# By request and step, the oracle's likeliest tokens, of which it chose the first.
Tokens = Sequence[Sequence[Sequence[int]]]


class Probing:
    """A batch of up to `room` tokens keeps its prefill for the probes that leave it as it is."""

    def __init__(
        self,
        runs: Runs,
        requests: Sequence[Request],
        tokens: Tokens,
        is_moe: bool = False,
        room: int = 0,
    ) -> None:
        self.engine, self.jobs, self.is_moe, self.room = runs.engine, runs.jobs, is_moe, room
        paths = ([top[0] for top in steps] for steps in tokens)
        self.rows = list(map(reading.forcing, map(self.engine.row, requests), paths))
        self.tokens, self.places = tokens, {id(row): at for at, row in enumerate(self.rows)}
        self.recurrent = anatomy.is_recurrent(self.engine.model)
        self.kept_prefill = lru_cache(1)(lambda passes: reading.Prefill(runs.engine, passes.rows))

    def gaps(self, row: Row, logits: Any) -> Any:
        """By step: the first token's log-odds, then how far each other token lies from it."""
        ids = torch.tensor(self.tokens[self.places[id(row)]], device=logits.device)
        own = logits.gather(1, ids)
        rest = logits.scatter(1, ids[:, :1], -torch.inf).logsumexp(1, keepdim=True)
        return torch.cat([own[:, :1] - rest, own[:, 1:] - own[:, :1]], dim=1)

    def key(self, name: str, row: Row) -> str:
        return key_of(name, row, self.tokens[self.places[id(row)]])

    def movements(self, names: Sequence[str]) -> Mapping[str, tuple[float, list[Any]]]:
        """By probe, the model's own number and each request's change in `gaps`.

        A name may be a dtype, whose near-ties are tipped. Probes that move nothing are left out.
        """
        numbers, work = dict[str, float](), []
        self.engine.adapters.use([row.request.adapter for row in self.rows])
        for name in (name for name in names if not (self.recurrent and name in _OF_THE_CACHE)):
            with _fitting(), _changed(self.engine, (), name) as own:
                numbers |= {} if own is None else {name: own}
        for rows in reading.batches(self.engine, self.rows, 2):
            passes = _Passes(self, rows)
            probes = list(map(passes.probe, numbers))
            work += probes if all(map(self.jobs.is_done, probes)) else [passes.plain(), *probes]
        self.jobs.finish(work)
        self.kept_prefill.cache_clear()
        found: dict[str, tuple[float, list[Any]]] = {}
        for name, own in numbers.items():
            changes = [self.jobs.results[self.key(name, row)] for row in self.rows]
            if None not in changes:
                moves = [c if name in NEAR_TIES or any(map(any, c)) else None for c in changes]
                found |= {name: (own, moves)} if any(moves) else {}
        return found

    def slopes(self, weights: Sequence[Any]) -> list[dict[str, list[float]]]:
        """For each set of `weights` on the `gaps`: by head and matrix, each request's slope."""
        found = [dict[str, list[float]]() for _ in weights]
        for rows in reading.batches(self.engine, self.rows, 2):
            group = [self.places[id(row)] for row in rows]
            with Gains(self.engine.model, len(rows)) as gains:
                gaps = list(map(self.gaps, rows, reading.at_once(self.engine, rows, False)))
                for by_label, given in zip(found, weights, strict=True):
                    pairs = zip(group, gaps, strict=True)
                    total = sum((own * own.new_tensor(given[at])).sum() for at, own in pairs)
                    for label, each in gains.slopes(total).items():
                        for at, slope in zip(group, each, strict=True):
                            by_label.setdefault(label, [0.0] * len(self.rows))[at] = slope
        return found


class _Passes:
    """Of one batch, as it is and with each change."""

    def __init__(self, probing: Probing, rows: Sequence[Row]) -> None:
        self.probing, self.rows, self.size = probing, rows, reading.size_of(rows)
        self._routes, self._plain = (Routing(), Routing()), list[Any]()

    def plain(self) -> Job:
        """It comes before the probes, so it is a step ahead of them where they share layers."""
        return Job((), self.size, self._unmoved)

    def _unmoved(self) -> Sequence[Any]:
        self._plain = self._read("")
        return ()

    def probe(self, name: str) -> Job:
        keys = [self.probing.key(name, row) for row in self.rows]
        changes = partial(_changed, self.probing.engine, self.rows, name)
        return Job(keys, self.size, partial(self._moved, name), changes)

    def _moved(self, name: str) -> list[Any]:
        with _fitting():
            pairs = zip(self._read(name), self._plain, strict=True)
            return [(new - old).nan_to_num(0, 0, 0).tolist() for new, old in pairs]
        return [None] * len(self.rows)

    def _read(self, name: str) -> list[Any]:
        probing, engine = self.probing, self.probing.engine
        first, second = (self._routing(name, routes) for routes in self._routes)
        shared = name in ("", *_OF_THE_DECODE) and self.size <= probing.room
        with first:
            if probing.recurrent:
                return list(map(probing.gaps, self.rows, reading.at_once(engine, self.rows)))
            prefill = probing.kept_prefill(self) if shared else reading.Prefill(engine, self.rows)
        with second:
            return list(map(probing.gaps, self.rows, prefill.go_on(shared)))

    def _routing(self, name: str, plain: Routing) -> Any:
        """A probe keeps the oracle's experts, or it would tip the ties that rounding tips."""
        if not self.probing.is_moe:
            return nullcontext()
        kept = () if name in NEAR_TIES or name == "router-bias" else plain.made
        return Routing(kept, NEAR_TIES.get(name, 0)) if name else plain


@contextmanager
def _fitting() -> Iterator[None]:
    """A probe that does not fit this family is no reason to have no reference."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError):
        traceback.print_exc()


@contextmanager
def _changed(engine: Any, rows: Sequence[Row], name: str) -> Iterator[float | None]:
    with Changes(engine, [len(row.tokens) for row in rows]) as changes:
        yield 1.0 if name in NEAR_TIES else changes.make(name)
