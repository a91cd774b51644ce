"""The course of a bisection, told as it goes."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Sequence
from itertools import count
from pathlib import Path

from ...core.capabilities import Capabilities
from ...core.errors import ConfigError, TrtllmError, Unsupported
from ...core.validation import listed
from ...report.redaction import redacted
from ...report.wording import first_line
from ...runner.cases import Case
from ...runner.checker import Checker
from ...store.files import safe_name, write_atomically
from .features import features_of, with_only
from .narrowing import FAILS, NO_VERDICT, PASSES, Cause, Narrowing
from .reproduction import script_of
from .trials import Trial, Trials


def main(checker: Checker, cases: Sequence[Case], script: Path | None = None) -> int:
    """Bisects the first case that is a regression, and returns 0; 1 if none is."""
    outcomes = []
    for number, case in enumerate(cases, 1):
        bisection = Bisection(checker, case)
        outcomes.append(bisection.start())
        if outcomes[-1] == FAILS:
            bisection.finish(script)
            if left := len(cases) - number:
                print(f"Not looked at: {left} more of the selected tests.")
            return 0
    if set(outcomes) == {PASSES}:
        print("It does not fail here. If it does in a whole run, an earlier test may lead to it.")
    else:
        print("Only a regression can be bisected, and there was none.")
    return 1


class Bisection:
    def __init__(self, checker: Checker, case: Case) -> None:
        self.checker, self.case = checker, case
        self.name = f"{case.suite} of {case.name}"
        self.tried: dict[frozenset[str], Trial] = {}

    def _say(self, text: str) -> None:
        variable = self.case.spec.options.get("api_key_env")
        print(redacted(text, [str(variable)] if variable else []), flush=True)

    def start(self) -> str:
        session, case = self.checker.session, self.case
        assert case.task
        try:
            if reason := session.misfit(case):
                raise Unsupported(f"it {reason}")
            session.release(case.spec)
            self.trials = Trials(self.checker, case.spec, case.task)
            self.first = self.trials.under()
        except TrtllmError as error:
            self.first = Trial(NO_VERDICT, f"{error.status}: {error}")
        self._say(f"{self.name}, as configured, {self.first.outcome}: {self.first.said}")
        return self.first.outcome

    def finish(self, script: Path | None) -> None:
        self.features, fixed = features_of(self.trials.llm.deployment, self.trials.llm.info)
        self.names = [feature.name for feature in self.features]
        self.tried[frozenset(self.names)] = self.first
        self._say(f"\nSwitched on: {listed(self.names) or 'nothing that can be switched off'}")
        if fixed:
            self._say(f"Kept on by the model's files: {listed(fixed)}")
        if Capabilities.of(self.trials.llm.spec).is_server:
            self._say("The server's own options stay as they are.")
        causes, rest = Narrowing(self.names, self._try).run()
        conclusion = self._conclusion(causes, rest)
        self._say("\n" + "\n".join(conclusion))
        smallest = min((cause.features for cause in causes), key=len)
        try:
            text = self._script(self.tried[frozenset(smallest)], conclusion)
        except TrtllmError as error:
            return self._say(f"No script: {error}.")
        finally:
            self.checker.session.release()
        path = script or _free_name(self.case)
        try:
            write_atomically(path, text)
        except ConfigError as error:
            raise ConfigError(f"{error} with --script") from None
        self._say(f"To reproduce it with the engine alone: python {shlex.quote(str(path))}")

    def _try(self, on: frozenset[str]) -> str:
        try:
            trial = self.trials.under(with_only(self.trials.llm.spec, self.features, on))
        except TrtllmError as error:
            trial = Trial(NO_VERDICT, f"{error.status}: {error}")
        self.tried[on] = trial
        why = f": {first_line(trial.said)}" if trial.outcome == NO_VERDICT else ""
        self._say(f"  {self._described(on)}, it {trial.outcome}{why}")
        return trial.outcome

    def _described(self, on: Collection[str]) -> str:
        off = [name for name in self.names if name not in on]
        if not on:
            return "with everything off"
        if len(off) < len(on):
            return f"without {listed(off)}"
        return f"with only {listed([name for name in self.names if name in on])}"

    def _conclusion(self, causes: Sequence[Cause], rest: str) -> list[str]:
        if not causes[-1].features:
            return [
                "It still fails with everything off. Look at the engine's version, the machine, "
                "the dtype and the model's files."
            ]
        lines = []
        for number, cause in enumerate(causes):
            together = " together" if len(cause.features) > 1 else ""
            lead = "It also fails" if number else "It fails"
            lines.append(f"{lead} with only {listed(cause.features)} on{together}.")
            lines += [self._doubt(cause, name) for name in cause.unproven]
        off = listed([name for cause in causes for name in cause.suspects])
        return [*lines, f"With {off} off and the rest as configured, it {rest}."]

    def _doubt(self, cause: Cause, name: str) -> str:
        said = first_line(self.tried[frozenset(cause.features) - {name}].said)
        return f"  Whether {name} is at fault is not shown: without it there is no verdict ({said})"

    def _script(self, trial: Trial, conclusion: Sequence[str]) -> str:
        about = [f"{self.name}: {first_line(trial.said)}", *conclusion]
        if not trial.evidence:
            self._say("Looking for the failure in the logprobs of the same prompts.")
            trial = self.trials.as_drift(trial) or trial
        if not trial.evidence or not trial.loaded:
            raise Unsupported(
                "it does not stand out in plain greedy requests, which a script sends"
            )
        loaded, request_log = trial.loaded, self.trials.task.request_log
        return script_of(loaded.deployment, loaded.info, trial.evidence, about, request_log)


def _free_name(case: Case) -> Path:
    stem = safe_name(f"reproduce-{case.suite}-{case.name}")
    paths = (Path(f"{stem}{f'-{number}' if number > 1 else ''}.py") for number in count(1))
    return next(path for path in paths if not path.exists())
