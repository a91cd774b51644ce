"""A long decode that is never re-anchored, held against the engine's own cold prefill of it.

The engine's path is its own, so no floor is stored for its steps. Rounding moves probabilities in
proportion to how undecided a step is, and the reference stores that rate for each precision.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from ...core import validation as check
from ...core.capabilities import Capabilities
from ...core.errors import Unavailable
from ...core.frozen import thaw
from ...core.generation import GenerationOutput, Logprobs, Request
from ...core.llm import LLM, EngineInfo, Oracle
from ...core.sampling import OutputConfig, SamplingConfig
from ...core.spec import LLMSpec, section
from ...core.verdict import INCONCLUSIVE, REGRESSION, Verdict
from ...gates import distance, floors
from ...gates import drift as gate
from ...gates.tracks import Step, Track, ratio
from .. import traces
from ..comparison import speller
from ..task import Context, JudgeInputs, Judgement, Recording, Task, needs_baseline
from ..traces import OraclePath
from . import filler, length_boundaries
from .filler import Filler, Item
from .staged import within_features

_PROMPT_LENGTHS = (9, 14, 20, 27, 35, 44)
_LEAST_STEPS = 64
_LEVELS = ("top-k", "chosen")
# Decode and prefill may each lie one floor from the truth, on opposite sides.
_SIDES = 2
_PROBES = 16
_PARTS = 4


@dataclass(frozen=True)
class _Run:
    """`reread` has the prefill's logprobs by step. It was `cold` if it reused no decoded token."""

    output: GenerationOutput
    reread: Mapping[int, Logprobs]
    cold: bool = True


class UnbrokenDecode(Task):
    name = "long-decode"

    def __init__(self, steps: int, max_length: int) -> None:
        check.whole("decode", steps, _LEAST_STEPS)
        self.steps = steps
        self.max_length = max_length
        self.items: Sequence[Item] = ()

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """With reuse, TensorRT-LLM's prefill would read the very blocks that the decode wrote."""
        stated = "enable_block_reuse" in section(spec, "kv_cache_config")
        return spec if stated else Capabilities.of(spec).without_prefix_reuse()

    def bind(self, context: Context) -> UnbrokenDecode:
        if context.deployment.shape.encoder_decoder:
            raise Unavailable("an unbroken decode is only checked on decoder-only models")
        bound = copy.copy(self)
        room = length_boundaries.room(context.deployment, self.max_length)
        steps = bound.steps = max(min(self.steps, room - max(_PROMPT_LENGTHS)), 1)
        across = [
            edge.tokens - steps // 2 for edge in length_boundaries.model_edges(context.deployment)
        ]
        lengths = sorted({*_PROMPT_LENGTHS, *(n for n in across if 0 < n <= room - steps)})
        bound.items = [Item(f"decode {length}", length, steps) for length in lengths]
        return bound

    def identity(self) -> Mapping[str, Any]:
        return filler.identity_of(self.items)

    def record(self, oracle: Oracle) -> Recording:
        text = Filler.of(oracle)
        requests = within_features(oracle.info, [text.request(item) for item in self.items])
        recording = traces.record(oracle, requests, _LEVELS)
        rows = []
        for path in map(OraclePath.from_row, recording.rows, requests):
            doubt = {n: round(sum(_doubt(s, n) for s in path.expected), 4) for n in _LEVELS}
            floor = {
                dtype: {n: round(sum(filter(None, path.floor(dtype, n))), 6) for n in _LEVELS}
                for dtype in path.floors
            }
            rows.append({"doubt": doubt, "floors": floor})
        return Recording(rows, {**recording.facts, "filler": thaw(text)})

    def run_and_judge(self, llm: LLM, inputs: JudgeInputs) -> Judgement:
        info, baseline = llm.info, inputs.baseline
        level = distance.level_of(info.best_logprobs(distance.TOP_K))
        if level == "tokens" or not {"token_ids", "prefix"} <= set(info.features):
            return _cannot("the engine gives no logprobs for token ids", info)
        if baseline and baseline.facts["evidence"] != level:
            return _cannot(f"its baseline had {baseline.facts['evidence']} evidence", info)
        text = Filler(**inputs.reference.facts["filler"])
        requests = [
            text.request(item) for item in self.items if length_boundaries.fits(info, item.total)
        ]
        if not requests:
            return _cannot(f"the engine has no room for {self.steps} steps", info)
        healthy = _healthy_rate(inputs, info.precision.lowest, level)
        # A baseline took its own path too, so it never makes the floor lower than a healthy one.
        rate = max(healthy or 0.0, _SIDES * baseline.rows[0]["rate"] if baseline else 0.0)
        rules = gate.Rules(
            info.precision.lowest,
            level,
            inputs.alpha,
            speller(llm),
            needs_crossings=False,
            is_moe=llm.deployment.shape.is_moe,
        )

        def tracks_of(runs: Sequence[_Run]) -> list[Track]:
            return [self._track(info, index, run, rate, level) for index, run in enumerate(runs)]

        runs = _run(llm, requests)
        tracks = tracks_of(runs)
        if broken := gate.malfunction(tracks, rules):
            return Judgement(broken)
        if baseline or (healthy is not None and not info.precision.quantized):
            verdict = gate.judge(tracks, rules, lambda: tracks_of(_run(llm, requests)))
        else:
            verdict = needs_baseline("drift", info.precision)
        steps = [step for track in tracks for step in track.steps if step.counts]
        verdict = replace(verdict, details=(*verdict.details, *self._notes(info, runs, steps)))
        if verdict.status != REGRESSION and (reason := self._shortfall(runs, steps)):
            return _cannot(reason, info, str(verdict))
        return _acceptable(verdict, info, steps, level, healthy)

    def _track(self, info: EngineInfo, index: int, run: _Run, rate: float, level: str) -> Track:
        output, steps = run.output, []
        broken = None
        for at, token in enumerate(output.token_ids):
            actual, expected = output.logprobs[at], run.reread.get(at)
            if expected and not distance.is_finite(expected, _best(expected)):
                broken, expected = f"its prefill gives NaN or infinity at position {at}", None
            counts = bool(expected and actual) and distance.is_finite(actual, token)
            expected = _top(expected or actual or {token: 0.0})
            floor = rate * _doubt(expected, level)
            drift = distance.drift(expected, token, actual, level) if counts else 0.0
            wanted = _best(expected)
            steps.append(
                Step(at, "decode", wanted, token, expected, actual, drift, floor, floor, counts)
            )
        ended = output.finish_reason == "stop" and output.token_ids
        if len(steps) < self.steps and not ended:
            broken = f"the output ends after {len(steps)} of {self.steps} tokens, with no end token"
        name = f"request {index} ({len(output.prompt_token_ids)} tokens)"
        return Track(name, steps, broken=broken, offset=len(output.prompt_token_ids))

    def _notes(self, info: EngineInfo, runs: Sequence[_Run], steps: Sequence[Step]) -> list[str]:
        parts: dict[int, list[Step]] = {}
        size = math.ceil(self.steps / _PARTS)
        for step in steps:
            parts.setdefault(step.position // size * size, []).append(step)
        each = (f"from {start} {ratio(part):.2f}x" for start, part in sorted(parts.items()))
        whole = sum(len(run.output.token_ids) == self.steps for run in runs)
        notes = [
            f"by position: {', '.join(each)}",
            f"{whole} of {len(self.items)} requests ran {self.steps} steps unbroken; the oracle "
            "here is the engine's own prefill of them",
        ]
        if not {"prompt_logprobs", "cached_tokens"} & set(info.features):
            notes.append("The engine reports no cached tokens, so its prefill may not be cold")
        return notes

    def _shortfall(self, runs: Sequence[_Run], steps: Sequence[Step]) -> str | None:
        if warm := sum(not run.cold for run in runs):
            return (
                f"in {warm} of {len(runs)} requests the prefill reused the blocks that the decode "
                "wrote; run it without prefix reuse"
            )
        if max((step.position for step in steps), default=0) < max(
            self.steps // 2, _LEAST_STEPS - 1
        ):
            return f"no request ran for long, of {self.steps} steps asked for"
        return None


def _run(llm: LLM, requests: Sequence[Request]) -> list[_Run]:
    wanted = OutputConfig(logprobs=llm.info.best_logprobs(distance.TOP_K))
    asked = [replace(request, output=wanted) for request in within_features(llm.info, requests)]
    reread = _in_one_pass if "prompt_logprobs" in llm.info.features else _by_probes
    return [
        reread(llm, request, output) if len(output.token_ids) > 1 else _Run(output, {})
        for request, output in zip(asked, llm.generate(asked), strict=True)
    ]


def _in_one_pass(llm: LLM, request: Request, output: GenerationOutput) -> _Run:
    k = request.output.logprobs
    whole = replace(
        _probe(request, output.token_ids[:-1]), output=OutputConfig(logprobs=k, prompt_logprobs=k)
    )
    [read] = llm.generate([whole])
    # The first token came from a prefill already.
    steps = (*read.prompt_logprobs[len(request.prompt) :], *read.logprobs)
    return _Run(output, dict(enumerate(steps, 1)), _is_cold(request, read))


def _by_probes(llm: LLM, request: Request, output: GenerationOutput) -> _Run:
    last = len(output.token_ids) - 1
    places = range(last, 0, -math.ceil(last / _PROBES))
    probes = [_probe(request, output.token_ids[:at]) for at in places]
    # The longest goes first. What the others then find cached, a prefill wrote.
    reads = [*llm.generate(probes[:1]), *llm.generate(probes[1:])]
    steps = {at: read.logprobs[0] for at, read in zip(places, reads, strict=True) if read.logprobs}
    return _Run(output, steps, _is_cold(request, reads[0]))


def _probe(request: Request, prefix: Sequence[int]) -> Request:
    return replace(request, prefix=prefix, sampling=SamplingConfig(max_new_tokens=1))


def _is_cold(request: Request, read: GenerationOutput) -> bool:
    return (read.cached_tokens or 0) <= len(request.prompt)


def _best(step: Logprobs) -> int:
    return max(step, key=step.__getitem__)


def _top(step: Logprobs, k: int = distance.TOP_K) -> Logprobs:
    return dict(sorted(step.items(), key=lambda pair: -pair[1])[:k])


def _doubt(step: Logprobs, level: str) -> float:
    """How far the probabilities that are compared move for a small change of the logits."""
    chances = map(math.exp, _top(step, distance.TOP_K if level == "top-k" else 1).values())
    return sum(chance * max(1 - chance, 0.0) for chance in chances)


def _healthy_rate(inputs: JudgeInputs, dtype: str, level: str) -> float | None:
    rows = inputs.reference.rows
    if not all(dtype in row["floors"] for row in rows):
        return None
    floor = sum(row["floors"][dtype][level] for row in rows)
    return _SIDES * floor / (sum(row["doubt"][level] for row in rows) + distance.EPSILON)


def _cannot(reason: str, info: EngineInfo, *details: str) -> Judgement:
    summary = (
        f"the decode was not held against a cold prefill: {reason}. Set decode to 0 to omit it"
    )
    return Judgement(Verdict(INCONCLUSIVE, "drift", summary, details=(*details, *info.notes)))


def _acceptable(
    verdict: Verdict,
    info: EngineInfo,
    steps: Sequence[Step],
    level: str,
    healthy: float | None,
) -> Judgement:
    drift = fmean(step.drift for step in steps)
    doubt = fmean(_doubt(step.expected, level) for step in steps) + distance.EPSILON
    explained = floors.explained(info.precision, (healthy or 0.0) * doubt)
    excess = verdict.summary if verdict.status == REGRESSION else None
    if drift > explained and (healthy is not None or info.precision.quantized):
        excess = f"a drift of {drift:.2g} is far more than {info.precision} explains"
    baseline = Recording([{"rate": round(drift / doubt, 6)}], {"evidence": level})
    return Judgement(verdict, baseline, excess)
