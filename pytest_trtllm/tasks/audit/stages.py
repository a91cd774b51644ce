"""Auditing the requests with images apart from those without.

Only images reach the vision tower, and they are noisier than text. In one pool, the text would
outweigh them and hide the tower's faults.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...core.verdict import PASSED, Finding
from ...gates.rules import deciding_finding, fails, headline, note
from . import rules
from .evidence import AuditRun
from .scoring import Reply, Scoring


def scored(scoring: Scoring, replies: Sequence[Reply], is_greedy: bool) -> AuditRun:
    """Score the replies, in two stages if both text and images have enough of them for a pass.

    If the text fails, the images are not scored, as a fault of the language model shows in both.
    """
    of_text = [reply for reply in replies if not reply.request.images]
    of_images = [reply for reply in replies if reply.request.images]
    if not (_can_pass(of_text) and _can_pass(of_images)):
        return scoring.run(replies, is_greedy)
    scoring = replace(scoring, alpha=scoring.alpha / 2)
    text_run = scoring.run(of_text, is_greedy)
    is_moe = scoring.deployment.shape.is_moe
    if fails(rules.judge(rules.Audited(text_run, scoring.dtype, is_moe, scoring.alpha))):
        return replace(text_run, is_text_stage=True)
    image_run = replace(scoring, tries_known_faults=False).run(of_images, is_greedy)
    return replace(text_run, is_text_stage=True, image_stage=image_run)


def _can_pass(replies: Sequence[Reply]) -> bool:
    """Return whether these replies are enough requests and tokens for an audit to pass."""
    tokens = sum(len(reply.tokens) for reply in replies)
    return len(replies) >= rules.LEAST_REQUESTS and tokens >= rules.LEAST_TOKENS


def judge(audited: rules.Audited) -> list[Finding]:
    """Return the rules' findings, each labelled with its stage if the audit has two."""
    run = audited.run
    if not run.is_text_stage:
        return rules.judge(audited)
    findings = []
    for name, stage in (("text", run), ("images", run.image_stage)):
        if stage:
            of_stage = rules.judge(replace(audited, run=stage, alpha=audited.alpha / 2))
            findings += [replace(finding, part=name) for finding in of_stage]
    decisive = deciding_finding(findings)
    # A verdict otherwise describes only the stage that decides it.
    for finding in tuple(findings):
        if finding.kind == decisive.kind == PASSED and finding.part != decisive.part:
            findings.append(note(headline(finding), *finding.details))
    return findings
