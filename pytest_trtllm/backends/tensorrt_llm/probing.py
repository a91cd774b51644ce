"""Finds out what a loaded LLM can return, by asking it for two tokens in several ways."""

from __future__ import annotations

import inspect
import math
import os
import uuid
from collections.abc import Sequence
from typing import Any

from ...core.deployment import Deployment
from . import media, release, samplers
from .forcing import ForcingProcessor, original_logprobs

_NEW_TOKENS = 2
_TOP_K = 20
# Two equal requests may round differently, by up to this much of a logprob.
_LOGPROB_TOLERANCE = 0.05
# The largest cache block that the worker is known to choose by itself.
_LARGEST_BLOCK = 128


class OutputSupport:
    """The outputs that a loaded LLM supports. Making this object sends the trial requests.

    Attributes:
        features: The names of the features that were found to work, such as "logprobs".
        notes: Sentences that say why an output is missing.
        max_logprobs: The largest k of top-k logprobs. 0 is the chosen token's alone.
        returns_every_beam: Whether a request gets all its beams back, and not just the best.
        beam_total_params: The sampling parameters that get each beam's cumulative logprob.
        counts_blocks: Whether the engine counts its prefix cache's hits in blocks, not tokens.
        needs_salt: Whether a prompt's logits are complete only under a fresh `cache_salt`.
    """

    def __init__(self, llm: Any, deployment: Deployment, tokens_per_block: int) -> None:
        args, shape = llm.args, deployment.shape
        is_pytorch = deployment.spec.flow == "pytorch"
        self._llm = llm
        # The PyTorch flow takes only the width that it was loaded for.
        self._beam_width = (args.max_beam_width or 1) if is_pytorch else 1
        # No workload starts with these tokens, so none finds them in the prefix cache.
        self._prompt = [shape.vocab_size // 2 + offset for offset in range(3)]
        self._cached_prompt = self._prompt
        self._takes_audio = shape.takes_audio
        self.features: set[str] = set()
        self.notes: list[str] = []
        self.max_logprobs = 0
        # The engine flow computes `logprobs` from logits afterwards, which brings no totals.
        self.beam_total_params: dict[str, Any] = {} if is_pytorch else {"_return_log_probs": True}
        self.counts_blocks = False
        self.needs_salt = False

        first_result = self._generate(return_perf_metrics=True)
        self.returns_every_beam = len(first_result.outputs) == self._beam_width
        if not self.returns_every_beam and args.num_postprocess_workers:
            self.notes.append("With num_postprocess_workers only the best beam comes back")
        reuse_may_be_on = False
        if args.kv_cache_config.enable_block_reuse and not shape.encoder_decoder:
            reuse_may_be_on = self._detect_reuse(deployment, tokens_per_block, first_result)

        if is_pytorch and samplers.speculates_in_one_model(args):
            # We do not try, because up to 1.2 such a request kills the engine.
            self.notes.append("One-model speculation gives no logprobs or logits, only tokens")
        elif is_pytorch and args.pipeline_parallel_size > 1 and release.before("1.3.0"):
            # We do not try, because only the last stage has them, and the other stages crash.
            self.notes.append("Before 1.3 a pipeline gives no logprobs or logits, only tokens")
        elif self._beam_width > 1:
            # From 1.3, 0 means the chosen token's, and is the only value that beams take.
            takes_zero = "logprobs_mode" in release.sampling_parameter_names()
            self.beam_total_params["logprobs"] = 0 if takes_zero else 1
            self.notes.append("An LLM loaded for beams gives no logprobs or logits, only totals")
        else:
            self._detect_logprobs()
            # The rows of an encoder-decoder model's logits have no documented alignment.
            if not shape.encoder_decoder:
                self._detect_logits(reuse_may_be_on, is_pytorch)
                if is_pytorch:
                    self._detect_forcing()
            # The refusals mean something only if the engine still works.
            self._generate()

    def _generate(self, prompt: Sequence[int] = (), salted: bool = False, **params: Any) -> Any:
        """Generate two tokens with these sampling `params`, and return the library's result.

        The prompt defaults to a fixed short one. A `salted` request bypasses the prefix cache.
        """
        beams = {"use_beam_search": True, "n": self._beam_width} if self._beam_width > 1 else {}
        sampling_params = release.module().SamplingParams(
            max_tokens=_NEW_TOKENS, ignore_eos=True, end_id=self._prompt[0], **beams, **params
        )
        salt = fresh_salt() if salted else {}
        inputs = media.silence() if self._takes_audio else list(prompt or self._prompt)
        return self._llm.generate_async(inputs, sampling_params=sampling_params, **salt).result()

    def _try_generate(self, **params: Any) -> tuple[Any, str]:
        """Send a trial request, and return its result, or None if refused, and a failure reason.

        The reason is the refusal's first line, or else a phrase for a result that lacks an output.
        """
        try:
            return self._generate(**params), "none came back"
        except (AssertionError, RuntimeError, ValueError) as error:
            return None, str(error).strip().partition("\n")[0].rstrip(".")

    def _detect_reuse(
        self, deployment: Deployment, tokens_per_block: int, first_result: Any
    ) -> bool:
        """Return whether block reuse may really be on, by repeating a prompt and looking for a hit.

        A hit also adds the feature "cached_tokens". The options cannot be trusted: the library
        switches reuse off for some attention backends, models and GPUs, in its own copy of them.
        """
        args = self._llm.args
        in_tokens = deployment.spec.flow == "pytorch" and hasattr(first_result, "cached_tokens")
        if not in_tokens and not getattr(first_result.outputs[0], "request_perf_metrics", None):
            return True  # This engine does not report hits.
        prompt = [self._prompt[0]] * _cacheable_length(deployment, args, tokens_per_block)
        # Under attention data parallelism each rank has its own cache, so a repeat may miss.
        caches = args.tensor_parallel_size if args.enable_attention_dp else 1
        repeats = (self._generate(prompt, return_perf_metrics=True) for _ in range(caches + 1))
        hits = (result.cached_tokens if in_tokens else reused_blocks(result) for result in repeats)
        # Where the limits leave no room for a whole block, the arguments must be believed.
        if len(prompt) <= tokens_per_block or any(hits):
            self.features.add("cached_tokens")
            self.counts_blocks = not in_tokens
            self._cached_prompt = prompt
            return True
        self.notes.append(
            "Block reuse is on in the options, but a repeated prompt reported no cached tokens. "
            "TensorRT-LLM switches reuse off by itself for some attention backends, models and "
            "GPUs, and num_postprocess_workers may drop the count"
        )
        return False

    def _detect_logprobs(self) -> None:
        """Try top-20 logprobs and then the chosen token's alone, and record which of them works."""
        for k in (_TOP_K, 1):
            result, reason = self._try_generate(logprobs=k)
            steps = result.outputs[0].logprobs if result else None
            if steps and len(steps[-1]) >= k:
                self.features.add("logprobs")
                if k == _TOP_K:
                    library = release.module("sampling_params")
                    self.max_logprobs = getattr(library, "MAX_TOP_LOGPROBS", k)
                else:
                    self.notes.append(f"{release.name()} gives only the chosen token's logprob")
                return
        self.notes.append(f"No logprobs, only tokens: {reason}")

    def forcing_processor(self, tokens: Sequence[int], prompt_length: int) -> ForcingProcessor:
        """Return a logits processor that teacher-forces `tokens` under this engine's scheduler."""
        overlaps = not self._llm.args.disable_overlap_scheduler
        return ForcingProcessor(tokens, None if overlaps else prompt_length)

    def _detect_forcing(self) -> None:
        """Try teacher forcing, and add the feature "forced" if it works.

        It works if the forced tokens come back, and the original logprobs can be recovered.
        """
        args = self._llm.args
        # Under the overlap scheduler the processor counts its calls, and prefill chunks upset that.
        miscounts = args.enable_chunked_prefill and not args.disable_overlap_scheduler
        # Ranks that a launcher started may lack our package, and would crash on the request.
        launched = os.environ.get("TLLM_SPAWN_PROXY_PROCESS")
        if not self.max_logprobs or args.speculative_config or miscounts or launched:
            return
        tokens = self._prompt[:_NEW_TOKENS]
        unforced = self._generate(logprobs=_TOP_K).outputs[0].logprobs[0]
        processor = self.forcing_processor(tokens, len(self._prompt))
        result, _ = self._try_generate(logprobs=_TOP_K, logits_processor=processor)
        if not result or list(result.outputs[0].token_ids) != tokens:
            return
        forced = result.outputs[0].logprobs[0]
        recovered = original_logprobs({token: entry.logprob for token, entry in forced.items()})
        best = max(unforced, key=lambda token: unforced[token].logprob)
        if abs(recovered.get(best, -math.inf) - unforced[best].logprob) < _LOGPROB_TOLERANCE:
            self.features.add("forced")

    def _detect_logits(self, reuse_may_be_on: bool, is_pytorch: bool) -> None:
        """Try generation logits and context logits, and add the features that they allow."""
        if self._llm.args.num_postprocess_workers:
            # We do not try, because up to 1.2 that ends the worker, and the caller waits for ever.
            self.notes.append("With num_postprocess_workers there are no logits or prompt logprobs")
            return
        result, _ = self._try_generate(return_generation_logits=True)
        if result and result.outputs[0].generation_logits is not None:
            self.features.add("generation_logits")
        # The rows of a cached prefix are never computed, but a fresh salt bypasses the cache.
        takes_salt = "cache_salt" in inspect.signature(self._llm.generate_async).parameters
        if reuse_may_be_on and not (is_pytorch and takes_salt):
            self.notes.append("Prompt logprobs need kv_cache_config.enable_block_reuse off")
            return
        prompt = self._cached_prompt
        result, reason = self._try_generate(
            prompt=prompt, salted=reuse_may_be_on, return_context_logits=True
        )
        logits = result.context_logits if result else None
        if logits is not None and logits.shape[-2] == len(prompt):
            self.features |= {"context_logits", "prompt_logprobs"}
            self.needs_salt = reuse_may_be_on
            return
        if logits is not None:
            reason = "some of their rows were missing"
            if reuse_may_be_on:
                reason += "; set kv_cache_config.enable_block_reuse to false"
        self.notes.append(f"No context logits or prompt logprobs: {reason}")


def fresh_salt() -> dict[str, str]:
    """Return the keyword of `generate_async` with which a request misses the prefix cache."""
    return {"cache_salt": uuid.uuid4().hex}


def reused_blocks(result: Any) -> int:
    """Return the number of KV cache blocks that a request reused, from the library's metrics."""
    return result.outputs[0].request_perf_metrics.kv_cache_metrics.num_reused_blocks


def _cacheable_length(deployment: Deployment, args: Any, tokens_per_block: int) -> int:
    """Return a prompt length that fills a KV cache block, or the most that the engine takes."""
    limits = deployment.engine or args
    bounds = [
        limits.max_seq_len or deployment.shape.max_positions,
        limits.max_input_len,
        limits.max_num_tokens,
        args.max_num_tokens,
        args.kv_cache_config.max_tokens,
    ]
    # The generated tokens need room too, and a cache's size is rounded down to whole blocks.
    longest_allowed = [bound - _NEW_TOKENS - bound % tokens_per_block for bound in bounds if bound]
    over_one_block = max(tokens_per_block, _LARGEST_BLOCK) + 2
    return max(1, min([over_one_block, *longest_allowed]))
