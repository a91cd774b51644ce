"""Runs built encoder-decoder engines through ModelRunnerCpp, as the LLM API cannot load them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ...core.deployment import Deployment
from ...core.errors import ConfigError, Unsupported
from ...core.frozen import changed_fields, thaw
from ...core.generation import GenerationOutput, Request
from ...core.llm import EngineInfo
from ...core.spec import LLMSpec
from ..tokenizer import Tokenizer
from . import parameters, precision, release, results, samplers
from .ranks import RunnerRanks

_FEATURES = {"end_id", "pad_id", "ignore_eos", "prefix", "token_ids", "logprobs"}
_MAX_LOGPROBS = 20
# The LLM API's options that the runner has too, with the runner's names for them.
_RUNNER_OPTIONS = {
    "kv_cache_config.free_gpu_memory_fraction": "kv_cache_free_gpu_memory_fraction",
    "kv_cache_config.cross_kv_cache_fraction": "cross_kv_cache_fraction",
    "kv_cache_config.max_tokens": "max_tokens_in_paged_kv_cache",
    "kv_cache_config.enable_block_reuse": "kv_cache_enable_block_reuse",
    "extended_runtime_perf_knob_config.cuda_graph_mode": "cuda_graph_mode",
}


def runner_settings(spec: LLMSpec) -> dict[str, Any]:
    """Translate the spec's options into keyword arguments of the encoder-decoder runner.

    Raise Unsupported for any field or option that the runner does not have.
    """
    requested: dict[str, Any] = {
        name: value for name, value in changed_fields(spec).items() if name in ("pp", "ep", "lora")
    }
    for key, value in thaw(spec.options).items():
        if isinstance(value, dict):
            requested |= {f"{key}.{name}": item for name, item in value.items()}
        else:
            requested[key] = value
    if lacking := [name for name in requested if name not in _RUNNER_OPTIONS]:
        raise Unsupported(
            f"the runner of encoder-decoder engines has no {', '.join(lacking)}; leave it out"
        )
    settings = {_RUNNER_OPTIONS[name]: value for name, value in requested.items()}
    return {"cross_kv_cache_fraction": 0.5, **settings, "gather_generation_logits": True}


class EncoderDecoder:
    """A built encoder-decoder engine, loaded on each of its ranks. `info` describes it."""

    def __init__(self, deployment: Deployment, tokenizer: Tokenizer) -> None:
        self._deployment, self._tokenizer = deployment, tokenizer
        spec, folder = deployment.spec, deployment.engine_dir or deployment.weights_dir
        engine: Any = deployment.engine
        self._engine = engine
        self._batch_size = min(engine.max_batch_size, spec.max_batch_size or engine.max_batch_size)
        self._start_tokens = (engine.decoder_start_token_id, *deployment.shape.forced_start)
        features = _FEATURES | samplers.CPP.settings
        if engine.max_beam_width > 1:
            features |= samplers.BEAM_SETTINGS
        if engine.max_decoder_input_len <= len(self._start_tokens):
            features.remove("prefix")
        settings = runner_settings(spec)
        self.info = EngineInfo(
            backend="tensorrt-llm",
            device=release.device_name(deployment.gpus),
            precision=precision.of_engine(spec, engine),
            features=sorted(features),
            max_logprobs=_MAX_LOGPROBS,
            end_ids=(engine.eos_token_id,),
            tokens_per_block=engine.tokens_per_block,
            max_batch_size=self._batch_size,
            max_seq_len=max(engine.max_input_len, engine.max_seq_len - len(self._start_tokens)),
            kv_cache_tokens=settings.get("max_tokens_in_paged_kv_cache"),
            versions=release.versions(),
            settings={"flow": "engine", **settings},
            adjustments=["the backend set gather_generation_logits to True, to compute logprobs"],
        )
        self._ranks = RunnerRanks(folder, spec.world_size, settings)

    def close(self) -> None:
        """Unload the engine on every rank, and stop the ranks."""
        self._ranks.close()

    def run(self, requests: Sequence[Request]) -> list[GenerationOutput]:
        """Run the requests, and return one output for each, in order.

        The runner takes one set of settings for a batch, so requests are batched by their settings.
        """
        groups = defaultdict(list)
        for index, request in enumerate(requests):
            self._check_request(request)
            groups[request.sampling, request.output].append(index)
        outputs: dict[int, GenerationOutput] = {}
        for group in groups.values():
            for start in range(0, len(group), self._batch_size):
                indices = group[start : start + self._batch_size]
                batch_outputs = self._run_batch([requests[index] for index in indices])
                outputs.update(zip(indices, batch_outputs, strict=True))
        return [outputs[index] for index in range(len(requests))]

    def _check_request(self, request: Request) -> None:
        """Raise an error if the request exceeds a built limit, or asks for logprobs with beams."""
        sampling, engine = request.sampling, self._engine
        if sampling.beam_width > 1 and request.output.logprobs is not None:
            raise Unsupported("an engine gives no logprobs with beams; leave them out")
        encoder_length = len(self._tokenizer.prompt_ids(request))
        decoder_length = len(self._start_tokens) + len(request.prefix)
        for name, needed, limit in (
            ("encoder's max_input_len", encoder_length, engine.max_input_len),
            ("decoder's max_input_len", decoder_length, engine.max_decoder_input_len),
            ("decoder's max_seq_len", decoder_length + sampling.max_new_tokens, engine.max_seq_len),
            ("max_beam_width", sampling.beam_width, engine.max_beam_width),
        ):
            if needed > limit:
                raise ConfigError(
                    f"a request needs {needed} of the {name}, which is {limit}; build with more"
                )

    def _run_batch(self, batch: Sequence[Request]) -> list[GenerationOutput]:
        """Run requests that share their settings in one call of the runner; return the outputs."""
        import torch

        first, sampling = batch[0], batch[0].sampling
        end_ids = parameters.end_tokens(sampling, self.info.end_ids)
        encoder_inputs = [self._tokenizer.prompt_ids(request) for request in batch]
        decoder_inputs = [(*self._start_tokens, *request.prefix) for request in batch]
        settings = parameters.decoding_settings(first)
        if "seed" in settings:
            settings["random_seed"] = settings.pop("seed")
        tensors = self._ranks.generate(
            batch_input_ids=[torch.tensor(ids, dtype=torch.int32) for ids in decoder_inputs],
            encoder_input_ids=[torch.tensor(ids, dtype=torch.int32) for ids in encoder_inputs],
            max_new_tokens=sampling.max_new_tokens,
            end_id=end_ids[0] if end_ids else -1,
            pad_id=self._engine.pad_token_id if sampling.pad_id is None else sampling.pad_id,
            num_beams=sampling.beam_width,
            return_dict=True,
            output_sequence_lengths=True,
            output_generation_logits=first.output.logprobs is not None,
            output_log_probs=sampling.beam_width > 1,
            output_cum_log_probs=sampling.beam_width > 1,
            **settings,
        )
        outputs = []
        for row, request in enumerate(batch):
            raw_beams = self._raw_beams(request, tensors, row, len(decoder_inputs[row]))
            beams = [results.as_beam(request, raw, end_ids, self._tokenizer) for raw in raw_beams]
            outputs.append(GenerationOutput(prompt_token_ids=encoder_inputs[row], beams=beams))
        return outputs

    def _raw_beams(
        self, request: Request, tensors: dict[str, Any], row: int, input_length: int
    ) -> list[results.RawBeam]:
        """Extract each beam of the request in batch row `row` from the runner's output tensors.

        The first `input_length` tokens of a sequence are the decoder's input, and are dropped.
        """
        k, totals = request.output.logprobs, tensors.get("cum_log_probs")
        beams = []
        for beam, length in enumerate(tensors["sequence_lengths"][row].tolist()):
            tokens = tensors["output_ids"][row, beam, input_length:length].tolist()
            steps = None
            if k is not None:
                logits = tensors["generation_logits"][row, beam]
                matrix = results.logits_matrix(logits, self._deployment.shape.vocab_size)
                steps = results.logprobs_from_logits(matrix, tokens, k)
            reached_limit = len(tokens) >= request.sampling.max_new_tokens
            beams.append(
                results.RawBeam(
                    text=self._tokenizer.decode(tokens),
                    tokens=tokens,
                    finish_reason="length" if reached_limit else "stop",
                    logprobs=steps,
                    cumulative_logprob=None if totals is None else totals[row, beam].item(),
                )
            )
        return beams
