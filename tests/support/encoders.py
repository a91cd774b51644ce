"""Tiny random embedding models and rerankers, and their checks in this process."""

import io
import json
import string
from dataclasses import replace
from types import SimpleNamespace

from pytest_trtllm.core.capabilities import engine_class
from pytest_trtllm.core.frozen import thaw
from pytest_trtllm.formats.model_kinds import read_pooling
from pytest_trtllm.runner.flow import examine
from pytest_trtllm.store.references import Reference
from pytest_trtllm.tasks import suites
from pytest_trtllm.tasks.task import Context, JudgeInputs

from . import models

LIMIT = 96


def write_sentence_files(folder, steps=("Pooling", "Normalize"), **pooling):
    paths = ["", *(f"{number}_{step}" for number, step in enumerate(steps, 1))]
    types = [f"sentence_transformers.models.{step}" for step in ("Transformer", *steps)]
    files = {
        "modules.json": [
            {"path": path, "type": kind} for path, kind in zip(paths, types, strict=True)
        ],
        "1_Pooling/config.json": pooling or {"pooling_mode_mean_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": LIMIT},
        "config_sentence_transformers.json": {"prompts": {"query": "query: ", "document": ""}},
    }
    (folder / "1_Pooling").mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def write_model(folder, kind):
    """A BERT of two layers, whose tokens are characters."""
    import torch
    import transformers

    characters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters]
    tokens += [f"##{character}" for character in characters]
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=LIMIT,
        initializer_range=0.2,
        num_labels=1,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if kind == "rerank":
            transformers.BertForSequenceClassification(config).save_pretrained(folder)
        else:
            transformers.BertModel(config, add_pooling_layer=False).save_pretrained(folder)
            write_sentence_files(folder)
    (folder / "vocab.txt").write_text("\n".join(tokens))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    return folder


def deployment(folder, **fields):
    return replace(models.deployment(folder, **fields), pooling=read_pooling("model", folder))


def engine(folder, **fields):
    placed = deployment(folder, **fields)
    return engine_class(placed)(placed)


class PoolingBench:
    """A model's reference with the floors of `dtypes`, against which engines are examined."""

    def __init__(self, folder, dtypes=("float32", "float16", "bfloat16"), **fields):
        from pytest_trtllm.backends.oracle.pooling import PoolingOracleBackend

        self.folder, placed = folder, deployment(folder, **fields)
        [task] = suites.tasks(placed.model_kind, {}, folder)
        self.task = task.bind(Context(placed, None, None, folder, io.StringIO()))
        oracle = PoolingOracleBackend(placed)
        oracle.dtypes = dtypes
        self.reference = Reference(thaw(self.task.record(oracle).rows), {}, {})

    def run(self, backend, baseline=None):
        llm = SimpleNamespace(
            info=backend.info,
            deployment=backend.deployment,
            pool=lambda batch: [output.vector for output in backend.pool(batch)],
        )
        return examine(llm, self.task, JudgeInputs(self.reference, baseline, 0.01))

    def verdict(self, **fields):
        return self.run(engine(self.folder, **fields)).verdict()
