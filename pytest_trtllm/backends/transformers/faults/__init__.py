"""Planted faults: the proof that a gate can fail. The option `fault: NAME` plants one.

Each public name of the modules here is a fault, as `lost_head` is lost-head and `BadRow` bad-row.
A function damages the model. A class is mixed into the part of the engine that it extends.
"""

from __future__ import annotations

import re

from ....core import validation as check
from ....core.errors import Unsupported
from ..blocks import BlockPool
from ..engine import Engine
from ..lora.slots import Slots
from ..paging import PagedEngine
from . import batches, caches, decoding, layers, model

FAULTS = {
    re.sub(r"_|\B(?=[A-Z])", "-", name).lower(): fault
    for module in (batches, caches, decoding, layers, model)
    for name, fault in vars(module).items()
    if not name.startswith("_") and getattr(fault, "__module__", None) == module.__name__
}


def plant(name: str, engine: Engine) -> None:
    check.one_of("fault", name, FAULTS)
    if isinstance(fault := FAULTS[name], type):
        mix_in(fault, engine)
    else:
        fault(engine.model)


def mix_in(fault: type, engine: Engine) -> None:
    for role in ("batch_class", "sampler_class", "continuation_class"):
        if issubclass(kind := getattr(engine, role), fault.__base__):  # type: ignore[arg-type]
            return setattr(engine, role, type(fault.__name__, (fault, kind), {}))
    part: object = engine
    if issubclass(fault, Slots) and not (part := engine.adapters):
        raise Unsupported("this fault needs room for adapters; set lora")
    if issubclass(fault, BlockPool):
        if not isinstance(engine, PagedEngine) or not engine.pool.reuse:
            raise Unsupported(
                "this fault needs a prefix cache; set the option kv_cache_config.enable_block_reuse"
            )
        part = engine.pool
    part.__class__ = type(fault.__name__, (fault, type(part)), {})
