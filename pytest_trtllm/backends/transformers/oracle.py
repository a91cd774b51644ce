"""The oracle: what a model should believe in float32, and how far healthy half runs are from it."""

from __future__ import annotations

import gc
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from ...core.deployment import Deployment
from ...core.errors import EngineError
from ...core.generation import GenerationOutput, Logprobs, Request
from ...core.llm import FEATURES, EngineInfo
from ...core.precision import Precision
from ..base import Backend
from . import loading, oracle_model, variants
from .batch import Row
from .continuation import top_logprobs
from .engine import Engine
from .lora.batches import adapted
from .lora.plain import PlainAdapters

# Far above float32's noise in a logprob, and far below any fault's.
_SAME = 2e-3
# Bounds the logits of one pass: 1 GiB with the largest vocabularies.
_READ_TOKENS = 1024


class OracleBackend(Backend):
    """Holds the model in one precision at a time."""

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        self.device = loading.pick_device(deployment)
        self.dtype = "float32"
        self._loaded: tuple[str, Engine] | None = None
        torch.set_float32_matmul_precision("highest")
        self.info = EngineInfo(
            backend="transformers",
            device=loading.device_name(self.device),
            precision=Precision("float32"),
            features=sorted(FEATURES - {"json_schema", "cached_tokens"}),
            max_logprobs=1000,
            end_ids=deployment.shape.end_ids,
            max_seq_len=deployment.shape.max_positions,
            versions=loading.versions(),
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
        scored = [
            index
            for index, request in enumerate(requests)
            if request.output.logprobs is not None and request.sampling.beam_width == 1
        ]
        rows = [engine.row(requests[index]) for index in scored]
        reads = _read(engine, rows, [outputs[index].token_ids for index in scored])
        for index, steps in zip(scored, reads, strict=True):
            outputs[index] = self._rescored(engine, requests[index], outputs[index], steps)
        return outputs

    def _rescored(
        self, engine: Engine, request: Request, out: GenerationOutput, steps: Sequence[Logprobs]
    ) -> GenerationOutput:
        pairs = list(zip(out.token_ids, steps, out.logprobs, strict=True))
        if not all(math.isfinite(step[token]) for token, step, _ in pairs):
            raise EngineError(
                f"the model in {self.deployment.model_dir} gives NaN or infinity even in "
                "float32, so it cannot be a reference; check its weights"
            )
        if any(abs(step[token] - batched[token]) > _SAME for token, step, batched in pairs):
            return engine.run([request])[0]
        return replace(out, beams=[replace(out.beams[0], logprobs=steps)])

    @torch.no_grad()
    def force_decode(
        self, requests: Sequence[Request], paths: Sequence[Sequence[int]], dtype: str
    ) -> Mapping[str, list[list[Logprobs]]]:
        engine = self.engine(dtype)
        rows = [engine.row(request) for request in requests]
        runs = {"batched decode": _decode(engine, rows, paths)}
        for name, variant in (
            ("eager attention", variants.eager_attention(engine.model)),
            ("split sums", variants.split_sums(engine.model)),
        ):
            with variant:
                runs[name] = _read(engine, rows, paths)
        return runs

    def engine(self, dtype: str) -> Engine:
        if self._loaded is None or self._loaded[0] != dtype:
            self._loaded = None
            gc.collect()
            torch.cuda.empty_cache()
            end_ids = self.deployment.shape.end_ids
            folder = self.deployment.model_dir
            model = oracle_model.load(folder, dtype, self.device, self.spec.trust_remote_code)
            engine = Engine(model, self.tokenizer, end_ids, 32, 8192)
            adapters = PlainAdapters(model, self.deployment.shape)
            engine.batch_class = adapted(engine.batch_class, adapters)
            self._loaded = dtype, engine
        return self._loaded[1]


@torch.no_grad()
def _read(
    engine: Engine, rows: Sequence[Row], paths: Sequence[Sequence[int]]
) -> list[list[Logprobs]]:
    """The logprobs along each path, from one pass. Rows of one shape share it, with no padding."""
    whole = [
        Row(replace(row.request, prefix=(*row.request.prefix, *path[:-1])), row.prompt)
        for row, path in zip(rows, paths, strict=True)
    ]
    alike: dict[object, list[int]] = {}
    for index, (row, path) in enumerate(zip(whole, paths, strict=True)):
        shape = len(row.prompt), len(row.tokens), len(path)
        alike.setdefault((shape, row.request.adapter), []).append(index)
    found: list[list[Logprobs]] = [[] for _ in rows]
    for indices in alike.values():
        size = max(1, _READ_TOKENS // len(whole[indices[0]].tokens))
        for start in range(0, len(indices), size):
            part = indices[start : start + size]
            batch = engine.batch_class(engine.model, [whole[index] for index in part])
            for index, logits in zip(part, batch.prefill(len(paths[part[0]])), strict=True):
                k = rows[index].request.output.logprobs or 0
                found[index] += top_logprobs(logits.log_softmax(-1), paths[index], k)
    return found


def _decode(
    engine: Engine, rows: Sequence[Row], paths: Sequence[Sequence[int]]
) -> list[list[Logprobs]]:
    """The logprobs along each path, from batched decoding with a KV cache."""
    found: list[list[Logprobs]] = [[] for _ in rows]
    k = max(row.request.output.logprobs or 0 for row in rows)
    for live in engine.groups(rows):
        batch = engine.batch_class(engine.model, [rows[index] for index in live])
        logits = batch.prefill()[:, 0]
        while True:
            tokens = [paths[index][len(found[index])] for index in live]
            steps = top_logprobs(logits.log_softmax(-1), tokens, k)
            for index, step in zip(live, steps, strict=True):
                found[index].append(step)
            going = [at for at, index in enumerate(live) if len(found[index]) < len(paths[index])]
            if not going:
                break
            if len(going) < len(live):
                batch.select(going)
                live = [live[at] for at in going]
            logits = batch.step([tokens[at] for at in going])
    return found
