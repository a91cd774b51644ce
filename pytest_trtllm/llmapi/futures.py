"""The result of one prompt, which is also the future that `generate_async` returns."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Generator, Sequence
from itertools import count
from typing import Any

from ..core.generation import GenerationOutput
from .libraries import as_tensor
from .outputs import CompletionOutput, NotOffered
from .requests import Submission

_REQUEST_IDS = count(1)
# What a GenerationOutput has, for a call of `llm.generate` that may be in either style.
_OF_GENERATION_OUTPUT = {"text", "token_ids", "logprobs", "finish_reason", "beams", "cached_tokens"}


class RequestOutput:
    """The sequences that were generated for one prompt, in `outputs`.

    As a future, it runs when it is first waited for or read, together with every other request that
    its LLM has been given by then. Iterating over it, with `for` or `async for`, moves it through
    the steps in which the engine streamed it, and gives this same object at each.

    `run_pending` has the LLM run those requests, and end each with `complete` or `fail`.
    """

    def __init__(self, submission: Submission, run_pending: Callable[[], None]) -> None:
        self.request_id = next(_REQUEST_IDS)
        self.prompt = submission.prompt
        self.sampling_params = submission.params
        self.submission = submission
        self._run_pending = run_pending
        self._steps: Sequence[list[CompletionOutput]] = ()
        self._steps_taken = 0
        self._error: Exception | None = None

    def complete(self, output: GenerationOutput, steps: Sequence[list[CompletionOutput]]) -> None:
        """Store the engine's first output for the prompt, and the sequences at each step."""
        self._output, self._steps = output, steps

    def fail(self, error: Exception) -> None:
        """Store the error that every wait for this request raises."""
        self._error = error

    def _wait(self) -> None:
        """Return once the request has run, or raise its error."""
        if not self._steps and not self._error:
            self._run_pending()
        if self._error:
            raise self._error

    def result(self, timeout: float | None = None) -> RequestOutput:
        """Wait for the request, move to its last step, and return this object.

        Raise TimeoutError, once it has run, if that took more than `timeout` seconds.
        """
        started = time.monotonic()
        self._wait()
        if timeout is not None and time.monotonic() - started > timeout:
            raise TimeoutError(f"request {self.request_id} took more than {timeout:g} s")
        self._steps_taken = len(self._steps)
        return self

    async def aresult(self) -> RequestOutput:
        """Return `result()`, after letting the other tasks submit their requests."""
        await asyncio.sleep(0)
        return self.result()

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        """Make `await future` the same as `await future.aresult()`."""
        return self.aresult().__await__()

    def __iter__(self) -> RequestOutput:
        """Return this object, which is its own iterator."""
        return self

    def __next__(self) -> RequestOutput:
        """Move to the next step, and return this object."""
        if not self._has_next_step():
            raise StopIteration
        self._steps_taken += 1
        return self

    def __aiter__(self) -> RequestOutput:
        """Return this object, which is its own asynchronous iterator."""
        return self

    async def __anext__(self) -> RequestOutput:
        """Move to the next step, after letting the other tasks submit their requests."""
        await asyncio.sleep(0)
        if not self._has_next_step():
            raise StopAsyncIteration
        return next(self)

    def _has_next_step(self) -> bool:
        """Wait for the request, and return whether a step is left to move to."""
        self._wait()
        return self._steps_taken < len(self._steps)

    @property
    def finished(self) -> bool:
        """Whether no streamed step is left. Reading it runs the request, if need be."""
        return not self._has_next_step() or not self.submission.requests[0].stream

    @property
    def outputs(self) -> list[CompletionOutput]:
        """The sequences as of the current step, or the whole ones before the first step."""
        self._wait()
        return self._steps[self._steps_taken - 1]

    @property
    def prompt_token_ids(self) -> list[int]:
        """The prompt's token ids, as the engine read them."""
        self._wait()
        return list(self._output.prompt_token_ids)

    @property
    def context_logits(self) -> Any:
        """A tensor with the logits after each token of the prompt, or None if not asked for."""
        self._wait()
        logits = self._output.context_logits
        return as_tensor(logits) if logits and self.sampling_params.return_context_logits else None

    def __getattr__(self, name: str) -> Any:
        """Return an attribute of our own output, or raise an error that names one which we lack."""
        if name in _OF_GENERATION_OUTPUT:
            self._wait()
            return getattr(self._output, name)
        raise NotOffered.of(self, name)

    def __repr__(self) -> str:
        """Return the prompt and any sequences, without waiting for them."""
        outputs = self._steps[self._steps_taken - 1] if self._steps else []
        return f"RequestOutput(prompt={self.prompt!r}, outputs={outputs!r})"
