"""Runs requests through the LLM API, in either flow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...core.deployment import Deployment
from ...core.errors import ConfigError, Unsupported
from ...core.generation import GenerationOutput, Request
from ...core.llm import EngineInfo
from ..tokenizer import Tokenizer
from . import arguments, options, parameters, probing, release, results, samplers, weights
from .adapters import Adapters

_ALWAYS = {"end_id", "pad_id", "ignore_eos", "stop_words", "token_ids"}
# With fewer, a tie for first place could leave the chosen token out of its own list.
_LEAST_TOP = 5


class LlmApi:
    def __init__(self, deployment: Deployment, flow: str, tokenizer: Tokenizer) -> None:
        self._deployment, self._flow, self._tokenizer = deployment, flow, tokenizer
        spec, shape = deployment.spec, deployment.shape
        self._engine = None
        if flow == "engine":
            self._engine = weights.BuiltEngine.read(deployment.engine_dir or deployment.weights_dir)
            self._precision = self._engine.precision(spec)
            self._arguments = arguments.for_engine(deployment, self._engine)
        else:
            self._precision = weights.checkpoint_precision(deployment)
            self._arguments = arguments.for_pytorch(deployment, self._precision)
        self._llm = release.llm_class(flow)(**options.constructed(flow, self._arguments))
        try:
            self._sampler = samplers.in_use(self._llm.args, flow)
            self._evidence = probing.probe(self._llm, flow, shape)
        except BaseException:
            self.close()
            raise
        self._adapters = Adapters(self._arguments.get("lora_config") or {})
        self._raw_logprobs = flow == "engine" or "logprobs_mode" in release.sampling_fields()
        self._forced = len(weights.forced_start(deployment))
        self.info = self._describe()

    def close(self) -> None:
        self._llm.shutdown()

    def _describe(self) -> EngineInfo:
        deployment, args = self._deployment, self._llm.args
        spec, shape, cache = deployment.spec, deployment.shape, args.kv_cache_config
        built = self._engine.build if self._engine else {}
        sampler, notes = self._sampler, list(self._evidence.notes)
        beams, single = spec.max_beam_width > 1, spec.max_beam_width == 1 or bool(self._engine)
        conditional = {
            "adapter": self._arguments.get("lora_config"),
            "json_schema": args.guided_decoding_backend and single,
            "prefix": not shape.encoder_decoder,
            "stream": single,
        }
        features = {
            *_ALWAYS,
            *self._evidence.features,
            *(sampler.settings if single else ()),
            *(sampler.beam_settings if beams else ()),
            *(name for name, present in conditional.items() if present),
        }
        if sampler.step:
            notes.append(f"Some sampling settings need the option {sampler.step}")
        ends = (self._tokenizer.raw.eos_token_id, *shape.end_ids)
        block = self._engine.tokens_per_block if self._engine else None
        settings = {k: v for k, v in self._arguments.items() if k not in ("model", "tokenizer")}
        return EngineInfo(
            backend="tensorrt-llm",
            device=release.device_name(deployment.gpus),
            precision=self._precision if self._engine else weights.as_loaded(self._precision, args),
            features=sorted(features),
            max_logprobs=self._evidence.top or 0,
            end_ids=tuple(dict.fromkeys(end for end in ends if end is not None)),
            tokens_per_block=block or getattr(cache, "tokens_per_block", 32),
            max_batch_size=spec.max_batch_size
            or built.get("max_batch_size")
            or args.max_batch_size,
            max_seq_len=built.get("max_seq_len") or args.max_seq_len or shape.max_positions,
            kv_cache_tokens=cache.max_tokens,
            versions=release.versions(),
            settings={"flow": self._flow, "sampler": sampler.name, **settings},
            notes=notes,
        )

    def run(self, requests: Sequence[Request]) -> list[GenerationOutput]:
        # Every refusal comes before the first submission.
        params = [self._params(request) for request in requests]
        used = dict.fromkeys(request.adapter for request in requests if request.adapter)
        loras = {adapter: self._adapters.request(adapter) for adapter in used}
        futures: list[Any] = []
        try:
            for request, settings in zip(requests, params, strict=True):
                lora = loras[request.adapter] if request.adapter else None
                futures.append(self._submit(request, settings, lora))
        except ConfigError:
            for future in futures:
                future.abort()
            raise
        return [self._output(*each) for each in zip(requests, params, futures, strict=True)]

    def _from_logits(self, request: Request) -> bool:
        """Before 1.3 the PyTorch flow's logprobs may be of the sampler's own distribution."""
        wanted = request.output.logprobs is not None
        return wanted and not self._raw_logprobs and samplers.shapes_logits(request)

    def _refusal(self, request: Request, logits: bool) -> str | None:
        width, widest = request.sampling.beam_width, self._deployment.spec.max_beam_width
        if width > widest or (width != widest and not self._engine):
            return (
                f"a beam width of {width} when loaded for {widest}; set max_beam_width to {width}"
            )
        if width > 1 and (logits or request.output.logprobs is not None or request.stream):
            return "logprobs, generation logits or streaming with beams; leave them out"
        if logits and (request.stream or not self._evidence.generation_logits):
            return "generation logits here, nor logprobs of a request that samples; leave them out"
        ignored = self._sampler.refusal(request)
        return ignored and f"{ignored} with {self._sampler.name}; leave it out"

    def _params(self, request: Request) -> Any:
        wanted, derived = request.output, self._from_logits(request)
        logits = wanted.generation_logits or derived
        if refusal := self._refusal(request, logits):
            raise Unsupported(f"{release.name()} cannot honour {refusal}")
        end_row = wanted.generation_logits and self._sampler is samplers.CPP
        values = parameters.stopping(request, self.info.end_ids, end_row)
        if wanted.logprobs is not None and not derived:
            values["logprobs"] = max(wanted.logprobs, _LEAST_TOP) if self._evidence.top else 1
        return parameters.sampling_params(
            request,
            self._forced,
            **values,
            truncate_prompt_tokens=request.max_prompt_tokens if _as_text(request) else None,
            return_generation_logits=logits,
            # The library's prompt logprobs lack the prompt's own tokens before 1.3.
            return_context_logits=wanted.context_logits or wanted.prompt_logprobs is not None,
            return_perf_metrics=self._evidence.reuse_unit == "blocks",
        )

    def _submit(self, request: Request, params: Any, lora: Any) -> Any:
        prompt: Any = request.prompt
        if not _as_text(request):
            prompt = [*self._tokenizer.prompt_ids(request), *request.prefix]
        try:
            return self._llm.generate_async(
                prompt, sampling_params=params, lora_request=lora, streaming=request.stream
            )
        except (ValueError, release.module("llmapi").RequestError) as error:
            if "max_num_tokens" in str(error) or "max_seq_len" in str(error):
                raise ConfigError(
                    f"a request is too long for the engine: {error}\nRaise that limit, or set "
                    "the option enable_chunked_prefill"
                ) from error
            raise

    def _output(self, request: Request, params: Any, future: Any) -> GenerationOutput:
        chunks = [step.outputs[0].text_diff for step in future] if request.stream else []
        result, wanted = future.result(), request.output
        read, vocab_size = list(result.prompt_token_ids), self._deployment.shape.vocab_size
        ends = parameters.end_tokens(request.sampling, self.info.end_ids)
        raws = (self._completion(each, params, chunks) for each in result.outputs)
        context, scores = None, []
        if result.context_logits is not None and params.return_context_logits:
            context = results.matrix(result.context_logits, vocab_size)
        # With rows missing, the rest would be paired with the wrong tokens.
        if wanted.prompt_logprobs is not None and context is not None and len(context) == len(read):
            scores = results.scored(context, read[1:], wanted.prompt_logprobs)
        keep = wanted.context_logits and context is not None
        return GenerationOutput(
            prompt_token_ids=read[: len(read) - len(request.prefix)],
            beams=[results.as_beam(request, raw, ends, self._tokenizer) for raw in raws],
            prompt_logprobs=scores,
            context_logits=results.as_logits(context) if keep else None,
            cached_tokens=self._cached_tokens(result),
        )

    def _completion(self, output: Any, params: Any, chunks: list[str]) -> results.Completion:
        steps = [{token: e.logprob for token, e in step.items()} for step in output.logprobs or ()]
        tokens, logits = output.token_ids[self._forced :], output.generation_logits
        if logits is not None:
            logits = results.matrix(logits, self._deployment.shape.vocab_size)
        return results.Completion(
            text=output.text,
            tokens=tokens,
            finish_reason=output.finish_reason,
            matched=output.stop_reason is not None,
            stops_sent=bool(params.stop),
            logprobs=steps[self._forced :] if params.logprobs else None,
            logits=logits,
            cumulative_logprob=output.cumulative_logprob,
            chunks=chunks,
        )

    def _cached_tokens(self, result: Any) -> int | None:
        if self._evidence.reuse_unit != "blocks":
            return result.cached_tokens if self._evidence.reuse_unit else None
        metrics = result.outputs[0].request_perf_metrics
        # The last block may have been reused only in part, so this is an upper bound.
        reused = metrics.kv_cache_metrics.num_reused_blocks * self.info.tokens_per_block
        return min(reused, len(result.prompt_token_ids) - 1)


def _as_text(request: Request) -> bool:
    """Text goes as it is, so that the engine's own tokenizer is under test."""
    return isinstance(request.prompt, str) and not request.prefix
