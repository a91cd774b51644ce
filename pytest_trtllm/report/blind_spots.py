"""The line that says what a pass could not have seen, and which suite would."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..core.statistics.blind_spots import BlindSpot, BlindSpots
from ..core.statistics.record import intact_record
from ..core.validation import listed
from ..core.verdict import Result
from .results import NON_FAILING_STATUSES, RunResults
from .run_status import in_order
from .wording import short_list


def lines(run: RunResults) -> list[str]:
    """Return a line on each model that passed, with the faults that none of its checks would show.

    Models with the same blind spots share a line. A model with a failure has none.
    """
    results_by_model: dict[str, list[Result]] = {}
    for result in in_order(run.results):
        results_by_model.setdefault(result.model, []).append(result)
    models_by_text: dict[str, list[str]] = {}
    for model, results in results_by_model.items():
        has_passed = all(result.status in NON_FAILING_STATUSES for result in results)
        if has_passed and (text := _text(_common_blind_spots(results))):
            models_by_text.setdefault(text, []).append(model)
    return [f"On {short_list(models, 3)}, {text}" for text, models in models_by_text.items()]


def _common_blind_spots(results: Iterable[Result]) -> list[BlindSpot]:
    """Return the blind spots that, within each group, all the checks with that group have."""
    common: dict[str, Sequence[BlindSpot]] = {}
    for result in results:
        record = intact_record(BlindSpots, result.data) if result.judged else None
        for group, spots in record.unseen.items() if record else ():
            common[group] = [spot for spot in common.get(group, spots) if spot in spots]
    return [spot for spots in common.values() for spot in spots]


def _text(spots: Sequence[BlindSpot]) -> str:
    """Return sentences on the faults and on what would catch them, or "" if there are none."""
    fault_by_suite = {remedy: fault for fault, remedy in spots if remedy.isidentifier()}
    faults_by_remedy: dict[str, list[str]] = {}
    for fault, remedy in spots:
        if remedy not in fault_by_suite:
            faults_by_remedy.setdefault(remedy, []).append(fault)
    sentences = []
    if fault_by_suite:
        suites = "the suites" if len(fault_by_suite) > 1 else "the suite"
        sentences.append(
            f"{listed(fault_by_suite.values(), 'or')}. For that, add {suites} "
            f"{listed(fault_by_suite)}."
        )
    for remedy, faults in faults_by_remedy.items():
        sentences.append(f"{listed(faults, 'or')}. That needs {remedy}.")
    if not sentences:
        return ""
    return "this run could have missed " + " It could also have missed ".join(sentences)
