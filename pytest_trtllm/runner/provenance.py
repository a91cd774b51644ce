"""Records of where and with what an engine or the oracle ran, and the differences between two.

None of it is part of a reference's key, and a stored record may lack any entry.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timezone
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from ..core.frozen import changed_fields, digest, thaw
from ..core.llm import EngineInfo
from ..core.spec import LIMITS, LLMSpec, short_name
from ..formats.llm_options import SPELLINGS
from ..report.redaction import redacted, without_secrets

_PLUGIN = "pytest-trtllm"
# The fields of a spec that are recorded among its options.
_CONFIGURED = ("flow", "tp", "pp", "ep", "max_beam_width", "lora", "server", "warmup", *LIMITS)
# The top-level entries of a record that are compared with another record's.
_COMPARED = (
    "backend", "device", "driver", "precision", "model files", "checkpoint files", "reference",
)  # fmt: skip


def provenance(
    info: EngineInfo, spec: LLMSpec | None = None, driver: str | None = None
) -> dict[str, Any]:
    """Return a JSON record of today's date and an engine's device, versions and options.

    Secrets are masked. The oracle has no `spec`, as none of a spec's options apply to it.
    """
    versions = dict(info.versions)
    with suppress(PackageNotFoundError):
        versions[_PLUGIN] = version(_PLUGIN)
    record = {
        "date": datetime.now(timezone.utc).date().isoformat(),
        "backend": info.backend,
        "device": info.device,
        "driver": driver,
        "precision": str(info.precision),
        "versions": versions,
    }
    if spec is None:
        return record
    configured = {
        name: value for name, value in changed_fields(spec).items() if name in _CONFIGURED
    }
    if spec.checkpoint:
        configured["checkpoint"] = short_name(spec.checkpoint)
    if spec.url or spec.server or spec.launcher:
        # Rows with different servers or launchers may run different builds, and all others run one.
        # A launcher's words are not recorded, as they often carry a container's secrets.
        record["server"] = digest([spec.url, spec.server, *spec.launcher], 8)
    options = without_secrets({**spec.options, **configured})
    return {**record, "options": options, "settings": without_secrets(info.settings)}


def changes(then: Mapping[str, Any], now: Mapping[str, Any], most: int | None = 20) -> list[str]:
    """Return a line "name: old -> new" for each value that differs between two provenance records.

    What either record lacks is not compared. After `most` lines, one more counts the rest.
    """
    old = {name: then[name] for name in _COMPARED if name in then and name in now}
    new = {name: now[name] for name in old}
    sections = ["versions", "options"]
    if then.get("backend") == now.get("backend"):
        sections.append("settings")
    if then.get("oracle") == "transformers":
        # The oracle has no options. It is always float32, so another precision is no change.
        then = {**then, "options": {}}
        old["precision"] = new["precision"] = None
    for section in sections:
        if isinstance(then.get(section), Mapping) and isinstance(now.get(section), Mapping):
            _add_section(old, then[section])
            _add_section(new, now[section])
    lines = []
    for name in {**old, **new}:
        before, after = _value_text(old, name), _value_text(new, name)
        if before != after:
            lines.append(redacted(f"{name}: {before} -> {after}"))
    if most and len(lines) > most:
        return [*lines[:most], f"and {len(lines) - most} more"]
    return lines


def _add_section(values: dict[str, Any], section: Mapping[str, Any]) -> None:
    """Add a nested section's entries to `values` by dotted name, keeping any that are there."""
    for name, value in flattened(thaw(section)):
        values.setdefault(SPELLINGS.get(name, name), value)


def describe_changes(what: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return the lines of a failure's message that list what changed between two records.

    `what` is the word "reference" or "baseline", for the one that `then` is the provenance of.
    """
    title = f"{what} of {then['date']}" if "date" in then else what
    if then.get("oracle") == "transformers":
        # The oracle is not an earlier run of the engine, so these are nothing to undo. Nor is it
        # news that the engine is another program, on another device.
        lines = []
        if isinstance(options := now.get("options"), dict) and options:
            values = dict(flattened(options))
            listing = ", ".join(f"{name}={_value_text(values, name)}" for name in values)
            lines.append(redacted(f"the engine ran with these options: {listing}"))
        if versions := changes(_shared_versions(then, now), _shared_versions(now, then)):
            heading = f"versions that differ from those that recorded the {title}:"
            lines += [redacted(heading), *(f"  {line}" for line in versions)]
        return lines
    lines = changes(then, now)
    if not lines:
        return [redacted(f"nothing recorded has changed since the {title}")]
    return [redacted(f"changed since the {title}:"), *(f"  {line}" for line in lines)]


def _shared_versions(record: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """Return a record with only its versions of the packages that `other` has too.

    This plugin's own version is left out, as it is no part of the engine.
    """
    versions, other_versions = record.get("versions"), other.get("versions")
    if not (isinstance(versions, Mapping) and isinstance(other_versions, Mapping)):
        return {}
    shared = [name for name in versions if name in other_versions and name != _PLUGIN]
    return {"versions": {name: versions[name] for name in shared}}


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of nested dicts with its dotted name, as in ("kv_cache.dtype", "fp8")."""
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _value_text(values: Mapping[str, Any], name: str) -> str:
    """Return the value of `name` as text for a message, or "unset" if `values` lacks it."""
    if name not in values:
        return "unset"
    value = values[name]
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value)
