"""The gate for several separate properties, each of which holds or is broken."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.verdict import INCONCLUSIVE, PASSED, REGRESSION, Finding
from .rules import Rule, apply

HELD = "held"
BROKEN = "broken"
UNCHECKED = "not checked"


@dataclass(frozen=True)
class Part:
    """A part has only `HELD` if the engine was in a situation in which it could have broken.

    It is not `required` if the model itself never gets into that situation.
    """

    status: str
    note: str
    required: bool = True


Parts = Mapping[str, Part]
# What is wrong with one sample, or else whether something could have been.
Found = str | bool
Test = Callable[[Any], Found]


def part(held: str, unchecked: str) -> Callable[[Test], Callable[[Iterable[Any]], Part]]:
    """Turns a test of one named sample into a part of many. `held` gets their count for "{}"."""

    def tally(test: Test, samples: Iterable[Any]) -> Part:
        count = 0
        for sample in samples:
            if isinstance(found := test(sample), str):
                return Part(BROKEN, f"{sample.name} {found}")
            count += found
        return Part(HELD, held.format(count)) if count else Part(UNCHECKED, unchecked)

    return lambda test: partial(tally, test)


def left_out(names: Any, known: Collection[str]) -> Sequence[str]:
    """The setting `leave_out`, checked."""
    if not isinstance(names, list | tuple):
        raise ConfigError(f"leave_out is {names!r}; give a list of parts")
    check.known_keys(names, known, "part")
    return names


def _named(parts: Parts, status: str) -> list[str]:
    return [name for name, part in parts.items() if part.status == status]


def _broken(parts: Parts) -> str | None:
    names = _named(parts, BROKEN)
    return f"broken: {', '.join(names)}; {parts[names[0]].note}" if names else None


def _unchecked(parts: Parts) -> str | None:
    names = ", ".join(name for name in _named(parts, UNCHECKED) if parts[name].required)
    advice = f"to go without, give the suite the setting leave_out: [{names}]"
    return f"not checked: {names}; {advice}" if names else None


def _held(parts: Parts) -> str | None:
    held, unchecked = _named(parts, HELD), _named(parts, UNCHECKED)
    rest = f"; not checked: {', '.join(unchecked)}" if unchecked else ""
    return f"{len(held)} of {len(parts)} parts held{rest}" if held else None


RULES = (
    Rule("broken", REGRESSION, _broken, "A part is broken", final=True),
    Rule("unchecked", INCONCLUSIVE, _unchecked, "A required part could not be checked"),
    Rule("held", PASSED, _held, "A part has held"),
)


def judge(every: Parts, leave_out: Sequence[str] = ()) -> list[Finding]:
    parts = {name: part for name, part in every.items() if name not in leave_out}
    worst_first = [name for status in (BROKEN, UNCHECKED, HELD) for name in _named(parts, status)]
    # The summary has told of the first that is broken.
    rest = worst_first[bool(_named(parts, BROKEN)) :]
    lines = [f"{name} {parts[name].status}: {parts[name].note}" for name in rest]
    lines += [f"left out: {', '.join(leave_out)}"] if leave_out else []
    shown = f"{len(_named(parts, HELD))} of {len(parts)} parts held", "-"
    statuses = {name: part.status for name, part in parts.items()}
    return [*apply(RULES, parts), Finding("", lines, data={"parts": statuses}, shown=shown)]
