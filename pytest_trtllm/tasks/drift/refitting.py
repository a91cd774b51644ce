"""Plans that are made again, once the engine turns out to have larger cache blocks.

No reference has those prompts, so the engine's own cold prefill is their oracle. The stored plan
has shown by then that its prefill is right, and how far rounding moves it.
"""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...core.errors import EngineError, Unavailable
from ...core.frozen import thaw
from ...core.generation import Request
from ...core.llm import LLM, EngineInfo
from ...core.sampling import OutputConfig, SamplingConfig
from ...core.verdict import INCONCLUSIVE, PASSED, Finding
from ...gates.distance import TOP_K, is_finite
from ...gates.rules import decide, deciding, fails, note
from ...store.references import Reference
from ..task import Context, JudgeInputs, Measurements
from ..workloads.filler import Filler, Item, Workload
from ..workloads.length_boundaries import block_size
from ..workloads.unbroken import SIDES, rate_of, uncertainty
from .comparison import Comparison
from .driver import DriftTask
from .oracle_paths import expected_of, pack_drift, row_of, within_features

# The most that the requests of such a plan may hold together.
TOKENS = 65536
# Its share of the false alarms. A cache's faults are gross, and need little.
_SHARE = 0.1
_RUNS = ("refitted", "refitted again")
# The stored plan answers for these.
_OF_THE_FLOOR = ("no-floor", "blind")


class Refitting(DriftTask):
    """The stored plan is for blocks of `block`. `lacking` is the rule that finds it too short.

    A plan that is all `about_blocks` is made again even if that rule is content.
    """

    block = EngineInfo.tokens_per_block
    lacking = "coverage"
    about_blocks = True

    @abstractmethod
    def for_blocks(self, size: int) -> Workload: ...

    def refitted(self, info: EngineInfo) -> Workload | None:
        able = {"prompt_logprobs", "prefix"} <= set(info.features) and info.max_logprobs >= TOP_K
        if info.tokens_per_block <= self.block or not able:
            return None
        plan = self.for_blocks(info.tokens_per_block)
        plan.rules = tuple(rule for rule in plan.rules if rule.name not in _OF_THE_FLOOR)
        plan.envelope, plan.against_own_prefill = False, True
        fitting = all(plan.fits(info, index) for index in range(len(plan.items)))
        return plan if fitting and sum(item.total for item in plan.items) <= TOKENS else None

    def measure(self, llm: LLM, inputs: JudgeInputs, repeat: str) -> Any:
        if repeat not in _RUNS:
            return super().measure(llm, inputs, repeat)
        plan, own = self.refitted(llm.info), Reference((), {"filler": thaw(Filler.of(llm))}, {})
        assert plan
        own = replace(own, rows=_prefilled(llm, within_features(llm.info, plan.planned(own))))
        return own, plan.measure(llm, JudgeInputs(own, None, inputs.alpha), "")

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        size, plan = measured.info.tokens_per_block, self.refitted(measured.info)
        alpha = _SHARE * inputs.alpha if plan else 0.0
        inputs = replace(inputs, alpha=inputs.alpha - alpha)
        findings = super().judge(measured, inputs)
        rest = [one for one in findings if one.rule != self.lacking]
        if size <= self.block or not (self.about_blocks or rest != findings):
            return findings
        if fails(findings):
            return rest
        if not plan:
            return [*findings, note(f"The plan is for blocks of {self.block}. {self.refit(size)}")]
        about = f"{len(plan.items)} more requests for blocks of {size}, against its own prefill"
        if not (done := [name for name in _RUNS if name in measured.runs]):
            return [*rest, Finding(about, kind=INCONCLUSIVE, repeat=_RUNS[0])]
        if not _is_cold(measured.runs[done[0]][0]):
            return [*findings, note(f"Its prefill is never cold. {self.refit(size)}")]
        stored = self.compared(measured, self.stages(measured.info, inputs)[0], inputs)

        def judged(name: str) -> list[Finding]:
            prefilled, run = measured.runs[name]
            against = JudgeInputs(_with_floors(prefilled, stored), None, alpha)
            return plan.judge(replace(measured, runs={"": run}), against)

        found = judged(done[-1])
        if not fails(found) and not _is_cold(measured.runs[done[-1]][0]):
            # A retry that read its prefill from the cache cannot clear the first try's outlier.
            found = judged(done[0])
        first, verdict = deciding(found), decide(self.gate, found)
        summary = f"{about}: {verdict.summary}"
        if first.kind == PASSED:
            return [*rest, note(summary, *verdict.details)]
        again = _RUNS[1] if first.repeat and len(done) == 1 else None
        return [*rest, Finding(summary, verdict.details, first.kind, "refitted", repeat=again)]

    def refit(self, size: int) -> str:
        """How the user can."""
        return f"Set the option kv_cache_config.tokens_per_block to {size}, and record again"


class BlockWorkload(Refitting, Workload):
    """It checks `subject`, on blocks of the options' size but at least `block`."""

    subject: str

    @abstractmethod
    def items_for(self, size: int) -> list[Item]: ...

    def prepare(self, context: Context) -> None:
        if context.deployment.shape.encoder_decoder:
            raise Unavailable(f"{self.subject} is only checked on decoder-only models")
        self.block = max(block_size(context.deployment.spec), self.block)
        self.items = self.items_for(self.block)

    def for_blocks(self, size: int) -> Workload:
        plan = copy.copy(self)
        plan.block, plan.items = size, self.items_for(size)
        return plan


def _is_cold(prefilled: Reference) -> bool:
    return not any(row["cached"] for row in prefilled.rows)


def _with_floors(own: Reference, run: Comparison) -> Reference:
    # Nothing but the run itself tells what quantisation adds.
    usual = max(run.floor, run.drift if run.precision.quantized else 0.0)
    rate, rows = rate_of(run, SIDES * usual), []
    for row in own.rows:
        floor = pack_drift([rate * uncertainty(step, "top-k") for step in expected_of(row)])
        rows.append({**row, "floors": {run.precision.lowest: {"top-k": floor}}})
    return replace(own, rows=rows)


def _prefilled(llm: LLM, requests: Sequence[Request]) -> list[dict[str, Any]]:
    """A reference's rows: the tokens that the engine decodes, as its prefill scores them."""
    paths = [output.beams[0] for output in llm.generate(requests)]
    settings = SamplingConfig(max_new_tokens=1), OutputConfig(prompt_logprobs=TOP_K)
    pairs = zip(requests, paths, strict=True)
    reads = llm.generate([Request(r.prompt, *settings, prefix=p.token_ids) for r, p in pairs])
    rows = []
    for path, read in zip(paths, reads, strict=True):
        steps = read.prompt_logprobs[len(read.prompt_token_ids) - 1 :]
        if not all(map(is_finite, steps, path.token_ids)):
            raise EngineError("a prefill across cache blocks gave NaN or infinity; read its log")
        scored = replace(read, beams=[replace(path, logprobs=steps)])
        rows.append({**row_of(scored), "cached": read.cached_tokens})
    return rows
