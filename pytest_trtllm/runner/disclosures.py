"""What a verdict says about the configuration that ran, where that is not the one written."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from ..core.capabilities import Capabilities
from ..core.frozen import changed_fields
from ..core.llm import EngineInfo
from ..core.spec import LIMITS, LLMSpec
from ..core.verdict import CAUSE, NOTICE, Finding
from ..gates.rules import fails, note
from ..report.redaction import without_secrets
from .provenance import flattened


def with_disclosures(findings: Sequence[Finding], info: EngineInfo, spec: LLMSpec) -> list[Finding]:
    """Return the findings, with the options and limits that were set on the user's behalf.

    A failure also gets the engine's known issues, ahead of its other likely causes.
    """
    issues = [Finding(issue, kind=CAUSE) for issue in info.known_issues] if fails(findings) else []
    return [*issues, *findings, note(*info.adjustments, _sized_limits(info, spec))]


def suite_changes(written: LLMSpec, ran: LLMSpec) -> list[Finding]:
    """Return findings on how a suite changed the spec as `written` into the one that `ran`.

    A setting that it added gets a note. One that it replaced gets a notice as well.
    """
    before, after = _settings(written), _settings(ran)
    findings = []
    for name in {**before, **after}:
        if before.get(name) == after.get(name):
            continue
        value = json.dumps(after[name]) if name in after else "at its default"
        sentence = f"this suite ran the engine with {name} {value}"
        if name in before:
            replaced = f"{sentence}, in place of your {json.dumps(before[name])}"
            findings += [Finding(replaced, kind=NOTICE), note(replaced)]
        else:
            findings.append(note(f"{sentence}, which your configuration does not set"))
    return findings


def _settings(spec: LLMSpec) -> dict[str, Any]:
    """Return a spec's options, and its fields that are not at their defaults, by dotted name."""
    fields = changed_fields(spec)
    fields.pop("options", None)
    if spec.lora is not None:
        fields["lora"] = vars(spec.lora)
    return dict(flattened(without_secrets({**spec.options, **fields})))


def _sized_limits(info: EngineInfo, spec: LLMSpec) -> str:
    """Return a sentence on the engine limits that were chosen for the user, or "" if none were."""
    if not Capabilities.of(spec).has_token_budget:
        return ""
    unset = [name for name in LIMITS if getattr(spec, name) is None and info.settings.get(name)]
    limits = ", ".join(f"{name} {info.settings[name]}" for name in unset)
    if not limits:
        return ""
    return f"limits that you left out were sized for the selected suites: {limits}"
