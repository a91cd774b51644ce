"""Recognising models that do not generate text from text, which we cannot test."""

from __future__ import annotations

import re
from pathlib import Path

from ..core.errors import Unsupported
from .text import read_json_config

# sentence-transformers saves this beside a model, whose class may still be a language model's.
SENTENCE_MODULES = "modules.json"
_EMBEDDING = "an embedding model"
# Patterns for the name of the model's class. The first that matches decides.
_KINDS = {
    "Whisper|Speech|ForCTC|Wav2Vec|Moonshine|ForAudio": "a speech model",
    "ForSequenceClassification|ForRanking|Reward": "a reranker, classifier or reward model",
    "ForTokenClassification|ForQuestionAnswering|ForMultipleChoice": "a model that labels text",
    "ForMaskedLM|ForPreTraining": "a text encoder",
    "ForImage(?!Text)|ForObjectDetection|Segmentation|ForDepth": "an image model",
}


def check_generates_text(name: str, folder: Path) -> None:
    """Raise Unsupported if the model in the folder does not generate text from a text prompt.

    The error calls the model `name`, and says what kind of model it is.
    """
    if kind := _unsupported_kind(folder):
        raise Unsupported(
            f"{name} is {kind}, and pytest-trtllm tests only models that generate text from a "
            "text prompt. Name a causal or an encoder-decoder language model"
        )


def _unsupported_kind(folder: Path) -> str | None:
    """Return a description such as "a speech model (WhisperModel)" if the model does not generate
    text.

    Return None if nothing in the folder's files suggests that.
    """
    config = read_json_config(folder / "config.json")
    architectures = config.get("architectures")
    architecture = ""
    if isinstance(architectures, list) and architectures:
        architecture = str(architectures[0])
    for pattern, kind in _KINDS.items():
        if re.search(pattern, architecture) and not architecture.endswith("ForCausalLM"):
            return f"{kind} ({architecture})"
    if (folder / SENTENCE_MODULES).is_file():
        return f"{_EMBEDDING} (it has {SENTENCE_MODULES})"
    # A class such as BertModel has no output head. A model's own code may name its classes freely.
    has_head = "LMHead" in architecture or "Chat" in architecture or "auto_map" in config
    if architecture.endswith("Model") and not has_head:
        return f"{_EMBEDDING} or another model without an output head ({architecture})"
    return None
