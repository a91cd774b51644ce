"""The fixtures. Each depends only on prefixed ones, so a project's own `llm` breaks none."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ..llmapi.llm import LLM
    from ..tasks.task import Task
    from .running import RunningTest


def is_ours(item: pytest.Item) -> bool:
    """Return whether a test uses an engine through our fixtures, or may do so by calling `LLM`."""
    return "trtllm_test" in getattr(item, "fixturenames", ()) or calls_llm(item)


def calls_llm(item: pytest.Item) -> bool:
    """Return whether a test may choose its engines as it runs, by calling `LLM` or `llm_class`."""
    return "trtllm_llm_calls" in getattr(item, "fixturenames", ())


@pytest.fixture(scope="session")
def trtllm_llm_calls() -> None:
    """Show, by being among a test's fixtures, that the test may call `LLM`. Internal."""


@pytest.fixture
def trtllm_case(request: pytest.FixtureRequest) -> object:
    """Return the config row that a suite's test runs for, or None in any other test. Internal."""
    return getattr(request, "param", None)


@pytest.fixture
def trtllm_test(request: pytest.FixtureRequest, trtllm_case: object) -> RunningTest:
    """Return the object that the test's other fixtures are made from. Internal."""
    from .running import RunningTest

    return RunningTest(request.node)


@pytest.fixture(scope="session")
def llm_models_root(pytestconfig: pytest.Config) -> Path | None:
    """Return the folder in --trtllm-models-root or LLM_MODELS_ROOT, or None if neither is set."""
    from .state import State

    return State.of(pytestconfig).session.models.root


@pytest.fixture
def llm_model_dir(trtllm_test: RunningTest) -> Path:
    """Return the folder of the test's model, downloaded if need be."""
    return trtllm_test.model_dir()


@pytest.fixture
def llm_engine_dir(trtllm_test: RunningTest) -> Iterator[Path]:
    """Give the folder of the test's engine or prepared checkpoint, built once and cached."""
    with trtllm_test.engine_dir() as folder:
        yield folder


@pytest.fixture
def llm(trtllm_test: RunningTest) -> LLM:
    """Return the engine that the `llm` and `parallel` markers describe, shared with like tests."""
    return trtllm_test.llm()


@pytest.fixture(scope="session")
def llm_class(trtllm_llm_calls: None) -> type[LLM]:
    """Return a class that is made and called as TensorRT-LLM's `LLM` is, on the run's backend."""
    from ..llmapi.llm import LLM

    return LLM


@pytest.fixture
def llm_factory(trtllm_test: RunningTest) -> Callable[..., LLM]:
    """Return a function `(model=None, **fields)` that gives an engine unlike the marked one."""
    return trtllm_test.other_llm


@pytest.fixture
def llm_reference(trtllm_test: RunningTest) -> RunningTest:
    """Return an object whose `check(llm, task)` judges an engine against the task's reference."""
    return trtllm_test


@pytest.fixture
def llm_task(trtllm_test: RunningTest) -> Task:
    """Return the task of a suite's test, with the settings that the config gives it."""
    return trtllm_test.task()
