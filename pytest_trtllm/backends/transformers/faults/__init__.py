"""Planted faults: the proof that a gate can fail. The option `fault: NAME` plants one.

Each module here has a table, FAULTS, of functions that damage an engine.
"""

from __future__ import annotations

import pkgutil
from importlib import import_module

from ....core import validation as check
from ..engine import Engine


def plant(name: str, engine: Engine) -> None:
    modules = [import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)]
    faults = {name: fault for module in modules for name, fault in module.FAULTS.items()}
    check.one_of("fault", name, faults)
    faults[name](engine)
