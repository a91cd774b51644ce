"""A test's markers: reading those that were written, and deriving tp2, gpus4 and their like."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pytest

from ..core import validation as check
from ..core.errors import ConfigError
from ..tasks.suites import ALIASES, SUITES

if TYPE_CHECKING:
    from .state import PlannedTest

_LAYOUT = ("tp", "pp", "ep")
_OUR_MARKERS = ("accuracy", "llm", "parallel", "trtllm_suite")
# How similar an unknown marker must be to one of ours, from 0 to 1, to count as a typo of it.
_TYPO_LIKENESS = 0.75
_DERIVED = re.compile(r"(tp|pp|ep|gpus)[1-9]\d*|b?float(16|32)")
_LIKE_DERIVED = re.compile(r"(tp|pp|ep|gpus?|b?float|fp|bf|dtype|checkpoint|model)[_\d]*", re.I)


def register_known(config: pytest.Config, names: Iterable[str]) -> None:
    """Register as pytest markers those `names` that we derive, such as tp2 or a suite's name.

    Strict runs refuse a name that is not registered, both in -m and on a test.
    """
    for name in names:
        line = f"{name}: derived by pytest-trtllm"
        is_ours = _DERIVED.fullmatch(name) or name in SUITES or name in ALIASES
        if is_ours and line not in config.getini("markers"):
            config.addinivalue_line("markers", line)


def marker_keys(item: pytest.Item) -> dict[str, Any]:
    """Return the merged keys of a test's `llm` and `parallel` markers. The closest marker wins."""
    # Late, as any project's -m loads this module.
    from ..formats.specs import field_name

    keys: dict[str, Any] = {}
    for mark in reversed(list(item.iter_markers())):
        if mark.name == "llm":
            if len(mark.args) > 1:
                raise ConfigError("the llm marker takes the model, and then only keywords")
            if mark.args:
                keys["model"] = mark.args[0]
            keys |= {field_name(key): value for key, value in mark.kwargs.items()}
        elif mark.name == "parallel":
            if mark.args:
                raise ConfigError("the parallel marker takes only keywords: parallel(tp=2)")
            check.known_keys(mark.kwargs, _LAYOUT, "keyword of parallel")
            keys |= mark.kwargs
        elif not _DERIVED.fullmatch(mark.name):
            _check_spelling(item.config, mark.name)
    return keys


def _check_spelling(config: pytest.Config, name: str) -> None:
    """Raise ConfigError for an unregistered marker that looks like a typo of one of ours."""
    if any(re.match(rf"{re.escape(name)}\b", line) for line in config.getini("markers")):
        return
    suggestion = check.nearest(name, _OUR_MARKERS, _TYPO_LIKENESS)
    if suggestion or _LIKE_DERIVED.fullmatch(name):
        raise ConfigError(
            f"the marker {name} is unknown and does nothing. Did you mean "
            f"{suggestion or 'a keyword of llm(...)'}? If it is your own, register it under "
            "`markers`"
        )


def derive(item: pytest.Item, planned: PlannedTest) -> None:
    """Add the markers that follow from a test's configuration, such as tp2, float16 or drift.

    Raise ConfigError if the user wrote such a marker and it is untrue, as -m would select by it.
    """
    from ..formats.llm_options import checked_field

    case = planned.case
    fields = vars(case.spec) if case else planned.marked
    sizes = {name: checked_field(name, fields.get(name) or 1, name) for name in _LAYOUT}
    dtype = checked_field("dtype", fields.get("dtype") or "auto", "dtype")
    names = [f"{name}{size}" for name, size in sizes.items()]
    names.append(f"gpus{sizes['tp'] * sizes['pp']}")
    if dtype != "auto":
        names.append(dtype)
    for mark in item.iter_markers():
        if _DERIVED.fullmatch(mark.name) and mark.name not in names:
            raise ConfigError(
                f"the marker {mark.name} sets nothing, and the test would run as {' '.join(names)}"
                '; write parallel(tp=2) or llm(dtype="float16"), from which such markers follow'
            )
    if case:
        names += [name for name in (*SUITES, *ALIASES) if ALIASES.get(name, name) == case.suite]
        register_known(item.config, names)
        for name in names:
            item.add_marker(name)
        # With every keyword filled in, since -m "parallel(tp=1)" compares only those written.
        item.add_marker(pytest.mark.parallel(**sizes))
