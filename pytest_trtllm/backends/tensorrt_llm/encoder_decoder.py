"""Runs encoder-decoder engines, which the LLM API cannot load."""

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
from .ranks import Ranks

_FEATURES = {"end_id", "pad_id", "ignore_eos", "prefix", "token_ids", "logprobs"}
_TOP = 20
# The LLM options that the runner has too, with its names for them.
_OPTIONS = {
    "kv_cache_config.free_gpu_memory_fraction": "kv_cache_free_gpu_memory_fraction",
    "kv_cache_config.cross_kv_cache_fraction": "cross_kv_cache_fraction",
    "kv_cache_config.max_tokens": "max_tokens_in_paged_kv_cache",
    "kv_cache_config.enable_block_reuse": "kv_cache_enable_block_reuse",
    "extended_runtime_perf_knob_config.cuda_graph_mode": "cuda_graph_mode",
}


def runner_settings(spec: LLMSpec) -> dict[str, Any]:
    """Raises for anything in the spec that the runner cannot do."""
    asked: dict[str, Any] = {
        n: v for n, v in changed_fields(spec).items() if n in ("pp", "ep", "lora")
    }
    for key, value in thaw(spec.options).items():
        inner = isinstance(value, dict)
        asked |= {f"{key}.{name}": item for name, item in value.items()} if inner else {key: value}
    if lacking := [name for name in asked if name not in _OPTIONS]:
        raise Unsupported(
            f"the runner of encoder-decoder engines has no {', '.join(lacking)}; leave it out"
        )
    settings = {_OPTIONS[name]: value for name, value in asked.items()}
    return {"cross_kv_cache_fraction": 0.5, **settings, "gather_generation_logits": True}


class EncoderDecoder:
    def __init__(self, deployment: Deployment, tokenizer: Tokenizer) -> None:
        self._deployment, self._tokenizer = deployment, tokenizer
        spec, folder = deployment.spec, deployment.engine_dir or deployment.weights_dir
        engine: Any = deployment.engine
        self._engine = engine
        self._batch = min(engine.max_batch_size, spec.max_batch_size or 1 << 30)
        self._start = (engine.decoder_start_token_id, *deployment.shape.forced_start)
        features = _FEATURES | samplers.CPP.settings
        if engine.max_beam_width > 1:
            features |= samplers.BEAMS
        if engine.max_decoder_input_len <= len(self._start):
            features.remove("prefix")
        settings = runner_settings(spec)
        self.info = EngineInfo(
            backend="tensorrt-llm",
            device=release.device_name(deployment.gpus),
            precision=precision.of_engine(spec, engine),
            features=sorted(features),
            max_logprobs=_TOP,
            end_ids=(engine.eos_token_id,),
            tokens_per_block=engine.tokens_per_block,
            max_batch_size=self._batch,
            max_seq_len=max(engine.max_input_len, engine.max_seq_len - len(self._start)),
            kv_cache_tokens=settings.get("max_tokens_in_paged_kv_cache"),
            versions=release.versions(),
            settings={"flow": "engine", **settings},
            adjustments=["the backend set gather_generation_logits to True, to compute logprobs"],
        )
        self._ranks = Ranks(folder, spec.world_size, settings)

    def close(self) -> None:
        self._ranks.close()

    def run(self, requests: Sequence[Request]) -> list[GenerationOutput]:
        """A batch has one set of settings, so requests go by groups."""
        groups = defaultdict(list)
        for index, request in enumerate(requests):
            self._check(request)
            groups[request.sampling, request.output].append(index)
        outputs: dict[int, GenerationOutput] = {}
        for group in groups.values():
            for start in range(0, len(group), self._batch):
                batch = group[start : start + self._batch]
                outputs.update(
                    zip(batch, self._generate([requests[i] for i in batch]), strict=True)
                )
        return [outputs[index] for index in range(len(requests))]

    def _check(self, request: Request) -> None:
        sampling, built = request.sampling, self._engine
        if sampling.beam_width > 1 and request.output.logprobs is not None:
            raise Unsupported("an engine gives no logprobs with beams; leave them out")
        read = len(self._tokenizer.prompt_ids(request))
        given = len(self._start) + len(request.prefix)
        for what, needed, limit in (
            ("encoder's max_input_len", read, built.max_input_len),
            ("decoder's max_input_len", given, built.max_decoder_input_len),
            ("decoder's max_seq_len", given + sampling.max_new_tokens, built.max_seq_len),
            ("max_beam_width", sampling.beam_width, built.max_beam_width),
        ):
            if needed > limit:
                raise ConfigError(
                    f"a request needs {needed} of the {what}, which is {limit}; build with more"
                )

    def _generate(self, batch: Sequence[Request]) -> list[GenerationOutput]:
        import torch

        first, sampling = batch[0], batch[0].sampling
        ends = parameters.end_tokens(sampling, self.info.end_ids)
        sources = [self._tokenizer.prompt_ids(request) for request in batch]
        given = [(*self._start, *request.prefix) for request in batch]
        settings = parameters.decoding(first)
        if "seed" in settings:
            settings["random_seed"] = settings.pop("seed")
        raw = self._ranks.generate(
            batch_input_ids=[torch.tensor(ids, dtype=torch.int32) for ids in given],
            encoder_input_ids=[torch.tensor(ids, dtype=torch.int32) for ids in sources],
            max_new_tokens=sampling.max_new_tokens,
            end_id=ends[0] if ends else -1,
            pad_id=self._engine.pad_token_id if sampling.pad_id is None else sampling.pad_id,
            num_beams=sampling.beam_width,
            return_dict=True,
            output_sequence_lengths=True,
            output_generation_logits=first.output.logprobs is not None,
            output_log_probs=sampling.beam_width > 1,
            output_cum_log_probs=sampling.beam_width > 1,
            **settings,
        )
        return [
            GenerationOutput(
                prompt_token_ids=sources[row],
                beams=[
                    results.as_beam(request, each, ends, self._tokenizer)
                    for each in self._completions(request, raw, row, len(given[row]))
                ],
            )
            for row, request in enumerate(batch)
        ]

    def _completions(
        self, request: Request, raw: dict[str, Any], row: int, given: int
    ) -> list[results.Completion]:
        k, found = request.output.logprobs, []
        for beam, length in enumerate(raw["sequence_lengths"][row].tolist()):
            tokens = raw["output_ids"][row, beam, given:length].tolist()
            steps = None
            if k is not None:
                logits = raw["generation_logits"][row, beam]
                rows = results.matrix(logits, self._deployment.shape.vocab_size)
                steps = results.scored(rows, tokens, k)
            full = len(tokens) >= request.sampling.max_new_tokens
            scores = raw.get("cum_log_probs")
            found.append(
                results.Completion(
                    text=self._tokenizer.decode(tokens),
                    tokens=tokens,
                    finish_reason="length" if full else "stop",
                    logprobs=steps,
                    cumulative_logprob=None if scores is None else scores[row, beam].item(),
                )
            )
        return found
