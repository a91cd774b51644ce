"""Runs requests through TensorRT-LLM's LLM API, in the PyTorch flow or on a built engine."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...core.deployment import Deployment
from ...core.errors import ConfigError, Unsupported
from ...core.generation import Beam, GenerationOutput, Request
from ...core.llm import EngineInfo, features_used
from ..tokenizer import Tokenizer
from . import arguments, forcing, media, parameters, precision, probing, release, results, samplers
from .adapters import AdapterRegistry
from .kv_cache import V2_OPTION, kv_cache_of

_BASE_FEATURES = {"end_id", "pad_id", "ignore_eos", "stop_words", "token_ids"}
# With a smaller k, a tie for first place could leave the chosen token out of its own top-k.
_MIN_TOP_K = 5
# The most context logits to have in flight, as the library does not count them when it sizes the
# KV cache. Each is a float32, kept once for the batch and again for its request.
_LOGITS_BYTES = 1 << 30
_BYTES_PER_LOGIT = 2 * 4


@dataclass(frozen=True)
class _Submission:
    """A request, with the library's SamplingParams that were made for it."""

    request: Request
    params: Any


class LlmApi:
    """A loaded `tensorrt_llm.LLM` that takes our requests. `info` says what it supports."""

    def __init__(self, deployment: Deployment, tokenizer: Tokenizer) -> None:
        self._deployment = deployment
        self._tokenizer = tokenizer
        # This is None in the PyTorch flow.
        self._built_engine = deployment.engine
        flow = deployment.spec.flow
        if flow == "engine":
            assert self._built_engine
            self._precision = precision.of_engine(deployment.spec, self._built_engine)
            self._arguments = arguments.for_engine(deployment, self._built_engine)
        else:
            self._precision = precision.of_checkpoint(deployment)
            self._arguments = arguments.for_pytorch(deployment, self._precision)
        self._llm = release.llm_class(flow)(**release.as_library_arguments(flow, self._arguments))
        try:
            self._sampler = samplers.sampler_in_use(self._llm.args, flow)
            self._cache = kv_cache_of(deployment, self._llm.args)
            self._support = probing.OutputSupport(
                self._llm, deployment, self._cache.tokens_per_block
            )
        except BaseException:
            self.close()
            raise
        self._adapters = AdapterRegistry(self._arguments.get("lora_config") or {})
        self._has_raw_logprobs = (
            flow == "engine" or "logprobs_mode" in release.sampling_parameter_names()
        )
        # In the PyTorch flow, the C++ sampler gives a batch no cumulative logprobs for its beams.
        needs_beam_totals = flow == "pytorch" and bool(self._support.beam_total_params)
        self._one_at_a_time = needs_beam_totals and self._sampler is samplers.CPP
        if not self._built_engine:
            self._precision = precision.as_loaded(self._precision, self._llm.args)
        self.info = self._describe()

    def close(self) -> None:
        """Shut down the library's LLM and its worker processes."""
        self._llm.shutdown()

    def _describe(self) -> EngineInfo:
        """Return the loaded engine's precision, limits, features and provenance."""
        deployment, args = self._deployment, self._llm.args
        spec, shape = deployment.spec, deployment.shape
        limits = self._built_engine or args
        notes = list(self._support.notes)
        if self._sampler.fuller_option:
            notes.append(f"Some sampling settings need the option {self._sampler.fuller_option}")
        end_ids = (self._tokenizer.raw.eos_token_id, *shape.end_ids)
        max_seq_len = limits.max_seq_len or shape.max_positions
        if shape.takes_audio:
            # The library's own limit is the encoder's, which is the longer half.
            max_seq_len = min(filter(None, (max_seq_len, shape.max_positions)), default=None)
        settings = {
            name: value
            for name, value in self._arguments.items()
            if name not in ("model", "tokenizer")
        }
        return EngineInfo(
            backend="tensorrt-llm",
            device=release.device_name(deployment.gpus),
            precision=self._precision,
            features=sorted(self._supported_features()),
            max_logprobs=self._support.max_logprobs,
            end_ids=tuple(dict.fromkeys(end for end in end_ids if end is not None)),
            tokens_per_block=self._cache.tokens_per_block,
            max_batch_size=spec.max_batch_size or limits.max_batch_size,
            max_seq_len=max_seq_len,
            kv_cache_tokens=args.kv_cache_config.max_tokens,
            versions=release.versions(),
            settings={"flow": spec.flow, "sampler": self._sampler.name, **settings},
            notes=notes,
            kv_cache_may_be_larger=self._cache.may_be_larger,
            pauses_requests=self._cache.pauses_requests,
            adjustments=self._adjustments(),
            default_features={"cache manager V2": V2_OPTION} if self._cache.may_be_v2 else {},
            ignores_exif=True,
        )

    def _supported_features(self) -> set[str]:
        """Return the names of the request features that this engine and its sampler honour."""
        deployment, args = self._deployment, self._llm.args
        max_beam_width = deployment.spec.max_beam_width
        features = _BASE_FEATURES | self._support.features | media.features(deployment)
        # The PyTorch flow takes only the beam width that it was loaded for.
        if max_beam_width == 1 or self._built_engine:
            features |= {"stream", *self._sampler.settings}
            if args.guided_decoding_backend:
                features.add("json_schema")
        drops_beams = args.num_postprocess_workers and not self._support.returns_every_beam
        if max_beam_width > 1 and not drops_beams:
            features |= self._sampler.beam_settings
        if self._arguments.get("lora_config"):
            features.add("adapter")
        if not deployment.shape.encoder_decoder:
            features.add("prefix")
        return features

    def _adjustments(self) -> list[str]:
        """Return a sentence for each thing that the backend did beyond what the spec asks for."""
        lines = list(map(str, arguments.adjustments(self._deployment)))
        if not self._built_engine and self._arguments["model"] != self._deployment.weights_dir:
            lines.append(
                f"the backend set the dtype to {self._precision.dtype} in a copy of config.json, "
                "as the PyTorch flow may ignore its dtype argument"
            )
        if self._deployment.engine_dir and "context_logits" in self._support.features:
            lines.append("the engine was built with gather_context_logits, for prompt logprobs")
        if self._one_at_a_time:
            lines.append(
                "requests went one at a time, as this sampler gives a batch no beam totals"
            )
        return lines

    def run(self, requests: Sequence[Request]) -> list[GenerationOutput]:
        """Submit the requests, all together where possible, and return their outputs in order.

        Any request that is Unsupported is refused before the first one is submitted.
        """
        submissions = [_Submission(request, self._params(request)) for request in requests]
        wants_context_logits = any(item.params.return_context_logits for item in submissions)
        if wants_context_logits and any(request.forced for request in requests):
            raise Unsupported("forced tokens cannot share a call with a prompt's logits; split it")
        adapters = dict.fromkeys(request.adapter for request in requests if request.adapter)
        lora_requests = {adapter: self._adapters.lora_request(adapter) for adapter in adapters}
        outputs = []
        for wave in self._waves(submissions):
            outputs += self._run_wave(wave, lora_requests)
        return outputs

    def _waves(self, submissions: Sequence[_Submission]) -> Iterator[list[_Submission]]:
        """Split the submissions, in order, into groups that may be in flight together.

        There is usually one group. There are more if their context logits would take too much
        memory, or if the sampler needs requests one at a time.
        """
        wave: list[_Submission] = []
        wave_bytes = 0
        for submission in submissions:
            logits_bytes = 0
            if submission.params.return_context_logits:
                rows = len(self._input_ids(submission.request))
                logits_bytes = _BYTES_PER_LOGIT * rows * self._deployment.shape.vocab_size
            overflows = logits_bytes > 0 and wave_bytes + logits_bytes > _LOGITS_BYTES
            if wave and (self._one_at_a_time or overflows):
                yield wave
                wave, wave_bytes = [], 0
            wave.append(submission)
            wave_bytes += logits_bytes
        yield wave

    def _run_wave(
        self, wave: list[_Submission], lora_requests: Mapping[Any, Any]
    ) -> list[GenerationOutput]:
        """Submit a group of requests together, wait for them all, and return their outputs.

        If the engine rejects one as too long, those already submitted are aborted.
        """
        futures: list[Any] = []
        try:
            for submission in wave:
                lora_request = lora_requests.get(submission.request.adapter)
                futures.append(self._submit(submission.request, submission.params, lora_request))
        except ConfigError:
            for future in futures:
                future.abort()
            raise
        return [
            self._await_output(submission.request, submission.params, future)
            for submission, future in zip(wave, futures, strict=True)
        ]

    def _needs_logprobs_from_logits(self, request: Request) -> bool:
        """Return whether we must compute this request's logprobs ourselves, from its logits.

        Before 1.3, the PyTorch flow's logprobs may come after temperature, truncation and
        penalties, so they are of no use for a request that has any sampling setting.
        """
        samples = bool(features_used(request) & samplers.SAMPLING_SETTINGS)
        return samples and request.output.logprobs is not None and not self._has_raw_logprobs

    def _unsupported_combination(self, request: Request, needs_logits: bool) -> str | None:
        """Describe a combination of the request's settings that this engine cannot honour.

        Return None if there is none. `needs_logits` is whether generation logits must come back.
        """
        width, max_width = request.sampling.beam_width, self._deployment.spec.max_beam_width
        if width > max_width or (width != max_width and not self._built_engine):
            return (
                f"a beam width of {width} when loaded for {max_width}; set max_beam_width to "
                f"{width}"
            )
        if width > 1 and (needs_logits or request.output.logprobs is not None or request.stream):
            return "logprobs, generation logits or streaming with beams; leave them out"
        if needs_logits and (request.stream or "generation_logits" not in self.info.features):
            return "generation logits here, nor logprobs of a request that samples; leave them out"
        max_k = self._support.max_logprobs - forcing.RESERVED_LOGPROBS
        if request.forced and (needs_logits or (request.output.logprobs or 0) > max_k):
            return f"forced tokens with logits, penalties or over {max_k} logprobs; leave them out"
        if ignored := self._sampler.ignored_in(request):
            return f"{ignored} with {self._sampler.name}; leave it out"
        return None

    def _params(self, request: Request) -> Any:
        """Return the library's SamplingParams for the request, or raise Unsupported."""
        wanted, from_logits = request.output, self._needs_logprobs_from_logits(request)
        needs_logits = wanted.generation_logits or from_logits
        if problem := self._unsupported_combination(request, needs_logits):
            raise Unsupported(f"{release.name()} cannot honour {problem}")
        needs_end_logits = wanted.generation_logits and self._sampler is samplers.CPP
        values = parameters.stopping_settings(request, self.info.end_ids, needs_end_logits)
        if wanted.logprobs is not None and not from_logits:
            has_top_k = self._support.max_logprobs > 0
            values["logprobs"] = max(wanted.logprobs, _MIN_TOP_K) if has_top_k else 1
        if request.forced:
            values["logprobs"] = values.get("logprobs", _MIN_TOP_K) + forcing.RESERVED_LOGPROBS
            values["logits_processor"] = self._support.forcing_processor(
                request.forced, len(self._input_ids(request))
            )
        if request.sampling.beam_width > 1:
            values |= self._support.beam_total_params
        return parameters.sampling_params(
            request,
            len(self._deployment.shape.forced_start),
            **values,
            return_generation_logits=needs_logits,
            # The library's prompt logprobs lack the prompt's own tokens before 1.3.
            return_context_logits=wanted.context_logits or wanted.prompt_logprobs is not None,
            return_perf_metrics=self._support.counts_blocks,
        )

    def _input_ids(self, request: Request) -> list[int]:
        """Return the token ids that the engine reads for a request: its prompt, then its prefix."""
        return [*self._tokenizer.prompt_ids(request), *request.prefix]

    def _submit(self, request: Request, params: Any, lora_request: Any) -> Any:
        """Submit one request without waiting, and return the library's future for it.

        Text is sent as text, to put the engine's tokenizer under test, unless we truncate or
        extend it. Raise ConfigError if the engine rejects the request as too long.
        """
        ids = self._input_ids(request)
        is_unchanged = not request.prefix and len(ids) != request.max_prompt_tokens
        prompt: Any = request.prompt if is_unchanged and isinstance(request.prompt, str) else ids
        if request.media:
            prompt = media.inputs_with_files(request, self._tokenizer, self._deployment.scratch_dir)
        bypasses_cache = params.return_context_logits and self._support.needs_salt
        salt = probing.fresh_salt() if bypasses_cache else {}
        try:
            return self._llm.generate_async(
                prompt,
                sampling_params=params,
                lora_request=lora_request,
                streaming=request.stream,
                **salt,
            )
        except (ValueError, release.module("llmapi").RequestError) as error:
            if "max_num_tokens" in str(error) or "max_seq_len" in str(error):
                raise ConfigError(
                    f"a request is too long for the engine: {error}\nRaise that limit, or set "
                    "the option enable_chunked_prefill"
                ) from error
            raise

    def _await_output(self, request: Request, params: Any, future: Any) -> GenerationOutput:
        """Wait for a submitted request, and convert the library's result to our output.

        If teacher forcing slipped by a step, the rest is generated again with a new request.
        """
        chunks = [step.outputs[0].text_diff for step in future] if request.stream else []
        result, wanted = future.result(), request.output
        input_ids, vocab_size = list(result.prompt_token_ids), self._deployment.shape.vocab_size
        if request.images:
            input_ids = media.with_placeholder_ids(input_ids, self._input_ids(request), vocab_size)
        context_logits, prompt_logprobs = None, []
        if result.context_logits is not None and params.return_context_logits:
            matrix = results.logits_matrix(result.context_logits, vocab_size)
            # With rows missing, the rest would be paired with the wrong tokens.
            if wanted.prompt_logprobs is not None and len(matrix) == len(input_ids):
                k = wanted.prompt_logprobs
                prompt_logprobs = results.logprobs_from_logits(matrix, input_ids[1:], k)
            if wanted.context_logits:
                context_logits = results.as_logits(matrix)
        end_ids = parameters.end_tokens(request.sampling, self.info.end_ids)
        raw_beams = (self._raw_beam(output, params, chunks) for output in result.outputs)
        beams = [results.as_beam(request, raw, end_ids, self._tokenizer) for raw in raw_beams]
        if request.forced:
            steps = results.step_logprobs(result.outputs[0])
            position = forcing.first_misplaced_step(steps, beams[0].token_ids, request.forced)
            if position is not None:
                beams = [self._regenerate_from(request, beams[0], position)]
        tokens_per_step = getattr(result, "avg_decoded_tokens_per_iter", None)
        return GenerationOutput(
            prompt_token_ids=input_ids[: len(input_ids) - len(request.prefix)],
            beams=beams,
            prompt_logprobs=prompt_logprobs,
            context_logits=context_logits,
            cached_tokens=self._cached_tokens(result),
            steps=len(beams[0].token_ids) / tokens_per_step if tokens_per_step else None,
        )

    def _regenerate_from(self, request: Request, beam: Beam, position: int) -> Beam:
        """Return the beam with its steps from `position` on generated again, by a new request."""
        kept, sampling = beam.token_ids[:position], request.sampling
        remainder = replace(
            request,
            prefix=(*request.prefix, *kept),
            forced=request.forced[position:],
            sampling=replace(sampling, max_new_tokens=sampling.max_new_tokens - position),
        )
        tail = self.run([remainder])[0].beams[0]
        kept_text = self._tokenizer.decode(kept)
        return replace(
            tail,
            text=kept_text + tail.text,
            token_ids=(*kept, *tail.token_ids),
            logprobs=(*beam.logprobs[:position], *tail.logprobs),
            cumulative_logprob=None,
            chunks=(kept_text, *tail.chunks) if request.stream else (),
        )

    def _raw_beam(self, output: Any, params: Any, chunks: list[str]) -> results.RawBeam:
        """Convert one of the library's CompletionOutputs to a RawBeam.

        Any fixed start tokens are dropped, and logprobs that teacher forcing changed are restored.
        """
        shape = self._deployment.shape
        start_tokens = len(shape.forced_start)
        steps = None
        # The logprobs that come with a beam's total have another form in each flow.
        if params.logprobs and not params.use_beam_search:
            steps = results.step_logprobs(output)[start_tokens:]
        total = output.cumulative_logprob
        if steps and params.logits_processor:
            steps = [dict(forcing.original_logprobs(step)) for step in steps]
            total = None
        logits = output.generation_logits
        if logits is not None:
            logits = results.logits_matrix(logits, shape.vocab_size)
        # From 1.3's release candidates, ignore_eos also clears stop words and stop tokens.
        stops_cleared = params.ignore_eos and not release.before("1.3.0.dev0")
        return results.RawBeam(
            text=output.text,
            tokens=output.token_ids[start_tokens:],
            finish_reason=output.finish_reason,
            matched_stop=output.stop_reason is not None,
            stop_words_sent=bool(params.stop) and not stops_cleared,
            end_tokens_sent=not stops_cleared,
            logprobs=steps,
            logits=logits,
            cumulative_logprob=total,
            chunks=chunks,
        )

    def _cached_tokens(self, result: Any) -> int | None:
        """Return how many prompt tokens came from the prefix cache, or None if it is not reported.

        Where the engine counts blocks, this is an upper bound, as the last may be partly reused.
        """
        if not self._support.counts_blocks:
            return result.cached_tokens if "cached_tokens" in self.info.features else None
        reused = probing.reused_blocks(result) * self.info.tokens_per_block
        return min(reused, len(result.prompt_token_ids) - 1)
