"""What the fits of the probes say: the fault's name, or how small a one would have been seen."""

from __future__ import annotations

from ...core.probes import PROBES
from ...core.verdict import ADVICE, Finding
from ...gates.rules import note
from .comparison import Comparison
from .direction import packed

_LOCATE = "no known fault fits, so look for the layer with: pytest-trtllm locate"


def limits(run: Comparison) -> dict[str, float]:
    """By probe, the size that fails. The probes share a third of what the size tests have."""
    fits = run.direction.fits if run.direction else {}
    return {n: fit.limit(PROBES[n].least, run.alpha / 3 / len(fits)) for n, fit in fits.items()}


def _over(run: Comparison) -> dict[str, float]:
    """The probes that fail, with how many times their limit; the best fit first."""
    fits = run.direction.fits if run.direction else {}
    times = {name: abs(fits[name].size) / limit for name, limit in limits(run).items()}
    return {n: times[n] for n in sorted(fits, key=lambda n: fits[n].left) if times[n] > 1}


def _finding(run: Comparison, summary: str, times: float, **data: str) -> Finding:
    """Where the size of the drift is within its limit, the table shows what failed instead."""
    if run.ratios.typical > run.ratios.limit:
        return Finding(summary, data=data)
    seen = f"fault: {PROBES[data['fault']].title}" if data else "one-sided drift"
    return Finding(summary, measured=times, limit=1.0, data=data, shown=(seen, "-"))


def named(run: Comparison) -> Finding | None:
    if not run.direction or not (over := _over(run)):
        return None
    name, fits = next(iter(over)), run.direction.fits
    best = fits[name].left == min(fit.left for fit in fits.values())
    sentence = PROBES[name].sentence(run.direction.numbers[name], fits[name].size)
    if not best or not sentence or not run.direction.residuals.explains(fits[name]):
        return None
    since = ", if the baseline was right" * run.has_baseline
    return _finding(run, sentence + since, over[name], fault=name)


def unnamed(run: Comparison) -> Finding | None:
    if not (over := _over(run)) or named(run):
        return None
    summary = "token probabilities are off in the same direction across requests, unlike rounding"
    return _finding(run, summary, max(over.values()))


def figures(run: Comparison, failed: bool) -> list[Finding]:
    if not (direction := run.direction):
        return []
    failing, fits = limits(run), direction.fits
    seen = {n: PROBES[n].seen(limit) for n, limit in failing.items()}
    unseen = ", ".join(PROBES[name].title for name in seen if not seen[name])
    dropped = ", ".join(PROBES[name].title for name in direction.dropped)
    errors = ", ".join(filter(None, seen.values()))
    lines = [
        errors and f"errors that would have been seen: {errors}",
        unseen and f"could go unseen: {unseen}",
        dropped and f"not looked for, as healthy runs move that way too: {dropped}",
    ]
    sizes = {n: [float(f"{x:.4g}") for x in (f.size, f.error, failing[n])] for n, f in fits.items()}
    values = [packed(values) for values in direction.residuals.values]
    residuals = {"values": values, "dtype": run.precision.lowest, "runs": 1 + run.has_baseline}
    advice = [Finding(_LOCATE, kind=ADVICE)] if failed and not named(run) else []
    return [note(*([] if failed else lines), probes=sizes, residuals=residuals), *advice]
