"""Doubting a stored reference: the transformers that recorded it may have been wrong."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from ..core.deployment import Deployment
from ..core.errors import StaleReference, TrtllmError
from ..core.verdict import ACCEPTED, HARD_FAILURE, INCONCLUSIVE, NOTICE, Finding
from ..gates.rules import deciding, fails, note, of_kind
from ..pool.known_bugs import ModelFiles, known_bug
from ..store.references import Key, Reference, file_name
from ..tasks.task import Task
from . import reference_agreement as agreement
from . import tokenization
from .session import Session, required_lengths


def refuse_known_bug(
    session: Session, deployment: Deployment, key: Key, reference: Reference
) -> None:
    """Raise if the reference is from a release that is known to be wrong for this model.

    An engine with the same bug would pass against it, so this cannot wait for a check to fail.
    """
    recorded = agreement.recorded_version(reference)
    self_checked = bool(reference.provenance.get("self-checked"))
    bug = recorded and known_bug(recorded, Path(deployment.model_dir), self_checked=self_checked)
    if bug:
        raise StaleReference(
            f"the reference of {key.model} for {key.task} was recorded with transformers "
            f"{recorded}, which {bug.description}; {bug.fixed} fixed that. An engine with the "
            f"same bug would pass, and a healthy one fail.\n{_how_to_replace(session, key)}"
        )
    # The oracle's LongRoPE was corrected in the same release of ours that added the mark.
    if recorded and not self_checked and _reaches_long_factors(deployment, reference):
        raise StaleReference(
            f"the reference of {key.model} for {key.task} is from an earlier pytest-trtllm, "
            "whose oracle could take the wrong LongRoPE factors in a task that goes beyond the "
            f"model's original context length.\n{_how_to_replace(session, key)}"
        )


def _reaches_long_factors(deployment: Deployment, reference: Reference) -> bool:
    """Return whether the model has LongRoPE, and a request may be long enough to switch it."""
    model = ModelFiles.read(Path(deployment.model_dir))
    if not model.rope_types() & {"longrope", "su"}:
        return False
    lengths, original = required_lengths(reference), deployment.shape.original_max_positions
    return not (lengths and original) or lengths.longest_sequence > original


def with_reference_tested(
    session: Session,
    deployment: Deployment,
    task: Task,
    key: Key | None,
    reference: Reference,
    findings: Sequence[Finding],
) -> list[Finding]:
    """Return a check's findings, after testing a reference that may be what made it fail.

    If today's oracle does not reproduce the reference, one of the two releases is wrong, and the
    check is inconclusive. This may unload the engine, to make room for the oracle.
    """
    recorded = agreement.recorded_version(reference)
    if not key or not recorded or not _may_be_the_references_fault(findings):
        return list(findings)
    if not session.pool.oracle_launcher and recorded == version("transformers"):
        return list(findings)
    untested = f"the reference, from transformers {recorded}, could not be tested"
    if not agreement.can_be_tested(task, reference):
        return [*findings, note(f"{untested}, as it holds no logprobs")]
    if reference.checksum not in session.tested_references:
        try:
            with session.oracle(deployment, key) as oracle:
                installed = oracle.info.versions["transformers"]
                drift = agreement.drift_from(oracle, task, reference)
        except TrtllmError as error:
            return [*findings, note(f"{untested}: {str(error).splitlines()[0]}")]
        session.tested_references[reference.checksum] = installed, drift
    installed, drift = session.tested_references[reference.checksum]
    if drift <= agreement.TOLERANCE:
        confirmed = f"transformers {installed} reproduces the reference, which is from {recorded}"
        return [*findings, note(confirmed)]
    doubt = Finding(
        f"transformers {installed} does not reproduce the reference, which is from {recorded}, so "
        "the engine may not be at fault",
        [
            f"In float32 the two are {drift:.2%} apart, where rounding explains "
            f"{agreement.TOLERANCE:.1%}. One of these releases computes this model wrongly.",
            f"Against the reference: {deciding(findings).summary}",
            f"If {installed} is the right one: {_how_to_replace(session, key)}",
            f"If {recorded} is, run the oracle on it with --trtllm-oracle-launcher.",
        ],
        INCONCLUSIVE,
        "doubtful-reference",
    )
    return [doubt, *of_kind(findings, NOTICE)]


def _may_be_the_references_fault(findings: Sequence[Finding]) -> bool:
    """Return whether the check failed, and on nothing that is wrong by itself, such as a NaN."""
    hard_failures = {finding.rule for finding in of_kind(findings, HARD_FAILURE)}
    failed = fails(findings) and not of_kind(findings, ACCEPTED)
    return failed and hard_failures <= {tokenization.RULE}


def _how_to_replace(session: Session, key: Key) -> str:
    paths = [folder / file_name(key) for folder in session.references.folders]
    path = next((path for path in paths if path.exists()), paths[0])
    return (
        f"Remove the reference with `rm {shlex.quote(str(path))}`, run again with --trtllm-record, "
        "and accept its baselines again."
    )
