"""The oracle's entry point: a model's float32 outputs, and the runs that give its noise floors."""

from __future__ import annotations

import gc
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ...core.deployment import Deployment
from ...core.errors import Unsupported
from ...core.fault_fit import FaultFit
from ...core.generation import GenerationOutput, Request
from ...core.llm import FEATURES, MEDIA_FEATURES
from ...core.parts import GapChanges, Part, PartScore
from ...core.precision import Precision
from ...core.quantization import ACTIVATIONS, KV_CACHE
from ...core.sampling import SamplingConfig
from ..base import Backend
from ..quantized import simulation
from ..transformers import anatomy, loading
from ..transformers.engine import Engine
from . import blockwise, cost, reading, resizing, signatures
from . import model as oracle_model
from .fault_search.search import best_fault
from .fault_search.trials import ReportedRow
from .jobs import Jobs
from .lora import PlainAdapters
from .offloading import OffloadedModel
from .parts.passes import PartPasses
from .runs import PathLogprobs, Runs
from .self_check import computation, settings, tokenization

# The total variation distance that skipping a layer must cause in a model with random weights.
# Less than this could hide under a bfloat16 noise floor.
_MIN_SKIPPED_LAYER_DRIFT = 0.03
# A noise floor's run decodes paths of up to this many tokens one step at a time.
_MAX_STEPWISE_TOKENS = 64
# For a backward pass, a layer keeps about this many times its hidden size for each token.
_SAVED_HIDDEN_STATES = 80
# Beyond this many tokens in a decoding batch, its attention masks could take gigabytes.
_MAX_DECODING_TOKENS = 1 << 16
_FLOAT32_BYTES = 4


class _Loaded(NamedTuple):
    """The oracle's model: what places its weights in memory, and the engine that runs it."""

    offloaded: OffloadedModel
    engine: Engine


class OracleBackend(Backend):
    """The backend that references are recorded from. It loads the model on first use.

    In float32 it gives the reference values. In half precision it stands for a healthy engine, and
    so also quantises the activations and the KV cache wherever the engine under test will.
    `memory` is the most GiB that it may take of a device, or None for all that is free.
    """

    def __init__(self, deployment: Deployment, memory: float | None = None) -> None:
        super().__init__(deployment)
        self.device = loading.pick_device(deployment)
        self.memory = memory
        self.dtype = "float32"
        self.jobs = Jobs()
        torch.set_float32_matmul_precision("highest")
        # Convolutions, as in Mamba's layers, have a switch of their own, which is on by default.
        torch.backends.cudnn.allow_tf32 = False
        text_features = FEATURES - MEDIA_FEATURES - {"json_schema", "cached_tokens"}
        self.info = loading.engine_info(
            deployment,
            self.device,
            precision=Precision("float32"),
            features=sorted(text_features | loading.media_features(deployment)),
            max_logprobs=1000,
            max_seq_len=deployment.shape.max_positions,
        )

    @cached_property
    def _loaded(self) -> _Loaded:
        """Return the model and its engine, which are loaded when this is first read."""
        offloaded = oracle_model.load(self.deployment, self.device, self.memory)
        offloaded.before_streamed = self.jobs.yield_turn
        shape = self.deployment.shape
        adapters = PlainAdapters(offloaded.model, shape)
        engine = Engine(offloaded.model, self.tokenizer, shape.end_ids, adapters)
        if self.spec.no_weights:
            self._check_random_weights(engine)
        return _Loaded(offloaded, engine)

    def check_itself(self) -> str | None:
        """Return why this installation cannot be trusted as the model's oracle, or None if it can.

        It checks the loaded settings, the tokenizer, and that equivalent computations agree.
        """
        folder = self.deployment.source_dir
        config = loading.load_config(folder, self.spec.trust_remote_code)
        misread = settings.misread_setting(folder, config)
        misread = misread or tokenization.misread_text(self.tokenizer)
        if misread:
            return misread
        with self._using_dtype("float32") as runs:
            shape = self.deployment.shape
            return computation.disagreement(self._loaded.offloaded, runs.engine, shape)

    def _unload(self) -> None:
        """Free the model's memory, if it is loaded. The next use loads it again."""
        if vars(self).pop("_loaded", None):
            gc.collect()
            torch.cuda.empty_cache()

    def _check_random_weights(self, engine: Engine) -> None:
        """Raise Unsupported if skipping the middle layer barely changes the token probabilities.

        Random weights can hide every fault, as where a model only repeats its last token.
        """
        sampling = SamplingConfig(max_new_tokens=16, ignore_eos=True)
        prompts = [tuple(range(start, start + 8)) for start in (40, 70, 100, 130)]
        requests = [Request(prompt, sampling) for prompt in prompts]
        rows = [
            reading.teacher_forced(engine.row(request), output.token_ids)
            for request, output in zip(requests, engine.run(requests), strict=True)
        ]
        layers = anatomy.decoder_layers(engine.model)
        intact_logits = reading.in_one_pass(engine, rows)
        with layers[len(layers) // 2].register_forward_hook(skip_layer):
            damaged_logits = reading.in_one_pass(engine, rows)
        change = torch.cat(damaged_logits).softmax(-1) - torch.cat(intact_logits).softmax(-1)
        drift = float(change.abs().sum(-1).mean() / 2)
        if drift < _MIN_SKIPPED_LAYER_DRIFT:
            raise Unsupported(
                f"with random weights, skipping a layer moves this model's token probabilities by "
                f"only {drift:.1%}, so a pass would mean nothing; test it with its real weights"
            )

    @property
    def _token_budget(self) -> int:
        """Return how many tokens' KV cache and hidden states may be in memory at once.

        In float32 they take a third of the memory that is reserved for activations.
        """
        shape = self.deployment.shape
        cache_values = 2 * shape.layers * shape.kv_heads * shape.head_dim
        values_per_token = cache_values + 4 * shape.hidden_size
        return int(self._loaded.offloaded.reserve / 3 / (_FLOAT32_BYTES * values_per_token))

    @property
    def _decoding_room(self) -> int:
        """Return how many tokens one decoding batch may have, or 0 to keep the engine's limits.

        On a GPU a step takes as long for a hundred rows as for ten, so larger batches record a
        dataset several times as fast. The budget does not count encoders or recurrent layers.
        """
        offloaded, engine = self._loaded
        is_plain = not (self.deployment.shape.encoder_decoder or anatomy.is_recurrent(engine.model))
        if self.device != "cuda" or offloaded.streamed or not is_plain:
            return 0
        return min(self._token_budget, _MAX_DECODING_TOKENS)

    @contextmanager
    def _using_dtype(
        self, dtype: str, requests: Sequence[Request] = (), without: Sequence[str] = ()
    ) -> Iterator[Runs]:
        """Switch the model to `dtype`, and yield the object that runs batches on it.

        In half precision, the deployment's activation and KV cache quantisation is simulated until
        the block ends, except for the roundings in `without`. `requests` are those that will run,
        and only their adapters matter here.
        """
        offloaded, engine = self._loaded
        if offloaded.dtype != getattr(torch, dtype):
            offloaded.set_dtype(dtype)
        # An adapter is set on the model for a whole pass, so passes with one cannot interleave.
        interleaves = offloaded.streamed and not any(request.adapter for request in requests)
        self.jobs.shared_tokens = self._token_budget if interleaves else 0
        with blockwise.in_blocks(engine.model) as patches:
            if dtype != "float32":
                patches.enter_context(simulation.simulate(engine.model, self.deployment, without))
            # Results are stored under this name, so each way to round has its own.
            name = " without ".join((dtype, *without))
            yield Runs(engine, self.jobs, name)

    def runs_in(self, dtype: str) -> bool:
        """Return whether the model can generate in `dtype`, by trying it on two tokens.

        transformers cannot run every family in every half type. An error in float32, or a lack of
        memory, is raised instead.
        """
        request = Request((0, 1), SamplingConfig(max_new_tokens=2, ignore_eos=True))
        try:
            with self._using_dtype(dtype) as runs:
                runs.engine.run([request])
        except RuntimeError as error:
            if dtype == "float32" or "out of memory" in str(error):
                raise
            traceback.print_exc()
            return False
        return True

    def generate_in(self, requests: Sequence[Request], dtype: str) -> list[GenerationOutput]:
        """Return each request's output in `dtype`, which later calls of `generate` use too."""
        self.dtype = dtype
        return self.generate(requests)

    def run(self, requests: Sequence[Request]) -> list[GenerationOutput]:
        """Return each request's output in the current dtype.

        In float32, the logprobs come from an unpadded pass over each generated sequence.
        """
        with self._using_dtype(self.dtype, requests) as runs:
            rows = list(map(runs.engine.row, requests))
            if self.dtype == "float32":
                return runs.verified_outputs(rows, self._decoding_room)
            return runs.decoded_outputs(rows, self._decoding_room)

    def probe(
        self, requests: Sequence[Request], tokens: signatures.TopTokens, names: Sequence[str]
    ) -> Mapping[str, tuple[float, list[Any]]]:
        """Return how each named probe, a small known fault, moves the float32 logits of `tokens`.

        Each name maps to the model's value of the number that the probe changes, and to each
        request's changes by step. See `signatures.Probing.effects` for the details.
        """
        with self._probing(requests) as runs:
            # Streamed probes all run at once, so none can wait for another's prefill.
            token_budget = 0 if self._loaded.offloaded.streamed else self._token_budget
            is_moe = self.deployment.shape.is_moe
            return signatures.Probing(runs, requests, tokens, is_moe, token_budget).effects(names)

    @contextmanager
    def _probing(self, requests: Sequence[Request]) -> Iterator[Runs]:
        """Yield the object that runs batches in float32, on tensor cores where those are exact."""
        with self._using_dtype("float32", requests) as runs, ExitStack() as patches:
            if self.device == "cuda" and self._loaded.offloaded.is_stored_in_half:
                patches.enter_context(oracle_model.on_tensor_cores(runs.engine.model))
            yield runs

    def search_faults(
        self,
        requests: Sequence[Request],
        paths: Sequence[Sequence[int]],
        logprobs: Sequence[PathLogprobs],
        precision: Precision,
        seconds: float,
    ) -> FaultFit | None:
        """Return the known fault that best explains an engine's logprobs, or None if none does.

        `Oracle.search_faults` describes the arguments.
        """
        with self._probing(requests) as runs:
            rows = map(ReportedRow.of, map(runs.engine.row, requests), paths, logprobs)
            return best_fault(runs.engine, list(filter(None, rows)), precision, seconds)

    def score_paths(
        self,
        requests: Sequence[Request],
        paths: Sequence[Sequence[int]],
        dtype: str,
        without: Sequence[str] = (),
        as_engine: bool = False,
    ) -> list[PathLogprobs]:
        """Teacher-force each request along its path in `dtype`, and return its logprobs by step.

        `Oracle.score_paths` describes the arguments.
        """
        with self._using_dtype(dtype, requests, without) as runs, ExitStack() as patches:
            model = runs.engine.model
            rows = list(map(reading.teacher_forced, map(runs.engine.row, requests), paths))
            if dtype != "float32":
                patches.enter_context(self._roughest_rounding(without))
            from_cache = not anatomy.is_recurrent(model)
            if as_engine:
                return resizing.scores(runs, rows, "paths", from_cache)
            return runs.score("paths", rows, from_cache)

    def _roughest_rounding(self, without: Sequence[str]) -> ExitStack:
        """Round wherever some healthy engine does, until the returned stack closes.

        Sums are split as over two ranks. With a quantised KV cache, the queries are rounded too,
        unless `without` names that cache.
        """
        model = self._loaded.engine.model
        patches = oracle_model.split_sums(model)
        if self.deployment.cache and KV_CACHE not in without:
            patches.enter_context(simulation.round_queries(model))
        return patches

    def part_scores(
        self,
        requests: Sequence[Request],
        tokens: signatures.TopTokens,
        weights: Sequence[GapChanges],
        null_weights: Sequence[GapChanges],
    ) -> list[PartScore]:
        """Return how well each part of the model lines up with the weights, from backward passes.

        `Oracle.part_scores` describes the arguments.
        """
        with self._using_dtype("float32", requests) as runs:
            probing = signatures.Probing(runs, requests, tokens, self.deployment.shape.is_moe)
            # An engine that is declared to round its activations is not suspected of that.
            tests_rounding = ACTIVATIONS not in self.deployment.run_time_roundings
            passes = PartPasses(probing, tests_rounding, self._loaded.offloaded.reserve / 3)
            self._scored_parts = requests, passes
            # A vision tower or an audio encoder reads many times the tokens that a row has.
            has_media = any(request.media for request in requests)
            recompute = has_media or self._must_recompute(passes.largest_batch)
            return passes.scores(weights, null_weights, recompute)

    def _must_recompute(self, tokens: int) -> bool:
        """Return whether a backward pass over so many tokens has no room to keep all layers."""
        offloaded, shape = self._loaded.offloaded, self.deployment.shape
        values = _SAVED_HIDDEN_STATES * shape.hidden_size * shape.layers * tokens
        return not offloaded.stays_converted or _FLOAT32_BYTES * values > offloaded.reserve

    def part_effects(self, changes: Sequence[tuple[Part, float]]) -> list[list[GapChanges | None]]:
        """Return how each part, changed by its size, moves the gaps of the last `part_scores`."""
        requests, passes = self._scored_parts
        with self._probing(requests):
            return passes.effects(changes)

    def cost(self, passages: Sequence[str], tokens: int) -> Any:
        """Measure the accuracy that an export loses, on the first `tokens` tokens of each passage.

        Return the faults of its static scales, and its metrics on each stretch of the text.
        """
        texts = [torch.tensor(self.encode(passage)[:tokens]) for passage in passages]
        # The measurement loads both models itself, and needs the memory.
        self._unload()
        return cost.measure(self.deployment, self.device, self.memory, texts)

    def force_decode(
        self,
        requests: Sequence[Request],
        paths: Sequence[Sequence[int]],
        dtype: str,
        without: Sequence[str] = (),
    ) -> Mapping[str, list[PathLogprobs]]:
        """Teacher-force each request along its path in `dtype`, in several equivalent ways.

        Return each request's logprobs by step, under the name of each way. How far those are from
        the reference is the noise floor of that dtype. `without` names the deployment's run-time
        roundings that are not simulated.
        """
        with self._using_dtype(dtype, requests, without) as runs:
            model = runs.engine.model
            rows = list(map(reading.teacher_forced, map(runs.engine.row, requests), paths))
            is_recurrent = anatomy.is_recurrent(model)
            if dtype == "float32" and not is_recurrent:
                # Each way's effect is far below any drift that counts, so one run has them all.
                with oracle_model.eager_attention(model), oracle_model.split_sums(model):
                    variants = {"all at once": runs.score("all at once", rows, from_cache=True)}
                    return variants | resizing.variant(runs, rows, "all at once", True)
            if is_recurrent or not self._is_slow_to_decode(paths):
                decoded = [output.logprobs for output in runs.decoded_outputs(rows)]
            else:
                # A prefill and one pass from its KV cache stand in for the single steps.
                decoded = runs.score("two passes", rows, from_cache=True)
            variants = {"batched decode": decoded}
            with oracle_model.eager_attention(model):
                variants["eager attention"] = runs.score("eager attention", rows)
            with self._roughest_rounding(without):
                variants["split sums"] = runs.score("split sums", rows)
                return variants | resizing.variant(runs, rows, "split sums")

    def _is_slow_to_decode(self, paths: Sequence[Sequence[int]]) -> bool:
        """Return whether a pass for each token would be slow: with offloading, or a long path."""
        return bool(self._loaded.offloaded.streamed) or max(map(len, paths)) > _MAX_STEPWISE_TOKENS


def skip_layer(_: Any, args: Any, output: Any) -> Any:
    """Return a layer's input in place of its hidden states. As a forward hook, this skips it."""
    return (args[0], *output[1:]) if isinstance(output, tuple) else args[0]
