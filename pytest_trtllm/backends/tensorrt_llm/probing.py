"""What a loaded LLM can return, found by asking it for two tokens."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ...core.deployment import ModelShape
from . import release, samplers

_TOP = 20
_STEPS = 2


@dataclass
class Evidence:
    """`top` is the largest k; 0 is the chosen token alone, and None is no logprobs.

    `reuse_unit` is what the engine counts its prefix cache's hits in: "tokens" or "blocks".
    `beam_totals` are the sampling parameters that get each beam's cumulative logprob.
    """

    top: int | None = None
    reuse_unit: str | None = None
    generation_logits: bool = False
    context_logits: bool = False
    beam_totals: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def features(self) -> set[str]:
        found = {
            "logprobs": self.top is not None,
            "cached_tokens": self.reuse_unit is not None,
            "generation_logits": self.generation_logits,
            "context_logits": self.context_logits,
            "prompt_logprobs": self.context_logits,
        }
        return {name for name, present in found.items() if present}


class _Probe:
    def __init__(self, llm: Any, vocab_size: int, width: int) -> None:
        self._llm = llm
        self._beams = {"use_beam_search": True, "n": width} if width > 1 else {}
        # No workload starts with these, so none finds them in the prefix cache.
        self.prompt = [vocab_size // 2 + offset for offset in range(3)]
        self.refusal = ""

    def ask(self, **wanted: Any) -> Any:
        params = release.module().SamplingParams(
            max_tokens=_STEPS, ignore_eos=True, end_id=self.prompt[0], **self._beams, **wanted
        )
        return self._llm.generate_async(list(self.prompt), sampling_params=params).result()

    def offer(self, **wanted: Any) -> Any:
        """The result, or None if the engine refuses."""
        self.refusal = "none came back"
        try:
            return self.ask(**wanted)
        except (AssertionError, RuntimeError, ValueError) as error:
            self.refusal = str(error).strip().partition("\n")[0].rstrip(".")
            return None

    def logprobs(self, k: int) -> int:
        """How many came back for the last step."""
        result = self.offer(logprobs=k)
        steps = result.outputs[0].logprobs if result else None
        return len(steps[-1]) if steps else 0


def probe(llm: Any, flow: str, shape: ModelShape) -> Evidence:
    args = llm.args
    # The PyTorch flow takes only the width that it was loaded for.
    width = args.max_beam_width or 1 if flow == "pytorch" else 1
    trial, found = _Probe(llm, shape.vocab_size, width), Evidence()
    reuse, first = args.kv_cache_config.enable_block_reuse, trial.ask(return_perf_metrics=True)
    if reuse and flow == "pytorch" and hasattr(first, "cached_tokens"):
        found.reuse_unit = "tokens"
    elif reuse and getattr(first.outputs[0], "request_perf_metrics", None):
        found.reuse_unit = "blocks"
    if flow == "pytorch" and samplers.speculates_in_one_model(args):
        # Never asked: through 1.2 the question kills the engine.
        found.notes.append("One-model speculation gives no logprobs or logits, only tokens")
    elif flow == "pytorch" and args.pipeline_parallel_size > 1 and release.before_1_3():
        # Never asked: only the last stage has them, and the others die of that.
        found.notes.append("Before 1.3 a pipeline gives no logprobs or logits, only tokens")
    elif width > 1:
        # From 1.3, 0 is the chosen token's, and the only value that beams take.
        found.beam_totals = {"logprobs": 0 if "logprobs_mode" in release.sampling_fields() else 1}
        found.notes.append("An LLM loaded for beams gives no logprobs or logits, only their totals")
    else:
        if flow == "engine":
            # Its `logprobs` are computed from logits afterwards, and bring no totals.
            found.beam_totals = {"_return_log_probs": True}
        _find_logprobs(trial, found)
        # The rows of an encoder-decoder model's logits have no documented alignment.
        if not shape.encoder_decoder:
            _find_logits(trial, found, reuse)
        # The refusals mean something only if the engine still works.
        trial.ask()
    return found


def _find_logprobs(trial: _Probe, found: Evidence) -> None:
    if trial.logprobs(_TOP) >= _TOP:
        found.top = getattr(release.module("sampling_params"), "MAX_TOP_LOGPROBS", _TOP)
    elif trial.logprobs(1):
        found.top = 0
        found.notes.append(f"{release.name()} gives only the chosen token's logprob here")
    else:
        found.notes.append(f"No logprobs, only tokens: {trial.refusal}")


def _find_logits(trial: _Probe, found: Evidence, reuse: bool) -> None:
    result = trial.offer(return_generation_logits=True)
    found.generation_logits = bool(result) and result.outputs[0].generation_logits is not None
    if reuse:
        # The rows of a cached prefix are never computed.
        found.notes.append("Prompt logprobs need kv_cache_config.enable_block_reuse off")
        return
    result = trial.offer(return_context_logits=True)
    found.context_logits = bool(result) and result.context_logits is not None
    if not found.context_logits:
        found.notes.append(f"No context logits or prompt logprobs: {trial.refusal}")
