"""Runs requests through the LLM API, in either flow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...core.deployment import Deployment
from ...core.errors import ConfigError, Unsupported
from ...core.generation import Beam, GenerationOutput, Request
from ...core.llm import EngineInfo, features_used
from ..tokenizer import Tokenizer
from . import arguments, forcing, parameters, precision, probing, release, results, samplers
from .adapters import Adapters
from .kv_cache import V2_OPTION, kv_cache_of

_Job = tuple[Request, Any]
_ALWAYS = {"end_id", "pad_id", "ignore_eos", "stop_words", "token_ids"}
# With fewer, a tie for first place could leave the chosen token out of its own list.
_LEAST_TOP = 5
# For context logits, which the library does not count when it sizes the KV cache.
_LOGITS_BYTES = 1 << 30


class LlmApi:
    def __init__(self, deployment: Deployment, tokenizer: Tokenizer) -> None:
        self._deployment, self._engine, self._tokenizer = deployment, deployment.engine, tokenizer
        flow = deployment.spec.flow
        if flow == "engine":
            assert self._engine
            self._precision = precision.of_engine(deployment.spec, self._engine)
            self._arguments = arguments.for_engine(deployment, self._engine)
        else:
            self._precision = precision.of_checkpoint(deployment)
            self._arguments = arguments.for_pytorch(deployment, self._precision)
        self._llm = release.llm_class(flow)(**release.constructed(flow, self._arguments))
        try:
            self._sampler = samplers.in_use(self._llm.args, flow)
            self._cache = kv_cache_of(deployment, self._llm.args)
            self._evidence = probing.Evidence(self._llm, deployment, self._cache.tokens_per_block)
        except BaseException:
            self.close()
            raise
        self._adapters = Adapters(self._arguments.get("lora_config") or {})
        self._raw_logprobs = flow == "engine" or "logprobs_mode" in release.sampling_fields()
        totals = flow == "pytorch" and self._evidence.beam_totals
        self._one_at_a_time = bool(totals) and self._sampler is samplers.CPP
        self.info = self._describe()

    def close(self) -> None:
        self._llm.shutdown()

    def _describe(self) -> EngineInfo:
        deployment, args = self._deployment, self._llm.args
        spec, shape, cache = deployment.spec, deployment.shape, args.kv_cache_config
        limits = self._engine or args
        sampler, notes = self._sampler, list(self._evidence.notes)
        beams, single = spec.max_beam_width > 1, spec.max_beam_width == 1 or bool(self._engine)
        if args.num_postprocess_workers and not self._evidence.returns_every_beam:
            beams = False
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
        if not self._engine:
            self._precision = precision.as_loaded(self._precision, args)
        if sampler.step:
            notes.append(f"Some sampling settings need the option {sampler.step}")
        ends = (self._tokenizer.raw.eos_token_id, *shape.end_ids)
        settings = {k: v for k, v in self._arguments.items() if k not in ("model", "tokenizer")}
        return EngineInfo(
            backend="tensorrt-llm",
            device=release.device_name(deployment.gpus),
            precision=self._precision,
            features=sorted(features),
            max_logprobs=self._evidence.top,
            end_ids=tuple(dict.fromkeys(end for end in ends if end is not None)),
            tokens_per_block=self._cache.tokens_per_block,
            max_batch_size=spec.max_batch_size or limits.max_batch_size,
            max_seq_len=limits.max_seq_len or shape.max_positions,
            kv_cache_tokens=cache.max_tokens,
            versions=release.versions(),
            settings={"flow": spec.flow, "sampler": sampler.name, **settings},
            notes=notes,
            kv_cache_may_be_larger=self._cache.may_be_larger,
            pauses_requests=self._cache.pauses_requests,
            adjustments=self._adjustments(),
            default_features={"cache manager V2": V2_OPTION} if self._cache.may_be_v2 else {},
        )

    def _adjustments(self) -> list[str]:
        lines = list(map(str, arguments.adjustments(self._deployment)))
        if not self._engine and self._arguments["model"] != self._deployment.weights_dir:
            lines.append(
                f"the backend set the dtype to {self._precision.dtype} in a copy of config.json, "
                "as the PyTorch flow may ignore its dtype argument"
            )
        if self._deployment.engine_dir and "context_logits" in self._evidence.features:
            lines.append("the engine was built with gather_context_logits, for prompt logprobs")
        if self._one_at_a_time:
            lines.append(
                "requests went one at a time, as this sampler gives a batch no beam totals"
            )
        return lines

    def run(self, requests: Sequence[Request]) -> list[GenerationOutput]:
        # Every refusal comes before the first submission.
        params = [self._params(request) for request in requests]
        if any(r.forced for r in requests) and any(p.return_context_logits for p in params):
            raise Unsupported("forced tokens cannot share a call with a prompt's logits; split it")
        used = dict.fromkeys(request.adapter for request in requests if request.adapter)
        loras = {adapter: self._adapters.request(adapter) for adapter in used}
        waves = self._waves(zip(requests, params, strict=True))
        return [output for wave in waves for output in self._together(wave, loras)]

    def _waves(self, jobs: Iterable[_Job]) -> Iterator[list[_Job]]:
        """As many at once as the engine can take, which is usually all."""
        wave: list[_Job] = []
        held = 0
        for request, params in jobs:
            rows = len(self._ids(request)) if params.return_context_logits else 0
            # They are float32, held for the batch and again for each request.
            size = 8 * rows * self._deployment.shape.vocab_size
            if wave and (self._one_at_a_time or (size and held + size > _LOGITS_BYTES)):
                yield wave
                wave, held = [], 0
            wave.append((request, params))
            held += size
        yield wave

    def _together(self, wave: list[_Job], loras: Mapping[Any, Any]) -> list[GenerationOutput]:
        futures: list[Any] = []
        try:
            for request, params in wave:
                futures.append(self._submit(request, params, loras.get(request.adapter)))
        except ConfigError:
            for future in futures:
                future.abort()
            raise
        return [self._output(*job, future) for job, future in zip(wave, futures, strict=True)]

    def _from_logits(self, request: Request) -> bool:
        """Before 1.3 the PyTorch flow's logprobs may be of the sampler's own distribution."""
        shaped = bool(features_used(request) & samplers.EVERYTHING)
        return shaped and request.output.logprobs is not None and not self._raw_logprobs

    def _refusal(self, request: Request, logits: bool) -> str | None:
        width, widest = request.sampling.beam_width, self._deployment.spec.max_beam_width
        if width > widest or (width != widest and not self._engine):
            return (
                f"a beam width of {width} when loaded for {widest}; set max_beam_width to {width}"
            )
        if width > 1 and (logits or request.output.logprobs is not None or request.stream):
            return "logprobs, generation logits or streaming with beams; leave them out"
        if logits and (request.stream or "generation_logits" not in self.info.features):
            return "generation logits here, nor logprobs of a request that samples; leave them out"
        room = self._evidence.top - forcing.PLACES
        if request.forced and (logits or (request.output.logprobs or 0) > room):
            return f"forced tokens with logits, penalties or over {room} logprobs; leave them out"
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
        if request.forced:
            values["logprobs"] = values.get("logprobs", _LEAST_TOP) + forcing.PLACES
            values["logits_processor"] = self._evidence.forcing(
                request.forced, len(self._ids(request))
            )
        if request.sampling.beam_width > 1:
            values |= self._evidence.beam_totals
        return parameters.sampling_params(
            request,
            len(self._deployment.shape.forced_start),
            **values,
            return_generation_logits=logits,
            # The library's prompt logprobs lack the prompt's own tokens before 1.3.
            return_context_logits=wanted.context_logits or wanted.prompt_logprobs is not None,
            return_perf_metrics=self._evidence.counts_blocks,
        )

    def _ids(self, request: Request) -> list[int]:
        return [*self._tokenizer.prompt_ids(request), *request.prefix]

    def _submit(self, request: Request, params: Any, lora: Any) -> Any:
        """Text goes as it is, so that the engine's tokenizer is under test, unless we change it."""
        ids = self._ids(request)
        whole = not request.prefix and len(ids) != request.max_prompt_tokens
        prompt = request.prompt if whole and isinstance(request.prompt, str) else ids
        uncached = params.return_context_logits and self._evidence.needs_salt
        salt = probing.fresh_salt() if uncached else {}
        try:
            return self._llm.generate_async(
                prompt, sampling_params=params, lora_request=lora, streaming=request.stream, **salt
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
        rate = getattr(result, "avg_decoded_tokens_per_iter", None)
        beams = [results.as_beam(request, raw, ends, self._tokenizer) for raw in raws]
        if request.forced:
            steps = _logprobs(result.outputs[0])
            position = forcing.first_misplaced_step(steps, beams[0].token_ids, request.forced)
            if position is not None:
                beams = [self._forced_again(request, beams[0], position)]
        return GenerationOutput(
            prompt_token_ids=read[: len(read) - len(request.prefix)],
            beams=beams,
            prompt_logprobs=scores,
            context_logits=results.as_logits(context) if keep else None,
            cached_tokens=self._cached_tokens(result),
            steps=len(beams[0].token_ids) / rate if rate else None,
        )

    def _forced_again(self, request: Request, beam: Beam, position: int) -> Beam:
        """Keep the steps before `position`, and generate the rest with a new request."""
        kept, sampling = beam.token_ids[:position], request.sampling
        rest = replace(
            request,
            prefix=(*request.prefix, *kept),
            forced=request.forced[position:],
            sampling=replace(sampling, max_new_tokens=sampling.max_new_tokens - position),
        )
        tail, text = self.run([rest])[0].beams[0], self._tokenizer.decode(kept)
        return replace(
            tail,
            text=text + tail.text,
            token_ids=(*kept, *tail.token_ids),
            logprobs=(*beam.logprobs[:position], *tail.logprobs),
            cumulative_logprob=None,
            chunks=(text, *tail.chunks) if request.stream else (),
        )

    def _completion(self, output: Any, params: Any, chunks: list[str]) -> results.Completion:
        shape, steps = self._deployment.shape, None
        forced = len(shape.forced_start)
        # What comes with a beam's total has another form in each flow.
        if params.logprobs and not params.use_beam_search:
            steps = _logprobs(output)[forced:]
        total = output.cumulative_logprob
        if steps and params.logits_processor:
            steps, total = [dict(forcing.restored(step)) for step in steps], None
        tokens, logits = output.token_ids[forced:], output.generation_logits
        if logits is not None:
            logits = results.matrix(logits, shape.vocab_size)
        # From 1.3's release candidates, ignore_eos also clears stop words and stop tokens.
        stops_cleared = params.ignore_eos and not release.before("1.3.0.dev0")
        return results.Completion(
            text=output.text,
            tokens=tokens,
            finish_reason=output.finish_reason,
            matched=output.stop_reason is not None,
            stops_sent=bool(params.stop) and not stops_cleared,
            ends_sent=not stops_cleared,
            logprobs=steps,
            logits=logits,
            cumulative_logprob=total,
            chunks=chunks,
        )

    def _cached_tokens(self, result: Any) -> int | None:
        if not self._evidence.counts_blocks:
            return result.cached_tokens if "cached_tokens" in self.info.features else None
        # The last block may have been reused only in part, so this is an upper bound.
        reused = probing.reused_blocks(result) * self.info.tokens_per_block
        return min(reused, len(result.prompt_token_ids) - 1)


def _logprobs(output: Any) -> list[dict[int, float]]:
    steps = output.logprobs or ()
    return [{token: entry.logprob for token, entry in step.items()} for step in steps]
