"""The oracle: what a model should believe in float32, and how far healthy half runs are from it."""

from __future__ import annotations

import math
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from ...core.deployment import Deployment
from ...core.errors import EngineError, Unsupported
from ...core.generation import GenerationOutput, Logprobs, Request
from ...core.llm import FEATURES
from ...core.precision import Precision
from ...core.sampling import OutputConfig, SamplingConfig
from ..base import Backend
from ..quantized import simulation
from . import anatomy, blockwise, cost, loading, oracle_model, signatures
from .batch import Row
from .continuation import Continuation, top_logprobs
from .engine import Engine, decode
from .jobs import Job, Jobs
from .lora.plain import PlainAdapters
from .residence import Residence
from .sampler import Sampler

# Far above float32's noise in a logprob, and far below any fault's.
_SAME = 2e-3
# Less than this from a skipped layer could hide under a bfloat16 floor.
_GROSS = 0.03
# A floor decodes up to this many steps one by one.
_STEPS = 64
Paths = Sequence[Sequence[int]]
Steps = Sequence[Logprobs]


class OracleBackend(Backend):
    """In half precision it also rounds the activations and the KV cache, where the engine will.

    `memory` is the most GiB of a device that it may take.
    """

    def __init__(self, deployment: Deployment, memory: float | None = None) -> None:
        super().__init__(deployment)
        self.device, self.memory = loading.pick_device(deployment), memory
        self.dtype, self.jobs = "float32", Jobs()
        self._healthy: dict[str, tuple[Any, Mapping[str, list[Steps]]]] = {}
        torch.set_float32_matmul_precision("highest")
        self.info = loading.info(
            deployment,
            self.device,
            precision=Precision("float32"),
            features=sorted(FEATURES - {"json_schema", "cached_tokens"}),
            max_logprobs=1000,
            max_seq_len=deployment.shape.max_positions,
        )

    @cached_property
    def _loaded(self) -> tuple[Residence, Engine]:
        held, shape = (
            oracle_model.load(self.deployment, self.device, self.memory),
            self.deployment.shape,
        )
        held.before_streamed = self.jobs.give_way
        engine = Engine(held.model, self.tokenizer, shape.end_ids, PlainAdapters(held.model, shape))
        if self.spec.no_weights:
            self._check_random(engine)
        return held, engine

    def _check_random(self, engine: Engine) -> None:
        """Random weights can hide every fault, as where a model only repeats its last token."""
        sampling = SamplingConfig(max_new_tokens=16, ignore_eos=True)
        asked = [Request(tuple(range(start, start + 8)), sampling) for start in (40, 70, 100, 130)]
        pairs = zip(asked, engine.run(asked), strict=True)
        rows = [signatures.along(engine.row(request), out.token_ids) for request, out in pairs]
        layers, whole = anatomy.decoder_layers(engine.model), engine.batch(rows).prefill(16)
        with layers[len(layers) // 2].register_forward_hook(_skipped):
            moved = engine.batch(rows).prefill(16).softmax(-1) - whole.softmax(-1)
        drift = float(moved.abs().sum(-1).mean() / 2)
        if drift < _GROSS:
            raise Unsupported(
                f"with random weights, this model drifts by only {drift:.2g} when a layer "
                "is skipped, so a pass would mean nothing; test it with its real weights"
            )

    @contextmanager
    def _in(self, dtype: str, requests: Sequence[Request] = ()) -> Iterator[Engine]:
        (held, engine), shape = self._loaded, self.deployment.shape
        if held.dtype != getattr(torch, dtype):
            held.use(dtype)
        # An adapter is the model's for a whole pass.
        shares = held.streamed and not any(request.adapter for request in requests)
        width = 2 * shape.layers * shape.kv_heads * shape.head_dim + 4 * shape.hidden_size
        self.jobs.shared_tokens = int(held.reserve / 3 / (4 * width)) if shares else 0
        with blockwise.in_blocks(engine.model) as changes:
            if dtype != "float32":
                changes.enter_context(simulation.simulate(engine.model, self.deployment))
            yield engine

    def runs_in(self, dtype: str) -> bool:
        """transformers cannot run every family in every half type, even alone."""
        try:
            with self._in(dtype) as engine:
                engine.run([Request((0, 1), SamplingConfig(max_new_tokens=2, ignore_eos=True))])
        except RuntimeError as error:
            if dtype == "float32" or "out of memory" in str(error):
                raise
            traceback.print_exc()
            return False
        return True

    def generate_in(self, requests: Sequence[Request], dtype: str) -> list[GenerationOutput]:
        self.dtype = dtype
        return self.generate(requests)

    def run(self, requests: Sequence[Request]) -> list[GenerationOutput]:
        with self._in(self.dtype, requests) as engine:
            rows = [engine.row(request) for request in requests]
            steps = [range(request.sampling.max_new_tokens) for request in requests]
            groups = engine.groups(rows)
            outputs = self._each(self.dtype, groups, rows, steps, lambda r, _: engine.run_batch(r))
            return self._reread(engine, rows, outputs) if self.dtype == "float32" else outputs

    def _reread(
        self, engine: Engine, rows: Sequence[Row], outputs: list[GenerationOutput]
    ) -> list[GenerationOutput]:
        """The batch only finds the path. Its logprobs come from a pass with no padding or cache."""
        scored = [at for at, out in enumerate(outputs) if out.logprobs and len(out.beams) == 1]
        paths = [outputs[at].token_ids for at in scored]
        reads = self._read("truth", engine, [rows[at] for at in scored], paths)
        for index, steps in zip(scored, reads, strict=True):
            out = outputs[index]
            pairs = zip(out.token_ids, steps, out.logprobs, strict=True)
            chosen = [(step[token], batched[token]) for token, step, batched in pairs]
            if not all(math.isfinite(read) for read, _ in chosen):
                raise EngineError(
                    f"the model in {self.deployment.weights_dir} gives NaN or infinity even in "
                    "float32, so it cannot be a reference; check its weights"
                )
            if any(abs(read - batched) > _SAME for read, batched in chosen):
                [outputs[index]] = engine.run([rows[index].request])
            else:
                outputs[index] = replace(out, beams=[replace(out.beams[0], logprobs=steps)])
        return outputs

    def probe(
        self, requests: Sequence[Request], tokens: signatures.Tokens, names: Sequence[str]
    ) -> Mapping[str, tuple[float, list[Any]]]:
        quick = self.device == "cuda" and self._loaded[0].is_half
        with self._in("float32", requests) as engine, ExitStack() as changes:
            if quick:
                changes.enter_context(oracle_model.on_tensor_cores(engine.model))
            is_moe = self.deployment.shape.is_moe
            return signatures.movements(engine, self.jobs, requests, tokens, names, is_moe)

    def slopes(
        self, requests: Sequence[Request], tokens: signatures.Tokens, weights: Sequence[Any]
    ) -> Sequence[Mapping[str, list[float]]]:
        with self._in("float32") as engine:
            return signatures.slopes(engine, requests, tokens, weights)

    def cost(self, passages: Sequence[str], tokens: int) -> Any:
        texts = [torch.tensor(self.encode(passage)[:tokens]) for passage in passages]
        return cost.measure(self.deployment, self.device, self.memory, texts)

    def force_decode(
        self, requests: Sequence[Request], paths: Paths, dtype: str
    ) -> Mapping[str, list[Steps]]:
        """A task's floors and its signatures ask for the same runs."""
        asked = list(requests), list(map(tuple, paths))
        if self._healthy.get(dtype, (None,))[0] != asked:
            self._healthy[dtype] = asked, self._healthy_runs(*asked, dtype)
        return self._healthy[dtype][1]

    def _healthy_runs(
        self, requests: Sequence[Request], paths: Paths, dtype: str
    ) -> Mapping[str, list[Steps]]:
        with self._in(dtype, requests) as engine:
            rows = [engine.row(request) for request in requests]
            runs = {"batched decode": self._batched(dtype, engine, rows, paths)}
            with oracle_model.eager_attention(engine.model):
                runs["eager attention"] = self._read(f"eager {dtype}", engine, rows, paths)
            with oracle_model.split_sums(engine.model) as hooks:
                if self.deployment.cache:
                    hooks.enter_context(simulation.round_queries(engine.model))
                runs["split sums"] = self._read(f"split {dtype}", engine, rows, paths)
        return runs

    def _batched(
        self, dtype: str, engine: Engine, rows: Sequence[Row], paths: Paths
    ) -> list[Steps]:
        """Padded, and from a KV cache. Two passes stand for the steps where those are dear."""
        dear = dtype == "float32" or self._loaded[0].streamed or max(map(len, paths)) > _STEPS
        if dear and not anatomy.is_recurrent(engine.model):
            whole = [signatures.along(*pair) for pair in zip(rows, paths, strict=True)]
            groups, run = signatures.batches(engine, whole, paths), partial(_forced, engine, True)
            return self._each(f"two passes {dtype}", groups, rows, paths, run)
        top = OutputConfig(logprobs=max(row.request.output.logprobs or 0 for row in rows))
        decoded = partial(_decode, engine, top)
        return self._each(f"decode {dtype}", engine.groups(rows), rows, paths, decoded)

    def _read(self, kind: str, engine: Engine, rows: Sequence[Row], paths: Paths) -> list[Steps]:
        """The logprobs along each path, from one pass. Rows of one shape share it, unpadded."""
        alike, groups = defaultdict(list), []
        for index, (row, path) in enumerate(zip(rows, paths, strict=True)):
            alike[len(row.prompt), len(row.tokens), len(path), row.request.adapter].append(index)
        for (_, length, steps, _), indices in alike.items():
            size = max(1, signatures.READ_TOKENS // (length + steps - 1))
            groups += [indices[start : start + size] for start in range(0, len(indices), size)]
        return self._each(kind, groups, rows, paths, partial(_forced, engine, False))

    def _each(
        self, kind: str, groups: Iterable[list[int]], rows: Sequence[Row], paths: Paths, run: Any
    ) -> list[Any]:
        """By row, what `run` gives for the rows and paths of its group."""
        groups, jobs = list(groups), []
        for group in groups:
            given = [rows[at] for at in group], [paths[at] for at in group]
            longest = max(len(row.tokens) + len(path) for row, path in zip(*given, strict=True))
            jobs.append(Job((kind, given), len(group) * longest, partial(run, *given)))
        pairs = zip(groups, self.jobs.results(jobs), strict=True)
        found = {at: one for pair in pairs for at, one in zip(*pair, strict=True)}
        return [found[at] for at in range(len(rows))]


def _skipped(_: Any, args: Any, output: Any) -> Any:
    return (args[0], *output[1:]) if isinstance(output, tuple) else args[0]


def _forced(engine: Engine, in_two_passes: bool, rows: Sequence[Row], paths: Paths) -> list[Steps]:
    batch = engine.batch([signatures.along(*pair) for pair in zip(rows, paths, strict=True)])
    read = batch.prefill_and_continue if in_two_passes else batch.prefill
    return [
        top_logprobs(logits[-len(path) :].log_softmax(-1), path, row.request.output.logprobs or 0)
        for row, path, logits in zip(rows, paths, read(max(map(len, paths))), strict=True)
    ]


def _decode(engine: Engine, top: OutputConfig, rows: Sequence[Row], paths: Paths) -> list[Steps]:
    """The logprobs along each path, from batched decoding with a KV cache."""
    states = []
    for path in paths:
        request = Request(path, SamplingConfig(max_new_tokens=len(path)), top, forced=path)
        states.append(Continuation(request, Sampler(request.sampling, (), ()), str))
    batch = engine.batch(rows)
    decode(batch, batch.prefill()[:, 0], states)
    return [state.logprobs for state in states]
