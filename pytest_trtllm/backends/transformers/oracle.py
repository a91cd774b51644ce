"""The oracle: what a model should believe in float32, and how far healthy half runs are from it."""

from __future__ import annotations

import gc
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...core.deployment import Deployment
from ...core.errors import EngineError
from ...core.generation import GenerationOutput, Logprobs, Request
from ...core.llm import FEATURES
from ...core.precision import Precision
from ...core.sampling import OutputConfig, SamplingConfig
from ..base import Backend
from ..quantized import simulation
from . import cost, loading, oracle_model, signatures
from .batch import Row
from .continuation import Continuation, top_logprobs
from .engine import Engine, decode
from .lora.plain import PlainAdapters
from .sampler import Sampler

# Far above float32's noise in a logprob, and far below any fault's.
_SAME = 2e-3
Paths = Sequence[Sequence[int]]
Steps = Sequence[Logprobs]


class OracleBackend(Backend):
    """Holds the model in one precision at a time.

    In half precision it also rounds the activations and the KV cache, where the engine will.
    """

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        self.device = loading.pick_device(deployment)
        self.dtype = "float32"
        self._loaded: tuple[str, Engine] | None = None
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

    def generate_in(self, requests: Sequence[Request], dtype: str) -> list[GenerationOutput]:
        self.dtype = dtype
        return self.generate(requests)

    def run(self, requests: Sequence[Request]) -> list[GenerationOutput]:
        engine = self.engine(self.dtype)
        outputs = engine.run(requests)
        if self.dtype != "float32":
            return outputs
        # The batch only finds the path. Its logprobs come from a pass with no padding or cache.
        scored = [at for at, out in enumerate(outputs) if out.logprobs and len(out.beams) == 1]
        rows = [engine.row(requests[index]) for index in scored]
        reads = _read(engine, rows, [outputs[index].token_ids for index in scored])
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
                [outputs[index]] = engine.run([requests[index]])
            else:
                outputs[index] = replace(out, beams=[replace(out.beams[0], logprobs=steps)])
        return outputs

    def probe(
        self, requests: Sequence[Request], tokens: signatures.Tokens, names: Sequence[str]
    ) -> Mapping[str, tuple[float, list[Any]]]:
        engine, is_moe = self.engine("float32"), self.deployment.shape.is_moe
        return signatures.movements(engine, requests, tokens, names, is_moe)

    def slopes(
        self, requests: Sequence[Request], tokens: signatures.Tokens, weights: Sequence[Any]
    ) -> Sequence[Mapping[str, list[float]]]:
        return signatures.slopes(self.engine("float32"), requests, tokens, weights)

    def cost(self, passages: Sequence[str], tokens: int) -> Any:
        texts = [torch.tensor(self.encode(passage)[:tokens]) for passage in passages]
        return cost.measure(self.deployment, self.device, texts)

    def force_decode(
        self, requests: Sequence[Request], paths: Paths, dtype: str
    ) -> Mapping[str, list[Steps]]:
        """A task's floors and its signatures ask for the same runs."""
        asked = list(requests), list(map(tuple, paths))
        if self._healthy.get(dtype, (None,))[0] != asked:
            self._healthy[dtype] = asked, self._healthy_runs(requests, paths, dtype)
        return self._healthy[dtype][1]

    @torch.no_grad()
    def _healthy_runs(
        self, requests: Sequence[Request], paths: Paths, dtype: str
    ) -> Mapping[str, list[Steps]]:
        engine = self.engine(dtype)
        rows = [engine.row(request) for request in requests]
        runs = {"batched decode": _decode(engine, rows, paths)}
        with oracle_model.eager_attention(engine.model):
            runs["eager attention"] = _read(engine, rows, paths)
        with oracle_model.split_sums(engine.model) as hooks:
            if self.deployment.cache:
                hooks.enter_context(simulation.round_queries(engine.model))
            runs["split sums"] = _read(engine, rows, paths)
        return runs

    def engine(self, dtype: str) -> Engine:
        if self._loaded is None or self._loaded[0] != dtype:
            self._loaded = None
            gc.collect()
            torch.cuda.empty_cache()
            model = oracle_model.load(self.deployment, dtype, self.device)
            shape = self.deployment.shape
            if dtype != "float32":
                simulation.simulate(model, self.deployment)
            engine = Engine(model, self.tokenizer, shape.end_ids, PlainAdapters(model, shape))
            self._loaded = dtype, engine
        return self._loaded[1]


@torch.no_grad()
def _read(engine: Engine, rows: Sequence[Row], paths: Paths) -> list[Steps]:
    """The logprobs along each path, from one pass. Rows of one shape share it, with no padding."""
    whole, alike = [], defaultdict(list)
    for index, (row, path) in enumerate(zip(rows, paths, strict=True)):
        whole.append(signatures.along(row, path))
        alike[len(row.prompt), len(row.tokens), len(path), row.request.adapter].append(index)
    found: list[Steps] = [() for _ in rows]
    for indices in alike.values():
        size = max(1, signatures.READ_TOKENS // len(whole[indices[0]].tokens))
        for start in range(0, len(indices), size):
            part = indices[start : start + size]
            batch = engine.batch([whole[index] for index in part])
            for index, logits in zip(part, batch.prefill(len(paths[part[0]])), strict=True):
                k = rows[index].request.output.logprobs or 0
                found[index] = top_logprobs(logits.log_softmax(-1), paths[index], k)
    return found


def _decode(engine: Engine, rows: Sequence[Row], paths: Paths) -> list[Steps]:
    """The logprobs along each path, from batched decoding with a KV cache."""
    top = OutputConfig(logprobs=max(row.request.output.logprobs or 0 for row in rows))
    states = []
    for path in paths:
        request = Request(path, SamplingConfig(max_new_tokens=len(path)), top, forced=path)
        states.append(Continuation(request, Sampler(request.sampling, (), ()), str))
    for group in engine.groups(rows):
        batch = engine.batch([rows[index] for index in group])
        decode(batch, batch.prefill()[:, 0], [states[index] for index in group])
    return [state.logprobs for state in states]
