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
    from .state import Planned

_LAYOUT = ("tp", "pp", "ep")
_DERIVED = re.compile(r"(tp|pp|ep|gpus)[1-9]\d*|b?float(16|32)")
_LIKE_DERIVED = re.compile(r"(tp|pp|ep|gpus?|b?float|fp|bf|dtype|checkpoint|model)[_\d]*", re.I)


def register_known(config: pytest.Config, names: Iterable[str]) -> None:
    """Strict runs refuse a name that is not registered, in -m as on a test."""
    for name in names:
        line = f"{name}: derived by pytest-trtllm"
        ours = _DERIVED.fullmatch(name) or name in SUITES or name in ALIASES
        if ours and line not in config.getini("markers"):
            config.addinivalue_line("markers", line)


def written(item: pytest.Item) -> dict[str, Any]:
    """The keys of the test's markers; a closer marker overrides a wider one."""
    # Late, as any project's -m loads this module.
    from ..formats.specs import field_name

    found: dict[str, Any] = {}
    for mark in reversed(list(item.iter_markers())):
        if mark.name == "llm":
            if len(mark.args) > 1:
                raise ConfigError("the llm marker takes the model, and then only keywords")
            found |= dict(zip(["model"], mark.args, strict=False))
            found |= {field_name(key): value for key, value in mark.kwargs.items()}
        elif mark.name == "parallel":
            if mark.args:
                raise ConfigError("the parallel marker takes only keywords: parallel(tp=2)")
            check.known_keys(mark.kwargs, _LAYOUT, "keyword of parallel")
            found |= mark.kwargs
        elif not _DERIVED.fullmatch(mark.name):
            _check_spelling(item.config, mark.name)
    return found


def _check_spelling(config: pytest.Config, name: str) -> None:
    if any(re.match(rf"{re.escape(name)}\b", line) for line in config.getini("markers")):
        return
    meant = check.nearest(name, ("accuracy", "llm", "parallel", "trtllm_suite"), 0.75)
    if meant or _LIKE_DERIVED.fullmatch(name):
        raise ConfigError(
            f"the marker {name} is unknown and does nothing. Did you mean "
            f"{meant or 'a keyword of llm(...)'}? If it is your own, register it under `markers`"
        )


def derive(item: pytest.Item, planned: Planned) -> None:
    """One that was written by hand must be true, as -m would select by it."""
    from ..formats.llm_options import checked_field

    case = planned.case
    given = vars(case.spec) if case else planned.marked
    sizes = {name: checked_field(name, given.get(name) or 1, name) for name in _LAYOUT}
    dtype = checked_field("dtype", given.get("dtype") or "auto", "dtype")
    names = [*(f"{n}{size}" for n, size in sizes.items()), f"gpus{sizes['tp'] * sizes['pp']}"]
    names += [dtype] if dtype != "auto" else []
    for mark in item.iter_markers():
        if _DERIVED.fullmatch(mark.name) and mark.name not in names:
            raise ConfigError(
                f"the marker {mark.name} sets nothing, and the test would run as {' '.join(names)}"
                '; write parallel(tp=2) or llm(dtype="float16"), from which such markers follow'
            )
    if case:
        names += [n for n in (*SUITES, *ALIASES) if ALIASES.get(n, n) == case.suite]
        register_known(item.config, names)
        for name in names:
            item.add_marker(name)
        # With every keyword filled in, since -m "parallel(tp=1)" compares only those written.
        item.add_marker(pytest.mark.parallel(**sizes))
