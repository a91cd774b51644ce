"""The work behind the fixtures, while one of our tests runs."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from ..core.errors import ConfigError, Inconclusive, Regression
from ..core.llm import EngineInfo
from ..core.spec import LLMSpec
from ..core.verdict import INCONCLUSIVE, REGRESSION, Verdict
from ..formats.specs import field_name
from ..llmapi.arguments import LlmArguments
from ..llmapi.llm import LLM
from ..pool.handles import PooledLLM
from ..runner.auditing import reason_not_to_audit
from ..runner.cases import Case, with_server_ids
from ..tasks.task import Task
from .collection import case_of, takes_flags
from .llm_calls import case_of_call
from .own_engines import OWN_ENGINES, OwnEngines
from .selection import declared_servers
from .state import PLANNED, State


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, Any]:
    """Have `LLM` work for one of our tests, from the setup of its fixtures to their teardown."""
    if PLANNED not in item.stash:
        return (yield)
    item.stash[OWN_ENGINES] = OwnEngines()
    with LLM.hosted_by(RunningTest(item)):
        return (yield)


class RunningTest:
    """Gives one running test its engines and task, and makes its checks."""

    def __init__(self, item: pytest.Item) -> None:
        if PLANNED not in item.stash:
            raise ConfigError("an llm fixture was asked for at run time; make it a test's argument")
        self._item = item
        self._planned = item.stash[PLANNED]
        self._state = State.of(item.config)
        self._session = self._state.session
        self._cases = [self._planned.case] if self._planned.case else []

    def check(self, llm: LLM, task: Task) -> Verdict:
        """Run a task on an engine, and return the verdict if it is passed or recorded.

        Any other verdict is raised, as Regression or Inconclusive. Either way it goes in the
        reports. An audit that nobody asked for is skipped if it cannot run.
        """
        __tracebackhide__ = True
        case = self._planned.case
        if case and case.implied and task.loads_oracle:
            alpha = self._state.checker.alpha
            if reason := reason_not_to_audit(self._session, llm.handle, task, alpha):
                pytest.skip(reason)
        changes = case.changes if case and case.task is task else ()
        verdict, result = self._state.checker.check(llm.handle, task, changes)
        self._planned.results.append(result)
        if verdict.status not in (REGRESSION, INCONCLUSIVE):
            return verdict
        error_type = Regression if verdict.status == REGRESSION else Inconclusive
        text = "\n  ".join((verdict.summary, *verdict.details))
        raise error_type(f"{text}\nTo run it again: {self._state.rerun(self._planned)}")

    def _case(self) -> Case:
        """Return the test's engine configuration and task. Raise ConfigError if it has no model."""
        if self._planned.case is None:
            raise ConfigError(
                'this test names no model; mark it with @pytest.mark.llm("MODEL"), '
                "or pass --trtllm-model"
            )
        return self._planned.case

    def _runnable(self, case: Case) -> LLMSpec:
        """Return a case's spec, or skip the test if this run's backend cannot run it.

        Raise ConfigError if another test has declared other settings for the same server.
        """
        if reason := self._session.misfit(case):
            pytest.skip(reason)
        declared_servers(self._state.config).add(case.spec, self._planned.name)
        return case.spec

    def llm(self) -> LLM:
        """Return the test's engine, which loads when it is first used.

        A test that nobody asked for is skipped if its checkpoint turns out to be no export.
        """
        llm = self._session.llm(self._runnable(self._case()))
        if self._case().implied and llm.deployment.pooling:
            pytest.skip("the model generates no text")
        if self._case().implied and not llm.deployment.is_export:
            pytest.skip("the checkpoint is not quantised in a format that we read")
        return LLM.of(llm)

    def other_llm(self, model: str | Path | None = None, **fields: Any) -> LLM:
        """Return an engine like the test's own but with `fields` changed, or of another `model`."""
        # Another model's revision, checkpoint and options would not fit.
        marked = {"model": model} if model else self._planned.marked
        changes = {field_name(key): value for key, value in fields.items()}
        flags = self._state.flags[0] if model and takes_flags(self._state, model) else {}
        if dropped := sorted(flags.keys() - {"model", *changes}):
            raise ConfigError(
                f"llm_factory({model!r}) would leave out --trtllm-{dropped[0]}; call it without "
                f"the model to take the flags, or pass {dropped[0]} too, if only as None"
            )
        return LLM.of(self._handle(case_of(self._state, {**marked, **changes})))

    def engine_for(self, arguments: LlmArguments) -> PooledLLM:
        """Return the engine for the arguments of the test's call of `LLM`."""
        handle = self._handle(case_of_call(self._item, arguments))
        self._item.stash[OWN_ENGINES].specs[handle.spec.key] = handle.spec
        return handle

    def note_output(self, spec: LLMSpec, info: EngineInfo, tokens: int) -> None:
        """Note that an engine has given the test's own code an output with so many tokens."""
        engines = self._item.stash[OWN_ENGINES]
        engines.specs[spec.key] = spec
        engines.outputs_from.append(info)
        engines.tokens += tokens

    def _handle(self, case: Case) -> PooledLLM:
        """Return a handle to the engine of a configuration that the test has chosen as it runs."""
        self._cases.append(case)
        # The test's first server keeps the label that it has alone. Any other gets its id added.
        if case.server != self._cases[0].server:
            case = with_server_ids(self._cases)[-1]
        self._state.learn_secrets(case.spec)
        return self._session.llm(self._runnable(case))

    def model_dir(self) -> Path:
        """Return the folder of the test's model, and download the model if need be."""
        return self._session.resolver.model_dir(self._case().spec)

    def engine_dir(self) -> AbstractContextManager[Path]:
        """Return a context manager that builds the test's engine and gives its cached folder."""
        spec = replace(self._runnable(self._case()), flow="engine")
        return self._session.pool.engine_dir(self._session.resolver.deployment(spec))

    def task(self) -> Task:
        """Return the task of a suite's test, and raise ConfigError in any other test."""
        task = self._case().task
        if task is None:
            raise ConfigError('llm_task needs the marker trtllm_suite("NAME") on the test')
        return task
