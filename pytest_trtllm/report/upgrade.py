"""Converts a results.json of any earlier release to the current layout, when it is read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..core.errors import ConfigError
from ..core.frozen import thaw

FORMAT = 2
# The values that every run had before drift results began to store them.
_RATIO_DEFAULTS = {"worst": 1.0, "outlier": 4.0, "yardstick": "floor"}


def upgrade(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the contents of a results.json, as the current release would store them.

    Each result is converted by the keys that it has, and not by the file's format number, as a
    merged report may contain results of several releases. Damaged values are left for the readers
    to report. Raises ConfigError if the format is unknown.
    """
    if stored.get("format") not in range(1, FORMAT + 1):
        raise ConfigError(
            f"its format is {stored.get('format')!r}, and this release reads up to {FORMAT}; "
            "give a results.json, or upgrade pytest-trtllm"
        )
    upgraded = {**thaw(stored), "format": FORMAT}
    results = upgraded.get("results")
    for result in results if isinstance(results, list) else ():
        if isinstance(result, dict) and result.get("gate") and isinstance(result.get("data"), dict):
            _upgrade_result(result)
    return upgraded


def _upgrade_result(result: dict[str, Any]) -> None:
    """Convert one stored result that has a verdict to the current layout, in place."""
    data = result["data"]
    provenance = result.get("provenance")
    decided_by = provenance.pop("decided_by", None) if isinstance(provenance, dict) else None
    if decided_by == "accept":
        data["accepting"] = True
    if "findings" not in data:
        data["findings"] = _fixed_findings(data)
        # A task did not check its other conditions once its gate had failed.
        if decided_by != "gate":
            data["findings_incomplete"] = True
    for stage in (data, *_named_stages(data)):
        stage.pop("fixed", None)
        if isinstance(stage.get("ratios"), dict):
            _upgrade_ratios(stage["ratios"])
    if result["gate"] == "drift" and "shown" not in data:
        data["shown"] = [_as_multiple(result.get(key)) for key in ("measured", "limit")]


def _named_stages(data: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the stored figures of each named stage of a drift result, if it has any."""
    stages = data.get("stages")
    if not isinstance(stages, dict):
        return []
    return [stage for stage in stages.values() if isinstance(stage, dict)]


def _fixed_findings(data: dict[str, Any]) -> list[Any]:
    """Return the findings of a format 1 result, which kept one a stage that no margin changes."""
    findings = []
    for stage in _named_stages(data) or [data]:
        fixed = stage.get("fixed")
        if isinstance(fixed, list) and len(fixed) == 2:
            status, summary = fixed
            findings.append({"rule": "", "kind": status, "part": "", "summary": summary})
        elif fixed:
            # It is damaged, and dropping it could turn a failure into a pass.
            findings.append(fixed)
    return findings


def _upgrade_ratios(ratios: dict[str, Any]) -> None:
    """Add to a stage's stored drift ratios the values that earlier releases left out, in place."""
    # In place of the worst request's ratio, they kept the one that a quarter of requests reached.
    if "quarter" in ratios:
        ratios.setdefault("worst", ratios.pop("quarter"))
    for key, default in _RATIO_DEFAULTS.items():
        ratios.setdefault(key, default)


def _as_multiple(ratio: object) -> str:
    """Return a stored drift ratio as text such as "1.25x", or "-" if it is not a number."""
    return f"{ratio:.2f}x" if isinstance(ratio, float) else "-"
