"""A long decode that is never re-anchored, compared with the engine's own cold prefill of it.

The engine's path is its own, so no noise floor is stored for its steps. Rounding moves
probabilities in proportion to how uncertain a step is, and the reference stores that rate for each
precision.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...core import validation as check
from ...core.capabilities import Capabilities
from ...core.errors import Unavailable
from ...core.generation import GenerationOutput, Logprobs, Request
from ...core.llm import LLM, EngineInfo, Oracle
from ...core.sampling import OutputConfig, SamplingConfig
from ...core.spec import LLMSpec, section
from ...gates import distance
from ...store.references import Reference
from .. import length_boundaries
from ..drift import own_noise
from ..drift.check import DriftCheck, evidence_level
from ..drift.compare import StepFloors
from ..drift.comparison import StageComparison
from ..drift.oracle_paths import paths_of, with_supported_ignore_eos
from ..drift.plan import Coverage, Stage
from ..drift.steps import MeasuredRequest, MeasuredStep, grouped, ratio
from ..drift.uncertainty import ROUNDED_SIDES, drift_rate, uncertainty
from ..drift.workload import Workload
from ..filler import Filler, Item
from ..task import Context, JudgeInputs, Recording, Rows

_PROMPT_LENGTHS = (9, 14, 20, 27, 35, 44)
_MINIMUM_STEPS = 64
# Without prompt logprobs, about this many steps of each decode are prefilled one by one.
_SAMPLED_STEPS = 16
# A note gives the drift of this many equal stretches of the decode.
_STRETCHES = 4
_NOT_COMPARED = "the decode was not compared with a cold prefill: {}. Set decode to 0 to omit it"


@dataclass(frozen=True)
class _Prefill:
    """The engine's logprobs for a decode's steps, by position, when it reads them as a prompt.

    `cached_tokens` of that prompt came from the prefix cache; None if the engine does not say.
    """

    logprobs: Mapping[int, Logprobs] = field(default_factory=dict)
    cached_tokens: int | None = None


@dataclass(frozen=True)
class _AcceptedRates:
    """An unbroken decode's baseline: its drift for each unit of uncertainty.

    `rate` is that of its ordinary requests. `outliers` has the rate of each request that was
    accepted as an outlier of a mixture of experts, by the request's index.
    """

    rate: float = 0.0
    outliers: Mapping[int, float] = field(default_factory=dict)

    @classmethod
    def parse(cls, baseline: Reference) -> _AcceptedRates:
        """Parse the only row of a stored baseline."""
        row = baseline.rows[0]
        outliers = {int(index): rate for index, rate in row.get("outliers", {}).items()}
        return cls(row.get("rate", 0.0), outliers)

    def to_rows(self) -> Rows:
        """Return the rates as the only row of a stored baseline, rounded to millionths."""
        outliers = {str(index): round(rate, 6) for index, rate in self.outliers.items()}
        return [{"rate": round(self.rate, 6), "outliers": outliers}]


class UnbrokenDecode(Workload):
    """Checks that long free-running decodes agree with the engine's own prefill of their tokens.

    Each decodes `steps` tokens, or as many as fit in `max_length` together with its prompt.
    """

    name = "long-decode"
    levels = ("top-k", "chosen")
    envelope = False
    against_own_prefill = True

    def __init__(self, steps: int, max_length: int) -> None:
        check.whole("decode", steps, _MINIMUM_STEPS)
        self.steps = steps
        self.max_length = max_length

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """Return the spec on which a prefill is cold, unless its options state a choice of reuse.

        With reuse, TensorRT-LLM's prefill would read the very blocks that the decode wrote.
        """
        if "enable_block_reuse" in section(spec, "kv_cache_config"):
            return spec
        return Capabilities.of(spec).with_cold_prefill()

    def prepare(self, context: Context) -> None:
        """Plan a few short prompts, and one whose decode crosses each of the model's edges.

        Raise Unavailable for an encoder-decoder model.
        """
        if context.deployment.shape.encoder_decoder:
            raise Unavailable("an unbroken decode is only checked on decoder-only models")
        room = length_boundaries.room(context.deployment, self.max_length)
        self.steps = max(min(self.steps, room - max(_PROMPT_LENGTHS)), 1)
        lengths = set(_PROMPT_LENGTHS)
        for edge in length_boundaries.model_edges(context.deployment):
            length = edge.tokens - self.steps // 2
            if 0 < length <= room - self.steps:
                lengths.add(length)
        self.items = [Item(f"decode {length}", length, self.steps) for length in sorted(lengths)]

    def record(self, oracle: Oracle) -> Recording:
        """Record, for each of the oracle's decodes, only its total uncertainty and noise floors."""
        recording = super().record(oracle)
        filler = Filler(**recording.facts["filler"])
        rows = []
        for path in paths_of(recording.rows, [filler.request(item) for item in self.items]):
            uncertainties = {
                level: round(sum(uncertainty(step, level) for step in path.expected), 4)
                for level in self.levels
            }
            floors = {
                dtype: {
                    level: round(sum(filter(None, path.floor(dtype, level))), 6)
                    for level in self.levels
                }
                for dtype in path.floors
            }
            rows.append({"doubt": uncertainties, "floors": floors})
        return replace(recording, rows=rows)

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        """Return why the engine's decode cannot be compared with its prefill, or None.

        It needs logprobs, at just its baseline's level of evidence, and room for the steps.
        """
        level = evidence_level(info)
        if level == "tokens" or super().obstacle(info, replace(inputs, baseline=None)):
            return _NOT_COMPARED.format("the engine gives no logprobs for token ids")
        baseline_level = evidence_level(info, inputs.baseline)
        if baseline_level != level:
            return _NOT_COMPARED.format(f"its baseline had {baseline_level} evidence")
        if not self.fits(info, 0):
            return _NOT_COMPARED.format(f"the engine has no room for {self.steps} steps")
        return None

    def stages(self, info: EngineInfo, inputs: JudgeInputs) -> list[Stage]:
        """Return one unnamed stage, with one batch of the requests that the engine has room for."""
        return [Stage("", [[index for index in range(len(self.items)) if self.fits(info, index)]])]

    def send(self, llm: LLM, check: DriftCheck, stage: Stage) -> list[MeasuredRequest]:
        """Decode the stage's requests freely, then prefill each output for expected logprobs."""
        with_logprobs = OutputConfig(logprobs=llm.info.best_logprobs(distance.TOP_K))
        planned = with_supported_ignore_eos(llm.info, check.requests)
        requests = [replace(planned[index], output=with_logprobs) for index in stage.indices]
        measured = []
        for request, output in zip(requests, llm.generate(requests), strict=True):
            if len(output.token_ids) <= 1:
                prefill = _Prefill()
            elif _scores_long_prompts(llm.info):
                prefill = _prefill_all_steps(llm, request, output)
            else:
                prefill = _prefill_sampled_steps(llm, request, output)
            measured.append(self._measured_request(output, prefill))
        return measured

    def _measured_request(self, output: GenerationOutput, prefill: _Prefill) -> MeasuredRequest:
        """Pair each step of a decode with the prefill's logprobs there, as the expected ones.

        The request is broken if the prefill gives NaN or infinity, or the decode ends early.
        """
        steps, broken = [], None
        for position, token in enumerate(output.token_ids):
            prefilled, actual = prefill.logprobs.get(position) or {}, output.logprobs[position]
            expected = distance.top(prefilled)
            if expected and not distance.is_finite(prefilled, distance.likeliest_token(expected)):
                broken = f"its prefill gives NaN or infinity at position {position}"
                expected = {}
            expected_token = distance.likeliest_token(expected or actual or {token: 0.0})
            steps.append(MeasuredStep(position, "decode", expected_token, token, expected, actual))
        has_end_token = output.finish_reason == "stop" and bool(steps)
        if len(steps) < self.steps and not has_end_token:
            broken = f"the output ends after {len(steps)} of {self.steps} tokens, with no end token"
        return MeasuredRequest(
            steps,
            broken=broken,
            offset=len(output.prompt_token_ids),
            cached_tokens=prefill.cached_tokens,
        )

    def noise_floors(
        self, check: DriftCheck, stage: Stage, requests: Sequence[MeasuredRequest]
    ) -> list[StepFloors]:
        """Estimate each step's noise floor as its uncertainty times a healthy rate of drift."""
        level, baseline = check.evidence_level, check.inputs.baseline
        accepted = _AcceptedRates.parse(baseline) if baseline else _AcceptedRates()
        # A baseline took its own path too, so it never makes the floor lower than a healthy one.
        usual_rate = max(_healthy_rate(check.inputs.reference, check.dtype, level), accepted.rate)
        floors = []
        for index, request in zip(stage.indices, requests, strict=True):
            rate = ROUNDED_SIDES * max(usual_rate, accepted.outliers.get(index, 0.0))
            by_step = [rate * uncertainty(step.expected, level) for step in request.steps]
            floors.append(StepFloors(floor=by_step, noise=by_step))
        return floors

    def with_own_noise(
        self, stage: Stage, comparison: StageComparison, first_tries: Mapping[str, StageComparison]
    ) -> StageComparison:
        """Return the comparison with the decodes' late steps held to the drift of the early."""
        return own_noise.against_early_steps(comparison, self.steps)

    def baseline_rows(self, check: DriftCheck, stage: Stage, comparison: StageComparison) -> Rows:
        """Return one row with the run's rate of drift, and each outlier's in a mixture of experts.

        Such an outlier is accepted only with a reason, and then raises its own floor alone.
        """
        outliers = comparison.outliers if comparison.is_moe else []
        outlier_rates = {}
        for place in outliers:
            alone = replace(comparison, requests=[comparison.requests[place]])
            outlier_rates[stage.indices[place]] = drift_rate(alone, alone.drift)
        others = [
            request for place, request in enumerate(comparison.requests) if place not in outliers
        ]
        usual = replace(comparison, requests=others)
        return _AcceptedRates(drift_rate(usual, usual.drift), outlier_rates).to_rows()

    def coverage(
        self, info: EngineInfo, comparisons: Mapping[str, StageComparison], inputs: JudgeInputs
    ) -> Coverage:
        """Return the drift by position. A pass needs a cold prefill, and a decode that ran long."""
        comparison = comparisons[""]
        requests = comparison.requests
        stretch = math.ceil(self.steps / _STRETCHES)
        stretches = grouped((step.position // stretch * stretch, step) for step in comparison.steps)
        ratios = (f"from {start} {ratio(stretches[start]):.2f}x" for start in sorted(stretches))
        complete = sum(len(request.steps) == self.steps for request in requests)
        notes = [
            f"by position: {', '.join(ratios)}",
            f"{complete} of {len(self.items)} requests ran {self.steps} steps unbroken, and were "
            "compared with the engine's own prefill of them",
        ]
        if not (_scores_long_prompts(info) or "cached_tokens" in info.features):
            notes.append("The engine reports no cached tokens, so its prefill may not be cold")

        warm = sum((request.cached_tokens or 0) > request.offset for request in requests)
        if warm:
            reason = (
                f"in {warm} of {len(requests)} requests the prefill reused the blocks that the "
                "decode wrote; run it without prefix reuse"
            )
            return Coverage(notes, _NOT_COMPARED.format(reason))
        furthest = max((step.position for step in comparison.steps), default=0)
        if furthest < max(self.steps // 2, _MINIMUM_STEPS - 1):
            reason = f"no request ran for long, of {self.steps} steps asked for"
            return Coverage(notes, _NOT_COMPARED.format(reason))
        return Coverage(notes)


def _healthy_rate(reference: Reference, dtype: str, level: str) -> float:
    """Return a healthy run's drift for each unit of uncertainty, or 0 if the dtype has no floor."""
    floor = sum(row["floors"].get(dtype, {}).get(level, 0.0) for row in reference.rows)
    total_uncertainty = sum(row["doubt"][level] for row in reference.rows)
    return float(floor / (total_uncertainty + distance.EPSILON))


def _scores_long_prompts(info: EngineInfo) -> bool:
    """Return whether the engine gives the logprobs of a prompt of any length."""
    return "prompt_logprobs" in info.features and info.max_scored_tokens is None


def _prefill_all_steps(llm: LLM, request: Request, output: GenerationOutput) -> _Prefill:
    """Submit a decode's tokens as a prompt, and return the logprobs of every step but the first.

    If they cross the original RoPE length, those before it are prefilled again by themselves, as
    LongRoPE may give all of a longer prompt other factors than those steps were decoded with.
    """
    prefix = output.token_ids[:-1]
    prefill = _prefill_prefix(llm, request, prefix)
    within_original = (llm.deployment.shape.original_max_positions or 0) - len(request.prompt)
    if not 0 < within_original < len(prefix):
        return prefill
    early = _prefill_prefix(llm, request, prefix[:within_original])
    return replace(prefill, logprobs={**prefill.logprobs, **early.logprobs})


def _prefill_prefix(llm: LLM, request: Request, prefix: Sequence[int]) -> _Prefill:
    """Prefill the prompt and these output tokens, and return the logprobs after each token."""
    count = request.output.logprobs
    with_prompt_logprobs = OutputConfig(logprobs=count, prompt_logprobs=count)
    [output] = llm.generate(
        [replace(_one_step_after(request, prefix), output=with_prompt_logprobs)]
    )
    steps = (*output.prompt_logprobs[len(request.prompt) :], *output.logprobs)
    # Position 0 is left out, as the decode's first token came from a prefill already.
    return _Prefill(dict(enumerate(steps, 1)), output.cached_tokens)


def _prefill_sampled_steps(llm: LLM, request: Request, output: GenerationOutput) -> _Prefill:
    """Return prefill logprobs for about 16 evenly spaced steps of a decode, by a request for each.

    This serves for an engine that gives no prompt logprobs.
    """
    last = len(output.token_ids) - 1
    positions = range(last, 0, -math.ceil(last / _SAMPLED_STEPS))
    longest, *shorter = (
        _one_step_after(request, output.token_ids[:position]) for position in positions
    )
    # The longest goes first. What the others then find cached, a prefill wrote.
    outputs = [*llm.generate([longest]), *llm.generate(shorter)]
    logprobs = {
        position: prefilled.logprobs[0]
        for position, prefilled in zip(positions, outputs, strict=True)
        if prefilled.logprobs
    }
    return _Prefill(logprobs, outputs[0].cached_tokens)


def _one_step_after(request: Request, prefix: Sequence[int]) -> Request:
    """Return a request for the single token that follows the prompt and these output tokens."""
    return replace(request, prefix=prefix, sampling=SamplingConfig(max_new_tokens=1))
