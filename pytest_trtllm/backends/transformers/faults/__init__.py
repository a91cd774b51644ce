"""Planted faults: the proof that a gate can fail. The option `fault: NAME` plants one."""

from __future__ import annotations

from ....core import validation as check
from ..engine import Engine
from . import decoding, sharding, weights

FAULTS = {**weights.FAULTS, **decoding.FAULTS, **sharding.FAULTS}


def plant(name: str, engine: Engine) -> None:
    check.one_of("fault", name, FAULTS)
    FAULTS[name](engine)
