"""The `selfcheck` command: which planted faults the selected suites catch in the user's model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import chain

from ..core import validation as check
from ..core.check_names import task_label
from ..core.pooling import EMBEDDING, RERANK
from ..core.verdict import PASSED, REGRESSION
from ..report.escapes import one_line
from ..report.wording import first_line
from ..runner.cases import Case
from ..runner.checker import Checker
from .fault_injection import ABSENT, FaultInjector, FaultTrial, embedded_spec, has_feature
from .faults import FAULTS, FAULTS_BY_KIND, IMAGE_FAULTS, Fault, faults_of

_CAUGHT = "caught"
_MISSED = "MISSED"
_NOT_APPLICABLE = "n/a"
_ALL_FAULTS = {fault.name: fault for fault in chain(*FAULTS_BY_KIND.values(), IMAGE_FAULTS, FAULTS)}
_NAME_WIDTH = max(map(len, _ALL_FAULTS))


def run_selfcheck(checker: Checker, cases: Sequence[Case], fault_names: Sequence[str] = ()) -> int:
    """Plant the named faults, or all, print which the cases catch, and return the exit status.

    That is 1 if no fault could be tried on some model, if a healthy engine is called a regression,
    or if a fault that was named is not caught.
    """
    check.known_keys(fault_names, _ALL_FAULTS, "fault")
    # What a gate can see depends on the model and its precision, and not on the layout.
    cases_by_model: dict[str, list[Case]] = {}
    for case in cases:
        spec = case.spec
        words = (spec.name, spec.dtype, spec.quantization, spec.kv_cache_dtype)
        cases_by_model.setdefault(" ".join(filter(None, words)), []).append(case)

    planter = FaultInjector(checker)
    succeeded = bool(cases_by_model)
    for model, model_cases in cases_by_model.items():
        _print(f"{model}, with faults planted in the transformers backend:")
        if not _check_model(planter, model_cases, fault_names):
            succeeded = False
    return 0 if succeeded else 1


def _check_model(planter: FaultInjector, cases: Sequence[Case], fault_names: Sequence[str]) -> bool:
    """Try each fault on one model's cases, print the outcomes, and return whether that succeeded.

    It succeeds if some fault could be tried, no case calls the healthy engine a regression, and
    each of the `fault_names` is caught. With no names, all faults of the model's kind are tried.
    """
    # A suite that fails a healthy engine would catch every fault, and show nothing by it.
    controls = [planter.trial(case, embedded_spec(case, None)) for case in cases]
    for trial in controls:
        if trial.status != PASSED:
            _print(f"  left out: {_case_name(trial.case)} with no fault is {_trial_text(trial)}")
    usable_cases = [trial.case for trial in controls if trial.status == PASSED]

    counts: Counter[str] = Counter()
    if usable_cases:
        deployment = planter.session.resolver.deployment(embedded_spec(usable_cases[0], None))
        of_model = {fault.name: fault for fault in faults_of(deployment)}
        for name in dict.fromkeys(fault_names or of_model):
            fault = of_model.get(name, _ALL_FAULTS[name])
            trials = list(planter.hunt(usable_cases, fault))
            outcome, reason = _classify(fault, usable_cases, trials)
            counts[outcome] += 1
            _print(f"  {outcome:7} {fault.name:{_NAME_WIDTH}}  {reason}")
    tried = counts[_CAUGHT] + counts[_MISSED]
    skipped = f"; {counts[_NOT_APPLICABLE]} do not apply" if counts[_NOT_APPLICABLE] else ""
    _print(f"  {counts[_CAUGHT]} of {tried} faults caught{skipped}")
    if not tried or any(trial.status == REGRESSION for trial in controls):
        return False
    return not fault_names or counts[_CAUGHT] == len(set(fault_names))


def _classify(fault: Fault, cases: Sequence[Case], trials: Sequence[FaultTrial]) -> tuple[str, str]:
    """Return "caught", "MISSED" or "n/a" for a fault's trials, and a reason or a next step."""
    if not trials:
        lacking = [
            need for need in fault.needs if not any(has_feature(case.spec, need) for case in cases)
        ]
        return _NOT_APPLICABLE, f"no configuration has {' and '.join(lacking or fault.needs)}"
    last = trials[-1]
    if last.status == REGRESSION:
        return _CAUGHT, f"by {_case_name(last.case)}: {first_line(last.summary)}"
    possible = [trial for trial in trials if trial.status != ABSENT]
    if not possible:
        return _NOT_APPLICABLE, first_line(trials[0].summary)
    for trial in possible:
        if trial.status != PASSED:
            return (
                _MISSED,
                f"{_case_name(trial.case)} found no regression, and is {_trial_text(trial)}",
            )
    for trial in possible:
        # A model that pools has only one suite, which its case may call `drift`.
        if fault.suite in (trial.case.suite, EMBEDDING, RERANK):
            return _MISSED, f"{_case_name(trial.case)}: {first_line(trial.summary)}"
    return _MISSED, f"add the suite {fault.suite}"


def _case_name(case: Case) -> str:
    """Return the printed name of a case's task, or the case's own name if it has no task."""
    return task_label(case.task.name) if case.task else case.name


def _trial_text(trial: FaultTrial) -> str:
    """Return a trial's status and the first line of its summary."""
    status = "not possible" if trial.status == ABSENT else trial.status
    return f"{status}: {first_line(trial.summary)}"


def _print(line: str) -> None:
    """Print a line at once, with its control characters escaped."""
    print(one_line(line), flush=True)
