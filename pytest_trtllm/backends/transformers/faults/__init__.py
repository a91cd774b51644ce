"""Planted faults: known bugs that prove that a check can fail. The option `fault: NAME` plants one.

Each public function or class defined in `batches`, `caches`, `decoding`, `layers` or `model`
is a fault: `lost_head` is lost-head, and `BadRow` is bad-row. A function damages the model. A class
is mixed into the part of the engine that it extends. `images` and `audio` each list their own.
"""

from __future__ import annotations

import re
from typing import Any

from ....core import validation as check
from ....core.errors import Unsupported
from ..blocks import BlockPool
from ..engine import Engine
from ..lora.slots import AdapterCache
from ..paging import PagedEngine
from . import audio, batches, caches, decoding, images, layers, model

FAULTS = {
    re.sub(r"_|\B(?=[A-Z])", "-", name).lower(): fault
    for module in (batches, caches, decoding, layers, model)
    for name, fault in vars(module).items()
    if not name.startswith("_") and getattr(fault, "__module__", None) == module.__name__
}


def plant(name: str, engine: Engine) -> None:
    """Damage the engine, for good, with the fault of this name.

    Raise Unsupported if the engine or its model lacks the part that the fault is in.
    """
    check.one_of("fault", name, {*FAULTS, *images.FAULTS, *audio.FAULTS})
    for module in (images, audio):
        if name in module.FAULTS:
            module.plant(name, engine)
            return
    fault = FAULTS[name]
    if isinstance(fault, type):
        mix_in(fault, engine)
    else:
        fault(engine.model)


def mix_in(fault: Any, engine: Engine) -> None:
    """Make the methods of the class `fault` override those of the engine's part that it extends.

    That is its batch, sampler or continuation class, its adapter slots, its block pool or the
    engine itself. The part keeps its own class as a base, so faults can be combined.
    """
    for attribute in ("batch_class", "sampler_class", "continuation_class"):
        current_class = getattr(engine, attribute)
        if issubclass(current_class, fault.__base__):
            setattr(engine, attribute, type(fault.__name__, (fault, current_class), {}))
            return
    target: object = engine
    if issubclass(fault, AdapterCache):
        if not engine.adapters:
            raise Unsupported("this fault needs room for adapters; set lora")
        target = engine.adapters
    elif issubclass(fault, BlockPool):
        if not isinstance(engine, PagedEngine) or not engine.pool.reuse:
            raise Unsupported(
                "this fault needs a prefix cache; set the option kv_cache_config.enable_block_reuse"
            )
        target = engine.pool
    target.__class__ = type(fault.__name__, (fault, type(target)), {})
