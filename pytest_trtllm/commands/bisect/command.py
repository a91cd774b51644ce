"""Drives a bisection, and prints each step as it happens."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from ...core.capabilities import Capabilities
from ...core.errors import ConfigError, TrtllmError, Unsupported
from ...core.pooling import KIND_NAMES
from ...core.validation import listed
from ...report.redaction import redacted
from ...report.wording import first_line
from ...runner.cases import Case
from ...runner.checker import Checker
from ...store.files import safe_name, write_atomically
from .features import features_of, with_only
from .narrowing import FAILS, NO_VERDICT, PASSES, Cause, FeatureSearch
from .reproduction import build_script
from .trials import Trial, TrialRunner


def bisect_first_regression(
    checker: Checker, cases: Sequence[Case], script: Path | None = None
) -> int:
    """Run the cases until one is a regression, and bisect that one.

    Returns the exit status: 0 if a case was bisected, and 1 if none is a regression. The script
    that reproduces it is written to `script`, or else to a new file in the current folder.
    """
    outcomes = set()
    for number, case in enumerate(cases, 1):
        bisection = Bisection(checker, case)
        outcome = bisection.run_as_configured()
        if outcome == FAILS:
            bisection.narrow_and_write_script(script)
            if number < len(cases):
                print(f"Not looked at: {len(cases) - number} more of the selected tests.")
            return 0
        outcomes.add(outcome)
    if outcomes == {PASSES}:
        print("It does not fail here. If it does in a whole run, an earlier test may lead to it.")
    else:
        print("Only a regression can be bisected, and there was none.")
    return 1


class Bisection:
    """The bisection of one case. `trials` has each trial by the set of features that were on."""

    def __init__(self, checker: Checker, case: Case) -> None:
        self.checker = checker
        self.case = case
        self.name = f"{case.suite} of {case.name}"
        self.trials: dict[frozenset[str], Trial] = {}

    def run_as_configured(self) -> str:
        """Run the case with all its features on, and return FAILS, PASSES or NO_VERDICT."""
        session, case = self.checker.session, self.case
        assert case.task
        try:
            reason = session.misfit(case)
            if reason:
                raise Unsupported(f"it {reason}")
            session.release(case.spec)
            self.runner = TrialRunner(self.checker, case.spec, case.task)
            self.first_trial = self.runner.run()
        except TrtllmError as error:
            self.first_trial = Trial(NO_VERDICT, f"{error.status}: {error}")
        outcome = self.first_trial.outcome
        self._print(f"{self.name}, as configured, {outcome}:\n  {self.first_trial.message}")
        return outcome

    def narrow_and_write_script(self, script: Path | None) -> None:
        """Find and print the features that the failure needs, and write a script that shows it.

        Call this only after `run_as_configured` has returned FAILS.
        """
        llm = self.runner.llm
        self.features, fixed_names = features_of(llm.deployment, llm.info)
        self.feature_names = [feature.name for feature in self.features]
        self.trials[frozenset(self.feature_names)] = self.first_trial
        switched_on = listed(self.feature_names) or "nothing that can be switched off"
        self._print(f"\nSwitched on: {switched_on}")
        if fixed_names:
            self._print(f"Kept on by the model's files: {listed(fixed_names)}")
        if Capabilities.of(llm.spec).is_server:
            self._print("The server's own options stay as they are.")

        causes, outcome_without = FeatureSearch(self.feature_names, self._run_with_only).run()
        conclusion = self._conclusion(causes, outcome_without)
        self._print("\n" + "\n".join(conclusion))

        smallest = min((cause.features for cause in causes), key=len)
        try:
            source = self._script_source(self.trials[frozenset(smallest)], conclusion)
        except TrtllmError as error:
            self._print(f"No script was written to reproduce this without pytest-trtllm: {error}.")
            return
        finally:
            self.checker.session.release()
        path = script or _unused_script_path(self.case)
        try:
            write_atomically(path, source)
        except ConfigError as error:
            raise ConfigError(f"{error} with --script") from None
        self._print(f"To reproduce it with the engine alone: python {shlex.quote(str(path))}")

    def _run_with_only(self, enabled: frozenset[str]) -> str:
        """Run the case with only these features on, and print and return the outcome."""
        try:
            trial = self.runner.run(with_only(self.runner.llm.spec, self.features, enabled))
        except TrtllmError as error:
            trial = Trial(NO_VERDICT, f"{error.status}: {error}")
        self.trials[enabled] = trial
        reason = f": {first_line(trial.message)}" if trial.outcome == NO_VERDICT else ""
        self._print(f"  {self._describe_features(enabled)}, it {trial.outcome}{reason}")
        return trial.outcome

    def _describe_features(self, enabled: Collection[str]) -> str:
        """Return "without ..." or "with only ...", whichever describes these features sooner."""
        if not enabled:
            return "with everything off"
        disabled = [name for name in self.feature_names if name not in enabled]
        if len(disabled) < len(enabled):
            return f"without {listed(disabled)}"
        return f"with only {listed([name for name in self.feature_names if name in enabled])}"

    def _conclusion(self, causes: Sequence[Cause], outcome_without: str) -> list[str]:
        """Return lines that name each cause, and give the outcome with all their suspects off."""
        if not causes[-1].features:
            return [
                "It still fails with everything off. Look at the engine's version, the machine, "
                "the dtype and the model's files."
            ]
        lines = []
        for index, cause in enumerate(causes):
            opening = "It fails" if index == 0 else "It also fails"
            together = " together" if len(cause.features) > 1 else ""
            lines.append(f"{opening} with only {listed(cause.features)} on{together}.")
            lines += [self._explain_unproven(cause, name) for name in cause.unproven]
        suspects = listed([name for cause in causes for name in cause.suspects])
        return [*lines, f"With {suspects} off and the rest as configured, it {outcome_without}."]

    def _explain_unproven(self, cause: Cause, name: str) -> str:
        """Return a line that says why the trial without one feature of a cause had no verdict."""
        reason = first_line(self.trials[frozenset(cause.features) - {name}].message)
        return (
            f"  Whether {name} is at fault is not shown: without it there is no verdict ({reason})"
        )

    def _script_source(self, trial: Trial, conclusion: Sequence[str]) -> str:
        """Return the source of a script that reproduces a failed trial, or raise Unsupported.

        If the trial's own task gives a script nothing to check, the same prompts are run again as a
        drift check.
        """
        if kind := self.runner.llm.deployment.model_kind:
            raise Unsupported(f"a script drives only a language model, not {KIND_NAMES[kind]}")
        about = [f"{self.name}: {first_line(trial.message)}", *conclusion]
        if not trial.evidence and trial.recording and trial.recording.has_read_images:
            raise Unsupported("a script sends no images, and the failure needs them")
        if not trial.evidence:
            self._print("Looking for the failure in the logprobs of the same prompts.")
            trial = self.runner.run_as_drift(trial) or trial
        if not trial.evidence or not trial.loaded:
            raise Unsupported(
                "a script sends plain greedy requests, and the failure does not stand out in those"
            )
        loaded, request_log = trial.loaded, self.runner.task.request_log
        return build_script(loaded.deployment, loaded.info, trial.evidence, about, request_log)

    def _print(self, text: str) -> None:
        """Print a text at once, with secrets masked, including the case's own API key."""
        key_variable = self.case.spec.options.get("api_key_env")
        print(redacted(text, [str(key_variable)] if key_variable else []), flush=True)


def _unused_script_path(case: Case) -> Path:
    """Return a path for the case's script in the current folder, numbered so that it is new."""
    stem = safe_name(f"reproduce-{case.suite}-{case.name}")
    path = Path(f"{stem}.py")
    number = 1
    while path.exists():
        number += 1
        path = Path(f"{stem}-{number}.py")
    return path
