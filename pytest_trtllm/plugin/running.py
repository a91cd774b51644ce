"""One of our tests while it runs: what its fixtures do."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from ..core.errors import ConfigError, Inconclusive, Regression
from ..core.spec import LLMSpec
from ..core.verdict import INCONCLUSIVE, REGRESSION, Verdict
from ..formats.specs import field_name
from ..pool.handles import PooledLLM
from ..runner.cases import Case, told_apart
from ..tasks.task import Task
from .collection import case_of, takes_flags
from .selection import declared_servers
from .state import PLANNED, State


class RunningTest:
    def __init__(self, item: pytest.Item) -> None:
        if PLANNED not in item.stash:
            raise ConfigError("an llm fixture was asked for at run time; make it a test's argument")
        self._planned = item.stash[PLANNED]
        self._state = State.of(item.config)
        self._session = self._state.session
        self._cases = [self._planned.case] if self._planned.case else []

    def check(self, llm: PooledLLM, task: Task) -> Verdict:
        """Returns a verdict of passed or recorded, and raises for any other."""
        __tracebackhide__ = True
        case = self._planned.case
        changes = case.changes if case and case.task is task else ()
        verdict, result = self._state.checker.check(llm, task, changes)
        self._planned.results.append(result)
        if verdict.status not in (REGRESSION, INCONCLUSIVE):
            return verdict
        kind = Regression if verdict.status == REGRESSION else Inconclusive
        said = "\n  ".join((verdict.summary, *verdict.details))
        raise kind(f"{said}\nTo run it again: {self._state.rerun(self._planned)}")

    def _case(self) -> Case:
        if self._planned.case is None:
            raise ConfigError(
                'this test names no model; mark it with @pytest.mark.llm("MODEL"), '
                "or pass --trtllm-model"
            )
        return self._planned.case

    def _runnable(self, case: Case) -> LLMSpec:
        if reason := self._session.misfit(case):
            pytest.skip(reason)
        declared_servers(self._state.config).add(case.spec, self._planned.name)
        return case.spec

    def llm(self) -> PooledLLM:
        llm = self._session.llm(self._runnable(self._case()))
        if self._case().implied and not llm.deployment.is_export:
            pytest.skip("the checkpoint is not quantised in a format that we read")
        return llm

    def other_llm(self, model: str | Path | None = None, **fields: Any) -> PooledLLM:
        # Another model's revision, checkpoint and options would not fit.
        marked = {"model": model} if model else self._planned.marked
        changes = {field_name(key): value for key, value in fields.items()}
        flagged = self._state.flags[0] if model and takes_flags(self._state, model) else {}
        if dropped := sorted(flagged.keys() - {"model", *changes}):
            raise ConfigError(
                f"llm_factory({model!r}) would leave out --trtllm-{dropped[0]}; call it without "
                f"the model to take the flags, or pass {dropped[0]} too, if only as None"
            )
        self._cases.append(case_of(self._state, {**marked, **changes}))
        # The first server keeps the label that it has alone.
        first = self._cases[-1].server == self._cases[0].server
        case = self._cases[-1] if first else told_apart(self._cases)[-1]
        self._state.learn_secrets(case.spec)
        return self._session.llm(self._runnable(case))

    def model_dir(self) -> Path:
        return self._session.resolver.model_dir(self._case().spec)

    def engine_dir(self) -> AbstractContextManager[Path]:
        spec = replace(self._runnable(self._case()), flow="engine")
        return self._session.pool.engine_dir(self._session.resolver.deployment(spec))

    def task(self) -> Task:
        task = self._case().task
        if task is None:
            raise ConfigError('llm_task needs the marker trtllm_suite("NAME") on the test')
        return task
