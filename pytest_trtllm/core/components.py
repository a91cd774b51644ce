"""Recognising, by their tensors' names, the components of a model that plain text does not use.

These are the vision and audio towers, their connectors to the text model, speech decoders, and
the head for multi-token prediction (MTP).
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from .spec import LLMSpec

MTP_HEAD = "MTP head"
CONNECTOR = "connector"
VISION_TOWER = "vision tower"

# A tensor belongs to the first component whose pattern matches one dotted part of its name. The
# connector comes before the towers because some models keep it inside one, as `visual.merger`.
_NAME_PARTS = {
    MTP_HEAD: r"(mtp|nextn)\w*",
    CONNECTOR: (
        r"\w*projector|\w*connector|\w*merger\w*|resampler|aligner|mlp1|image_newline"
        r"|embed_(vision|audio)"
    ),
    VISION_TOWER: r"(vision|visual|image|img)(_\w+)?|vit|vpm",
    "audio tower": r"(audio|speech|sound)(_\w+)?|apm",
    "speech decoder": r"talker|token2wav|code2wav|tts",
}
_PATTERNS = {
    component: re.compile(rf"(^|\.)({part})(\.|$)") for component, part in _NAME_PARTS.items()
}
_DECODER_LAYER = re.compile(r"((model|transformer|language_model)\.)*layers\.(\d+)\.")
_TEXT_MODEL = re.compile(r"(^|\.)(language_model|lm_head)(\.|$)")
# Tensors that engines compute again or take from the text model, so a checkpoint may omit them.
_REDUNDANT = re.compile(r"inv_freq|masked_bias|position_ids|\b(attn|attention)\.bias$")
_SHARED_WITH_MTP = re.compile(r"\.(embed_tokens|shared_head\.head|lm_head)\.")
# vLLM's methods are "mtp" and the likes of "deepseek_mtp". SGLang's is NEXTN.
_MTP_METHOD = re.compile(r"\w*mtp\w*|nextn", re.I)
_MTP_FLAG = re.compile(
    rf"(method|decoding_type|speculative-algorithm)\W+({_MTP_METHOD.pattern})\b", re.I
)
# These name a separate draft checkpoint, which then contains the head.
_DRAFT_KEYS = ("speculative_model", "speculative_model_dir", "model")
_DRAFT_FLAG = re.compile(r"""speculative-draft-model|speculative[-_]config\.model|["']model["']""")


def component_named(name: str) -> str | None:
    """Return the component that a tensor's or a module's dotted name says it is in, or None."""
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.search(name)), None)


def components_of(names: Collection[str], layers: int) -> dict[str, str]:
    """Return the component of each tensor that is not part of the text model, by tensor name.

    `names` are all the tensors of one checkpoint, and `layers` is its number of decoder layers.
    """
    has_text_prefix = any("language_model." in name for name in names)
    # Mllama's decoder skips these layers altogether when there is no image.
    cross_attention_layers = {_layer_index(name) for name in names if ".cross_attn." in name} - {
        None
    }
    components = {}
    for name in names:
        layer = _layer_index(name)
        if component := component_named(name):
            components[name] = component
        elif layer is not None and layer >= layers:
            # DeepSeek and GLM store the head as one more decoder layer.
            components[name] = MTP_HEAD
        elif layer in cross_attention_layers:
            components[name] = CONNECTOR
        elif has_text_prefix and not _TEXT_MODEL.search(name):
            top_module, _, _ = name.removeprefix("model.").partition(".")
            components[name] = f"module {top_module}"
    return components


def is_redundant(name: str, component: str | None) -> bool:
    """Return whether a checkpoint may omit the named tensor, as engines recompute or share it.

    `component` is the one that the tensor belongs to, or None for the text model.
    """
    if component == MTP_HEAD and _SHARED_WITH_MTP.search(name):
        return True
    return bool(_REDUNDANT.search(name))


def speculates_with_mtp(spec: LLMSpec) -> bool:
    """Return whether an engine does speculative decoding with its own checkpoint's MTP head.

    That is read from the spec's options, or else from its server command.
    """
    config = spec.options.get("speculative_config")
    if isinstance(config, Mapping):
        method = str(config.get("decoding_type") or config.get("method"))
        drafts = {config.get(key) for key in _DRAFT_KEYS} - {None, spec.checkpoint}
        return bool(_MTP_METHOD.fullmatch(method)) and not drafts
    command = " ".join(spec.server)
    return bool(_MTP_FLAG.search(command)) and not _DRAFT_FLAG.search(command)


def _layer_index(name: str) -> int | None:
    """Return the index of the decoder layer that a tensor's name puts it in, or None if none."""
    match = _DECODER_LAYER.match(name)
    return int(match[3]) if match else None
