"""Turning a prompt with TensorRT-LLM's `SamplingParams` and `LoRARequest` into our requests."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError, Unsupported
from ..core.generation import Adapter, Prompt, Request
from ..core.llm import EngineInfo
from ..core.sampling import OutputConfig, SamplingConfig
from .settings import UNTRANSLATED, SamplingParams, written_fields

_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_SAMPLING = ("temperature", "top_k", "top_p", "top_p_min", "top_p_decay", "top_p_reset_ids", "seed")
_BEAM_SCORES = ("length_penalty", "beam_search_diversity_rate")
# With this end id, TensorRT-LLM has no end token.
_NO_TOKEN = -1
# For each setting that is applied to the finished output, those that it cannot be combined with.
_CONFLICTS = {
    "stop_token_ids": ("use_beam_search", "min_tokens", "exclude_input_from_output"),
    "exclude_input_from_output": (
        "stop",
        "logprobs",
        "prompt_logprobs",
        "return_generation_logits",
        "streaming",
    ),
    "skip_special_tokens": ("streaming",),
}
# The LLM API's word for each of ours that an error may use.
_THEIR_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_length": "min_tokens",
    "beam_width": "use_beam_search",
    "stop_words": "stop",
    "json_schema": "guided_decoding",
    "context_logits": "return_context_logits",
    "generation_logits": "return_generation_logits",
    "stream": "streaming",
    "adapter": "lora_request",
}


@dataclass(frozen=True)
class Submission:
    """One prompt of a call, with the `requests` that generate its sequences.

    `prompt` is its text, or None if it was given as token ids. `params` are the test's settings.
    """

    prompt: str | None
    params: SamplingParams
    requests: Sequence[Request]


class Adapters:
    """The adapters that one LLM has been given, by the ids of their LoRARequests."""

    def __init__(self) -> None:
        self._by_id: dict[int, Adapter] = {}

    def adapter_for(self, lora_request: Any) -> Adapter | None:
        """Return the adapter of a LoRARequest, ours or TensorRT-LLM's, or None for None.

        Each further id of one path is another copy, so that it takes a slot of its own.
        """
        if lora_request is None:
            return None
        if not hasattr(lora_request, "lora_int_id"):
            raise ConfigError(f"lora_request is {lora_request!r:.80}; give a LoRARequest or None")
        number, known = lora_request.lora_int_id, self._by_id.get(lora_request.lora_int_id)
        if not lora_request.lora_path:
            if not known:
                raise ConfigError(f"the lora_int_id {number} is new; give its lora_path")
            return known
        path = str(Path(lora_request.lora_path).resolve())
        if known and known.path != path:
            raise ConfigError(
                f"the lora_int_id {number} is given to both {known.path} and {path}, and "
                "TensorRT-LLM would serve the first for both; give each adapter its own id"
            )
        copies = sum(adapter.path == path for adapter in self._by_id.values())
        adapter = known or Adapter(path, copy=copies)
        if adapter.source != lora_request.lora_ckpt_source:
            raise ConfigError(
                f"lora_ckpt_source is {lora_request.lora_ckpt_source!r}, but {path} is taken for "
                f"{adapter.source!r}; give a folder with 'hf', or a .nemo file with 'nemo'"
            )
        return self._by_id.setdefault(number, adapter)


def checked_params(given: Any, streaming: bool) -> SamplingParams:
    """Return our own copy of a call's sampling parameters, which may be TensorRT-LLM's or None.

    Raise Unsupported for a field, or a pair of them, that would not be honoured.
    """
    fields = written_fields(SamplingParams() if given is None else given)
    if fields is None:
        raise ConfigError(f"sampling_params is {given!r:.80}; give SamplingParams(...)")
    for name in fields:
        if name in UNTRANSLATED or name not in SamplingParams.__dataclass_fields__:
            raise Unsupported(
                f"SamplingParams.{name} cannot be passed on to an engine; leave it out, or keep "
                "this test on tensorrt_llm.LLM"
            )
    in_use = {name for name, value in fields.items() if value != []}
    if streaming:
        in_use.add("streaming")
    for name, others in _CONFLICTS.items():
        if name in in_use and (clashes := in_use.intersection(others)):
            raise Unsupported(f"{name} cannot be combined with {min(clashes)}; leave one out")
    return SamplingParams(**fields)


def prompt_of(given: Any) -> Prompt:
    """Return the text or token ids of a prompt, which may be in a mapping as in the LLM API."""
    if not isinstance(given, Mapping):
        return given
    other_keys = sorted(given.keys() - {"prompt", "prompt_token_ids"})
    if other_keys or len(given) != 1:
        raise Unsupported(
            f"a prompt has the keys {sorted(given)}; give either prompt or prompt_token_ids"
        )
    return next(iter(given.values()))


def requests_for(request: Request, params: SamplingParams, info: EngineInfo) -> Sequence[Request]:
    """Return the request with the settings of `params`, once for each sequence that is sampled.

    A beam search is one request.
    """
    if params.truncate_prompt_tokens:
        request = replace(request, max_prompt_tokens=params.truncate_prompt_tokens)
    sampling = _sampling_config(params)
    request = replace(request, sampling=sampling, output=_output_config(params, info))
    count = 1 if params.use_beam_search else params.best_of or 1
    if count == 1 or sampling.greedy or "seed" not in info.features:
        return [request] * count
    # Some samplers give all requests without a seed the same one, and so the same tokens.
    first_seed = secrets.randbits(30) if sampling.seed is None else sampling.seed
    seeds = range(first_seed, first_seed + count)
    return [replace(request, sampling=replace(sampling, seed=seed)) for seed in seeds]


def _sampling_config(params: SamplingParams) -> SamplingConfig:
    """Return the SamplingConfig that generates one of the sequences, or all beams, of `params`."""
    names = [*_PENALTIES] if params.greedy else [*_PENALTIES, *_SAMPLING]
    width = (params.best_of or 1) if params.use_beam_search else 1
    # As in TensorRT-LLM, the settings of beam search have no effect without it.
    if width > 1:
        names += _BEAM_SCORES
    values = {name: getattr(params, name) for name in names if getattr(params, name) is not None}
    if values.get("top_k") == 0:
        # A top-k of 0 asks for sampling from the whole vocabulary.
        del values["top_k"]
        values.setdefault("temperature", 1.0)
    if width > 1 and params.early_stopping is not None:
        if params.early_stopping not in (0, 1):
            raise Unsupported(f"early_stopping is {params.early_stopping!r}; give 0 or 1")
        values["early_stopping"] = bool(params.early_stopping)
    end_id = None if params.end_id == _NO_TOKEN else params.end_id
    return SamplingConfig(
        **values,
        max_new_tokens=params.max_tokens,
        min_length=max(params.min_tokens or 0, 0),
        beam_width=width,
        end_id=end_id,
        # The end id is the default, which TensorRT-LLM's own class fills in.
        pad_id=None if params.pad_id in (_NO_TOKEN, end_id) else params.pad_id,
        ignore_eos=params.ignore_eos or params.end_id == _NO_TOKEN,
        stop_words=[params.stop] if isinstance(params.stop, str) else params.stop or (),
        json_schema=_json_schema(params.guided_decoding),
    )


def _json_schema(guide: Any) -> Mapping[str, Any] | None:
    """Return the JSON schema of a GuidedDecodingParams, or None if it constrains nothing."""
    constraints = {} if guide is None else written_fields(guide)
    if constraints is None:
        raise ConfigError(f"guided_decoding is {guide!r:.80}; give GuidedDecodingParams(...)")
    if len(constraints) > 1 or constraints.keys() - {"json", "json_object"}:
        raise Unsupported(
            f"guided_decoding has {check.listed(constraints)}; give either json or json_object"
        )
    if constraints.get("json_object"):
        return {"type": "object"}
    schema = constraints.get("json")
    if hasattr(schema, "model_json_schema"):
        return schema.model_json_schema()  # type: ignore[union-attr]
    return json.loads(schema) if isinstance(schema, str) else schema


def _output_config(params: SamplingParams, info: EngineInfo) -> OutputConfig:
    """Return what the engine must give back for the results that `params` asks for."""
    sizes = [params.logprobs]
    scores_prompt = params.prompt_logprobs is not None
    if scores_prompt:
        # The LLM API's last entry for the prompt is that of the first generated token.
        sizes.append(params.prompt_logprobs)
    if params.best_of != params.n and not params.use_beam_search:
        # The best sequences are those with the highest cumulative logprob.
        sizes.append(0)
    # Only the logits show the rank of a prompt's token that is outside the top k.
    ranks_prompt = scores_prompt and "context_logits" in info.features
    return OutputConfig(
        logprobs=max((int(size) for size in sizes if size is not None), default=None),
        prompt_logprobs=int(params.prompt_logprobs or 0) if scores_prompt else None,
        context_logits=params.return_context_logits or ranks_prompt,
        generation_logits=params.return_generation_logits,
        exclude_input_from_output=params.exclude_input_from_output,
    )


@contextmanager
def in_their_words() -> Iterator[None]:
    """Add to a refusal in the block the LLM API's name for each of our settings that it names."""
    try:
        yield
    except (ConfigError, Unsupported) as error:
        words = set(re.findall(r"\w+", str(error)))
        notes = [f"{ours} is {theirs}" for ours, theirs in _THEIR_NAMES.items() if ours in words]
        if not notes:
            raise
        raise type(error)(f"{error}. In this call, {check.listed(notes)}") from None
