"""What both flows do with a request."""

import json
import os
import pickle
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace

import standin_model

from .._faults import is_wrong
from .._kv_cache import KvCache
from .._lora import DEFAULT_MODULES, FUSED_MODULES
from .._release import RELEASE, VERSION
from ..executor.result import RequestOutput, completion, top_logprobs
from ..inputs.utils import processed

_PENALTIES = "repetition_penalty presence_penalty frequency_penalty"
_ALL = f"""{_PENALTIES} temperature top_k top_p min_tokens seed top_p_decay top_p_min
    top_p_reset_ids length_penalty beam_search_diversity_rate"""
_SHAPING = "temperature top_k top_p min_tokens"
_TORCH = {
    "1.0": "",
    "1.2": _SHAPING,
    "1.3.0rc23": _SHAPING,
    "1.3.0rc24": f"{_SHAPING} {_PENALTIES}",
}
# What each sampler honours. It ignores the rest without a word.
_HONOURED = {
    "engine": _ALL,
    "cpp": _ALL,
    "speculative": "",
    "mixed": "top_k top_p",
    "torch": _TORCH.get(VERSION, _TORCH.get(RELEASE, _ALL)),
}
# What the KV cache leaves of the GPU, in bytes.
_SPARE_MEMORY = 2 << 30


class BaseLLM:
    """A subclass sets `network`, `sampler` and `max_seq_len`, and implements `check`."""

    def __init__(self, args_class, **kwargs):
        for key in kwargs.keys() - args_class.model_fields.keys():
            raise ValueError(f"LLM got invalid argument: {key}")
        self.args = args_class(**kwargs)
        self.tokenizer = standin_model.tokenizer(self.args.tokenizer or self.args.model)
        self.pending, self.dead, self._adapters = [], None, {}

    @cached_property
    def cache(self):
        return KvCache(self.args, self.network.config, self.max_seq_len)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.shutdown()

    def shutdown(self):
        self.dead = "LLM is shutting down"

    if RELEASE == "1.0":

        def generate_async(self, inputs, *, sampling_params, lora_request=None, streaming=False):
            return self._enqueue(inputs, sampling_params, lora_request, None)

    else:

        def generate_async(
            self, inputs, *, sampling_params, lora_request=None, streaming=False, cache_salt=None
        ):
            return self._enqueue(inputs, sampling_params, lora_request, cache_salt)

    def _enqueue(self, inputs, sampling_params, lora_request, salt):
        if self.dead:
            raise RuntimeError(self.dead)
        media = None
        if isinstance(inputs, dict):
            inputs, media = processed(self, inputs)
        elif self.network.config.model_type == "whisper":
            raise ValueError("Whisper requires multi_modal_data['audio']")
        params, text = sampling_params, inputs if isinstance(inputs, str) else None
        if text is None and type(inputs) is not list:
            raise TypeError(f"The inputs must be type str or list of int, but got {type(inputs)}")
        cut = params.truncate_prompt_tokens
        ids = self.tokenizer.encode(text, truncation=bool(cut), max_length=cut) if text else inputs
        stops = self._set_up(params)
        future = RequestOutput(self, text, ids)
        if media and "pixel_values" in media:
            # As for Qwen2-VL, an image's places get an id beyond the vocabulary.
            config = self.network.config
            beyond = config.get_text_config().vocab_size + 1
            future.prompt_token_ids = [
                beyond if id_ == config.image_token_id else id_ for id_ in ids
            ]
        future.error = self.check(len(ids), params)
        if lora_request and not self.args.lora_config:
            future.error = "LoRA is not enabled"
        logits = params.return_context_logits or params.return_generation_logits
        if logits and self.args.num_postprocess_workers:
            future.error = "logits are not supposed to be sent to postprocessing workers"
            if RELEASE < "1.3":
                # Upstream's worker dies of this, and its caller then waits for ever.
                self.dead = future.error
        if params.ignore_eos and RELEASE >= "1.3":
            stops = []
        if not future.error:
            job = SimpleNamespace(future=future, params=params, stops=stops, lora=lora_request)
            job.salt, job.ids, job.media = salt, ids, media
            self.pending.append(job)
        return future

    def _set_up(self, params):
        """Writes to `params`. Only this step tokenises stop words, and an end id skips it."""
        if params.end_id is None:
            params.end_id = self.tokenizer.eos_token_id
            params.pad_id = params.end_id if params.pad_id is None else params.pad_id
            ends = self.network.generation_config.eos_token_id
            if RELEASE >= "1.3" and isinstance(ends, list):
                more = [end for end in ends if end != params.end_id]
                params.stop_token_ids = [*(params.stop_token_ids or ()), *more]
        elif params.stop:
            raise RuntimeError(f"SamplingParams.stop ({params.stop}) is not processed by tokenizer")
        words = [(w, self.tokenizer.encode(w, add_special_tokens=False)) for w in params.stop or ()]
        return [*((token, [token]) for token in params.stop_token_ids or ()), *words]

    def _sequence(self, job):
        params, ids = job.params, job.ids
        settings = {name: getattr(params, name) for name in _HONOURED[self.sampler].split()}
        settings = {name: value for name, value in settings.items() if value is not None}
        if self.sampler == "mixed" and "top_p" in settings:
            settings.pop("top_k", None)
        if self.sampler == "torch" and "temperature" in settings:
            settings.setdefault("top_p", 1.0)
        sequence = standin_model.Sequence(
            prompt=ids,
            limit=min(params.max_tokens, self.max_seq_len - len(ids)),
            end_id=-1 if params.ignore_eos else params.end_id,
            settings=settings,
            media=job.media,
            stops=[tokens for _, tokens in job.stops],
            keep_context=params.return_context_logits or params.prompt_logprobs,
            skew=1.3 if is_wrong(self.args, self.cache) else 1.0,
            min_counts_prompt=(self.sampler, RELEASE) == ("torch", "1.2"),
        )
        if speculation := self.args.speculative_config:
            sequence.relaxed = speculation.use_relaxed_acceptance_for_thinking
        if params.use_beam_search and VERSION == "1.0.0rc4" and self.sampler != "engine":
            eager = self.args.cuda_graph_config is None and self.args.disable_overlap_scheduler
            sequence.skew = sequence.skew if eager else 1.3
        if params.logits_processor and os.environ.get("TRTLLM_STANDIN_WRONG") != "processors":
            assert not self.args.speculative_config, "no logits processors with speculation"
            sequence.processor = pickle.loads(pickle.dumps(params.logits_processor))
            sequence.overlap = not self.args.disable_overlap_scheduler
            sequence.chunks = -(-len(ids) // (self.args.max_num_tokens or 8192))
        if params.guided_decoding and self.args.guided_decoding_backend:
            answer = json.dumps(params.guided_decoding.json["const"])
            sequence.script = self.tokenizer.encode(answer, add_special_tokens=False)
        if self.network.config.is_encoder_decoder and not job.media:
            config = self.network.generation_config
            forced = [] if config.forced_bos_token_id is None else [config.forced_bos_token_id]
            start = [config.decoder_start_token_id, *forced]
            limit = params.max_tokens - len(forced)
            sequence = replace(sequence, source=ids, prompt=start, limit=limit)
        return sequence

    def _adapter(self, request):
        if request is None:
            return {}
        config = self.args.lora_config
        spelling = config.trtllm_modules_to_hf_modules or DEFAULT_MODULES
        assert spelling.items() <= (DEFAULT_MODULES | FUSED_MODULES).items(), "no such module"
        if request.lora_int_id not in self._adapters:
            modules = [spelling[name] for name in config.lora_target_modules]
            # An engine has up before gate, which the swap is for. The PyTorch flow has not.
            swap = getattr(config, "swap_gate_up_proj_lora_b_weight", True)
            swap = swap != (self.sampler == "engine")
            read = standin_model.read_adapter(request.lora_path, modules, swap)
            self._adapters[request.lora_int_id] = read
        return self._adapters[request.lora_int_id]

    def _check_batch(self, jobs):
        if self.sampler == "cpp" and len(jobs) > 1 and jobs[0].params.use_beam_search:
            assert not any(job.params.logprobs for job in jobs), "beams with logprobs go alone"
        scored = [job.future.prompt_token_ids for job in jobs if job.params.return_context_logits]
        # In float32, for the batch and again for each request.
        if (
            8 * self.network.config.get_text_config().vocab_size * sum(map(len, scored))
            > _SPARE_MEMORY
        ):
            raise RuntimeError("CUDA out of memory")

    def work(self):
        jobs, self.pending, batches = self.pending, [], defaultdict(list)
        self._check_batch(jobs)
        # Before 1.3 a graph is captured without adapters.
        graphs = RELEASE < "1.3" and getattr(self.args, "cuda_graph_config", None) is not None
        for job in jobs:
            alone = job.params.use_beam_search or self.network.config.is_encoder_decoder
            alone = alone or job.media
            batches[id(job) if alone else None, job.lora and job.lora.lora_int_id].append(job)
        for batch in batches.values():
            rows, params = [self._sequence(job) for job in batch], batch[0].params
            self._pause(rows)
            with standin_model.adapted(self.network, self._adapter(batch[0].lora), graphs):
                if params.use_beam_search:
                    found = [standin_model.beams(self.network, rows[0], params.best_of)[: params.n]]
                else:
                    standin_model.decode(self.network, rows)
                    found = [[row] for row in rows]
            for job, sequences in zip(batch, found, strict=True):
                self._finish(job, sequences)

    def _pause(self, rows):
        """Pause the requests that overfill the cache. Without a host tier they are recomputed."""
        held = len(rows[0].prompt) + rows[0].limit
        for row in rows[1:]:
            held += len(row.prompt) + row.limit
            if self.cache.pauses and not self.cache.host_tokens and held > self.cache.gpu_tokens:
                row.recomputed_step = row.limit // 2

    def _postprocess(self, future):
        """The workers return one output, decode it with their own tokenizer, and drop counts."""
        del future.outputs[1:]
        if not self.args.postprocess_tokenizer_dir:
            future.outputs[0].text = ""
        if hasattr(future, "cached_tokens"):
            future.cached_tokens, future.avg_decoded_tokens_per_iter = 0, None

    def _finish(self, job, sequences):
        future, params = job.future, job.params
        future.outputs = [
            completion(each, params, job.stops, self.sampler, self.tokenizer) for each in sequences
        ]
        for output in future.outputs if sequences[0].source else ():
            forced = sequences[0].prompt[1:]
            output.token_ids[:0] = forced
            certain = [{token: SimpleNamespace(logprob=0.0, rank=1)} for token in forced]
            output.logprobs[:0] = certain if output.logprobs else []
        reused, first = self.cache.look_up(future.prompt_token_ids, job.salt), future.outputs[0]
        self.cache.store(future.prompt_token_ids, job.salt)
        if hasattr(future, "cached_tokens") and self.sampler != "engine":
            future.cached_tokens = reused * self.cache.block
        if params.return_perf_metrics:
            counts = SimpleNamespace(num_reused_blocks=reused)
            first.request_perf_metrics = SimpleNamespace(kv_cache_metrics=counts)
        if self.args.num_postprocess_workers:
            self._postprocess(future)
        if sequences[0].context is None:
            return
        # The rows of a cached prefix are never computed.
        rows = sequences[0].context[reused * self.cache.block :]
        if params.return_context_logits:
            future.context_logits = rows[None] if self.sampler == "engine" else rows
        if params.prompt_logprobs:
            own = [*future.prompt_token_ids[1:], first.token_ids[0]]
            first.prompt_logprobs = [
                top_logprobs(row, params.prompt_logprobs, token if RELEASE >= "1.3" else None)
                for row, token in zip(rows, own, strict=False)
            ]
