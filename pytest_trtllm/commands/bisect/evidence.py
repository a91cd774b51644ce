"""Turns a failing engine's requests and replies into the requests and the check of a script."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from ...core.generation import GenerationOutput, Request
from ...core.llm import as_requests, features_used
from ...core.statistics.drift import DriftStats
from ...core.statistics.rounding import FittingFloor
from ...core.verdict import Verdict
from ...gates import distance
from ...gates.outliers import OUTLIER
from ...pool.handles import PooledLLM
from ...tasks.drift import finer_floors
from ...tasks.drift.anchoring import chosen_tokens
from ...tasks.drift.check import evidence_level
from ...tasks.drift.comparison import MARGINS_WITHOUT_DIRECTION
from ...tasks.drift.oracle_paths import OraclePath
from ...tasks.drift.steps import PHASES
from ...tasks.drift.task import DriftTask
from ...tasks.precision import uncovered_precision
from ...tasks.similarity.task import Similarity, near_tie_allowance
from ...tasks.task import JudgeInputs, Task
from . import replay

# A script can send only greedy requests that use no other features than these.
_REPLAYABLE_FEATURES = {"logprobs", "prefix", "ignore_eos", "adapter", "forced"}
# With fewer requests or steps than these, a mean is as noisy as one request's.
_MIN_STEADY_REQUESTS = 4
_MIN_STEADY_STEPS = 16
# The search stops at the first requests whose drift is this many times what a healthy run may have.
_CLEAR_EXCESS = 1.5

# One request as a script has it. The keys are those of replay.py and the script's engine.
ScriptRequest = dict[str, Any]


@dataclass(frozen=True)
class Exchange:
    """One request, the token ids that the engine read as its prompt, and the engine's reply.

    The reply is in the form that replay.py takes.
    """

    request: Request
    prompt_ids: Sequence[int]
    reply: Mapping[str, Any]


@dataclass(frozen=True)
class Evidence:
    """The batches that a script sends, and the check that the failing engine's replies fail.

    Both are in the form that replay.py takes.
    """

    check: Mapping[str, Any]
    calls: Sequence[Sequence[ScriptRequest]]


class RecordingLLM:
    """Wraps an engine, and keeps in `calls` the exchanges of each call that a script can repeat."""

    def __init__(self, llm: PooledLLM) -> None:
        self.llm = llm
        self.calls: list[list[Exchange]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.llm, name)

    def generate(self, *args: Any, **kwargs: Any) -> list[GenerationOutput]:
        """Generate with the wrapped engine, and record the plain greedy requests with replies."""
        requests = as_requests(*args, **kwargs)
        outputs = self.llm.generate(requests)
        exchanges = []
        for request, output in zip(requests, outputs, strict=True):
            if features_used(request) <= _REPLAYABLE_FEATURES:
                tokens = chosen_tokens(request, output)
                reply = {"text": output.text, "tokens": tokens, "logprobs": output.logprobs}
                exchanges.append(Exchange(request, output.prompt_token_ids, reply))
        if exchanges:
            self.calls.append(exchanges)
        return outputs


def collect_evidence(
    recording: RecordingLLM, task: Task, inputs: JudgeInputs, verdict: Verdict
) -> Evidence | None:
    """Return what a script needs to show a failed check, or None if a script could not show it.

    That is possible for similarity checks, and for drift checks with a noise floor for each step.
    The engine must still be loaded.
    """
    if not recording.calls:
        return None
    if isinstance(task, Similarity):
        has_files = any(request.media for request in task.requests)
        return None if has_files else _text_evidence(recording, task, inputs)
    if not isinstance(task, DriftTask) or not task.envelope:
        return None
    return _DriftEvidenceSearch(recording, task, inputs, verdict).run()


def _script_request(exchange: Exchange, name: str, llm: PooledLLM) -> ScriptRequest:
    """Return a recorded request as a script sends it, without what it is expected to give."""
    request = exchange.request
    is_encoder_decoder = llm.deployment.shape.encoder_decoder
    prompt: str | list[int]
    if isinstance(request.prompt, str) and not request.prefix and not request.max_prompt_tokens:
        prompt = request.prompt
    elif is_encoder_decoder:
        prompt = list(exchange.prompt_ids)
    else:
        prompt = [*exchange.prompt_ids, *request.prefix]
    script_request: ScriptRequest = {
        "name": name,
        "prompt": prompt,
        "max_tokens": request.sampling.max_new_tokens,
        "ignore_eos": request.sampling.ignore_eos,
    }
    if is_encoder_decoder and request.prefix:
        script_request["prefix"] = list(request.prefix)
    if request.adapter:
        script_request["adapter"] = request.adapter.path
    return script_request


def _text_evidence(
    recording: RecordingLLM, task: Similarity, inputs: JudgeInputs
) -> Evidence | None:
    """Return a similarity check's first batch, judging only the texts that differ; None if none."""
    check = {"evidence": "text", "threshold": task.threshold}
    requests = []
    for index, (exchange, row) in enumerate(zip(recording.calls[0], task.rows, strict=True)):
        expectation: ScriptRequest = {
            "expected": row.expected,
            "keywords": list(row.keywords or ()),
        }
        if row.expected is None:
            expectation |= _text_before_near_tie(recording.llm, exchange.request, inputs, index)
        request = _script_request(exchange, f"request {index}", recording.llm)
        if replay.text_mismatch(check, expectation, exchange.reply):
            request |= expectation
        requests.append(request)
    if not any("expected" in request for request in requests):
        return None
    return Evidence(check, [requests])


def _text_before_near_tie(
    llm: PooledLLM, request: Request, inputs: JudgeInputs, index: int
) -> ScriptRequest:
    """Return the stored text of one request as a script's `expected`, `cut` at its first near-tie.

    From there on, a healthy engine could diverge from it too.
    """
    row = (inputs.baseline or inputs.reference).rows[index]
    if "ids" in row:
        path = OraclePath.from_row(row, request)
        tie_limit = near_tie_allowance(inputs, index, llm.info.precision.lowest)
        for position, logprobs in enumerate(path.expected):
            rivals = (token for token in logprobs if token != path.tokens[position])
            if any(distance.regret(logprobs, token) <= tie_limit(position) for token in rivals):
                text = llm.decode(path.tokens[:position]).rstrip("\N{REPLACEMENT CHARACTER}")
                return {"expected": text, "cut": True}
    return {"expected": row["text"]}


class _DriftEvidenceSearch:
    """Finds the earliest requests and phases whose drift is clearly above a healthy run's.

    `calls` has each recorded call as pairs of a script's request and the engine's reply.
    """

    def __init__(
        self, recording: RecordingLLM, task: Task, inputs: JudgeInputs, verdict: Verdict
    ) -> None:
        info, reference = recording.llm.info, inputs.reference
        self.dtype = info.precision.lowest
        if fitting := FittingFloor.find(verdict.data):
            self.dtype = uncovered_precision(reference, info.precision).lowest
            reference = finer_floors.variants_of(reference, self.dtype)[tuple(fitting.omitted)]
        rows = zip(reference.rows, task.planned(reference), strict=True)
        self.paths = [(request, OraclePath.from_row(row, request)) for row, request in rows]
        self.level = evidence_level(info, inputs.baseline)
        self.check = {"evidence": self.level, "end_ids": list(info.end_ids)}
        # A baseline has no floor for a step that it did not reach, so its mean is used for all.
        stats = DriftStats.find(verdict.data) if inputs.baseline else None
        self.baseline_floor = stats.floor if stats else None
        self.calls = []
        for call_index, call in enumerate(recording.calls):
            pairs = []
            for index, exchange in enumerate(call):
                name = f"call {call_index}, request {index}"
                request = _script_request(exchange, name, recording.llm)
                pairs.append((request | self._expectation(exchange), exchange.reply))
            self.calls.append(pairs)

    def run(self) -> Evidence | None:
        """Return evidence of the first hard failure or clear drift, or else of the largest drift.

        Returns None if no group of requests drifts more than a healthy run may.
        """
        for group in self._groups():
            if any(replay.hard_failure(self.check, request, reply) for request, reply in group):
                return self._evidence(group, PHASES, None)
        best = None
        best_excess = 1.0
        for group in self._groups():
            for phases in (PHASES, *([phase] for phase in PHASES)):
                steps = replay.judged_steps({**self.check, "phases": phases}, group)
                is_steady = (
                    len(group) >= _MIN_STEADY_REQUESTS
                    and len(steps) >= _MIN_STEADY_STEPS
                    and self.level != "tokens"
                )
                healthy_ratio = MARGINS_WITHOUT_DIRECTION[self.dtype] if is_steady else OUTLIER
                excess = replay.ratio_to_floor(steps) / healthy_ratio if steps else 0.0
                if excess > best_excess:
                    # Between healthy and measured, as the script's runs will round differently.
                    limit = round(healthy_ratio * min(math.sqrt(excess), OUTLIER), 3)
                    best, best_excess = (group, phases, limit), excess
                if best and best_excess >= _CLEAR_EXCESS:
                    return self._evidence(*best)
        return self._evidence(*best) if best else None

    def _expectation(self, exchange: Exchange) -> ScriptRequest:
        """Return the oracle's logprobs and the noise floor for each step of a recorded request.

        Returns {} if the request does not continue one of the reference's token sequences.
        """
        request = exchange.request
        sent_tokens = (*exchange.prompt_ids, *request.prefix)
        for planned, path in self.paths:
            forced_count = len(sent_tokens) - len(path.prompt)
            if planned.adapter != request.adapter or not 0 <= forced_count < len(path.tokens):
                continue
            if sent_tokens == (*path.prompt, *path.tokens[:forced_count]):
                steps = slice(forced_count, forced_count + request.sampling.max_new_tokens)
                expected = [
                    {token: round(logprob, 5) for token, logprob in logprobs.items()}
                    for logprobs in path.expected[steps]
                ]
                return {"expected": expected, "floor": self._noise_floors(path)[steps]}
        return {}

    def _noise_floors(self, path: OraclePath) -> list[float]:
        """Return a healthy run's drift at each step of a reference's sequence, or 0 if unknown."""
        if self.baseline_floor is not None or self.dtype not in path.floors:
            return [round(self.baseline_floor or 0.0, 6)] * len(path.tokens)
        # Tokens differ rarely, so their own floor is mostly luck.
        level = "top-k" if self.level == "tokens" else self.level
        return [round(floor or 0.0, 6) for floor in path.floor(self.dtype, level)]

    def _groups(self) -> Iterator[replay.Pairs]:
        """Yield the groups of requests to try judging: each call, then all, then each alone."""
        judgeable_calls = [
            [(request, reply) for request, reply in call if "expected" in request]
            for call in self.calls
        ]
        all_pairs = list(chain(*judgeable_calls))
        yield from judgeable_calls
        yield all_pairs
        for pair in all_pairs:
            yield [pair]

    def _evidence(
        self, group: replay.Pairs, phases: Sequence[str], limit: float | None
    ) -> Evidence:
        """Return evidence in which only the requests of `group` are judged, in these phases.

        The other requests are still sent, as they fill the batch and the cache. Calls after the
        last judged request are dropped.
        """
        judged_names = {request["name"] for request, _ in group}
        calls = [[dict(request) for request, _ in call] for call in self.calls]
        for request in chain(*calls):
            if "expected" in request and request["name"] not in judged_names:
                del request["expected"], request["floor"]
        while not any("expected" in request for request in calls[-1]):
            calls.pop()
        return Evidence({**self.check, "phases": list(phases), "limit": limit}, calls)
