"""Each reader of a user's file, with a small sound sample."""

import gzip
import io
import json
import tarfile
from dataclasses import replace
from pathlib import Path

from pytest_trtllm.backends import adapter_files
from pytest_trtllm.core import lora
from pytest_trtllm.core.generation import Adapter
from pytest_trtllm.formats.config import read_config
from pytest_trtllm.formats.lists import read_list
from pytest_trtllm.formats.mmlu import read_questions
from pytest_trtllm.formats.prompts import read_prompts
from pytest_trtllm.formats.specs import build_spec
from pytest_trtllm.formats.tensors import read_header
from pytest_trtllm.report.files import read_run
from pytest_trtllm.store import references
from pytest_trtllm.store.datasets import checked_rows

_STORED = Path(__file__).parent.parent / "stored/format-1"


def config(path):
    return [(build_spec(row.fields, Path()), row.suites, row.backend) for row in read_config(path)]


def options(path):
    return build_spec({"model": "m", "options": path}, path.parent)


def articles(path):
    return checked_rows(path, ("article", "highlights"))


def _lines(path):
    return [replace(line, place="") for line in read_list(path)]


def _stored(pattern):
    return min(_STORED.glob(pattern)).read_text(encoding="utf-8")


TEXTS = {
    "accuracy.yaml": (config, "backend: openai\nmodels:\n- model: é/m\n  configs: [{tp: 2}]\n"),
    "options.yaml": (options, "dtype: float16\nkv_cache_config:\n  max_tokens: 64\n"),
    "prompts.txt": (read_prompts, "Où est\n北京是\n"),
    "prompts.jsonl": (read_prompts, '{"prompt": "é", "max_new_tokens": 3}\n{"input_ids": [1]}\n'),
    "articles.csv": (articles, 'article,highlights\n"One, two.",é\nThree.,北\n'),
    "articles.jsonl": (articles, '{"article": "One.", "highlights": "é"}\n'),
    "anatomy_test.csv": (read_questions, "Which?,a,b,c,é,A\nWhy?,e,f,g,h,D\n"),
    "list.txt": (_lines, '# ours\na.py::b -k "c" SKIP (é, expires 2030-01-31)\nd TIMEOUT (9)\n'),
    "reference.json": (lambda p: references.read(p).reference, _stored("*/*/similarity*.json")),
    "results.json": (read_run, _stored("results.json")),
}


def _nemo():
    data, text = io.BytesIO(), b"peft: {lora_tuning: {adapter_dim: 8}}"
    with tarfile.open(fileobj=data, mode="w") as archive:
        (info := tarfile.TarInfo(lora.NEMO_CONFIG)).size = len(text)
        archive.addfile(info, io.BytesIO(text))
    return data.getvalue()[:2048]


def _safetensors():
    header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(8)


def read_adapter(path):
    return adapter_files.read_settings(Adapter(str(path)))


BINARIES = {
    "plain.nemo": (read_adapter, _nemo()),
    "packed.nemo": (read_adapter, gzip.compress(_nemo(), mtime=0)),
    "model.safetensors": (read_header, _safetensors()),
}
