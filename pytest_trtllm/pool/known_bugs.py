"""Releases of transformers that are known to compute a model wrongly.

Each range was read from the source of the releases at its ends, back to 4.53, the oldest that we
run on. docs/oracle.md lists them.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import Unsupported
from ..formats.text import read_json_object

# The release on which the oracle's checks of itself were last seen to pass for every architecture.
_TRIED_RELEASE = "5.27.1"


@dataclass(frozen=True)
class ModelFiles:
    """A model's folder, and the part of its config.json that describes the language model."""

    folder: Path
    config: Mapping[str, Any]

    @classmethod
    def read(cls, folder: Path) -> ModelFiles:
        """Read a model folder's config.json, with any `text_config` merged into its top level."""
        config = read_json_object(folder / "config.json")
        return cls(folder, {**config, **(config.get("text_config") or {})})

    def rope_types(self) -> set[str]:
        """Return the kinds of RoPE that the model's layers use, such as "default" or "yarn"."""
        parts = self.rope_settings()
        return {part.get("rope_type") or part.get("type") or "default" for part in parts}

    def rope_settings(self) -> list[Mapping[str, Any]]:
        """Return RoPE's settings in either spelling: one mapping, or one for each layer type."""
        settings = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        return [part for part in settings.values() if isinstance(part, Mapping)] or [settings]


@dataclass(frozen=True)
class KnownBug:
    """A bug in the releases of transformers from `first` up to but not including `fixed`.

    It concerns the `model_types`, or any model if there are none, whose files it `affects`. A bug
    that is `caught_by_self_check` may spare some of those models. The oracle's check of itself
    decides for them, so the entry only counts against references recorded without that check.
    """

    description: str
    first: str
    fixed: str
    model_types: tuple[str, ...] = ()
    affects: Callable[[ModelFiles], bool] = lambda model: True
    caught_by_self_check: bool = False


def _scales_rope(model: ModelFiles) -> bool:
    """Return whether any of the model's layers uses a scaled RoPE, such as YaRN."""
    return model.rope_types() != {"default"}


def _has_mscale_all_dim(model: ModelFiles) -> bool:
    """Return whether the model's RoPE settings have a non-zero `mscale_all_dim`."""
    return any(part.get("mscale_all_dim") for part in model.rope_settings())


def _caps_attention_logits(model: ModelFiles) -> bool:
    """Return whether a Gemma 2 model applies a soft cap to its attention logits."""
    # The cap is on unless the file switches it off.
    return model.config.get("attn_logit_softcapping", True) is not None


def _has_only_rope_parameters(model: ModelFiles) -> bool:
    """Return whether the config gives RoPE only under the key that transformers 5 saves."""
    older_spelling = {"rope_theta", "rotary_emb_base"} & model.config.keys()
    return bool(model.config.get("rope_parameters")) and not older_spelling


def _has_byte_level_llama_tokenizer(model: ModelFiles) -> bool:
    """Return whether the model's tokenizer is byte-level but names Llama's tokenizer class."""
    settings, tokenizer = model.folder / "tokenizer_config.json", model.folder / "tokenizer.json"
    if not (settings.is_file() and tokenizer.is_file()):
        return False
    named_class = str(read_json_object(settings).get("tokenizer_class"))
    return named_class.startswith("LlamaTokenizer") and b'"ByteLevel"' in tokenizer.read_bytes()


_LOSES_MAMBA_STATE = "does not carry Mamba's state from one chunk to the next"
KNOWN_BUGS = (
    KnownBug(
        "leaves YaRN's mscale_all_dim out of the attention scale",
        first="4.54",
        fixed="5.15",
        model_types=("deepseek_v2",),
        affects=_has_mscale_all_dim,
    ),
    KnownBug(
        "applies RoPE scaling to the sliding-window layers too",
        first="5.0",
        fixed="5.13",
        model_types=("olmo3",),
        affects=_scales_rope,
    ),
    KnownBug(
        _LOSES_MAMBA_STATE,
        first="5.3",
        fixed="5.15",
        model_types=("nemotron_h",),
    ),
    KnownBug(_LOSES_MAMBA_STATE, first="4.0", fixed="5.15", model_types=("zamba2",)),
    KnownBug(
        "drops the soft cap of the attention logits in its default attention kernel",
        first="4.0",
        fixed="5.21",
        model_types=("gemma2",),
        affects=_caps_attention_logits,
    ),
    KnownBug(
        "attends to later tokens in its default attention kernel",
        first="4.54",
        fixed="5.18",
        model_types=("doge",),
        caught_by_self_check=True,
    ),
    KnownBug(
        "counts a batch's padding when it groups tokens for compressed attention",
        first="5.8",
        fixed="5.26",
        model_types=("deepseek_v4",),
        caught_by_self_check=True,
    ),
    KnownBug(
        "ignores the rope_parameters that transformers 5 saves",
        first="4.0",
        fixed="5.0",
        affects=_has_only_rope_parameters,
        caught_by_self_check=True,
    ),
    KnownBug(
        "can lose every space of a prompt when a byte-level tokenizer names Llama's class",
        first="5.0",
        fixed="5.22",
        affects=_has_byte_level_llama_tokenizer,
        caught_by_self_check=True,
    ),
)


def known_bug(version: str, folder: Path, *, self_checked: bool) -> KnownBug | None:
    """Return the bug that this release of transformers has for the model in `folder`, if any.

    If the oracle is `self_checked`, the bugs that its check of itself would catch are left out.
    """
    release = _release(version)
    in_release = [bug for bug in KNOWN_BUGS if _release(bug.first) <= release < _release(bug.fixed)]
    candidates = [bug for bug in in_release if not (self_checked and bug.caught_by_self_check)]
    if not candidates:
        return None
    model = ModelFiles.read(folder)
    for bug in candidates:
        of_this_type = not bug.model_types or model.config.get("model_type") in bug.model_types
        if of_this_type and bug.affects(model):
            return bug
    return None


def _release(version: str) -> tuple[int, ...]:
    """Return the major and minor number of a version, such as (4, 53) for "4.53.2"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def unfit_oracle(version: str, model_name: str, reason: str) -> Unsupported:
    """Return the error that refuses this release of transformers as the model's oracle."""
    return Unsupported(
        f"transformers {version} cannot be the oracle of {model_name}: {reason}.\n"
        f"{how_to_record_elsewhere(version)}"
    )


def how_to_record_elsewhere(version: str) -> str:
    """Return instructions for running the oracle on another transformers than `version`."""
    if _release(version) < _release(_TRIED_RELEASE):
        requirement = f"transformers>={_TRIED_RELEASE}"
    else:
        requirement = f"transformers!={version}"
    return (
        "Your engine may pin that release, so give the oracle a venv of its own:\n"
        "  python3 -m venv ~/oracle-venv\n"
        f"  ~/oracle-venv/bin/pip install torch accelerate '{requirement}'\n"
        "Then run again with --trtllm-oracle-launcher=$HOME/oracle-venv/bin/python"
    )
