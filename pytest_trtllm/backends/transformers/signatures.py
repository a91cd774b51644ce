"""How each probe, and tipping the near-ties of routers, moves the oracle's logprobs."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from ...core.generation import Request
from ...core.probes import NEAR_TIES
from .batch import Row
from .engine import Engine
from .gains import Gains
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


def _batches(engine: Engine, rows: Sequence[Row], tokens: Tokens) -> Iterator[list[int]]:
    order = sorted(range(len(rows)), key=lambda index: len(rows[index].tokens))
    size = max(1, READ_TOKENS // max(map(len, tokens)))
    for group in engine.groups([rows[index] for index in order]):
        for start in range(0, len(group), size):
            yield [order[at] for at in group[start : start + size]]


class _Passes:
    """Of one batch, as it is and with each change."""

    def __init__(self, engine: Engine, rows: Sequence[Row], tokens: Tokens, is_moe: bool) -> None:
        self.engine, self.rows, self.tokens, self.is_moe = engine, rows, tokens, is_moe
        self._plain: dict[bool, tuple[Routing, list[Any]]] = {}

    def _read(self, routing: Routing, in_two_passes: bool) -> list[Any]:
        batch, steps = self.engine.batch(self.rows), max(map(len, self.tokens))
        with routing if self.is_moe else nullcontext():
            logits = batch.prefill_and_continue(steps) if in_two_passes else batch.prefill(steps)
        return [_gaps(*pair) for pair in zip(logits, self.tokens, strict=True)]

    def moved(self, name: str) -> tuple[float, list[Any]]:
        two = name in _OF_THE_CACHE
        if two not in self._plain and not (two and _is_recurrent(self.engine.model)):
            self._plain[two] = (routing := Routing()), self._read(routing, two)
        with Changes(self.engine, list(map(len, self.tokens))) as changes:
            own = 1.0 if name in NEAR_TIES else changes.make(name)
            if own is None or two not in self._plain:
                return 0.0, []
            routing, plain = self._plain[two]
            # A probe keeps the oracle's experts, or it would tip the ties that rounding tips.
            free = name in NEAR_TIES or name == "router-bias"
            moved = self._read(Routing(() if free else routing.made, NEAR_TIES.get(name, 0)), two)
        return own, [(new - old).nan_to_num(0, 0, 0) for old, new in zip(plain, moved, strict=True)]


def _is_recurrent(model: Any) -> bool:
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    others = set(kinds) - {"full_attention", "sliding_attention", "chunked_attention"}
    return bool(others or getattr(model, "_is_stateful", False))


@torch.no_grad()
def movements(
    engine: Engine, requests: Sequence[Request], tokens: Tokens, names: Sequence[str], is_moe: bool
) -> Mapping[str, tuple[float, list[Any]]]:
    """By probe, the model's own number and each request's change in `_gaps`.

    A name may also be a dtype, whose near-ties are tipped. Probes that move nothing are left out.
    """
    rows = _rows(engine, requests, tokens)
    found: dict[str, tuple[float, list[Any]]] = {}
    for group in _batches(engine, rows, tokens):
        passes = _Passes(engine, [rows[i] for i in group], [tokens[i] for i in group], is_moe)
        for name in names:
            try:
                own, changes = passes.moved(name)
            except (AttributeError, LookupError, TypeError, ValueError):
                # The probe does not fit this family, which is no reason to have no reference.
                traceback.print_exc()
                names = [other for other in names if other != name]
                found.pop(name, None)
                continue
            for index, change in zip(group, changes, strict=False):
                if change.any() or name in NEAR_TIES:
                    found.setdefault(name, (own, [None] * len(rows)))[1][index] = change.tolist()
    return found


def slopes(
    engine: Engine, requests: Sequence[Request], tokens: Tokens, weights: Sequence[Any]
) -> list[dict[str, list[float]]]:
    """For each set of `weights` on the `_gaps`: by head and matrix, each request's slope."""
    rows, found = _rows(engine, requests, tokens), [dict[str, list[float]]() for _ in weights]
    for group in _batches(engine, rows, tokens):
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
