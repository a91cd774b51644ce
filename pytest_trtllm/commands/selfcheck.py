"""`selfcheck`: which planted faults the selected suites would catch in the user's own model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..core import validation as check
from ..core.verdict import PASSED, REGRESSION
from ..report.escapes import one_line
from ..report.wording import first_line
from ..runner.cases import Case
from ..runner.checker import Checker
from .fault_injection import ABSENT, Planter, Trial, embedded, has
from .faults import FAULTS, Fault

_WIDTH = max(len(fault.name) for fault in FAULTS)


def main(checker: Checker, cases: Sequence[Case], faults: Sequence[str] = ()) -> int:
    """Fails if a model could not be tried, or if a fault that was asked for by name is missed."""
    known = {fault.name: fault for fault in FAULTS}
    check.known_keys(faults, known, "fault")
    wanted = [known[name] for name in dict.fromkeys(faults or known)]
    # What a gate can see depends on the model and its precision, and not on the layout.
    groups: dict[str, list[Case]] = {}
    for case in cases:
        spec = case.spec
        words = (spec.name, spec.dtype, spec.quantization, spec.kv_cache_dtype)
        groups.setdefault(" ".join(filter(None, words)), []).append(case)

    def say(line: str) -> None:
        print(one_line(line), flush=True)

    planter, sound = Planter(checker), bool(groups)
    for name, group in groups.items():
        say(f"{name}, with faults planted in the transformers backend:")
        # A suite that fails a healthy engine would catch every fault, and show nothing by it.
        controls = [planter.trial(case, embedded(case, None)) for case in group]
        for trial in controls:
            if trial.status != PASSED:
                say(f"  left out: {_name(trial.case)} with no fault is {_ending(trial)}")
        usable = [trial.case for trial in controls if trial.status == PASSED]
        counts: Counter[str] = Counter()
        for fault in wanted if usable else ():
            word, reason = _finding(fault, usable, list(planter.hunt(usable, fault)))
            counts[word] += 1
            say(f"  {word:7} {fault.name:{_WIDTH}}  {reason}")
        tried = counts["caught"] + counts["MISSED"]
        say(f"  {counts['caught']} of {tried} faults caught; {counts['n/a']} do not apply")
        sound &= tried > 0 and not (faults and counts["caught"] < len(wanted))
        sound &= all(trial.status != REGRESSION for trial in controls)
    return 0 if sound else 1


def _finding(fault: Fault, cases: Sequence[Case], trials: Sequence[Trial]) -> tuple[str, str]:
    if not trials:
        lacking = [n for n in fault.needs if not any(has(case.spec, n) for case in cases)]
        return "n/a", f"no configuration has {' and '.join(lacking or fault.needs)}"
    if trials[-1].status == REGRESSION:
        return "caught", f"by {_name(trials[-1].case)}: {first_line(trials[-1].summary)}"
    ran = [trial for trial in trials if trial.status != ABSENT]
    if not ran:
        return "n/a", first_line(trials[0].summary)
    if odd := [trial for trial in ran if trial.status != PASSED]:
        return "MISSED", f"but {_name(odd[0].case)} is {_ending(odd[0])}"
    if own := [trial for trial in ran if trial.case.suite == fault.suite]:
        return "MISSED", f"{_name(own[0].case)}: {first_line(own[0].summary)}"
    return "MISSED", f"add the suite {fault.suite}"


def _name(case: Case) -> str:
    return case.task.name if case.task else case.name


def _ending(trial: Trial) -> str:
    status = "not possible" if trial.status == ABSENT else trial.status
    return f"{status}: {first_line(trial.summary)}"
