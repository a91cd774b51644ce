"""Recognising that a run has exactly the logprobs of its baseline.

A baseline stores no logprobs, only how far they drifted. So it also stores a 16-bit checksum of
each step's top logprobs, which contains no token id.
"""

from __future__ import annotations

import base64
import binascii
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...core.statistics.rounding import BaselineMatch
from ...core.verdict import PASSED, Finding
from ...gates.distance import top
from ...gates.rules import note
from .steps import MeasuredRequest, MeasuredStep

# The name of the baseline's fact that has the checksums.
FACT = "logprob checksums"
# For each stage by name, each request's checksums as base64.
Checksums = Mapping[str, Sequence[str]]
_CHECKSUM = struct.Struct(">H")


def _checksum(step: MeasuredStep) -> int:
    """Return a 16-bit checksum of the exact values of the engine's top logprobs at a step."""
    values = list(top(step.actual).values())
    return binascii.crc_hqx(struct.pack(f">{len(values)}d", *values), 0)


def checksums_of(stages: Mapping[str, Sequence[MeasuredRequest]]) -> Checksums:
    """Return the checksums of every step of these stages, in the form that a baseline stores."""
    return {
        name: [
            base64.b64encode(
                b"".join(_CHECKSUM.pack(_checksum(step)) for step in request.steps)
            ).decode()
            for request in requests
        ]
        for name, requests in stages.items()
    }


def match_with(
    accepted: Checksums, stages: Mapping[str, Sequence[MeasuredRequest]]
) -> BaselineMatch:
    """Count the steps that both a baseline and a run have, and those with identical logprobs."""
    are_identical = []
    for name, requests in stages.items():
        for request, encoded in zip(requests, accepted.get(name, ()), strict=False):
            checksums = _CHECKSUM.iter_unpack(base64.b64decode(encoded))
            for step, (checksum,) in zip(request.steps, checksums, strict=False):
                are_identical.append(_checksum(step) == checksum)
    return BaselineMatch(identical_steps=sum(are_identical), shared_steps=len(are_identical))


def with_match(findings: Sequence[Finding], match: BaselineMatch) -> list[Finding]:
    """Return the findings with a note on how many steps have the baseline's very logprobs.

    If all of them have, a pass says that in place of its ratio to the baseline.
    """
    if not match.shared_steps:
        return list(findings)
    line = (
        f"the logprobs are identical to the accepted baseline's at {match.identical_steps} of "
        f"{match.shared_steps} steps"
    )
    if match.identical_steps < match.shared_steps:
        return [*findings, note(line, **match.to_data())]
    return [*(_as_identical(finding, line) for finding in findings), note(**match.to_data())]


def _as_identical(finding: Finding, summary: str) -> Finding:
    """Return a pass with this summary and a table cell to match, or any other finding as it is."""
    if finding.kind != PASSED or not finding.shown:
        return finding
    _, limit = finding.shown
    return replace(finding, summary=summary, shown=("identical to baseline", limit))
