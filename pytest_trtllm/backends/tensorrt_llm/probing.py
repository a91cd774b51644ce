"""What a loaded LLM can return, found by asking it for two tokens."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

from ...core.deployment import ModelShape
from . import release, samplers
from .forcing import Forcing, restored

_TOP = 20
# Two like requests may round differently.
_SAME = 0.05


class Evidence:
    """`top` is the largest k of logprobs; 0 is the chosen token alone.

    `counts_blocks` is whether the engine counts its prefix cache's hits in blocks, not tokens.
    `beam_totals` are the sampling parameters that get each beam's cumulative logprob.
    """

    def __init__(self, llm: Any, flow: str, shape: ModelShape) -> None:
        args, pytorch = llm.args, flow == "pytorch"
        # The PyTorch flow takes only the width that it was loaded for.
        self._llm, self._width = llm, (args.max_beam_width or 1) if pytorch else 1
        # No workload starts with these, so none finds them in the prefix cache.
        self._prompt = [shape.vocab_size // 2 + offset for offset in range(3)]
        self.features: set[str] = set()
        self.notes: list[str] = []
        self.top = 0
        # The engine flow computes `logprobs` from logits afterwards, which brings no totals.
        self.beam_totals: dict[str, Any] = {} if pytorch else {"_return_log_probs": True}
        reuse, first = args.kv_cache_config.enable_block_reuse, self._ask(return_perf_metrics=True)
        in_tokens = pytorch and hasattr(first, "cached_tokens")
        in_blocks = getattr(first.outputs[0], "request_perf_metrics", None)
        self.counts_blocks = bool(reuse and in_blocks and not in_tokens)
        if reuse and (in_tokens or in_blocks):
            self.features.add("cached_tokens")
        if pytorch and samplers.speculates_in_one_model(args):
            # Never asked: through 1.2 the question kills the engine.
            self.notes.append("One-model speculation gives no logprobs or logits, only tokens")
        elif pytorch and args.pipeline_parallel_size > 1 and release.before_1_3():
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
                self._find_logits(reuse)
                if pytorch:
                    self._find_forcing(args)
            # The refusals mean something only if the engine still works.
            self._ask()

    def _ask(self, **wanted: Any) -> Any:
        beams = {"use_beam_search": True, "n": self._width} if self._width > 1 else {}
        params = release.module().SamplingParams(
            max_tokens=2, ignore_eos=True, end_id=self._prompt[0], **beams, **wanted
        )
        return self._llm.generate_async(list(self._prompt), sampling_params=params).result()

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

    def _find_logits(self, reuse: bool) -> None:
        result, _ = self._offer(return_generation_logits=True)
        if result and result.outputs[0].generation_logits is not None:
            self.features.add("generation_logits")
        if reuse:
            # The rows of a cached prefix are never computed.
            self.notes.append("Prompt logprobs need kv_cache_config.enable_block_reuse off")
            return
        result, refusal = self._offer(return_context_logits=True)
        if result and result.context_logits is not None:
            self.features |= {"context_logits", "prompt_logprobs"}
        else:
            self.notes.append(f"No context logits or prompt logprobs: {refusal}")
