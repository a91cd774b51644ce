"""From what a failing engine was asked and answered to the requests and check of a script."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from ...core.generation import GenerationOutput, Request
from ...core.llm import as_requests, features_used
from ...core.verdict import Verdict
from ...gates import distance
from ...gates.outliers import OUTLIER
from ...pool.handles import PooledLLM
from ...tasks.drift.anchoring import own_tokens
from ...tasks.drift.comparison import MARGINS
from ...tasks.drift.driver import DriftTask, evidence_level
from ...tasks.drift.oracle_paths import OraclePath
from ...tasks.drift.steps import PHASES
from ...tasks.similarity.task import Similarity, near_ties
from ...tasks.task import JudgeInputs, Task
from . import replay

_REPLAYABLE = {"logprobs", "prefix", "ignore_eos", "adapter", "forced"}
# With fewer requests, a mean is as unsteady as one request's.
_MANY = 4
_CLEAR = 1.5
Entry = dict[str, Any]


@dataclass(frozen=True)
class Exchange:
    request: Request
    read: Sequence[int]
    reply: Mapping[str, Any]


@dataclass(frozen=True)
class Evidence:
    """As commands/bisect/replay.py takes them. The failing engine's own replies fail this check."""

    check: Mapping[str, Any]
    calls: Sequence[Sequence[Entry]]


class Witness:
    """Stands for an engine, and keeps the plain greedy requests of each call."""

    def __init__(self, llm: PooledLLM) -> None:
        self.llm = llm
        self.calls: list[list[Exchange]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.llm, name)

    def generate(self, *given: Any, **named: Any) -> list[GenerationOutput]:
        requests = as_requests(*given, **named)
        outputs = self.llm.generate(requests)
        kept = [
            Exchange(
                request,
                out.prompt_token_ids,
                {"text": out.text, "tokens": own_tokens(request, out), "logprobs": out.logprobs},
            )
            for request, out in zip(requests, outputs, strict=True)
            if features_used(request) <= _REPLAYABLE
        ]
        self.calls += [kept] if kept else []
        return outputs


def evidence_of(
    witness: Witness, task: Task, inputs: JudgeInputs, verdict: Verdict
) -> Evidence | None:
    """Asked while the engine is still loaded."""
    if not witness.calls:
        return None
    if isinstance(task, Similarity):
        return _of_texts(witness, task, inputs)
    if not isinstance(task, DriftTask) or not task.envelope:
        return None
    return _Steps(witness, task, inputs, verdict).evidence()


def _entry(exchange: Exchange, name: str, witness: Witness) -> Entry:
    request, apart = exchange.request, witness.llm.deployment.shape.encoder_decoder
    as_text = isinstance(request.prompt, str) and not (request.prefix or request.max_prompt_tokens)
    ids = [*exchange.read, *(() if apart else request.prefix)]
    entry = {
        "name": name,
        "prompt": request.prompt if as_text else ids,
        "max_tokens": request.sampling.max_new_tokens,
        "ignore_eos": request.sampling.ignore_eos,
    }
    entry |= {"prefix": list(request.prefix)} if apart and request.prefix else {}
    return entry | ({"adapter": request.adapter.path} if request.adapter else {})


def _of_texts(witness: Witness, task: Similarity, inputs: JudgeInputs) -> Evidence | None:
    check, entries = {"evidence": "text", "threshold": task.threshold}, []
    for index, (exchange, row) in enumerate(zip(witness.calls[0], task.rows, strict=True)):
        wanted: Entry = {"expected": row.expected, "keywords": list(row.keywords or ())}
        if row.expected is None:
            wanted |= _firm_text(witness.llm, exchange.request, inputs, index)
        differs = replay.dissimilar(check, wanted, exchange.reply)
        entries.append(_entry(exchange, f"request {index}", witness) | (wanted if differs else {}))
    return Evidence(check, [entries]) if any("expected" in entry for entry in entries) else None


def _firm_text(llm: PooledLLM, request: Request, inputs: JudgeInputs, index: int) -> Entry:
    """Up to the first near-tie, where a mended engine could still part from it."""
    row = (inputs.baseline or inputs.reference).rows[index]
    if "ids" in row:
        path = OraclePath.from_row(row, request)
        ties = near_ties(inputs, index, llm.info.precision.lowest)
        for at, step in enumerate(path.expected):
            if any(distance.regret(step, t) <= ties(at) for t in step if t != path.tokens[at]):
                text = llm.decode(path.tokens[:at]).rstrip("\N{REPLACEMENT CHARACTER}")
                return {"expected": text, "cut": True}
    return {"expected": row["text"]}


class _Steps:
    """Finds the earliest requests and phases in which the drift stands clear of a healthy run's."""

    def __init__(self, witness: Witness, task: Task, inputs: JudgeInputs, verdict: Verdict) -> None:
        rows = zip(inputs.reference.rows, task.planned(inputs.reference), strict=True)
        self.paths = [(request, OraclePath.from_row(row, request)) for row, request in rows]
        info = witness.llm.info
        self.dtype = info.precision.lowest
        self.level = evidence_level(info, inputs.baseline)
        self.check = {"evidence": self.level, "end_ids": list(info.end_ids)}
        # A baseline has no floor for a step that it did not reach, so its mean stands for all.
        self.flat = verdict.data.get("floor") if inputs.baseline else None
        self.pairs = [
            [
                (_entry(e, f"call {n}, request {i}", witness) | self._expected(e), e.reply)
                for i, e in enumerate(call)
            ]
            for n, call in enumerate(witness.calls)
        ]

    def _expected(self, exchange: Exchange) -> Entry:
        sent, request = (*exchange.read, *exchange.request.prefix), exchange.request
        for own, path in self.paths:
            done = len(sent) - len(path.prompt)
            if own.adapter != request.adapter or not 0 <= done < len(path.tokens):
                continue
            if sent == (*path.prompt, *path.tokens[:done]):
                steps = slice(done, done + request.sampling.max_new_tokens)
                expected = [{t: round(v, 5) for t, v in s.items()} for s in path.expected[steps]]
                return {"expected": expected, "floor": self._floor(path)[steps]}
        return {}

    def _floor(self, path: OraclePath) -> list[float]:
        if self.flat is not None or self.dtype not in path.floors:
            return [round(self.flat or 0.0, 6)] * len(path.tokens)
        # Tokens differ rarely, so their own floor is mostly luck.
        level = "top-k" if self.level == "tokens" else self.level
        return [round(value or 0.0, 6) for value in path.floor(self.dtype, level)]

    def _groups(self) -> Iterator[replay.Pairs]:
        calls = [[pair for pair in call if "expected" in pair[0]] for call in self.pairs]
        every = [pair for call in calls for pair in call]
        yield from (*calls, every, *([pair] for pair in every))

    def evidence(self) -> Evidence | None:
        for group in self._groups():
            if any(replay.broken(self.check, *pair) for pair in group):
                return self._judging(group, PHASES, None)
        best, clearest = None, 1.0
        for group in self._groups():
            for phases in (PHASES, *([phase] for phase in PHASES)):
                steps = replay.drifts({**self.check, "phases": phases}, group)
                steady = len(group) >= _MANY and len(steps) >= _MANY**2 and self.level != "tokens"
                healthy = MARGINS[self.dtype] if steady else OUTLIER
                clearance = replay.over_floor(steps) / healthy if steps else 0.0
                if clearance > clearest:
                    # Between the two, as the script's runs will round differently.
                    limit = round(healthy * min(math.sqrt(clearance), OUTLIER), 3)
                    best, clearest = (group, phases, limit), clearance
                if best and clearest >= _CLEAR:
                    return self._judging(*best)
        return best and self._judging(*best)

    def _judging(self, group: replay.Pairs, phases: Sequence[str], limit: float | None) -> Evidence:
        """The other requests stay, as they fill the batch and the cache; later calls go."""
        judged = {entry["name"] for entry, _ in group}
        calls = [[dict(entry) for entry, _ in call] for call in self.pairs]
        for entry in chain(*calls):
            if "expected" in entry and entry["name"] not in judged:
                del entry["expected"], entry["floor"]
        while not any("expected" in entry for entry in calls[-1]):
            calls.pop()
        return Evidence({**self.check, "phases": list(phases), "limit": limit}, calls)
