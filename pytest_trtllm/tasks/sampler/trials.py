"""One set of sampling settings: what the oracle expects it to draw from, and if tokens fit that."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from ...core.frozen import changed_fields
from ...core.generation import Request
from ...core.llm import LLM, Oracle
from ...core.sampling import OutputConfig, SamplingConfig
from ...gates.checklist import BROKEN, HELD, UNCHECKED, Part
from ..task import Rows
from . import frequencies
from .frequencies import CUTS, Distribution, Draw

# A stored step: the tokens `after` which it comes, its likeliest `ids` with their `logprobs`
# under the settings and their `raw` ones, and the chances if the settings were `ignored`.
Step = Mapping[str, Any]
_Starts = Sequence[Sequence[int]]

_GREEDY_IDS = 8
_BRANCHES = 3
_OWN_IDS = 20
# The slack is twice the worst error seen in healthy runs, and never less than this many nats.
_HEADROOM = 2.0
_LEAST_SLACK = 0.05
# An ignored setting must be at least this likely to give a forbidden token for a trial to count.
_POWER = 0.95


def expected(oracle: Oracle, request: Request, encoder_decoder: bool) -> dict[str, Any]:
    """The steps of a greedy request's path, or of the likeliest starts of one that samples."""
    sampling, ends = request.sampling, oracle.info.end_ids
    seen = () if encoder_decoder else request.prompt
    if sampling.greedy:
        path = oracle.generate([request])[0].token_ids
        # Some engines count the decoder's start token, which may be the end token, as seen.
        starts = [path[:at] for at, token in enumerate(path) if not at or token not in ends]
    else:
        first = np.argsort(-_logits(oracle, request, [()], "float32")[0])[:_BRANCHES]
        starts = [(), *((int(token),) for token in first if token not in ends)]

    def run(dtype: str) -> list[tuple[Any, Any]]:
        rows = zip(_logits(oracle, request, starts, dtype), starts, strict=True)
        return [(row, _shaped(row, sampling, (*seen, *start))) for row, start in rows]

    truth = run("float32")
    steps = [_step(start, *pair, sampling) for start, pair in zip(starts, truth, strict=True)]
    noise = {}
    for dtype in oracle.dtypes:
        healthy = truth if dtype == "float32" else run(dtype)
        errors = [
            float(np.ptp(scores[step["ids"]] - step["logprobs"]))
            for step, (_, scores) in zip(steps, healthy, strict=True)
        ]
        if np.isfinite(errors).all():
            noise[dtype] = round(max(errors), 4)
    return {"prompt": list(request.prompt), "steps": steps, "noise": noise}


def _shaped(logits: Any, sampling: SamplingConfig, seen: Sequence[Any]) -> Any:
    """The logprobs after penalties and temperature."""
    scores = logits.copy()
    ids, counts = np.unique(np.array(seen, dtype=int), return_counts=True)
    scores[ids] /= sampling.repetition_penalty ** np.sign(scores[ids])
    scores[ids] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    return special.log_softmax(scores / (sampling.temperature or 1.0))


def _logits(oracle: Oracle, request: Request, starts: _Starts, dtype: str) -> list[Any]:
    asked = _next_token(request.prompt, starts, OutputConfig(generation_logits=True))
    rows = [output.beams[0].generation_logits for output in oracle.generate(asked, dtype)]
    return [np.array(row[0], dtype=float) for row in rows if row]


def _next_token(prompt: Any, starts: _Starts, output: OutputConfig) -> list[Request]:
    request = Request(prompt, SamplingConfig(max_new_tokens=1), output)
    return [replace(request, prefix=start) for start in starts]


def _step(start: Sequence[int], logits: Any, scores: Any, sampling: SamplingConfig) -> Step:
    ids = np.argsort(-scores, kind="stable")[: _GREEDY_IDS if sampling.greedy else max(CUTS)]
    raw = special.log_softmax(logits)
    penalised = sampling.greedy and set(changed_fields(sampling)) != {"max_new_tokens"}
    # An engine that ignores a penalty, or a bare request to sample, takes the model's favourite.
    favourite = penalised or sampling.temperature == 1
    ignored = ids == raw.argmax() if favourite else np.exp(raw[ids])
    return {
        "after": list(start),
        "ids": ids.tolist(),
        "logprobs": scores[ids].round(5).tolist(),
        "raw": raw[ids].round(3).tolist(),
        "ignored": ignored.astype(float).round(4).tolist(),
    }


def slack_of(llm: LLM, rows: Rows, sampling: SamplingConfig) -> float | None:
    """How far this engine may fairly move the gap between two tokens. None if that is unknown."""
    precision = llm.info.precision
    if any(precision.lowest not in row["noise"] for row in rows):
        return None
    noise = max(row["noise"][precision.lowest] for row in rows)
    if precision.quantized:
        k = llm.info.best_logprobs(_OWN_IDS)
        if not k or k < _GREEDY_IDS // 2 or "prefix" not in llm.info.features:
            return None
        scale = sampling.repetition_penalty / (sampling.temperature or 1.0)
        noise += scale * max(_own_error(llm, row, k) for row in rows)
    return _LEAST_SLACK + _HEADROOM * noise


def _own_error(llm: LLM, row: Mapping[str, Any], k: int) -> float:
    """Quantised weights give other logprobs, which is for the drift suite to judge."""
    starts = [step["after"] for step in row["steps"]]
    outputs = llm.generate(_next_token(row["prompt"], starts, OutputConfig(logprobs=k)))
    spreads = [0.0]
    for step, output in zip(row["steps"], outputs, strict=True):
        if own := output.logprobs[0]:
            # A token that the engine does not list is at most as likely as its last.
            last = min(own.values())
            pairs = zip(step["ids"], step["raw"], strict=True)
            spreads.append(np.ptp([0, *(own.get(t, min(last, raw)) - raw for t, raw in pairs)]))
    return float(max(spreads))


@dataclass(frozen=True)
class Outcome:
    """What was generated for the prompt of the trial's row number `row`."""

    row: int
    tokens: Sequence[int]


class Trial:
    """`rows` are the stored distributions, one a prompt."""

    def __init__(
        self, sampling: SamplingConfig, rows: Rows, slack: float, texts: Mapping[int, str]
    ) -> None:
        self.sampling, self.rows, self.slack, self.texts = sampling, rows, slack, texts
        cuts = 1 if sampling.greedy else sampling.top_k, sampling.top_p
        self._steps: dict[tuple[int, ...], tuple[Step, Distribution]] = {
            (index, *step["after"]): (step, Distribution(step["logprobs"], slack, *cuts))
            for index, row in enumerate(rows)
            for step in row["steps"]
        }

    def _known(self, outcome: Outcome) -> Iterator[tuple[Step, Distribution, int]]:
        """Each token's step and rank, for as long as the oracle's distributions are stored."""
        for position, token in enumerate(outcome.tokens):
            if (key := (outcome.row, *outcome.tokens[:position])) not in self._steps:
                return
            step, source = self._steps[key]
            yield step, source, [*step["ids"], token].index(token)

    def leaves_the_best(self, outcome: Outcome) -> bool:
        return any(rank for _, _, rank in self._known(outcome))

    def part(self, outcomes: Sequence[Outcome], alpha: float) -> Part:
        draws, if_ignored = [], []
        for outcome in outcomes:
            if not outcome.tokens:
                return Part(BROKEN, "an output is empty")
            for position, (step, source, rank) in enumerate(self._known(outcome)):
                if not source.allows(rank):
                    return Part(BROKEN, self._forbidden(outcome, position, step, rank))
                draws.append(Draw(source, [at == rank for at in range(len(step["ids"]) + 1)]))
                rest = max(0.0, 1 - sum(step["ignored"]))
                if_ignored.append(Draw(source, [*step["ignored"], rest]))
        if not self.sampling.greedy and (odd := frequencies.misfit(draws, alpha)):
            return Part(BROKEN, odd)
        seen = f"{len(draws)} tokens fit the model's distributions within {self.slack:.2f} nats"
        if self._would_fail(if_ignored, alpha):
            return Part(HELD, seen)
        return Part(UNCHECKED, f"{seen}, but so would those of an engine that ignores it")

    def _would_fail(self, draws: Sequence[Draw], alpha: float) -> bool:
        if math.prod(1 - min(draw.forbidden, 1) for draw in draws) < 1 - _POWER:
            return True
        return not self.sampling.greedy and frequencies.misfit(draws, alpha) is not None

    def _forbidden(self, outcome: Outcome, position: int, step: Step, rank: int) -> str:
        def spelled(tokens: Sequence[int]) -> str:
            return repr("".join(map(self.texts.__getitem__, tokens)))

        read = (*self.rows[outcome.row]["prompt"][-12:], *outcome.tokens[:position])
        place = f"rank {rank + 1}" if rank < len(step["ids"]) else f"a rank beyond {rank}"
        return (
            f"after {spelled(read)}, position {position} is {spelled([outcome.tokens[position]])}, "
            f"which has {place} and cannot be chosen; the best is {spelled(step['ids'][:1])}"
        )
