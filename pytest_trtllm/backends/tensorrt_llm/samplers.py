"""Which settings each of TensorRT-LLM's samplers honours.

A sampler silently ignores the others. They are listed rather than tried, because a trial would
mistake a sampler that a change has broken for one that never had the setting.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...core.generation import Request
from ...core.llm import features_used
from . import release

BEAM_SETTINGS = frozenset(
    {"beam_width", "length_penalty", "beam_search_diversity_rate", "early_stopping"}
)
PENALTIES = frozenset({"repetition_penalty", "presence_penalty", "frequency_penalty"})
_TRUNCATION = frozenset({"top_k", "top_p"})
_SHAPING = _TRUNCATION | {"temperature"}
TOP_P_DECAY = {"top_p_min", "top_p_decay", "top_p_reset_ids"}
SAMPLING_SETTINGS = _SHAPING | PENALTIES | TOP_P_DECAY | {"seed", "min_length"}


@dataclass(frozen=True)
class SamplerSupport:
    """The settings that one of the library's samplers honours.

    Attributes:
        name: The sampler's name in messages and results.
        settings: The settings that it honours with a single beam.
        beam_settings: Those that it honours in beam search.
        fuller_option: The option that selects a sampler with more settings, if there is one.
        one_truncation: True if it applies only one of top_k and top_p when a request has both.
    """

    name: str
    settings: frozenset[str] = frozenset()
    beam_settings: frozenset[str] = frozenset()
    fuller_option: str = ""
    one_truncation: bool = False

    def ignored_in(self, request: Request) -> str | None:
        """Describe the request's settings that this sampler would ignore, or return None.

        It may ignore a setting only at this beam width, or only together with another.
        """
        used, width = features_used(request), request.sampling.beam_width
        honoured = self.beam_settings if width > 1 else self.settings
        if ignored := sorted(used & (SAMPLING_SETTINGS - honoured)):
            return f"{', '.join(ignored)} at a beam width of {width}"
        if self.one_truncation and used >= _TRUNCATION:
            return "top_k together with top_p"
        return None


CPP = SamplerSupport(
    "the C++ sampler", SAMPLING_SETTINGS, BEAM_SETTINGS | PENALTIES | {"min_length"}
)
SPECULATIVE = SamplerSupport("the sampler of one-model speculation")


def sampler_in_use(args: Any, flow: str) -> SamplerSupport:
    """Return which sampler a loaded LLM uses and what it honours, from its `args` and release."""
    if flow == "engine":
        return CPP
    if speculates_in_one_model(args):
        return SPECULATIVE
    # Only some releases have this argument, as an enum or as a string.
    sampler_type = getattr(args, "sampler_type", None)
    sampler_type = getattr(sampler_type, "value", sampler_type)
    auto_picks_cpp = (
        sampler_type == "auto" and (args.max_beam_width or 1) > 1 and release.before("1.3.0rc23")
    )
    asks_for_cpp = sampler_type == "TRTLLMSampler" or getattr(args, "enable_trtllm_sampler", False)
    if asks_for_cpp or auto_picks_cpp:
        return CPP
    name = "this release's Torch sampler"
    cpp_option = "sampler_type: TRTLLMSampler" if sampler_type else "enable_trtllm_sampler: true"
    if getattr(args, "enable_mixed_sampler", None) is False:
        return SamplerSupport(name, fuller_option=cpp_option)
    # This parameter marks the releases whose Torch sampler applies more than one truncation.
    if "prompt_ignore_length" not in release.sampling_parameter_names():
        return SamplerSupport(name, _TRUNCATION, fuller_option=cpp_option, one_truncation=True)
    if sampler_type:
        # min_length is missing: its min_tokens counts the prompt too, and with ignore_eos bans the
        # vocabulary's last token.
        settings = _SHAPING if release.before("1.3.0rc24") else _SHAPING | PENALTIES
        return SamplerSupport(name, settings, frozenset({"beam_width"}), cpp_option)
    beam_settings = BEAM_SETTINGS if release.before("1.4.0.dev0") else BEAM_SETTINGS | PENALTIES
    return SamplerSupport(name, SAMPLING_SETTINGS, beam_settings)


def speculates_in_one_model(args: Any) -> bool:
    """Return whether a loaded LLM uses one-model speculation, such as MTP, which samples itself.

    Any kind of speculation counts unless it is known to leave sampling to the usual sampler.
    """
    config = args.speculative_config
    if config is None:
        return False
    # The library reads DraftTarget, and then calls it Draft_Target.
    kind = str(config.decoding_type).lower().replace("_", "")
    if kind.startswith("eagle"):
        return bool(getattr(config, "eagle3_one_model", True))
    if kind == "drafttarget":
        # The release that dropped the choice of samplers moved draft models to the speculative one.
        return not (hasattr(args, "sampler_type") or hasattr(args, "enable_trtllm_sampler"))
    return kind not in ("ngram", "auto", "userprovided")
