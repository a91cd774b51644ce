"""Recognising what kind of model a folder has, and refusing the kinds that we cannot test."""

from __future__ import annotations

import re
from pathlib import Path

from ..core.errors import ConfigError, Unsupported
from ..core.pooling import Pooling
from .sentence_modules import SENTENCE_MODULES, read_embedding, read_reranker
from .text import read_json_config

# Patterns for the name of the model's class. The first that matches decides.
_KINDS = {
    "Whisper|Speech|ForCTC|Wav2Vec|Moonshine|ForAudio|ForXVector|ForRNNT|ForTDT": "a speech model",
    "ASR|Asr|Transcribe|Canary": "a speech model",
    "TTS|Musicgen|Pop2Piano|VibeVoice|HiggsAudio|^(Dia|Csm)For|^Clvp": "a model of sound",
    "ForSequenceClassification|ForRanking|Reward": "a reranker, classifier or reward model",
    "ForTokenClassification|ForQuestionAnswering|ForMultipleChoice": "a model that labels text",
    "ForMaskedLM|ForPreTraining": "a text encoder",
    "ForImage(?!Text)|ForObjectDetection|Segmentation|ForDepth": "an image model",
    "VisionEncoderDecoder|Backbone|ImageModeling": "an image model",
}
# A class is named for its task, as in ViTForImageClassification. Only some tasks generate text.
_TASK = re.compile(r"For([A-Z]\w*)")
_TEXT_TASK = re.compile("LM|Generation|ToText|2Text|2Seq|Chat")
# These encoder-decoder language models are named like classes without an output head.
_NAMED_LIKE_BARE_MODELS = ("MarianMTModel", "EncoderDecoderModel")
# The classes that read a query and a document as a pair. A decoder would need a prompt template.
_CROSS_ENCODER = re.compile(r"(bert|electra|mpnet)\w*ForSequenceClassification", re.IGNORECASE)


def read_pooling(name: str, folder: Path) -> Pooling | None:
    """Return how an embedding model or a reranker pools, or None for a model that generates text.

    Raise Unsupported for any other model. The error calls it `name`, and says what kind it is.
    """
    config = read_json_config(folder / "config.json")
    architectures = config.get("architectures")
    architecture = ""
    if isinstance(architectures, list) and architectures:
        architecture = str(architectures[0])
    labels = config.get("id2label")
    label_count = len(labels) if isinstance(labels, dict) else config.get("num_labels")
    if _CROSS_ENCODER.search(architecture) and label_count == 1:
        return read_reranker(name, folder)
    if (folder / SENTENCE_MODULES).is_file():
        return read_embedding(name, folder)
    if architecture == "WhisperForConditionalGeneration":
        return None
    if kind := _unsupported_kind(architecture, has_own_code="auto_map" in config):
        raise Unsupported(
            f"{name} is {kind}, of a kind that pytest-trtllm cannot test. Name a causal or an "
            f"encoder-decoder language model, Whisper, an embedding model that has "
            f"{SENTENCE_MODULES}, or a BERT-like cross-encoder with one label"
        )
    return None


def check_same_pooling(pooling: Pooling, checkpoint: Path) -> None:
    """Raise ConfigError if a checkpoint's own files say to pool otherwise than its model's do."""
    if not (checkpoint / SENTENCE_MODULES).is_file():
        return
    stated = vars(read_pooling(str(checkpoint), checkpoint))
    for name, value in vars(pooling).items():
        if stated[name] != value:
            raise ConfigError(
                f"{checkpoint} does not pool as its model does: {name} is {stated[name]!r}, and "
                f"not {value!r}. Copy the model's sentence-transformers files into it"
            )


def _unsupported_kind(architecture: str, *, has_own_code: bool) -> str | None:
    """Describe a class that generates no text, as in "a speech model (WhisperModel)".

    Return None if nothing in its name suggests that it is one.
    """
    for pattern, kind in _KINDS.items():
        if re.search(pattern, architecture) and not architecture.endswith("ForCausalLM"):
            return f"{kind} ({architecture})"
    # A model's own code may name its classes freely.
    if has_own_code or architecture in _NAMED_LIKE_BARE_MODELS:
        return None
    if (task := _TASK.search(architecture)) and not _TEXT_TASK.search(task[1]):
        return f"a model for another task than generating text ({architecture})"
    # A class such as BertModel has no output head.
    has_head = "LMHead" in architecture or "Chat" in architecture
    if architecture.endswith(("Model", "Encoder")) and not has_head:
        return f"an embedding model or another model without an output head ({architecture})"
    return None
