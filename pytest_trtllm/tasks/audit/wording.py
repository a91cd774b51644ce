"""The sentences and the stored record that describe a suspect."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...core.parts import CHANNELS, DAMAGE, GAINS, Part
from ...core.statistics.audit import SuspectStats
from .search import GAIN_CONFIDENCE
from .sensitivity import percent
from .suspects import Suspect

# The field's words for the matrices of a Llama, whose names most families share.
_PROJECTIONS = {
    "self_attn.q_proj": "query",
    "self_attn.k_proj": "key",
    "self_attn.v_proj": "value",
    "self_attn.o_proj": "output",
    "mlp.gate_proj": "gate",
    "mlp.up_proj": "up",
    "mlp.down_proj": "down",
}


def where(parts: Sequence[Part]) -> str:
    """Return the place and names of parts with one effect: "layer 12, down or up projection"."""
    names = [part.name for part in parts]
    if all(name in _PROJECTIONS for name in names):
        words = sorted(_PROJECTIONS[name] for name in names)
        return f"{parts[0].place}, {' or '.join(words)} projection"
    return f"{parts[0].place}, {' or '.join(sorted(names))}"


def describe(suspect: Suspect) -> str:
    """Return a sentence that says where a suspect is, how large, and how much it explains."""
    explains = f"which explains {percent(suspect.share)} of the error"
    if suspect.probe:
        return suspect.probe.sentence() or f"{suspect.probe.probe.title}, {explains}"
    if suspect.kind in GAINS:
        effect = f"acts like {_gain_with_interval(suspect)}"
    elif suspect.kind == DAMAGE:
        effect = "has wrong weights, and not just a wrong scale"
    elif suspect.kind == CHANNELS:
        effect = "some of its output channels are lost or have the wrong scale"
    else:
        effect = f"its inputs act as if rounded to {suspect.kind}"
    return f"{where(suspect.parts)}: {effect}, {explains}"


def _gain_with_interval(suspect: Suspect) -> str:
    """Return "1.22 times what it should be", with its interval, which is rounded outwards."""
    gain = 1 + suspect.size
    digits = 2 if abs(suspect.size) >= 0.05 else 3
    steps = 10**digits
    low = math.floor((gain - suspect.margin) * steps) / steps
    high = math.ceil((gain + suspect.margin) * steps) / steps
    # Adding zero turns the -0.0 of a lost head into 0.0.
    shown = round(gain, digits) + 0.0
    interval = f"{GAIN_CONFIDENCE:.0%} interval {low:.{digits}f} to {high:.{digits}f}"
    return f"{shown:.{digits}f} times what it should be ({interval})"


def to_record(suspect: Suspect) -> SuspectStats:
    """Return the record in which a verdict stores a suspect."""
    return SuspectStats(
        kind=suspect.kind,
        place=suspect.parts[0].place if suspect.parts else "every layer",
        names=[suspect.probe.name] if suspect.probe else [part.name for part in suspect.parts],
        size=float(f"{suspect.size:.5g}"),
        margin=float(f"{suspect.margin:.3g}"),
        share=round(suspect.share, 5),
        t=round(suspect.t, 1),
        significant=suspect.is_significant,
    )
