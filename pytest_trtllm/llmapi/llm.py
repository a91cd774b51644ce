"""The engine as a test sees it, with the calls of TensorRT-LLM's `LLM` beside our own."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar, Protocol

from ..core import validation as check
from ..core.errors import ConfigError, Unsupported
from ..core.generation import GenerationOutput, Prompt, Request
from ..core.llm import EngineInfo
from ..core.pooling import PoolingBatch, Vector
from ..core.sampling import OutputConfig, SamplingConfig
from ..core.spec import LLMSpec
from ..pool.handles import PooledLLM
from .arguments import LlmArguments, parse_arguments
from .futures import RequestOutput
from .libraries import ModelTokenizer
from .outputs import NotOffered, streamed_steps
from .requests import (
    Adapters,
    Submission,
    checked_params,
    in_their_words,
    prompt_of,
    requests_for,
)
from .settings import SamplingParams

# A worker answers one call at a time, and a test may call from several threads.
_WORKER_LOCK = threading.RLock()
_OUR_KEYWORDS = {"prompts", "sampling", "output"}


class Host(Protocol):
    """The running test, which decides what engine a call of `LLM` gets and reports on its use."""

    def engine_for(self, arguments: LlmArguments) -> PooledLLM:
        """Return the engine for the arguments of a call of `LLM`."""

    def note_output(self, spec: LLMSpec, info: EngineInfo, tokens: int) -> None:
        """Note that an engine has given the test an output with so many tokens."""


class LLM:
    """An engine of the pool, made and called as TensorRT-LLM's class of this name is.

        with LLM(model_dir, tensor_parallel_size=2) as llm:
            output = llm.generate("The ferry leaves", SamplingParams(max_tokens=16))
            print(output.outputs[0].text)

    Equal arguments give the same loaded engine, on the backend that the run has chosen. The `llm`
    fixture is one of these too. It also has all that its `handle` has, such as `info`, `encode`
    and `decode`.
    """

    # A test names no fixture when it calls `LLM`, so the class itself must know which is running.
    _host: ClassVar[Host | None] = None

    def __init__(self, model: str | os.PathLike[str], *arguments: Any, **keywords: Any) -> None:
        """Load the engine that the arguments describe, unless the pool has it loaded already."""
        if LLM._host is None:
            raise ConfigError(
                "LLM was called outside a test that is known to use it; give the test the fixture "
                "llm_class, or import LLM from pytest_trtllm at the top of the test's own module"
            )
        self._attach(LLM._host.engine_for(parse_arguments(model, arguments, keywords)))
        # A wrong argument is an error here, even in a test that generates nothing.
        with _WORKER_LOCK:
            _ = self.handle.info

    @classmethod
    def of(cls, handle: PooledLLM) -> LLM:
        """Return an LLM for an engine of the pool, which loads when it is first used."""
        llm = cls.__new__(cls)
        llm._attach(handle)
        return llm

    @classmethod
    @contextmanager
    def hosted_by(cls, host: Host) -> Iterator[None]:
        """Have every LLM belong to this test for the length of the block."""
        previous, LLM._host = LLM._host, host
        try:
            yield
        finally:
            LLM._host = previous

    def _attach(self, handle: PooledLLM) -> None:
        """Make this object ready to take calls for an engine of the pool."""
        self._handle = handle
        self._adapters = Adapters()
        self._pending: list[RequestOutput] = []
        self._is_shut_down = False

    @property
    def handle(self) -> PooledLLM:
        """The pool's handle to the engine, as tasks use it. After `shutdown`, it is an error."""
        if self._is_shut_down:
            raise ConfigError("this LLM has been shut down; finish its requests before that")
        return self._handle

    @cached_property
    def tokenizer(self) -> ModelTokenizer:
        """The model's tokenizer, with the methods and attributes that it has in transformers."""
        return ModelTokenizer(self._handle.deployment)

    def __getattr__(self, name: str) -> Any:
        """Return the handle's attribute of this name, or raise an error that names it."""
        if not name.startswith("_") and name in dir(self._handle):
            return getattr(self.handle, name)
        raise NotOffered.of(self, name)

    def shutdown(self) -> None:
        """End this object's use of the engine. The pool unloads that once no test needs it."""
        self._is_shut_down = True

    def __enter__(self) -> LLM:
        """Return this object, which is shut down when the block ends."""
        return self

    def __exit__(self, *_: object) -> None:
        """Shut this object down."""
        self.shutdown()

    def generate(self, *arguments: Any, **keywords: Any) -> Any:
        """Generate for the prompts in one batch. The settings' classes decide the call's style.

        `generate(inputs, sampling_params, lora_request=...)` returns a RequestOutput for one
        prompt, or a list for a list. The settings and the adapter may each be one for all prompts,
        or a list with one for each.

        `generate(prompts, SamplingConfig(...), OutputConfig(...))`, or a list of Requests, returns
        a list of GenerationOutputs.
        """
        values = [*arguments, *keywords.values()]
        items = [item for value in values if isinstance(value, list | tuple) for item in value]
        our_classes = SamplingConfig | OutputConfig | Request
        is_our_style = any(isinstance(value, our_classes) for value in (*values, *items))
        if not is_our_style and not keywords.keys() & _OUR_KEYWORDS:
            return self._generate(*arguments, **keywords)
        if others := keywords.keys() - _OUR_KEYWORDS:
            raise ConfigError(
                f"{min(others)}= goes with SamplingParams, and not with SamplingConfig, "
                "OutputConfig or Request; write the whole call in one style"
            )
        with _WORKER_LOCK:
            return self._noted(self.handle.generate(*arguments, **keywords))

    def prefill(
        self, prompts: Sequence[Prompt], output: OutputConfig | None = None
    ) -> list[GenerationOutput]:
        """Generate one token for each prompt, so that only the prefill runs and no decode step."""
        with _WORKER_LOCK:
            return self._noted(self.handle.prefill(prompts, output))

    def embed(
        self, texts: Sequence[str], *, prompt_name: str | None = None, max_tokens: int | None = None
    ) -> list[list[float]]:
        """Return an embedding model's vector for each text, in order.

        `prompt_name` picks one of the model's prefixes, such as "query". A text over the length
        limit is an error, unless `max_tokens` has the engine cut each input to so many tokens.
        """
        batch = PoolingBatch(texts, prompt_name=prompt_name, max_tokens=max_tokens)
        return list(map(list, self.pool(batch)))

    def score(
        self, query: str, documents: Sequence[str], *, max_tokens: int | None = None
    ) -> list[float]:
        """Return a reranker's score for each document, in order. `max_tokens` is as in `embed`."""
        check.text("query", query)
        return [score for [score] in self.pool(PoolingBatch(documents, query, None, max_tokens))]

    def pool(self, batch: PoolingBatch) -> list[Vector]:
        """Return the vectors of a batch, and tell the running test how many tokens were read."""
        with _WORKER_LOCK:
            handle = self.handle
            tokens_before = handle.generated_tokens
            vectors = handle.pool(batch)
            if LLM._host:
                tokens = handle.generated_tokens - tokens_before
                LLM._host.note_output(handle.spec, handle.info, tokens)
        return vectors

    def _noted(self, outputs: list[GenerationOutput]) -> list[GenerationOutput]:
        """Tell the running test what the engine has generated, if anything, and return that."""
        beams = [beam for output in outputs for beam in output.beams]
        if LLM._host and any(beam.token_ids or beam.text for beam in beams):
            tokens = sum(len(beam.token_ids) for beam in beams)
            LLM._host.note_output(self.handle.spec, self.handle.info, tokens)
        return outputs

    def _generate(
        self,
        inputs: Any,
        sampling_params: Any = None,
        use_tqdm: bool = True,
        lora_request: Any = None,
        **others: Any,
    ) -> RequestOutput | list[RequestOutput]:
        """Do `generate` in the LLM API's style. It draws no progress bar, even with `use_tqdm`."""
        _refuse_others(others)
        # A list of numbers is the token ids of one prompt.
        is_batch = isinstance(inputs, list | tuple) and not (inputs and isinstance(inputs[0], int))
        prompts = inputs if is_batch else [inputs]
        settings = _for_each_prompt("sampling_params", sampling_params, len(prompts))
        adapters = _for_each_prompt("lora_request", lora_request, len(prompts))
        with _WORKER_LOCK:
            calls = zip(prompts, settings, adapters, strict=True)
            futures = [self._future(*call, streaming=False) for call in calls]
            self._pending += futures
        outputs = [future.result() for future in futures]
        return outputs if is_batch else outputs[0]

    def generate_async(
        self,
        inputs: Any,
        sampling_params: Any = None,
        lora_request: Any = None,
        prompt_adapter_request: Any = None,
        streaming: bool = False,
        **others: Any,
    ) -> RequestOutput:
        """Submit one prompt, and return its future. With `streaming`, that can be iterated over.

        The requests that are submitted before any of them is waited for reach the engine together.
        """
        _refuse_others({"prompt_adapter_request": prompt_adapter_request, **others})
        with _WORKER_LOCK:
            future = self._future(inputs, sampling_params, lora_request, streaming=streaming)
            self._pending.append(future)
        return future

    def _future(
        self, given: Any, sampling_params: Any, lora_request: Any, *, streaming: bool
    ) -> RequestOutput:
        """Return the future for one prompt, or raise an error for what cannot be translated."""
        prompt, info = prompt_of(given), self.handle.info
        text = prompt if isinstance(prompt, str) else None
        params = checked_params(sampling_params, streaming)
        if params.truncate_prompt_tokens and text is None:
            raise Unsupported("truncate_prompt_tokens applies only to text; cut the token ids")
        if "token_ids" not in info.features:
            _refuse_what_needs_token_ids(params)
        if text and not params.add_special_tokens:
            prompt = self.tokenizer.encode(text, add_special_tokens=False)
        adapter = self._adapters.adapter_for(lora_request)
        with in_their_words():
            requests = requests_for(
                Request(prompt, adapter=adapter, stream=streaming), params, info
            )
        return RequestOutput(Submission(text, params, requests), self._run_pending)

    def _run_pending(self) -> None:
        """Send all the submitted requests to the engine in one call, and end each one's future."""
        with _WORKER_LOCK:
            futures, self._pending = self._pending, []
            requests = [request for future in futures for request in future.submission.requests]
            try:
                with in_their_words():
                    outputs = iter(self._noted(self.handle.generate(requests)))
                for future in futures:
                    own_outputs = list(islice(outputs, len(future.submission.requests)))
                    steps = streamed_steps(self.handle, future.submission, own_outputs)
                    future.complete(own_outputs[0], steps)
            except Exception as error:
                for future in futures:
                    future.fail(error)


def _for_each_prompt(name: str, value: Any, count: int) -> Sequence[Any]:
    """Return the argument `name` once for each of `count` prompts, unless it is a list already."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ConfigError(
            f"{name} has {len(value)} items for {count} prompts; give one for each, or one for all"
        )
    return value


def _refuse_others(keywords: Mapping[str, Any]) -> None:
    """Raise Unsupported for the first of these keywords of a call that is not None."""
    for name, value in keywords.items():
        if value is not None:
            raise Unsupported(
                f"the argument {name} cannot be passed on to an engine; leave it out, or keep "
                "this test on tensorrt_llm.LLM"
            )


def _refuse_what_needs_token_ids(params: SamplingParams) -> None:
    """Raise Unsupported for a setting that cannot be applied to an output without token ids."""
    needs = {
        "stop_token_ids": params.stop_token_ids,
        "include_stop_str_in_output": params.include_stop_str_in_output,
        "skip_special_tokens": not params.skip_special_tokens,
    }
    for name, is_needed in needs.items():
        if is_needed:
            raise Unsupported(f"the server gives no token ids, which {name} needs; leave it out")
