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

    Models with the same blind spots share a line. A model with a failure has none. Nor has a part
    of a run, such as a shard, as the other parts may test what it does not.
    """
    if run.absent_tests:
        return []
    results_by_model: dict[str, list[Result]] = {}
    for result in in_order(run.results):
        results_by_model.setdefault(result.model, []).append(result)
    models_by_spots: dict[tuple[BlindSpot, ...], list[str]] = {}
    for model, results in results_by_model.items():
        has_passed = all(result.status in NON_FAILING_STATUSES for result in results)
        if has_passed and (spots := _common_blind_spots(results)):
            models_by_spots.setdefault(tuple(spots), []).append(model)
    return [_text(short_list(models, 3), spots) for spots, models in models_by_spots.items()]


def _common_blind_spots(results: Iterable[Result]) -> list[BlindSpot]:
    """Return the blind spots that, within each group, all the checks with that group have."""
    common: dict[str, Sequence[BlindSpot]] = {}
    for result in results:
        record = intact_record(BlindSpots, result.data) if result.judged else None
        for group, spots in record.unseen.items() if record else ():
            common[group] = [spot for spot in common.get(group, spots) if spot in spots]
    return [spot for spots in common.values() for spot in spots]


def _text(models: str, spots: Sequence[BlindSpot]) -> str:
    """Return a sentence on what other suites would test, and one on what rounding could hide."""
    sentences = []
    if untested := [f"{subject} (suite {suite})" for subject, suite in spots if suite]:
        sentences.append(f"Not tested on {models}: {', '.join(untested)}.")
    if hidden := [subject for subject, suite in spots if not suite]:
        start = "Rounding could also hide" if untested else f"On {models}, rounding could hide"
        sentences.append(f"{start} {listed(hidden, 'or')}, unless the engine runs in float32.")
    return " ".join(sentences)
