"""A request's settings under the library's names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...core.frozen import thaw
from ...core.generation import Request
from ...core.llm import features_used
from ...core.sampling import SamplingConfig
from . import release, samplers

_SAME_NAME = (samplers.EVERYTHING | samplers.BEAMS) - {"beam_width", "early_stopping", "min_length"}


def decoding(request: Request) -> dict[str, Any]:
    """What SamplingParams and the encoder-decoder runner have in common. Greedy is all unset."""
    sampling = request.sampling
    used = features_used(request) & _SAME_NAME
    if sampling.greedy:
        used -= samplers.TOP_P_DECAY
    values = {name: getattr(sampling, name) for name in used}
    if not sampling.greedy and sampling.top_k is None:
        # The C++ sampler, and every sampler before 1.2, takes a lone temperature for greedy.
        values.setdefault("top_p", 1.0)
    if sampling.min_length:
        values["min_tokens"] = sampling.min_length
    if not sampling.early_stopping:
        values["early_stopping"] = 0
    return values


def end_tokens(sampling: SamplingConfig, model_ends: Sequence[int]) -> Sequence[int]:
    if sampling.ignore_eos:
        return ()
    return model_ends if sampling.end_id is None else (sampling.end_id,)


def stopping(request: Request, model_ends: Sequence[int], needs_end_row: bool) -> dict[str, Any]:
    """`model_ends` starts with the tokenizer's, which the library finds by itself.

    Stop words and stop tokens are kept in the output, or their logprobs would have no tokens.
    """
    sampling = request.sampling
    ends = list(end_tokens(sampling, model_ends))
    values: dict[str, Any] = {"include_stop_str_in_output": True, "pad_id": sampling.pad_id}
    # The C++ sampler leaves out an end token and its logits, but keeps a stop token.
    as_stop_tokens = needs_end_row and not sampling.min_length
    if sampling.ignore_eos or as_stop_tokens:
        values |= {"ignore_eos": True, "stop_token_ids": ends or None}
    else:
        values["stop_token_ids"] = ends[1:] or None
    if sampling.end_id is not None or (sampling.ignore_eos and len(model_ends) > 1):
        # This keeps the library from adding the model's other end tokens, and also from
        # tokenising stop words: those are then cut from the result.
        end = model_ends[0] if sampling.end_id is None else sampling.end_id
        values |= {"end_id": end, "pad_id": end if sampling.pad_id is None else sampling.pad_id}
    else:
        values["stop"] = list(sampling.stop_words) or None
    return values


def sampling_params(request: Request, forced: int, **more: Any) -> Any:
    """Always a new object, as the library writes to it. It counts `forced` tokens as its own."""
    sampling = request.sampling
    values = {"max_tokens": sampling.max_new_tokens + forced, **decoding(request), **more}
    if sampling.min_length:
        values["min_tokens"] += forced
    if (width := sampling.beam_width) > 1:
        values |= {"use_beam_search": True, "n": width, "best_of": width}
    if sampling.json_schema is not None:
        guide = release.module("llmapi").GuidedDecodingParams
        values["guided_decoding"] = guide(json=thaw(sampling.json_schema))
    return release.module().SamplingParams(**values)
