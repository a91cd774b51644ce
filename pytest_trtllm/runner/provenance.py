"""Where and with what something ran, and what differs between two such records.

None of it is part of a key, and a stored record may lack any of it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timezone
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from ..core.frozen import changed_fields, digest, thaw
from ..core.llm import EngineInfo
from ..core.spec import LIMITS, LLMSpec, short_name
from ..formats.llm_options import SPELLINGS
from ..report.redaction import HIDDEN, redacted
from ..report.results import plain

_CONFIGURED = ("flow", "tp", "pp", "ep", "max_beam_width", "lora", "server", "warmup", *LIMITS)
_COMPARED = (
    "backend", "device", "driver", "precision", "model files", "checkpoint files", "reference",
)  # fmt: skip


def provenance(
    info: EngineInfo, spec: LLMSpec | None = None, driver: str | None = None
) -> dict[str, Any]:
    """The oracle has no `spec`, as none of its options apply to it."""
    versions = dict(info.versions)
    with suppress(PackageNotFoundError):
        versions["pytest-trtllm"] = version("pytest-trtllm")
    made = {
        "date": datetime.now(timezone.utc).date().isoformat(),
        "backend": info.backend,
        "device": info.device,
        "driver": driver,
        "precision": str(info.precision),
        "versions": versions,
    }
    if spec is None:
        return made
    given = {name: value for name, value in changed_fields(spec).items() if name in _CONFIGURED}
    if spec.checkpoint:
        given["checkpoint"] = short_name(spec.checkpoint)
    if spec.url or spec.server:
        # Rows with different servers may run different builds, and all other rows run one.
        made["server"] = digest([spec.url, spec.server], 8)
    options = without_secrets({**spec.options, **given})
    return {**made, "options": options, "settings": without_secrets(info.settings)}


def without_secrets(value: Any, name: str = "") -> Any:
    """Plain JSON, with HIDDEN for each value that looks like a secret or is named like one."""
    value = plain(value)
    if value is None or isinstance(value, bool):
        return value
    # A number is seldom a secret, and often has "token" in its name.
    names = [name] if isinstance(value, int | float) else [name, *re.split(r"[\W_]+", name)]
    if any(redacted(f"{word}=x") != f"{word}=x" for word in names):
        return HIDDEN
    if isinstance(value, dict):
        return {redacted(key): without_secrets(item, key) for key, item in value.items()}
    if isinstance(value, list):
        # In a command, a flag names the word after it.
        flags = [word if isinstance(word, str) and word[:1] == "-" else "" for word in value]
        return [
            without_secrets(item, "" if "=" in flag else flag)
            for flag, item in zip(["", *flags], value, strict=False)
        ]
    return HIDDEN if isinstance(value, str) and redacted(value) != value else value


def changes(then: Mapping[str, Any], now: Mapping[str, Any], most: int | None = 20) -> list[str]:
    """Each as "name: old -> new". What either record lacks is not compared."""
    old = {name: then[name] for name in _COMPARED if name in then and name in now}
    new = {name: now[name] for name in old}
    sections = ["versions", "options"]
    if then.get("backend") == now.get("backend"):
        sections.append("settings")
    if then.get("oracle") == "transformers":
        then = {**then, "options": {}}
        # It is always float32, so another precision is no change.
        old["precision"] = new["precision"] = None
    for section in sections:
        if all(isinstance(record.get(section), Mapping) for record in (then, now)):
            for found, record in ((old, then), (new, now)):
                for name, value in flattened(thaw(record[section])):
                    found.setdefault(SPELLINGS.get(name, name), value)
    shown = {name: (_shown(old, name), _shown(new, name)) for name in {**old, **new}}
    lines = [redacted(f"{name}: {a} -> {b}") for name, (a, b) in shown.items() if a != b]
    return [*lines[:most], f"and {len(lines) - most} more"] if most and lines[most:] else lines


def since(what: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The lines that a failure ends with. `what` is the reference or the baseline."""
    found = changes(then, now)
    title = f"{what} of {then['date']}" if "date" in then else what
    needed = ["driver"] if then.get("oracle") == "transformers" else ["driver", "options"]
    if lacking := [name for name in needed if name not in then and now.get(name) is not None]:
        title += f", which did not keep its {' or '.join(lacking)}"
    if not found:
        return [redacted(f"nothing recorded has changed since the {title}")]
    return [redacted(f"changed since the {title}:"), *(f"  {change}" for change in found)]


def flattened(values: Mapping[str, Any], at: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{at}{name}.")
        else:
            yield f"{at}{name}", value


def _shown(values: Mapping[str, Any], name: str) -> str:
    if name not in values:
        return "unset"
    value = values[name]
    return value if isinstance(value, str) else "none" if value is None else json.dumps(value)
