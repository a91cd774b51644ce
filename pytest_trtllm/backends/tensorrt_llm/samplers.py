"""Which settings each of the library's samplers honours.

A sampler ignores the others without a word. They are listed rather than tried, because a trial
would take a sampler that a change has broken for one that never had the setting.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...core.generation import Request
from ...core.llm import features_used
from . import release

BEAMS = frozenset({"beam_width", "length_penalty", "beam_search_diversity_rate", "early_stopping"})
PENALTIES = frozenset({"repetition_penalty", "presence_penalty", "frequency_penalty"})
_TRUNCATION = frozenset({"top_k", "top_p"})
_SHAPING = _TRUNCATION | {"temperature"}
TOP_P_DECAY = {"top_p_min", "top_p_decay", "top_p_reset_ids"}
EVERYTHING = _SHAPING | PENALTIES | TOP_P_DECAY | {"seed", "min_length"}


@dataclass(frozen=True)
class Sampler:
    """`settings` hold for one beam, and `beam_settings` for more. `step` gets a fuller sampler."""

    name: str
    settings: frozenset[str] = frozenset()
    beam_settings: frozenset[str] = frozenset()
    step: str = ""
    one_truncation: bool = False

    def refusal(self, request: Request) -> str | None:
        """What it ignores in a request, although it has each setting."""
        used = features_used(request)
        honoured = self.beam_settings if request.sampling.beam_width > 1 else self.settings
        if lost := sorted(used & EVERYTHING - honoured):
            return f"{', '.join(lost)} at a beam width of {request.sampling.beam_width}"
        return "top_k together with top_p" if self.one_truncation and used >= _TRUNCATION else None


CPP = Sampler("the C++ sampler", EVERYTHING, BEAMS | PENALTIES | {"min_length"})
SPECULATIVE = Sampler("the sampler of one-model speculation")


def in_use(args: Any, flow: str) -> Sampler:
    """Told by the arguments that the release has, and their values."""
    if flow == "engine":
        return CPP
    if speculates_in_one_model(args):
        return SPECULATIVE
    kind = getattr(args, "sampler_type", None)
    kind = getattr(kind, "value", kind)
    beams = kind == "auto" and (args.max_beam_width or 1) > 1 and release.before("1.3.0rc23")
    if kind == "TRTLLMSampler" or beams or getattr(args, "enable_trtllm_sampler", False):
        return CPP
    name = "this release's Torch sampler"
    step = "sampler_type: TRTLLMSampler" if kind else "enable_trtllm_sampler: true"
    mixed = getattr(args, "enable_mixed_sampler", None)
    if mixed is False:
        return Sampler(name, step=step)
    if "prompt_ignore_length" not in release.sampling_fields():
        return Sampler(name, _TRUNCATION, step=step, one_truncation=True)
    if kind:
        # Its min_tokens counts the prompt too, and with ignore_eos bans the last token there is.
        settings = _SHAPING if release.before("1.3.0rc24") else _SHAPING | PENALTIES
        return Sampler(name, settings, frozenset({"beam_width"}), step)
    return Sampler(name, EVERYTHING, BEAMS if release.before("1.4.0.dev0") else BEAMS | PENALTIES)


def speculates_in_one_model(args: Any) -> bool:
    """Any kind counts that is not known to leave sampling to the usual sampler."""
    config = args.speculative_config
    if config is None:
        return False
    # The library reads DraftTarget, and then calls it Draft_Target.
    kind = str(config.decoding_type).lower().replace("_", "")
    if kind.startswith("eagle"):
        return bool(getattr(config, "eagle3_one_model", True))
    # The release that kept a single sampler moved draft models into the speculative one.
    older = hasattr(args, "sampler_type") or hasattr(args, "enable_trtllm_sampler")
    return kind not in ("ngram", "auto", "userprovided") and not (kind == "drafttarget" and older)
