"""A long decode that is never re-anchored, held against the engine's own cold prefill of it.

The engine's path is its own, so no floor is stored for its steps. Rounding moves probabilities in
proportion to how uncertain a step is, and the reference stores that rate for each precision.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ...core import validation as check
from ...core.capabilities import Capabilities
from ...core.errors import Unavailable
from ...core.generation import GenerationOutput, Logprobs, Request
from ...core.llm import LLM, EngineInfo, Oracle
from ...core.sampling import OutputConfig, SamplingConfig
from ...core.spec import LLMSpec, section
from ...gates import distance
from ..drift.comparison import Comparison
from ..drift.driver import Coverage, Floors, Run, Runs, Stage, evidence_level
from ..drift.oracle_paths import OraclePath, within_features
from ..drift.steps import MeasuredRequest, MeasuredStep, grouped, mean, ratio
from ..task import Context, JudgeInputs, Recording, Rows
from . import length_boundaries
from .filler import Filler, Item, Workload

_PROMPT_LENGTHS = (9, 14, 20, 27, 35, 44)
_LEAST_STEPS = 64
# Decode and prefill may each lie one floor from the truth, on opposite sides.
SIDES = 2
_PROBES = 16
_PARTS = 4
_UNHELD = "the decode was not held against a cold prefill: {}. Set decode to 0 to omit it"
# A prefill's logprobs by step, and how many tokens it took from the cache.
_Reread = tuple[Mapping[int, Logprobs], int | None]


class UnbrokenDecode(Workload):
    name = "long-decode"
    levels = ("top-k", "chosen")
    envelope = False
    against_own_prefill = True

    def __init__(self, steps: int, max_length: int) -> None:
        check.whole("decode", steps, _LEAST_STEPS)
        self.steps = steps
        self.max_length = max_length

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """With reuse, TensorRT-LLM's prefill would read the very blocks that the decode wrote."""
        stated = "enable_block_reuse" in section(spec, "kv_cache_config")
        return spec if stated else Capabilities.of(spec).without_prefix_reuse()

    def prepare(self, context: Context) -> None:
        if context.deployment.shape.encoder_decoder:
            raise Unavailable("an unbroken decode is only checked on decoder-only models")
        room = length_boundaries.room(context.deployment, self.max_length)
        steps = self.steps = max(min(self.steps, room - max(_PROMPT_LENGTHS)), 1)
        edges = length_boundaries.model_edges(context.deployment)
        across = [edge.tokens - steps // 2 for edge in edges]
        lengths = sorted({*_PROMPT_LENGTHS, *(n for n in across if 0 < n <= room - steps)})
        self.items = [Item(f"decode {length}", length, steps) for length in lengths]

    def record(self, oracle: Oracle) -> Recording:
        recording, rows = super().record(oracle), []
        text = Filler(**recording.facts["filler"])
        for path in map(OraclePath.from_row, recording.rows, map(text.request, self.items)):
            total = {
                n: round(sum(uncertainty(s, n) for s in path.expected), 4) for n in self.levels
            }
            floors = {
                dtype: {n: round(sum(filter(None, path.floor(dtype, n))), 6) for n in self.levels}
                for dtype in path.floors
            }
            rows.append({"doubt": total, "floors": floors})
        return replace(recording, rows=rows)

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        level, earlier = evidence_level(info), evidence_level(info, inputs.baseline)
        if level == "tokens" or super().obstacle(info, replace(inputs, baseline=None)):
            return _UNHELD.format("the engine gives no logprobs for token ids")
        if earlier != level:
            return _UNHELD.format(f"its baseline had {earlier} evidence")
        roomy = self.fits(info, 0)
        return None if roomy else _UNHELD.format(f"the engine has no room for {self.steps} steps")

    def stages(self, info: EngineInfo, inputs: JudgeInputs) -> list[Stage]:
        return [Stage("", [[i for i in range(len(self.items)) if self.fits(info, i)]])]

    def send(self, llm: LLM, stage: Stage, inputs: JudgeInputs) -> list[MeasuredRequest]:
        wanted = OutputConfig(logprobs=llm.info.best_logprobs(distance.TOP_K))
        planned = within_features(llm.info, self.planned(inputs.reference))
        asked = [replace(planned[index], output=wanted) for index in stage.indices]
        reread = _in_one_pass if "prompt_logprobs" in llm.info.features else _by_probes
        return [
            self._measured(out, *(reread(llm, request, out) if out.token_ids[1:] else ({}, None)))
            for request, out in zip(asked, llm.generate(asked), strict=True)
        ]

    def _measured(
        self, output: GenerationOutput, reread: Mapping[int, Logprobs], cached: int | None
    ) -> MeasuredRequest:
        steps, broken = [], None
        for at, token in enumerate(output.token_ids):
            expected = distance.top(reread.get(at) or {})
            if expected and not distance.is_finite(reread[at], distance.best(expected)):
                broken, expected = f"its prefill gives NaN or infinity at position {at}", {}
            wanted = distance.best(expected or output.logprobs[at] or {token: 0.0})
            steps.append(MeasuredStep(at, "decode", wanted, token, expected, output.logprobs[at]))
        if len(steps) < self.steps and not (output.finish_reason == "stop" and steps):
            broken = f"the output ends after {len(steps)} of {self.steps} tokens, with no end token"
        return MeasuredRequest(steps, 0, broken, len(output.prompt_token_ids), cached)

    def floors(
        self, info: EngineInfo, stage: Stage, run: Run, inputs: JudgeInputs
    ) -> Iterator[Floors]:
        rows, level = inputs.reference.rows, evidence_level(info, inputs.baseline)
        healthy = sum(row["floors"].get(info.precision.lowest, {}).get(level, 0.0) for row in rows)
        healthy /= sum(row["doubt"][level] for row in rows) + distance.EPSILON
        requests = run.stages[stage.name]
        accepted = inputs.baseline.rows[0] if inputs.baseline else {}
        # A baseline took its own path too, so it never makes the floor lower than a healthy one.
        usual = max(healthy, accepted.get("rate", 0.0))
        for index, request in zip(stage.indices, requests, strict=True):
            rate = SIDES * max(usual, accepted.get("outliers", {}).get(str(index), 0.0))
            floors = [rate * uncertainty(step.expected, level) for step in request.steps]
            yield floors, floors

    def baseline_rows(self, stage: Stage, run: Comparison, inputs: JudgeInputs) -> Rows:
        """Return the run's rate of drift, and that of each outlier of a mixture of experts.

        Such an outlier is accepted only with a reason, and then raises its own floor alone.
        """
        outliers = {}
        for place in run.outliers if run.is_moe else ():
            alone = replace(run, requests=[run.requests[place]])
            outliers[str(stage.indices[place])] = round(rate_of(alone, alone.drift), 6)
        rest = [one for place, one in enumerate(run.requests) if place not in run.outliers]
        usual = replace(run, requests=rest) if outliers else run
        return [{"rate": round(rate_of(usual, usual.drift), 6), "outliers": outliers}]

    def coverage(self, info: EngineInfo, runs: Runs, inputs: JudgeInputs) -> Coverage:
        run, size = runs[""], math.ceil(self.steps / _PARTS)
        parts = grouped((step.position // size * size, step) for step in run.steps)
        each = (f"from {start} {ratio(part):.2f}x" for start, part in sorted(parts.items()))
        whole = sum(len(one.steps) == self.steps for one in run.requests)
        notes = [
            f"by position: {', '.join(each)}",
            f"{whole} of {len(self.items)} requests ran {self.steps} steps unbroken, and were held "
            "against the engine's own prefill of them",
        ]
        if not {"prompt_logprobs", "cached_tokens"} & set(info.features):
            notes.append("The engine reports no cached tokens, so its prefill may not be cold")
        missed, furthest = None, max((step.position for step in run.steps), default=0)
        if warm := sum((one.cached_tokens or 0) > one.offset for one in run.requests):
            missed = (
                f"in {warm} of {len(run.requests)} requests the prefill reused the blocks that the "
                "decode wrote; run it without prefix reuse"
            )
        elif furthest < max(self.steps // 2, _LEAST_STEPS - 1):
            missed = f"no request ran for long, of {self.steps} steps asked for"
        return Coverage(notes, missed and _UNHELD.format(missed))


def _in_one_pass(llm: LLM, request: Request, output: GenerationOutput) -> _Reread:
    """Prefill the decoded tokens, and once more up to the original RoPE length if they cross it.

    LongRoPE may give all of a longer prompt other factors than those steps were decoded with.
    """
    prefix = output.token_ids[:-1]
    steps, cached = _prefill(llm, request, prefix)
    within = (llm.deployment.shape.original_max_positions or 0) - len(request.prompt)
    if 0 < within < len(prefix):
        steps = {**steps, **_prefill(llm, request, prefix[:within])[0]}
    return steps, cached


def _prefill(llm: LLM, request: Request, prefix: Sequence[int]) -> _Reread:
    both = OutputConfig(logprobs=request.output.logprobs, prompt_logprobs=request.output.logprobs)
    [read] = llm.generate([replace(_probe(request, prefix), output=both)])
    # The first token came from a prefill already.
    steps = (*read.prompt_logprobs[len(request.prompt) :], *read.logprobs)
    return dict(enumerate(steps, 1)), read.cached_tokens


def _by_probes(llm: LLM, request: Request, output: GenerationOutput) -> _Reread:
    last = len(output.token_ids) - 1
    places = range(last, 0, -math.ceil(last / _PROBES))
    probes = [_probe(request, output.token_ids[:at]) for at in places]
    # The longest goes first. What the others then find cached, a prefill wrote.
    reads = [*llm.generate(probes[:1]), *llm.generate(probes[1:])]
    steps = {at: read.logprobs[0] for at, read in zip(places, reads, strict=True) if read.logprobs}
    return steps, reads[0].cached_tokens


def _probe(request: Request, prefix: Sequence[int]) -> Request:
    return replace(request, prefix=prefix, sampling=SamplingConfig(max_new_tokens=1))


def rate_of(run: Comparison, drift: float) -> float:
    """That drift, over the uncertainty of the run's mean step."""
    spread = mean([uncertainty(step.expected, run.evidence_level) for step in run.steps])
    return drift / (spread + distance.EPSILON)


def uncertainty(step: Logprobs, level: str) -> float:
    """How far the probabilities that are compared move for a small change of the logits."""
    chances = map(math.exp, distance.top(step, distance.TOP_K if level == "top-k" else 1).values())
    return sum(chance * max(1 - chance, 0.0) for chance in chances)
