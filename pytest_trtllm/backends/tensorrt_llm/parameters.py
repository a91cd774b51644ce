"""Translates a request's settings into TensorRT-LLM's sampling parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...core.frozen import thaw
from ...core.generation import Request
from ...core.llm import features_used
from ...core.sampling import SamplingConfig
from . import release, samplers

# The library has these settings under another name or type. It names the rest as we do.
_TRANSLATED = {"beam_width", "early_stopping", "min_length"}
_SAME_NAME = (samplers.SAMPLING_SETTINGS | samplers.BEAM_SETTINGS) - _TRANSLATED


def decoding_settings(request: Request) -> dict[str, Any]:
    """Return the request's sampling, penalty and beam settings under the library's names.

    These are the ones that SamplingParams and the encoder-decoder runner share. Defaults are left
    out, and the library decodes greedily when no sampling setting is given.
    """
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
    """Return the ids that end a request: none with ignore_eos, else its end_id or the model's."""
    if sampling.ignore_eos:
        return ()
    return model_ends if sampling.end_id is None else (sampling.end_id,)


def stopping_settings(
    request: Request, model_ends: Sequence[int], needs_end_logits: bool
) -> dict[str, Any]:
    """Return the SamplingParams fields that stop a request at its end tokens and stop words.

    `model_ends` starts with the tokenizer's end token, which the library finds by itself.
    `needs_end_logits` asks to keep the end token's row of logits, which the C++ sampler drops.
    """
    sampling = request.sampling
    ends = list(end_tokens(sampling, model_ends))
    # Stop words and stop tokens are kept in the output, or their logprobs would have no tokens.
    values: dict[str, Any] = {"include_stop_str_in_output": True, "pad_id": sampling.pad_id}
    # The C++ sampler leaves out an end token and its logits, but keeps a stop token.
    as_stop_tokens = needs_end_logits and not sampling.min_length
    if sampling.ignore_eos or as_stop_tokens:
        values |= {"ignore_eos": True, "stop_token_ids": ends or None}
    else:
        values["stop_token_ids"] = ends[1:] or None
    if sampling.end_id is not None or (sampling.ignore_eos and len(model_ends) > 1):
        # This keeps the library from adding the model's other end tokens, and also from
        # tokenising stop words. We then cut those from the result ourselves.
        end = model_ends[0] if sampling.end_id is None else sampling.end_id
        values |= {"end_id": end, "pad_id": end if sampling.pad_id is None else sampling.pad_id}
    else:
        values["stop"] = list(sampling.stop_words) or None
    return values


def sampling_params(request: Request, start_tokens: int, **extra: Any) -> Any:
    """Return a new SamplingParams of the library for the request, with the `extra` fields.

    It must be new each time, as the library writes to it. `start_tokens` is the number of fixed
    first tokens, such as BART's. The library counts those as generated, so the limits grow by it.
    """
    sampling = request.sampling
    values = {
        "max_tokens": sampling.max_new_tokens + start_tokens,
        **decoding_settings(request),
        **extra,
    }
    if sampling.min_length:
        values["min_tokens"] += start_tokens
    width = sampling.beam_width
    if width > 1:
        values |= {"use_beam_search": True, "n": width, "best_of": width}
    if sampling.json_schema is not None:
        guided_params_class = release.module("llmapi").GuidedDecodingParams
        values["guided_decoding"] = guided_params_class(json=thaw(sampling.json_schema))
    return release.module().SamplingParams(**values)
