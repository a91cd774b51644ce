"""Testing a stored reference, as the release of transformers that recorded it may have a bug."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from ..core.deployment import Deployment
from ..core.errors import StaleReference, TrtllmError
from ..core.verdict import ACCEPTED, HARD_FAILURE, INCONCLUSIVE, NOTICE, Finding
from ..gates.rules import deciding_finding, fails, note, of_kind
from ..pool.known_bugs import ModelFiles, known_bug
from ..store.references import Key, Reference, file_name
from . import reference_agreement, tokenization
from .check import Check
from .planning import required_lengths
from .reference_agreement import TOLERANCE, Agreement
from .session import Session


def refuse_known_bug(
    session: Session, deployment: Deployment, key: Key, reference: Reference
) -> None:
    """Raise StaleReference if a reference was recorded by code that is wrong for this model.

    An engine with the same bug would pass against it, so this cannot wait for a check to fail.
    """
    recorded = reference_agreement.recorded_version(reference)
    if not recorded:
        return
    self_checked = bool(reference.provenance.get("self-checked"))
    if bug := known_bug(recorded, Path(deployment.model_dir), self_checked=self_checked):
        raise StaleReference(
            f"the reference of {key.model} for {key.check} was recorded with transformers "
            f"{recorded}, which {bug.description}; {bug.fixed} fixed that. An engine with the "
            f"same bug would pass, and a healthy one fail.\n{_how_to_replace(session, key)}"
        )
    # Only an oracle that marks its references as self-checked is known to get LongRoPE right.
    if not self_checked and _reaches_long_factors(deployment, reference):
        raise StaleReference(
            f"the reference of {key.model} for {key.check} is from an earlier pytest-trtllm, "
            "whose oracle could take the wrong LongRoPE factors in a task that goes beyond the "
            f"model's original context length.\n{_how_to_replace(session, key)}"
        )


def _reaches_long_factors(deployment: Deployment, reference: Reference) -> bool:
    """Return whether the model has LongRoPE, and a request may reach its long-context factors."""
    model = ModelFiles.read(Path(deployment.model_dir))
    if not model.rope_types() & {"longrope", "su"}:
        return False
    lengths = required_lengths(reference)
    original_length = deployment.shape.original_max_positions
    if not lengths or not original_length:
        return True
    return lengths.longest_sequence > original_length


def with_reference_tested(
    session: Session, check: Check, findings: Sequence[Finding]
) -> list[Finding]:
    """Return a check's findings, after testing a reference that may be what made it fail.

    If the installed oracle does not reproduce the reference, one of the two releases is wrong, and
    the check is inconclusive. This may unload the engine, to make room for the oracle.
    """
    recorded = reference_agreement.recorded_version(check.reference)
    if not check.key or not recorded or not _may_be_the_references_fault(findings):
        return list(findings)
    installed_here = version("transformers")
    if not session.pool.oracle_launcher and recorded == installed_here:
        return list(findings)
    untested = f"the reference, from transformers {recorded}, could not be tested"
    if not reference_agreement.can_be_tested(check.task, check.reference):
        return [*findings, note(f"{untested}, as it has no logprobs")]
    try:
        agreement = _measure_agreement(session, check)
    except TrtllmError as error:
        return [*findings, note(f"{untested}: {str(error).splitlines()[0]}")]
    installed = agreement.installed
    if agreement.drift <= TOLERANCE:
        confirmed = f"transformers {installed} reproduces the reference, which is from {recorded}"
        return [*findings, note(confirmed)]
    doubt = Finding(
        f"transformers {installed} does not reproduce the reference, which is from {recorded}, so "
        "the engine may not be at fault",
        [
            f"In float32 the two are {agreement.drift:.2%} apart, where rounding explains "
            f"{TOLERANCE:.1%}. One of these releases computes this model wrongly.",
            f"Against the reference: {deciding_finding(findings).summary}",
            f"If {installed} is the right one: {_how_to_replace(session, check.key)}",
            f"If {recorded} is, run the oracle on it with --trtllm-oracle-launcher.",
        ],
        INCONCLUSIVE,
        "doubtful-reference",
    )
    return [doubt, *of_kind(findings, NOTICE)]


def _measure_agreement(session: Session, check: Check) -> Agreement:
    """Load the oracle and return its drift from the check's reference, once for each reference."""
    checksum = check.reference.checksum
    if checksum not in session.tested_references:
        with session.oracle(check.llm.deployment, check.key) as oracle:
            installed = oracle.info.versions["transformers"]
            drift = reference_agreement.drift_from(oracle, check.task, check.reference)
        session.tested_references[checksum] = Agreement(installed, drift)
    return session.tested_references[checksum]


def _may_be_the_references_fault(findings: Sequence[Finding]) -> bool:
    """Return whether a check failed in a way that a wrong reference could explain.

    A failure that needs no reference to be seen, such as a NaN, is not one of those.
    """
    hard_failures = {finding.rule for finding in of_kind(findings, HARD_FAILURE)}
    failed = fails(findings) and not of_kind(findings, ACCEPTED)
    return failed and hard_failures <= {tokenization.RULE}


def _how_to_replace(session: Session, key: Key) -> str:
    """Return a sentence with the commands that remove a reference and record it again."""
    paths = [folder / file_name(key) for folder in session.references.folders]
    path = next((path for path in paths if path.exists()), paths[0])
    return (
        f"Remove the reference with `rm {shlex.quote(str(path))}`, run again with --trtllm-record, "
        "and accept its baselines again."
    )
