"""Extending a drift check when the engine's KV cache blocks are larger than it was planned for.

The plan is then *refitted*: made again for the engine's block size. No reference has those prompts,
so the engine's own cold prefill is their oracle. The stored plan has shown by then that its prefill
is right, and how far rounding moves it.

The same is done for a model whose recurrent layers take a prefill in longer chunks than that. A
decode has no chunks, so it departs from a prefill that loses the state between them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ...core.errors import EngineError
from ...core.frozen import thaw
from ...core.generation import Request
from ...core.llm import LLM, EngineInfo
from ...core.sampling import OutputConfig, SamplingConfig
from ...core.verdict import INCONCLUSIVE, PASSED, Finding
from ...gates.distance import TOP_K, is_finite
from ...gates.rules import deciding_finding, describe, fails, note, of_kind
from ...store.references import Reference
from ..filler import Filler
from ..task import JudgeInputs
from . import judging
from .check import DriftCheck
from .compare import compare
from .measure import measure_stages
from .oracle_paths import OraclePath, pack_drift, row_of, with_supported_ignore_eos
from .plan import BlockPlan
from .reference import DriftReference
from .steps import DriftRun, RefittedRun
from .uncertainty import ROUNDED_SIDES, drift_rate, uncertainty

if TYPE_CHECKING:
    from .task import DriftTask
    from .workload import Workload

# The most tokens that the requests of a refitted plan may have together.
MAX_TOKENS = 65536
# Its share of the false-alarm probability. A cache's faults are gross, and need little.
_ALPHA_SHARE = 0.1
# These rules are about the noise floor, which the stored plan answers for.
_SKIPPED_RULES = ("no-floor", "blind")


def refitted_workload(task: DriftTask, info: EngineInfo) -> Workload | None:
    """Return the task's plan, made again for larger KV cache blocks or a recurrent chunk.

    Return None if those are no larger than planned for, if the engine cannot score a prefill,
    or if the new plan is too long for the engine or for MAX_TOKENS.
    """
    plan = task.block_plan()
    if plan is None or not (info.tokens_per_block > plan.block_size or _has_long_chunks(plan)):
        return None
    if not {"prompt_logprobs", "prefix"} <= set(info.features) or info.max_logprobs < TOP_K:
        return None
    workload = plan.workload_for(plan.size_for(info.tokens_per_block))
    workload.rules = tuple(rule for rule in workload.rules if rule.name not in _SKIPPED_RULES)
    workload.envelope = False
    workload.against_own_prefill = True
    all_fit = all(workload.fits(info, index) for index in range(len(workload.items)))
    tokens = sum(item.total for item in workload.items)
    return workload if all_fit and tokens <= MAX_TOKENS else None


def reserved_alpha(task: DriftTask, info: EngineInfo, alpha: float) -> float:
    """Return the part of the false-alarm probability `alpha` that is kept for a refitted plan.

    It is zero if the task has no such plan on this engine.
    """
    return _ALPHA_SHARE * alpha if refitted_workload(task, info) else 0.0


def measure(llm: LLM, check: DriftCheck, run: DriftRun) -> list[RefittedRun]:
    """Run the refitted plan if the verdict on `run` depends on it, and return the attempts.

    There are none if it is not needed or not possible, and two if the first has a lone outlier.
    """
    plan, workload = check.task.block_plan(), refitted_workload(check.task, check.info)
    if plan is None or workload is None:
        return []
    findings = judging.judge_run(check, run)
    if not (_is_short_of_blocks(plan, check.info, findings) or _has_long_chunks(plan)):
        return []
    if fails(findings) or of_kind(_without_coverage(plan, findings), INCONCLUSIVE):
        return []
    first = _attempt(llm, check, workload)
    if first.is_cold and judging.stage_to_retry(
        _with_floors(check, run, workload, first), first.run
    ):
        return [first, _attempt(llm, check, workload)]
    return [first]


def with_refitted_findings(
    check: DriftCheck, run: DriftRun, findings: list[Finding]
) -> list[Finding]:
    """Return the stored plan's findings, completed by the refitted plan's outcome if one is needed.

    That outcome replaces the finding that the stored plan was too short. If no refitted plan could
    be judged, the finding stays, and a note says how to record a longer plan.
    """
    plan = check.task.block_plan()
    if plan is None:
        return findings
    if not _is_short_of_blocks(plan, check.info, findings):
        return _with_chunk_findings(check, run, plan, findings)
    others = _without_coverage(plan, findings)
    if fails(findings):
        return others
    size = check.info.tokens_per_block
    workload = refitted_workload(check.task, check.info)
    if workload is None:
        planned = f"The plan is for blocks of {plan.block_size}"
        return [*findings, note(f"{planned}. {plan.advice_for(size)}")]
    subject = f"{len(workload.items)} more requests for blocks of {size}, against its own prefill"
    if not run.refitted:
        return [*others, Finding(f"{subject}: not sent", kind=INCONCLUSIVE, rule="refitted")]
    if not run.refitted[0].is_cold:
        return [*findings, note(f"Its prefill is never cold. {plan.advice_for(size)}")]
    return [*others, _outcome(check, run, workload, subject)]


def _with_chunk_findings(
    check: DriftCheck, run: DriftRun, plan: BlockPlan, findings: list[Finding]
) -> list[Finding]:
    """Return the findings with the outcome of decoding across a recurrent chunk, if there is one.

    If that could not be judged, a note says which suite tests such lengths.
    """
    if not _has_long_chunks(plan) or fails(findings):
        return findings
    chunk = f"the recurrent layers' chunk of {plan.recurrent_chunk} tokens"
    workload = refitted_workload(check.task, check.info)
    if workload is None or not run.refitted or not run.refitted[0].is_cold:
        return [*findings, note(f"no request was added to cross {chunk}; the long suite does that")]
    subject = f"{len(workload.items)} more requests across {chunk}, against its own prefill"
    return [*findings, _outcome(check, run, workload, subject)]


def _outcome(check: DriftCheck, run: DriftRun, workload: Workload, subject: str) -> Finding:
    """Judge the attempts at a refitted plan, and return one finding that begins with `subject`."""
    first, last = run.refitted[0], run.refitted[-1]
    refitted = judging.judge_run(_with_floors(check, run, workload, last), last.run)
    if not last.is_cold and not fails(refitted):
        # A retry that read its prefill from the cache cannot clear the first try's outlier.
        refitted = judging.judge_run(_with_floors(check, run, workload, first), first.run)
    summary, details = describe(refitted)
    kind = deciding_finding(refitted).kind
    if kind == PASSED:
        return note(f"{subject}: {summary}", *details)
    return Finding(f"{subject}: {summary}", details, kind, "refitted")


def _has_long_chunks(plan: BlockPlan) -> bool:
    """Return whether the model's recurrent chunk is longer than the stored plan was made for."""
    return plan.recurrent_chunk > plan.block_size


def _is_short_of_blocks(plan: BlockPlan, info: EngineInfo, findings: Sequence[Finding]) -> bool:
    """Return whether the stored plan, with these findings, is too short for the engine's blocks."""
    if info.tokens_per_block <= plan.block_size:
        return False
    return plan.always_refit or any(finding.rule == plan.coverage_rule for finding in findings)


def _without_coverage(plan: BlockPlan, findings: Sequence[Finding]) -> list[Finding]:
    """Return the findings other than those which say that the stored plan is too short."""
    return [finding for finding in findings if finding.rule != plan.coverage_rule]


def _attempt(llm: LLM, check: DriftCheck, workload: Workload) -> RefittedRun:
    """Make a reference for the workload from the engine's own prefill, and measure against it."""
    filler = Filler.encoded_by(llm.encode_filler)
    requests = with_supported_ignore_eos(llm.info, map(filler.request, workload.items))
    paths, is_cold = _paths_by_prefill(llm, requests)
    run = measure_stages(llm, _refitted_check(check, workload, thaw(filler), paths))
    return RefittedRun(thaw(filler), paths, is_cold, run)


def _paths_by_prefill(llm: LLM, requests: Sequence[Request]) -> tuple[list[OraclePath], bool]:
    """Decode the requests on the engine, and return those paths as its own prefill scores them.

    Also return whether that prefill was cold, that is, took no token from the prefix cache.
    """
    decodes = [output.beams[0] for output in llm.generate(requests)]
    one_token, with_logprobs = SamplingConfig(max_new_tokens=1), OutputConfig(prompt_logprobs=TOP_K)
    prefills = llm.generate(
        [
            Request(request.prompt, one_token, with_logprobs, prefix=decode.token_ids)
            for request, decode in zip(requests, decodes, strict=True)
        ]
    )
    paths = []
    for request, decode, prefill in zip(requests, decodes, prefills, strict=True):
        steps = prefill.prompt_logprobs[len(prefill.prompt_token_ids) - 1 :]
        if not all(map(is_finite, steps, decode.token_ids)):
            raise EngineError("a prefill across cache blocks gave NaN or infinity; read its log")
        scored = replace(prefill, beams=[replace(decode, logprobs=steps)])
        paths.append(OraclePath.from_row(row_of(scored), request))
    return paths, not any(prefill.cached_tokens for prefill in prefills)


def _refitted_check(
    check: DriftCheck,
    workload: Workload,
    filler: Mapping[str, Sequence[int]],
    paths: Sequence[OraclePath],
) -> DriftCheck:
    """Return a check of the refitted workload against these paths, on the engine of `check`."""
    alpha = _ALPHA_SHARE * (check.inputs.alpha * check.task.drift_alpha_share)
    inputs = JudgeInputs(Reference((), {"filler": filler}, {}), None, alpha)
    return replace(
        check,
        task=workload,
        inputs=inputs,
        requests=workload.planned(inputs.reference),
        reference=DriftReference(paths, floor_dtypes=[check.dtype]),
        baseline=None,
        alpha=alpha,
    )


def _with_floors(
    check: DriftCheck, run: DriftRun, workload: Workload, attempt: RefittedRun
) -> DriftCheck:
    """Return the check that judges a refitted attempt, with noise floors estimated for its steps.

    The floor of the stored plan's first stage is carried over by each step's uncertainty.
    """
    stage = check.stages[0]
    stored = compare(check, stage, run.stages[stage.name], run.texts)
    healthy_drift = stored.floor
    if stored.precision.quantized:
        # Nothing but the run itself shows what quantisation adds.
        healthy_drift = max(healthy_drift, stored.drift)
    rate = drift_rate(stored, ROUNDED_SIDES * healthy_drift)
    paths = []
    for path in attempt.paths:
        floor = pack_drift([rate * uncertainty(step, "top-k") for step in path.expected])
        paths.append(replace(path, floors={check.dtype: {"top-k": floor}}))
    return _refitted_check(check, workload, attempt.filler, paths)
