"""A model's own code runs only when its row says so."""

import json
import shutil

import pytest

CODE = """
from pathlib import Path
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

Path({sign!r}).touch()

class Config(GPTNeoXConfig):
    model_type = "homemade"

class Model(GPTNeoXForCausalLM):
    config_class = Config
"""


@pytest.mark.parametrize(
    ("row", "status"),
    [
        ({}, "unsupported"),
        ({"no_weights": True}, "unsupported"),
        ({"oracle": "engine"}, "unsupported"),
        ({"trust_remote_code": True}, "recorded"),
    ],
    ids=["oracle", "random weights", "engine", "trusted"],
)
def test_it_needs_trust_remote_code(project, pythia, row, status):
    model, sign = shutil.copytree(pythia, project.folder / "model"), project.folder / "ran"
    config = json.loads((model / "config.json").read_text())
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    # Tied, as transformers finds this checkpoint's head only for its own model type.
    config |= {"model_type": "homemade", "auto_map": classes, "tie_word_embeddings": True}
    project.write("model/config.json", json.dumps(config))
    project.write("model/own.py", CODE.format(sign=str(sign)))
    project.write("prompts.txt", "The ferry leaves at\n")
    suites = [{"similarity": {"prompts": "prompts.txt", "max_new_tokens": 4}}]
    row = {"model": "./model", "dtype": "float32", "suites": suites, **row}
    project.write("accuracy.yaml", {"backend": "transformers", "models": [row]})
    outcome = project.run(
        "--trtllm-config=accuracy.yaml",
        "--trtllm-record",
        **{"HF_MODULES_CACHE": project.folder / "modules"} if status == "recorded" else {},
    )
    assert (outcome.statuses, sign.exists()) == ([status], status == "recorded"), outcome
    assert status == "recorded" or "set trust_remote_code" in outcome.text
