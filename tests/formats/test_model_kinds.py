"""A model that cannot be tested is refused as what it is."""

import json
import re
from contextlib import suppress
from itertools import chain

import pytest

from pytest_trtllm.core.errors import Unsupported
from pytest_trtllm.formats.model_kinds import read_pooling


def write_config(folder, architecture, **keys):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"architectures": [architecture], **keys}))


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [
        ("BertModel", "an embedding model"),
        ("MistralModel", "an embedding model"),
        ("MPNetForMaskedLM", "a text encoder"),
        ("BertForSequenceClassification", "a reranker"),
        ("Qwen2ForRewardModel", "a reranker, classifier or reward model"),
        ("Wav2Vec2ForCTC", "a speech model"),
        ("ViTForImageClassification", "an image model"),
        ("VideoMAEForVideoClassification", "a model for another task"),
    ],
)
def test_a_run_names_the_kind_before_it_needs_weights(inline, architecture, kind):
    write_config(inline.folder / "m", architecture)
    outcome = inline.pytest("--trtllm-model=m", "--trtllm-backend=fake", "--trtllm-record")
    assert (outcome.code, outcome.statuses) == (1, ["unsupported"]), outcome
    assert f"m is {kind}" in outcome.results[0]["summary"]


def test_an_embedding_model_without_a_pooling_module_is_refused(tmp_path):
    write_config(tmp_path, "Qwen3ForCausalLM")
    (tmp_path / "modules.json").write_text("[]")
    with pytest.raises(Unsupported, match="embedding model"):
        read_pooling("m", tmp_path)


def test_no_class_that_generates_from_text_is_refused(tmp_path):
    from transformers.models.auto import modeling_auto

    causal = {*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()}
    # Some speech recognisers are listed there, although their text side is of no use alone.
    causal = {name for name in causal if "Transcribe" not in name}
    others = ["T5ForConditionalGeneration", "Gemma3ForConditionalGeneration", "InternVLChatModel"]
    others += ["MarianMTModel", "EncoderDecoderModel", "IdeficsForVisionText2Text"]
    for architecture in (*causal, *others):
        write_config(tmp_path, architecture)
        assert read_pooling(architecture, tmp_path) is None
    write_config(tmp_path, "ChatGLMModel", auto_map={})
    assert read_pooling("glm", tmp_path) is None


def test_every_class_of_another_task_is_refused(tmp_path):
    from transformers.models.auto import modeling_auto

    tasks = {}
    for name, mapping in vars(modeling_auto).items():
        if match := re.fullmatch(r"MODEL_FOR_(\w+)_MAPPING_NAMES", name):
            entries = ([entry] if isinstance(entry, str) else entry for entry in mapping.values())
            tasks[match[1]] = set(chain.from_iterable(entries))
    text_tasks = [task for task in tasks if re.search("_LM$|_TO_TEXT|VISION_2|PRETRAINING", task)]
    generating = set().union(*(tasks[task] for task in text_tasks))
    admitted = set()
    for architecture in set().union(*tasks.values()) - generating:
        write_config(tmp_path, architecture)
        with suppress(Unsupported):
            read_pooling("m", tmp_path)
            admitted.add(architecture)
    assert admitted == {"WhisperForConditionalGeneration"}
