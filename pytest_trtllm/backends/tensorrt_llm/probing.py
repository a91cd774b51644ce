"""What a loaded LLM can return, found by asking it for two tokens."""

from __future__ import annotations

import inspect
import math
import os
import uuid
from collections.abc import Sequence
from typing import Any

from ...core.deployment import Deployment
from . import release, samplers
from .forcing import Forcing, restored

_TOP = 20
# Two like requests may round differently.
_SAME = 0.05
# The largest cache block that the worker is known to choose by itself.
_LARGEST_BLOCK = 128


class Evidence:
    """`top` is the largest k of logprobs; 0 is the chosen token alone.

    `counts_blocks` is whether the engine counts its prefix cache's hits in blocks, not tokens.
    `beam_totals` are the sampling parameters that get each beam's cumulative logprob.
    `needs_salt` is whether a prompt is scored in full only under a fresh `cache_salt`.
    """

    def __init__(self, llm: Any, deployment: Deployment, tokens_per_block: int) -> None:
        args, pytorch, shape = llm.args, deployment.spec.flow == "pytorch", deployment.shape
        # The PyTorch flow takes only the width that it was loaded for.
        self._llm, self._width = llm, (args.max_beam_width or 1) if pytorch else 1
        # No workload starts with these, so none finds them in the prefix cache.
        self._prompt = [shape.vocab_size // 2 + offset for offset in range(3)]
        self._cached_prompt = self._prompt
        self.features: set[str] = set()
        self.notes: list[str] = []
        self.top = 0
        # The engine flow computes `logprobs` from logits afterwards, which brings no totals.
        self.beam_totals: dict[str, Any] = {} if pytorch else {"_return_log_probs": True}
        self.counts_blocks = self.needs_salt = False
        first = self._ask(return_perf_metrics=True)
        self.returns_every_beam = len(first.outputs) == self._width
        if not self.returns_every_beam and args.num_postprocess_workers:
            self.notes.append("With num_postprocess_workers only the best beam comes back")
        reuse = args.kv_cache_config.enable_block_reuse and not shape.encoder_decoder
        if reuse:
            reuse = self._find_reuse(deployment, tokens_per_block, first)
        if pytorch and samplers.speculates_in_one_model(args):
            # Never asked: through 1.2 the question kills the engine.
            self.notes.append("One-model speculation gives no logprobs or logits, only tokens")
        elif pytorch and args.pipeline_parallel_size > 1 and release.before("1.3.0"):
            # Never asked: only the last stage has them, and the others die of that.
            self.notes.append("Before 1.3 a pipeline gives no logprobs or logits, only tokens")
        elif self._width > 1:
            # From 1.3, 0 is the chosen token's, and the only value that beams take.
            self.beam_totals["logprobs"] = 0 if "logprobs_mode" in release.sampling_fields() else 1
            self.notes.append("An LLM loaded for beams gives no logprobs or logits, only totals")
        else:
            self._find_logprobs()
            # The rows of an encoder-decoder model's logits have no documented alignment.
            if not shape.encoder_decoder:
                self._find_logits(reuse, pytorch)
                if pytorch:
                    self._find_forcing(args)
            # The refusals mean something only if the engine still works.
            self._ask()

    def _ask(self, prompt: Sequence[int] = (), salted: bool = False, **wanted: Any) -> Any:
        beams = {"use_beam_search": True, "n": self._width} if self._width > 1 else {}
        params = release.module().SamplingParams(
            max_tokens=2, ignore_eos=True, end_id=self._prompt[0], **beams, **wanted
        )
        salt = fresh_salt() if salted else {}
        ids = list(prompt or self._prompt)
        return self._llm.generate_async(ids, sampling_params=params, **salt).result()

    def _find_reuse(self, deployment: Deployment, tokens_per_block: int, first: Any) -> bool:
        """Claim `cached_tokens` if a repeated prompt reports a hit. Return whether reuse may be on.

        The worker switches reuse off for some attention backends, models and GPUs, and does so in
        its own copy of the arguments.
        """
        args = self._llm.args
        in_tokens = deployment.spec.flow == "pytorch" and hasattr(first, "cached_tokens")
        if not in_tokens and not getattr(first.outputs[0], "request_perf_metrics", None):
            return True
        prompt = self._prompt[:1] * _cacheable_length(deployment, args, tokens_per_block)
        # Under attention data parallelism each rank has its own cache, so a repeat may miss.
        caches = args.tensor_parallel_size if args.enable_attention_dp else 1
        repeats = (self._ask(prompt, return_perf_metrics=True) for _ in range(caches + 1))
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

    def _offer(self, **wanted: Any) -> tuple[Any, str]:
        """The result if there is one, and what to say if that lacks what was wanted."""
        try:
            return self._ask(**wanted), "none came back"
        except (AssertionError, RuntimeError, ValueError) as error:
            return None, str(error).strip().partition("\n")[0].rstrip(".")

    def _find_logprobs(self) -> None:
        for k in (_TOP, 1):
            result, refusal = self._offer(logprobs=k)
            if result and (steps := result.outputs[0].logprobs) and len(steps[-1]) >= k:
                self.features.add("logprobs")
                if k == _TOP:
                    self.top = getattr(release.module("sampling_params"), "MAX_TOP_LOGPROBS", k)
                else:
                    self.notes.append(f"{release.name()} gives only the chosen token's logprob")
                return
        self.notes.append(f"No logprobs, only tokens: {refusal}")

    def forcing(self, tokens: Sequence[int], prompt: int) -> Forcing:
        overlap = not self._llm.args.disable_overlap_scheduler
        return Forcing(tokens, None if overlap else prompt)

    def _find_forcing(self, args: Any) -> None:
        """It works if the tokens are the forced ones, and the logprobs can be had back."""
        miscounted = args.enable_chunked_prefill and not args.disable_overlap_scheduler
        # Ranks that a launcher started may lack our package, and would die of the request.
        launched = os.environ.get("TLLM_SPAWN_PROXY_PROCESS")
        if not self.top or args.speculative_config or miscounted or launched:
            return
        tokens = self._prompt[:2]
        free = self._ask(logprobs=_TOP).outputs[0].logprobs[0]
        result, _ = self._offer(
            logprobs=_TOP, logits_processor=self.forcing(tokens, len(self._prompt))
        )
        if result and list(result.outputs[0].token_ids) == tokens:
            found = restored({t: e.logprob for t, e in result.outputs[0].logprobs[0].items()})
            best = max(free, key=lambda token: free[token].logprob)
            if abs(found.get(best, -math.inf) - free[best].logprob) < _SAME:
                self.features.add("forced")

    def _find_logits(self, reuse: bool, pytorch: bool) -> None:
        if self._llm.args.num_postprocess_workers:
            # Never asked: through 1.2 the question ends the worker, and the caller waits for ever.
            self.notes.append("With num_postprocess_workers there are no logits or prompt logprobs")
            return
        result, _ = self._offer(return_generation_logits=True)
        if result and result.outputs[0].generation_logits is not None:
            self.features.add("generation_logits")
        # The rows of a cached prefix are never computed, but a fresh salt bypasses the cache.
        takes_salt = "cache_salt" in inspect.signature(self._llm.generate_async).parameters
        if reuse and not (pytorch and takes_salt):
            self.notes.append("Prompt logprobs need kv_cache_config.enable_block_reuse off")
            return
        prompt = self._cached_prompt
        result, refusal = self._offer(prompt=prompt, salted=reuse, return_context_logits=True)
        logits = result.context_logits if result else None
        if logits is not None and logits.shape[-2] == len(prompt):
            self.features |= {"context_logits", "prompt_logprobs"}
            self.needs_salt = reuse
        else:
            reason = refusal if logits is None else "some of their rows were missing"
            self.notes.append(f"No context logits or prompt logprobs: {reason}")


def fresh_salt() -> dict[str, str]:
    """Return the keyword of `generate_async` with which a request finds nothing in the cache."""
    return {"cache_salt": uuid.uuid4().hex}


def reused_blocks(result: Any) -> int:
    return result.outputs[0].request_perf_metrics.kv_cache_metrics.num_reused_blocks


def _cacheable_length(deployment: Deployment, args: Any, tokens_per_block: int) -> int:
    """Return a prompt length that fills a cache block, or the most that the engine takes."""
    limits = deployment.engine or args
    bounds = [
        limits.max_seq_len or deployment.shape.max_positions,
        limits.max_input_len,
        limits.max_num_tokens,
        args.max_num_tokens,
        args.kv_cache_config.max_tokens,
    ]
    # The two generated tokens need room too, and a cache's size is rounded down to whole blocks.
    room = [bound - 2 - bound % tokens_per_block for bound in bounds if bound]
    return max(1, min([max(tokens_per_block, _LARGEST_BLOCK) + 2, *room]))
