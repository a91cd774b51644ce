"""The order in which groups of tests start."""

from __future__ import annotations

from collections.abc import Mapping
from statistics import fmean


def start_order(
    widths: Mapping[str, int], durations: Mapping[str, float], *, accepting: bool = False
) -> list[str]:
    """Wide groups first, as narrow ones fill the gaps that they leave; then long before short.

    While accepting, narrow ones come first instead: they set the baselines.
    """
    known = [durations[group] for group in widths if group in durations]
    usual = fmean(known) if known else 0.0
    sign = 1 if accepting else -1
    return sorted(widths, key=lambda group: (sign * widths[group], -durations.get(group, usual)))
