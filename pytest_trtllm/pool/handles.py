"""The objects by which tasks call an engine or the oracle, each of which lives in a worker."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, TextIO

from ..core.chat import ChatReply, ChatRequest
from ..core.deployment import Deployment, RequiredLengths
from ..core.fault_fit import FaultFit
from ..core.generation import GenerationOutput, Logprobs, Prompt, Request, checked_prompt
from ..core.llm import EngineInfo, as_requests
from ..core.parts import GapChanges, Part, PartScore
from ..core.pooling import PoolingBatch, Vector
from ..core.precision import DTYPES, Precision
from ..core.sampling import OutputConfig, SamplingConfig
from ..core.spec import LLMSpec
from ..store import progress
from .pool import LoadedWorker, Pool


class _Remote:
    """The base of the handles, with the calls to the tokenizer in a handle's worker."""

    def _loaded(self) -> LoadedWorker:
        """Return the worker behind this handle, which a subclass may first have to load."""
        raise NotImplementedError

    @property
    def info(self) -> EngineInfo:
        """What the engine or oracle reports of itself, such as its precision. This may load it."""
        return self._loaded().info

    def encode(self, prompt: Prompt) -> Sequence[int]:
        """Return the token ids of a prompt, which may be text or a chat."""
        ids = self._loaded().process.call("encode", checked_prompt(prompt), doing="encoding")
        return tuple(ids)

    def encode_filler(self, text: str) -> Sequence[int]:
        """Return token ids for a text that only fills a prompt, so need not be split exactly."""
        return tuple(self._loaded().process.call("encode_filler", text, doing="encoding"))

    def prompt_ids(self, request: Request) -> Sequence[int]:
        """Return the token ids that the worker would give the model for a request's prompt."""
        return tuple(self._loaded().process.call("prompt_ids", request, doing="encoding"))

    def decode(self, token_ids: Sequence[int], special: bool = False) -> str:
        """Return the text of the token ids, with special tokens only if `special` is true."""
        return self._loaded().process.call("decode", tuple(token_ids), special, doing="decoding")

    def token_texts(self, token_ids: Iterable[int]) -> Mapping[int, str]:
        """Return the text of each single token, by its id."""
        return self._loaded().process.call("token_texts", tuple(set(token_ids)), doing="decoding")


class PooledLLM(_Remote):
    """A handle to one engine of the pool. It is what the `llm` fixture gives.

    The engine loads on first use, so a missing reference is reported before minutes are spent on
    it. It loads again if it had to make way or crashed in an earlier test. `lengths` returns the
    request lengths to size it for, and `generated_tokens` counts what this handle has generated,
    or for an embedding model or a reranker what it has read. `scored_tokens` counts the tokens of
    prompts whose logprobs it gave, and `has_read_images` says whether it has answered a request
    with images.
    """

    def __init__(
        self, pool: Pool, deployment: Deployment, lengths: Callable[[], RequiredLengths | None]
    ) -> None:
        self.deployment = deployment
        self.generated_tokens = self.scored_tokens = 0
        self.has_read_images = False
        self._pool = pool
        self._lengths = lengths

    @property
    def tokens(self) -> int:
        """The tokens that this handle has generated or scored, as reports count them."""
        return self.generated_tokens + self.scored_tokens

    @property
    def spec(self) -> LLMSpec:
        """The engine's configuration, with its backend and checkpoint resolved."""
        return self.deployment.spec

    def _loaded(self) -> LoadedWorker:
        """Return the engine's worker, and load the engine first if it is not running."""
        running = self._pool.running(self.spec)
        return running or self._pool.load(replace(self.deployment, lengths=self._lengths()))

    def generate(
        self,
        prompts: Sequence[Prompt | Request],
        sampling: SamplingConfig | None = None,
        output: OutputConfig | None = None,
    ) -> list[GenerationOutput]:
        """Send the prompts to the engine in one call, and return their outputs in order.

        `sampling` and `output` apply to each prompt that is not a whole request already.
        """
        requests = as_requests(prompts, sampling, output)
        # Judging needs SciPy, whose import would otherwise be a tenth of a check of a server.
        importing = partial(import_module, "scipy.special")
        process = self._loaded().process
        outputs = process.call("generate", requests, doing="generating", meanwhile=importing)
        self.generated_tokens += sum(len(beam.token_ids) for out in outputs for beam in out.beams)
        self.scored_tokens += sum(len(output.prompt_logprobs) for output in outputs)
        self.has_read_images |= any(request.images for request in requests)
        return outputs

    def chat(self, requests: Sequence[ChatRequest]) -> Sequence[ChatReply | None]:
        """Send the requests to a server's chat route, and return its replies in order.

        A reply is None for an optional request that was not sent.
        """
        replies = self._loaded().process.call("chat", requests, doing="generating")
        for reply in filter(None, replies):
            self.generated_tokens += reply.usage.get("completion_tokens") or 0
        return replies

    def pool(self, batch: PoolingBatch) -> list[Vector]:
        """Send the batch to an embedding model or a reranker, and return its vectors in order."""
        outputs = self._loaded().process.call("pool", batch, doing="encoding")
        self.generated_tokens += sum(output.tokens for output in outputs)
        return [output.vector for output in outputs]

    def prefill(
        self, prompts: Sequence[Prompt], output: OutputConfig | None = None
    ) -> list[GenerationOutput]:
        """Generate one token for each prompt, so that only the prefill runs and no decode step."""
        return self.generate(prompts, SamplingConfig(max_new_tokens=1), output)


class SubstituteLLM(PooledLLM):
    """A handle that claims to be `deployment` but runs `engine`, as one with a planted fault.

    It unloads all other engines, and is of no use once another has loaded.
    """

    def __init__(self, pool: Pool, deployment: Deployment, engine: Deployment) -> None:
        super().__init__(pool, deployment, lambda: None)
        self._engine = engine
        self._instance: LoadedWorker | None = None

    def _loaded(self) -> LoadedWorker:
        """Return the substitute's worker, and first load it in place of all others if need be."""
        if self._instance is None or not self._instance.process.alive:
            self._instance = self._pool.load_instead(self._engine)
        return self._instance


class WorkerOracle(_Remote):
    """A handle to the oracle in a worker, which shows the progress of long calls.

    Since the last `begin`, `lengths` has the prompt and output length of each float32 request, and
    `gave_floors` says whether a task has read `dtypes`, as it does to record noise floors.
    """

    def __init__(self, loaded: LoadedWorker) -> None:
        self._worker = loaded
        self._progress_stream: TextIO | None = None
        self._progress_title = ""
        self._runs_in = cache(partial(self._call, "runs_in", "loading"))
        self.begin(DTYPES)

    def _loaded(self) -> LoadedWorker:
        """Return the oracle's worker, which is already loaded."""
        return self._worker

    def begin(self, dtypes: Collection[str]) -> None:
        """Start on a new reference, which needs the noise floors of `dtypes`."""
        self.lengths: list[tuple[int, int]] = []
        self.gave_floors = False
        self._wanted_dtypes = dtypes

    @property
    def dtypes(self) -> Sequence[str]:
        """The dtypes to record noise floors for: the wanted ones in which the model can run."""
        self.gave_floors = True
        return [dtype for dtype in DTYPES if dtype in self._wanted_dtypes and self._runs_in(dtype)]

    def show_progress(self, stream: TextIO, title: str) -> None:
        """Show the progress of long calls on `stream` from now on, under `title`."""
        self._progress_stream, self._progress_title = stream, title
        self._call("report_progress", "starting")

    @contextmanager
    def resuming(self, journal: Path, stream: TextIO, title: str) -> Iterator[None]:
        """Have the oracle keep finished work in `journal`, and reuse what a killed run left there.

        The folder is removed if the block ends without an error. Progress is shown on `stream`
        under `title`.
        """
        self.show_progress(stream, title)
        self._call("keep_journal", "resuming", str(journal))
        yield
        shutil.rmtree(journal, ignore_errors=True)

    def _call(self, name: str, stage: str, *arguments: Any) -> Any:
        """Return the answer of the worker's method `name`, with a progress bar for `stage`."""
        with progress.passes(self._progress_stream, f"{self._progress_title}, {stage}") as show:
            call = self._worker.process.call
            return call(name, *arguments, doing="recording", phase="load", progress=show)

    def generate(
        self, requests: Sequence[Request], dtype: str = "float32"
    ) -> list[GenerationOutput]:
        """Return the oracle's outputs for the requests in `dtype`. Float32 adds to `lengths`."""
        outputs = self._generate(requests, dtype)
        if dtype == "float32":
            self.lengths += [
                (len(out.prompt_token_ids) + len(request.prefix), request.sampling.max_new_tokens)
                for request, out in zip(requests, outputs, strict=True)
            ]
        return outputs

    def _generate(self, requests: Sequence[Request], dtype: str) -> list[GenerationOutput]:
        """Have the worker generate the requests in `dtype`, and return the outputs."""
        return self._call("generate_in", f"generating in {dtype}", requests, dtype)

    def force_decode(
        self,
        requests: Sequence[Request],
        paths: Sequence[Sequence[int]],
        dtype: str,
        without: Sequence[str] = (),
    ) -> Mapping[str, Sequence[Sequence[Logprobs]]]:
        """Return the logprobs under teacher forcing along each request's path, in `dtype`.

        There is one result for each healthy way to compute them, by that variant's name. `without`
        names the run-time roundings that are not simulated.
        """
        return self._call("force_decode", f"the {dtype} floor", requests, paths, dtype, without)

    def probe(
        self, requests: Sequence[Request], tokens: Sequence[Any], names: Sequence[str]
    ) -> Mapping[str, tuple[float, Sequence[Any]]]:
        """Return how each named probe, a small known fault, moves the logits of `tokens`.

        Each name maps to the model's value of the number that the probe changes, and to each
        request's changes by step.
        """
        return self._call("probe", "signatures", requests, tokens, names)

    def score_paths(
        self,
        requests: Sequence[Request],
        paths: Sequence[Sequence[int]],
        dtype: str,
        without: Sequence[str] = (),
        as_engine: bool = False,
    ) -> Sequence[Sequence[Logprobs]]:
        """Return each request's logprobs under teacher forcing along its path, in `dtype`.

        `Oracle.score_paths` describes the arguments.
        """
        arguments = requests, paths, dtype, without, as_engine
        return self._call("score_paths", f"scoring in {dtype}", *arguments)

    def part_scores(
        self,
        requests: Sequence[Request],
        tokens: Sequence[Any],
        weights: Sequence[GapChanges],
        null_weights: Sequence[GapChanges],
    ) -> Sequence[PartScore]:
        """Return how well each part of the model lines up with the weights, from backward passes.

        `Oracle.part_scores` describes the arguments.
        """
        return self._call("part_scores", "searching", requests, tokens, weights, null_weights)

    def part_effects(
        self, changes: Sequence[tuple[Part, float]]
    ) -> Sequence[Sequence[GapChanges | None]]:
        """Return how each part, changed by its size, moves the gaps of the last `part_scores`."""
        return self._call("part_effects", "testing suspects", changes)

    def input_lengths(self, batch: PoolingBatch) -> Sequence[int]:
        """Return the number of tokens that a pooling model reads for each text of the batch."""
        return self._worker.process.call("input_lengths", batch, doing="encoding")

    def pool_variants(self, batch: PoolingBatch, dtype: str) -> Sequence[Sequence[Vector]]:
        """Return the batch's vectors in `dtype`, by each healthy way to compute them."""
        return self._call("pool_variants", f"encoding in {dtype}", batch, dtype)

    def pool_probes(self, batch: PoolingBatch) -> Mapping[str, Sequence[Vector]]:
        """Return the batch's float32 vectors under each known fault that applies, by its name."""
        return self._call("pool_probes", "signatures", batch)

    def search_faults(
        self,
        requests: Sequence[Request],
        paths: Sequence[Sequence[int]],
        logprobs: Sequence[Sequence[Logprobs]],
        precision: Precision,
        seconds: float,
    ) -> FaultFit | None:
        """Return the known fault that best explains an engine's logprobs, or None if none does.

        `Oracle.search_faults` describes the arguments.
        """
        arguments = requests, paths, logprobs, precision, seconds
        doing = "searching for a known fault"
        return self._worker.process.call("search_faults", *arguments, doing=doing, phase="load")


class TrustedEngine(WorkerOracle):
    """An engine that stands in for the oracle, for a model that transformers cannot run.

    It gives no noise floors, and does not resume.
    """

    dtypes = ()

    def resuming(self, journal: Path, stream: TextIO, title: str) -> Any:
        """Return a context that does nothing, as an engine keeps no journal."""
        return nullcontext()

    def _generate(self, requests: Sequence[Request], dtype: str) -> list[GenerationOutput]:
        """Have the engine generate the requests in its own precision, whatever `dtype` is."""
        return self._worker.process.call("generate", requests, doing="recording")
