"""An engine or the oracle in a worker, as objects in the parent."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TextIO

from ..core.chat import ChatReply, ChatRequest
from ..core.deployment import Deployment, RequiredLengths
from ..core.generation import GenerationOutput, Logprobs, Prompt, Request, checked_prompt
from ..core.llm import EngineInfo, as_requests
from ..core.precision import DTYPES
from ..core.sampling import OutputConfig, SamplingConfig
from ..core.spec import LLMSpec
from ..store.progress import progress_bar
from .pool import Loaded, Pool


class _Remote:
    def _loaded(self) -> Loaded:
        raise NotImplementedError

    @property
    def info(self) -> EngineInfo:
        return self._loaded().info

    def encode(self, prompt: Prompt) -> Sequence[int]:
        ids = self._loaded().process.call("encode", checked_prompt(prompt), doing="encoding")
        return tuple(ids)

    def prompt_ids(self, request: Request) -> Sequence[int]:
        return tuple(self._loaded().process.call("prompt_ids", request, doing="encoding"))

    def decode(self, token_ids: Sequence[int], special: bool = False) -> str:
        return self._loaded().process.call("decode", tuple(token_ids), special, doing="decoding")

    def token_texts(self, token_ids: Iterable[int]) -> Mapping[int, str]:
        return self._loaded().process.call("token_texts", tuple(set(token_ids)), doing="decoding")


class PooledLLM(_Remote):
    """What the `llm` fixture gives.

    The engine loads on first use, so a missing reference is reported before minutes are spent on
    it, and again if it had to make way or crashed in an earlier test.
    """

    def __init__(
        self, pool: Pool, deployment: Deployment, lengths: Callable[[], RequiredLengths | None]
    ) -> None:
        self.deployment = deployment
        self.generated_tokens = 0
        self._pool = pool
        self._lengths = lengths

    @property
    def spec(self) -> LLMSpec:
        return self.deployment.spec

    def _loaded(self) -> Loaded:
        running = self._pool.running(self.spec)
        return running or self._pool.load(replace(self.deployment, lengths=self._lengths()))

    def generate(
        self,
        prompts: Sequence[Prompt | Request],
        sampling: SamplingConfig | None = None,
        output: OutputConfig | None = None,
    ) -> list[GenerationOutput]:
        requests = as_requests(prompts, sampling, output)
        outputs = self._loaded().process.call("generate", requests, doing="generating")
        self.generated_tokens += sum(len(beam.token_ids) for out in outputs for beam in out.beams)
        return outputs

    def chat(self, requests: Sequence[ChatRequest]) -> Sequence[ChatReply | None]:
        replies = self._loaded().process.call("chat", requests, doing="generating")
        self.generated_tokens += sum(r.usage.get("completion_tokens") or 0 for r in replies if r)
        return replies

    def prefill(
        self, prompts: Sequence[Prompt], output: OutputConfig | None = None
    ) -> list[GenerationOutput]:
        """Read the prompts without a decode step: the one token comes from the prefill."""
        return self.generate(prompts, SamplingConfig(max_new_tokens=1), output)


class SubstituteLLM(PooledLLM):
    """Runs `engine` where `deployment` was asked for. It is of no use once another has loaded."""

    def __init__(self, pool: Pool, deployment: Deployment, engine: Deployment) -> None:
        super().__init__(pool, deployment, lambda: None)
        self._engine = engine
        self._own: Loaded | None = None

    def _loaded(self) -> Loaded:
        if self._own is None or not self._own.process.alive:
            self._own = self._pool.load_instead(self._engine)
        return self._own


class WorkerOracle(_Remote):
    """`lengths` are those of the requests since `begin`."""

    def __init__(self, loaded: Loaded) -> None:
        self._worker = loaded
        self._progress: tuple[TextIO | None, str] = None, ""
        self._runs_in = cache(partial(self._call, "runs_in", "loading"))
        self.begin(DTYPES)

    def _loaded(self) -> Loaded:
        return self._worker

    def begin(self, dtypes: Collection[str]) -> None:
        self.lengths: list[tuple[int, int]] = []
        self._wanted, self.gave_floors = dtypes, False

    @property
    def dtypes(self) -> Sequence[str]:
        """Of those that are wanted, the ones in which transformers can run the model."""
        self.gave_floors = True
        return [d for d in DTYPES if d in self._wanted and self._runs_in(d)]

    @contextmanager
    def resuming(self, journal: Path, stream: TextIO, title: str) -> Iterator[None]:
        self._progress = stream, title
        self._call("keep_journal", "resuming", str(journal))
        yield
        shutil.rmtree(journal, ignore_errors=True)

    def _call(self, name: str, stage: str, *arguments: Any) -> Any:
        stream, title = self._progress
        with progress_bar(stream, f"{title}, {stage}", 1) as bar:

            def show(done: int, total: int) -> None:
                # Before the first batch has ended, there is no estimate.
                if done:
                    bar.total = total
                    bar.update(done - bar.n)

            call = self._worker.process.call
            return call(name, *arguments, doing="recording", phase="load", progress=show)

    def generate(
        self, requests: Sequence[Request], dtype: str = "float32"
    ) -> list[GenerationOutput]:
        outputs = self._generate(requests, dtype)
        if dtype == "float32":
            self.lengths += [
                (len(out.prompt_token_ids) + len(request.prefix), request.sampling.max_new_tokens)
                for request, out in zip(requests, outputs, strict=True)
            ]
        return outputs

    def _generate(self, requests: Sequence[Request], dtype: str) -> list[GenerationOutput]:
        return self._call("generate_in", f"generating in {dtype}", requests, dtype)

    def force_decode(
        self, requests: Sequence[Request], paths: Sequence[Sequence[int]], dtype: str
    ) -> Mapping[str, Sequence[Sequence[Logprobs]]]:
        return self._call("force_decode", f"the {dtype} floor", requests, paths, dtype)

    def probe(
        self, requests: Sequence[Request], tokens: Sequence[Any], names: Sequence[str]
    ) -> Mapping[str, tuple[float, Sequence[Any]]]:
        return self._call("probe", "signatures", requests, tokens, names)

    def slopes(
        self, requests: Sequence[Request], tokens: Sequence[Any], weights: Sequence[Any]
    ) -> Sequence[Mapping[str, Sequence[float]]]:
        call = self._worker.process.call
        return call("slopes", requests, tokens, weights, doing="locating", phase="load")


class TrustedEngine(WorkerOracle):
    """Stands in where transformers cannot run a model. It has no floors, and does not resume."""

    dtypes = ()

    def resuming(self, journal: Path, stream: TextIO, title: str) -> Any:
        return nullcontext()

    def _generate(self, requests: Sequence[Request], dtype: str) -> list[GenerationOutput]:
        return self._worker.process.call("generate", requests, doing="recording")
