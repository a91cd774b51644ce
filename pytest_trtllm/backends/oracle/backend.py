"""The oracle: what a model should believe in float32, and how far healthy half runs are from it."""

from __future__ import annotations

import gc
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch

from ...core.deployment import Deployment
from ...core.errors import Unsupported
from ...core.generation import GenerationOutput, Request
from ...core.llm import FEATURES
from ...core.precision import Precision
from ...core.sampling import SamplingConfig
from ..base import Backend
from ..quantized import simulation
from ..transformers import anatomy, loading
from ..transformers.engine import Engine
from . import blockwise, cost, reading, signatures
from . import model as oracle_model
from .jobs import Jobs
from .lora import PlainAdapters
from .offloading import Residence
from .runs import Runs, Steps
from .self_check import computation, settings, tokenization

# Less than this from a skipped layer could hide under a bfloat16 floor.
_GROSS = 0.03
# A floor decodes up to this many steps one by one.
_STEPS = 64


class OracleBackend(Backend):
    """In half precision it also rounds the activations and the KV cache, where the engine will.

    `memory` is the most GiB of a device that it may take.
    """

    def __init__(self, deployment: Deployment, memory: float | None = None) -> None:
        super().__init__(deployment)
        self.device, self.memory = loading.pick_device(deployment), memory
        self.dtype, self.jobs = "float32", Jobs()
        torch.set_float32_matmul_precision("highest")
        # Convolutions, as in Mamba's layers, have a switch of their own, which is on by default.
        torch.backends.cudnn.allow_tf32 = False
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

    def check_itself(self) -> str | None:
        """Say why this installation cannot be trusted as the model's oracle, or return None."""
        folder = self.deployment.model_dir
        config = loading.load_config(folder, self.spec.trust_remote_code)
        misread = settings.misread_setting(folder, config)
        if misread := misread or tokenization.misread_text(self.tokenizer):
            return misread
        with self._in("float32") as runs:
            return computation.disagreement(self._loaded[0], runs.engine, self.deployment.shape)

    def _unload(self) -> None:
        if vars(self).pop("_loaded", None):
            gc.collect()
            torch.cuda.empty_cache()

    def _check_random(self, engine: Engine) -> None:
        """Random weights can hide every fault, as where a model only repeats its last token."""
        sampling = SamplingConfig(max_new_tokens=16, ignore_eos=True)
        asked = [Request(tuple(range(start, start + 8)), sampling) for start in (40, 70, 100, 130)]
        pairs = zip(asked, engine.run(asked), strict=True)
        rows = [reading.forcing(engine.row(request), out.token_ids) for request, out in pairs]
        layers, whole = anatomy.decoder_layers(engine.model), reading.at_once(engine, rows)
        with layers[len(layers) // 2].register_forward_hook(_skipped):
            skipping = reading.at_once(engine, rows)
        moved = torch.cat(skipping).softmax(-1) - torch.cat(whole).softmax(-1)
        drift = float(moved.abs().sum(-1).mean() / 2)
        if drift < _GROSS:
            raise Unsupported(
                f"with random weights, skipping a layer moves this model's token probabilities by "
                f"only {drift:.1%}, so a pass would mean nothing; test it with its real weights"
            )

    @property
    def _room(self) -> int:
        """The tokens whose KV cache and hidden states take a third of the memory for such."""
        shape = self.deployment.shape
        width = 2 * shape.layers * shape.kv_heads * shape.head_dim + 4 * shape.hidden_size
        return int(self._loaded[0].reserve / 3 / (4 * width))

    @contextmanager
    def _in(self, dtype: str, requests: Sequence[Request] = ()) -> Iterator[Runs]:
        held, engine = self._loaded
        if held.dtype != getattr(torch, dtype):
            held.use(dtype)
        # An adapter is the model's for a whole pass.
        shares = held.streamed and not any(request.adapter for request in requests)
        self.jobs.shared_tokens = self._room if shares else 0
        with blockwise.in_blocks(engine.model) as changes:
            if dtype != "float32":
                changes.enter_context(simulation.simulate(engine.model, self.deployment))
            yield Runs(engine, self.jobs, dtype)

    def runs_in(self, dtype: str) -> bool:
        """transformers cannot run every family in every half type, even alone."""
        try:
            with self._in(dtype) as runs:
                runs.engine.run(
                    [Request((0, 1), SamplingConfig(max_new_tokens=2, ignore_eos=True))]
                )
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
        with self._in(self.dtype, requests) as runs:
            rows = list(map(runs.engine.row, requests))
            return runs.truth(rows) if self.dtype == "float32" else runs.decoded(rows)

    def probe(
        self, requests: Sequence[Request], tokens: signatures.Tokens, names: Sequence[str]
    ) -> Mapping[str, tuple[float, list[Any]]]:
        with self._in("float32", requests) as runs, ExitStack() as changes:
            if self.device == "cuda" and self._loaded[0].is_half:
                changes.enter_context(oracle_model.on_tensor_cores(runs.engine.model))
            # Streamed probes all run at once, so none can wait for another's prefill.
            room = 0 if self._loaded[0].streamed else self._room
            probing = signatures.Probing(runs, requests, tokens, self.deployment.shape.is_moe, room)
            return probing.movements(names)

    def slopes(
        self, requests: Sequence[Request], tokens: signatures.Tokens, weights: Sequence[Any]
    ) -> Sequence[Mapping[str, list[float]]]:
        with self._in("float32") as runs:
            return signatures.Probing(runs, requests, tokens).slopes(weights)

    def cost(self, passages: Sequence[str], tokens: int) -> Any:
        texts = [torch.tensor(self.encode(passage)[:tokens]) for passage in passages]
        # The measurement loads both models itself, and needs the memory.
        self._unload()
        return cost.measure(self.deployment, self.device, self.memory, texts)

    def force_decode(
        self, requests: Sequence[Request], paths: Sequence[Sequence[int]], dtype: str
    ) -> Mapping[str, list[Steps]]:
        with self._in(dtype, requests) as runs:
            model = runs.engine.model
            rows = list(map(reading.forcing, map(runs.engine.row, requests), paths))
            stepwise = anatomy.is_recurrent(model)
            if dtype == "float32" and not stepwise:
                # Each is far below any drift that counts, so one run has them all.
                with oracle_model.eager_attention(model), oracle_model.split_sums(model):
                    return {"all at once": runs.read("all at once", rows, from_cache=True)}
            # Two passes stand for the steps where those are dear.
            if stepwise or not (self._loaded[0].streamed or max(map(len, paths)) > _STEPS):
                found = {"batched decode": [out.logprobs for out in runs.decoded(rows)]}
            else:
                found = {"batched decode": runs.read("two passes", rows, from_cache=True)}
            with oracle_model.eager_attention(model):
                found["eager attention"] = runs.read("eager attention", rows)
            with oracle_model.split_sums(model) as hooks:
                if self.deployment.cache:
                    hooks.enter_context(simulation.round_queries(model))
                return found | {"split sums": runs.read("split sums", rows)}


def _skipped(_: Any, args: Any, output: Any) -> Any:
    return (args[0], *output[1:]) if isinstance(output, tuple) else args[0]
