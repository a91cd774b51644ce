"""The derived markers: tp2, pp1, gpus4, the dtype and the suite's name."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import pytest

from ..tasks.suites import ALIASES, SUITES

if TYPE_CHECKING:
    from ..runner.cases import Case

_DERIVED = re.compile(r"(tp|pp|ep|gpus)[1-9]\d*|b?float(16|32)")
_REGISTERED = pytest.StashKey[set[str]]()


def register_known(config: pytest.Config, names: Iterable[str]) -> None:
    """Strict runs refuse a name that is not registered, in -m as on a test."""
    registered = config.stash.setdefault(_REGISTERED, set())
    for name in set(names) - registered:
        if _DERIVED.fullmatch(name) or name in SUITES or name in ALIASES:
            config.addinivalue_line("markers", f"{name}: derived by pytest-trtllm")
            registered.add(name)


def add(item: pytest.Item, case: Case) -> None:
    spec = case.spec
    names = [f"tp{spec.tp}", f"pp{spec.pp}", f"ep{spec.ep}", f"gpus{spec.world_size}"]
    if spec.dtype != "auto":
        names.append(spec.dtype)
    if case.suite:
        names += [case.suite, *(alias for alias, suite in ALIASES.items() if suite == case.suite)]
    register_known(item.config, names)
    for name in names:
        item.add_marker(name)
    # With every keyword filled in, since -m "parallel(tp=1)" compares only those written.
    item.add_marker(pytest.mark.parallel(tp=spec.tp, pp=spec.pp, ep=spec.ep))
