"""Measuring how far the engine itself drifts on its plainest path, to judge its other paths by.

The noise floor is transformers' rounding, and an engine's own can be far less. So a batch is held
to the drift of the same requests alone, a warm cache to that of a cold one, and the late steps of a
decode to that of its early ones.

What is compared is each run's drift from the oracle, and not the distance between the two runs. A
healthy engine may repeat itself exactly, or may pick other kernels and round afresh. A limit on
that distance would have to allow the second case, and would then see no smaller a fault.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...core.generation import Logprobs
from ...core.verdict import NOTICE, PASSED, Finding
from ...gates.rules import deciding_finding, note
from .comparison import OwnNoise, StageComparison
from .steps import Step, grouped, ratio

# Fewer requests than this say too little about how far the engine drifts.
_LEAST_REQUESTS = 4
# In bfloat16's noise floors, float16 drifts about an eighth, and vLLM in bfloat16 about 0.8.
_AS_FLOAT16 = 0.2
# A decode is cut into this many stretches. The first quarter is early, and the last half is late.
_STRETCHES = 8
_EARLY, _LATE = range(_STRETCHES // 4), range(_STRETCHES // 2, _STRETCHES)


def against_stage(
    comparison: StageComparison, name: str, control: StageComparison
) -> StageComparison:
    """Return the comparison with the drift of `control`, the stage called `name`, as its own noise.

    It is returned unchanged if that stage cannot show how far the engine drifts.
    """
    if not _has_own_noise(control):
        return comparison
    return replace(comparison, own_noise=OwnNoise(control.ratios.typical, f"the stage {name}"))


def against_early_steps(comparison: StageComparison, steps: int) -> StageComparison:
    """Return the comparison of decodes of so many steps, with their late stretches set apart.

    The drift of the early stretches is its own noise. A stretch in which most steps have the
    prefill's very logprobs is in neither group: it shows no rounding, and would dilute a fault.
    """
    if not _has_own_noise(comparison):
        return comparison
    stretches = grouped(
        ((index, step.position * _STRETCHES // steps), step)
        for index, request in comparison.counted.items()
        for step in request.steps
    )
    differing = {key: stretch for key, stretch in stretches.items() if _mostly_differs(stretch)}
    early = [step for (_, part), stretch in differing.items() if part in _EARLY for step in stretch]
    late = [stretch for (_, part), stretch in differing.items() if part in _LATE]
    own_noise = OwnNoise(ratio(early) if early else 0.0, "the first quarter of the decode")
    return replace(comparison, own_noise=own_noise, late_stretches=late)


def _has_own_noise(comparison: StageComparison) -> bool:
    """Return whether a stage's drift can stand for the engine's own noise.

    A baseline is that already, and tokens alone differ too rarely to measure it.
    """
    if comparison.has_baseline or comparison.evidence_level == "tokens":
        return False
    return len(comparison.counted) >= _LEAST_REQUESTS


def _mostly_differs(steps: Sequence[Step]) -> bool:
    """Return whether the top logprob is not exactly the expected one in over half of the steps."""
    differing = sum(_top_logprob(step.actual) != _top_logprob(step.expected) for step in steps)
    return differing > len(steps) / 2


def _top_logprob(logprobs: Logprobs) -> float:
    """Return the highest of a step's logprobs."""
    return max(logprobs.values())


def finer_dtype_notice(
    comparisons: Sequence[StageComparison], findings: Sequence[Finding]
) -> list[Finding]:
    """Return a notice if an engine passes as bfloat16, but is as exact as one in float16.

    Most servers do not report their dtype, so only this shows a declaration that is too lenient.
    """
    if deciding_finding(findings).kind != PASSED:
        return []
    for comparison in comparisons:
        if comparison.has_baseline or comparison.against_own_prefill:
            return []
        is_coarse = comparison.precision.lowest == "bfloat16" and not comparison.precision.quantized
        if not is_coarse or comparison.evidence_level != "top-k" or not comparison.counted:
            return []
        if comparison.ratios.typical > _AS_FLOAT16:
            return []
    summary = (
        "the engine is far more exact than bfloat16 can be. If it computes in another dtype, "
        "declare that one, which makes this check stricter"
    )
    return [Finding(summary, kind=NOTICE)]


def margin_note(comparison: StageComparison) -> Finding:
    """Return a note that gives the margin, if the engine's own noise has lowered it."""
    own_noise, margin = comparison.own_noise, comparison.ratios.margin
    if own_noise is None or margin == comparison.usual_margin:
        return note()
    return note(
        f"the margin is {margin:.2f}x in place of {comparison.usual_margin:g}x, as this engine "
        f"drifts only {own_noise.level:.2f}x in {own_noise.source}"
    )
