"""Confirming how a server quantised its weights at load, before the oracle rounds them too."""

from __future__ import annotations

from dataclasses import replace

from ..core.capabilities import Capabilities
from ..pool.handles import PooledLLM


def confirm_rounding(llm: PooledLLM) -> None:
    """Replace the rounding that a server's deployment expects by the one that the server shows.

    That may be none, and the check then needs a baseline. This loads the server. Any other engine's
    rounding follows from its spec, so nothing loads.
    """
    if llm.deployment.rounding and Capabilities.of(llm.spec).is_server:
        llm.deployment = replace(llm.deployment, rounding=llm.info.rounding)
