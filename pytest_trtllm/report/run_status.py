"""The status of a run and of each result, in the words that every report uses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..core.backend_registry import is_server
from ..core.check_names import task_label
from ..core.statistics.findings import ReportTexts
from ..core.statistics.record import DamagedStatistics
from ..core.verdict import NO_TOKENS, OWN_ASSERTIONS, PASSED, RAN, RECORDED, REGRESSION, Result
from .results import NON_FAILING_STATUSES, RunResults
from .wording import counted, truncate

_HEADINGS = ("verdict", "model", "configuration", "task", "rule", "measured", "limit")
_MAX_FIGURE_LENGTH = 60
# The endings of the statuses that are nouns, and so have a plural.
_COUNTABLE = (REGRESSION, "error", "reference")
# Any other status is an error or is inconclusive, and has the rank 1.
_RANKS = {REGRESSION: 0, "waived": 2, "skipped": 3, RECORDED: 4, PASSED: 5, RAN: 6}


class _WeakEvidence(NamedTuple):
    """A level of evidence below top-k logprobs: its short label, and what it can miss."""

    label: str
    warning: str


_WEAK_EVIDENCE: dict[str | None, _WeakEvidence] = {
    "chosen": _WeakEvidence(
        "one logprob",
        "only the chosen token's logprob was compared, so a fault among the other tokens can pass",
    ),
    "tokens": _WeakEvidence(
        "tokens only",
        "no logprobs were compared, so a fault can pass unless it changes a token",
    ),
}


@dataclass(frozen=True)
class RunStatus:
    """The outcome that heads a report. Its texts quote no result, so they need no escaping.

    `tone` is "good", "bad" or "neutral", and selects the colour and the icon.
    """

    tone: str
    headline: str
    explanation: str


def overall_status(run: RunResults) -> RunStatus:
    """Return the overall status of a run, whose tone is "bad" exactly if the run has failed.

    The explanation also counts the checks that had weaker evidence than top-k logprobs.
    """
    status = _basic_status(run)
    explanation = status.explanation
    levels = Counter(report_texts(result).evidence for result in run.results)
    for level, (label, warning) in _WEAK_EVIDENCE.items():
        if levels[level]:
            checks = counted(levels[level], "check")
            explanation += f" {checks} had weaker evidence ({label}): {warning}."
    headline = f"{status.headline} (judged again)" if run.limits else status.headline
    return RunStatus(status.tone, headline, explanation)


def _basic_status(run: RunResults) -> RunStatus:
    """Return a run's overall status, without the remarks on weaker evidence or judging again."""
    if not run.complete:
        return RunStatus(
            "bad",
            "INCOMPLETE",
            "This run is still going, was cut short, or lacks some of its jobs. It is not a pass.",
        )
    if run.empty and not run.has_failing_result:
        return RunStatus(
            "bad",
            "NOTHING COMPARED",
            "The run fails, because no accuracy check counted towards its verdict. "
            "A check that is skipped or waived does not count.",
        )
    counts = run.counts
    sentences = []
    if run.has_failing_result:
        if counts[REGRESSION]:
            sentences.append(f"{counted(counts[REGRESSION], 'check')} found a regression.")
        errors = sum(
            counts[status] for status in counts if status not in (*NON_FAILING_STATUSES, REGRESSION)
        )
        if own_failures := sum(result.failed_own_assertions for result in run.results):
            sentences.append(f"{counted(own_failures, 'test')} failed with {OWN_ASSERTIONS}.")
            errors -= own_failures
        if errors:
            sentences.append(f"{counted(errors, 'check')} had an error or an inconclusive verdict.")
        return RunStatus("bad", "FAILED", " ".join(sentences))
    if not run.compared_something:
        return RunStatus("neutral", "NOT TESTED", "This run says nothing about accuracy.")

    if counts[PASSED]:
        sentences.append(f"{counted(counts[PASSED], 'check')} passed.")
    if counts[RECORDED]:
        recorded = counted(counts[RECORDED], "check")
        sentences.append(f"{recorded} stored a new reference or baseline.")
    own_assertions = sum(result.passed_own_assertions for result in run.results)
    if own_assertions:
        tests = counted(own_assertions, "test")
        sentences.append(f"{tests} passed with {OWN_ASSERTIONS}, and used no reference.")
    if absent := run.absent_tests:
        sentences.append(
            f"{len(absent):,} of {len(run.planned):,} planned tests are not part of this run."
        )
        return RunStatus("neutral", "PARTIAL", " ".join(sentences))
    if counts[PASSED]:
        return RunStatus("good", "PASSED", " ".join(sentences))
    if counts[RECORDED]:
        return RunStatus("neutral", "RECORDED", " ".join(sentences))
    return RunStatus("good", f"PASSED ({OWN_ASSERTIONS})", " ".join(sentences))


def report_texts(result: Result) -> ReportTexts:
    """Return the texts that a result stores for reports, or a notice that they are damaged."""
    try:
        return ReportTexts.from_data(result.data)
    except DamagedStatistics as error:
        return ReportTexts(notices=[f"its stored data is damaged: {error}"])


def evidence_suffix(result: Result) -> str:
    """Return a label such as " (tokens only)" if the result has weaker evidence, or else ""."""
    weak_evidence = _WEAK_EVIDENCE.get(report_texts(result).evidence)
    return f" ({weak_evidence.label})" if weak_evidence else ""


def evidence_warning(result: Result) -> str:
    """Return what a check without top-k logprobs could have missed, or "" for any other check."""
    weak_evidence = _WEAK_EVIDENCE.get(report_texts(result).evidence)
    return weak_evidence.warning if weak_evidence else ""


def notices(run: RunResults) -> list[str]:
    """Return each distinct notice of the run, after the check's name if only one gave it."""
    tests_by_notice: dict[str, set[str]] = {}
    for result in in_order(run.results):
        for notice in report_texts(result).notices or ():
            tests_by_notice.setdefault(notice, set()).add(check_name(result))
    return [
        notice if len(tests) > 1 else f"{min(tests)}: {notice}"
        for notice, tests in tests_by_notice.items()
    ]


def tone(status: str) -> str:
    """Return "good" for a pass, "bad" for a status that fails the run, and else "neutral"."""
    if status not in NON_FAILING_STATUSES:
        return "bad"
    return "good" if status == PASSED else "neutral"


def status_text(result: Result) -> str:
    """Return the result's status, in capitals if it fails the run, and note weaker evidence.

    For a test that passed without a check, it says whether anything was generated.
    """
    if result.status == RAN and result.summary in (OWN_ASSERTIONS, NO_TOKENS):
        return result.summary
    status = result.status if result.status in NON_FAILING_STATUSES else result.status.upper()
    return status + evidence_suffix(result)


def in_order(results: Iterable[Result]) -> list[Result]:
    """Return the results sorted by model, configuration, task and test."""
    return sorted(
        results,
        key=lambda result: (
            result.model,
            result.configuration,
            task_label(result.task),
            result.case,
        ),
    )


def worst_first(results: Iterable[Result]) -> list[Result]:
    """Return the results with regressions first, then errors, then the harmless statuses."""
    return sorted(in_order(results), key=lambda result: _RANKS.get(result.status, 1))


def group_by_reason(results: Iterable[Result]) -> list[list[Result]]:
    """Group the results that have the same status and message, so that it is reported once."""
    groups: dict[tuple[str, ...], list[Result]] = {}
    for result in results:
        groups.setdefault((result.status, result.summary, *result.details), []).append(result)
    return list(groups.values())


def measured_and_limit(result: Result) -> list[str]:
    """Return the result's measured value and its limit as two short texts, with "-" for none."""
    shown = report_texts(result).shown
    if len(shown) == 2:
        return [truncate(text, _MAX_FIGURE_LENGTH) for text in shown]
    return ["-" if value is None else f"{value:.2f}" for value in (result.measured, result.limit)]


def rule_text(result: Result) -> str:
    """Return the name of the rule that kept a check from passing, or "" if there is none."""
    return truncate(report_texts(result).rule or "", _MAX_FIGURE_LENGTH)


def outcome_text(result: Result) -> str:
    """Return the few words that follow a check's task where there is no room for its whole row.

    They are the measurement of a check that gave a verdict, or else its rule or its status.
    """
    if result.status == RAN:
        return status_text(result)
    if not result.judged:
        return result.status
    measured, _ = measured_and_limit(result)
    if measured == "-":
        return rule_text(result) or result.status
    # Otherwise the task `drift` would read "drift drift 0.91x floor".
    return measured.removeprefix(f"{task_label(result.task).partition('-')[0]} ")


def check_name(result: Result) -> str:
    """Return what a sentence calls a result: the model, configuration and task of its row.

    A test that has no task, or no engine, goes by its own name.
    """
    if not result.model or not result.task:
        return result.case or result.test
    return " ".join(filter(None, row_names(result)))


def row_names(result: Result) -> tuple[str, str, str]:
    """Return what a table prints as the result's model, configuration and task.

    For a test that the user wrote, the task is the test's name with the task in brackets.
    """
    test_name = result.case.partition("::")[2]
    task = task_label(result.task)
    if test_name:
        task = f"{test_name} ({task})" if task else test_name
    return result.model or result.test, result.configuration, task


def headings(results: Iterable[Result]) -> list[str]:
    """Return the columns of a table of these results. It has one for rules only if any objected."""
    if any(map(rule_text, results)):
        return list(_HEADINGS)
    return [heading for heading in _HEADINGS if heading != "rule"]


def cells(result: Result) -> dict[str, str]:
    """Return the text of a result's row in each column that `headings` may name."""
    texts = status_text(result), *row_names(result), rule_text(result), *measured_and_limit(result)
    return dict(zip(_HEADINGS, texts, strict=True))


def engine_text(result: Result) -> str:
    """Return the result's backend and device, such as "transformers on cpu", or "" if none ran.

    A server's device already says what it is, as in "vllm server at URL".
    """
    if is_server(result.backend):
        return result.device
    return f"{result.backend} on {result.device}" if result.device else ""


def overview(run: RunResults) -> dict[str, str]:
    """Return the run's result counts, engines, cost, start time and new limits, by their labels."""
    counts = ", ".join(
        counted(count, status) if status.endswith(_COUNTABLE) else f"{count:,} {status}"
        for status, count in sorted(run.counts.items())
    )
    engines = sorted({engine_text(result) for result in run.results} - {""})
    tokens = sum(result.tokens for result in run.results)
    cost = f"{tokens:,} tokens"
    # Connecting to a server loads no model.
    backends = {result.backend for result in run.results if result.device}
    if not (backends and all(map(is_server, backends))):
        cost += f"; {counted(len(run.loads), 'model load')}"
    return {
        "Results": counts or "no results",
        "Engines": " and ".join(engines) or "no engine ran",
        "Cost": cost,
        "Started": run.started,
        "Judged again with": limits_text(run),
    }


def limits_text(run: RunResults) -> str:
    """Return the limits that the run was judged again with as flags, such as "--margin 2.0"."""
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in run.limits.items())
