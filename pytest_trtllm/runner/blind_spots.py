"""Working out what a check that passed could not have seen, and which suite would."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.deployment import Deployment
from ..core.llm import EngineInfo
from ..core.probes import PROBES
from ..core.statistics.blind_spots import BlindSpot, BlindSpots
from ..core.statistics.drift import ProbeStats
from ..core.verdict import PASSED, Finding
from ..gates.rules import deciding_finding, note
from ..tasks.task import Task

# What each suite tests that no other does. Suites for features that an engine may not use, such as
# `lora`, are left out.
_SUBJECTS = {
    "drift": "small numerical errors",
    "audit": "small errors in one head or matrix",
    "long": "long contexts",
    "ragged": "padding",
    "reuse": "prefix caching",
    "sampler": "sampling",
    "text": "stopping and streaming",
}
_SUITES_OF_ENCODER_DECODERS = ("drift", "audit")
_NUMERICAL_GATES = ("drift", "audit")
_IMAGES = BlindSpot("images", "drift or audit, with images")


def blind_spots_note(
    task: Task,
    deployment: Deployment,
    info: EngineInfo,
    findings: Sequence[Finding],
    has_read_images: bool = False,
) -> Finding:
    """Return a note whose data lists a check's blind spots. It is empty unless the check passes.

    `has_read_images` says whether the engine answered any request with images during the check.
    """
    if deciding_finding(findings).kind != PASSED:
        return note()
    groups: dict[str, list[BlindSpot]] = {}
    if deployment.shape.takes_images:
        groups["images"] = [] if has_read_images else [_IMAGES]
    if not task.model_kind:
        groups["suites"] = _of_other_suites(task, deployment, info)
    rounds = info.precision.lowest != "float32"
    stages = [stats for finding in findings if (stats := ProbeStats.find(finding.data))]
    if stages:
        # A known fault that hides even in float32 has no effect on this model.
        groups["probes"] = _of_probes(stages) if rounds else []
    if task.model_kind or task.gate in _NUMERICAL_GATES:
        groups["rounding"] = [BlindSpot("very small errors")] if rounds else []
    return note(**BlindSpots(unseen=groups).to_data())


def _of_other_suites(task: Task, deployment: Deployment, info: EngineInfo) -> list[BlindSpot]:
    """Return what only other suites test, of those that can run on this model."""
    left_out = {task.gate, task.name.partition("-")[0]}
    if task.gate in _NUMERICAL_GATES:
        left_out.add("drift")
    if deployment.spec.oracle != "transformers" or "logprobs" not in info.features:
        left_out.add("audit")
    suites = _SUITES_OF_ENCODER_DECODERS if deployment.shape.encoder_decoder else _SUBJECTS
    return [BlindSpot(_SUBJECTS[suite], suite) for suite in suites if suite not in left_out]


def _of_probes(stages: Sequence[ProbeStats]) -> list[BlindSpot]:
    """Return the known faults that move this model too little to have failed any of the stages.

    Rounding to 8 bits is left out, as the drift's size shows it too, unless it is as small as the
    engine's own rounding.
    """
    fits = [(name, fit) for stage in stages for name, fit in stage.probes.items()]
    seen = {name for name, fit in fits if PROBES[name].seen(fit.limit)}
    return [
        BlindSpot(PROBES[name].mistake)
        for name in dict(fits)
        if name not in seen and not PROBES[name].partial
    ]
