"""A checkpoint with the model's weights fails if it would treat text otherwise."""

import io
import json
from dataclasses import replace
from unittest.mock import Mock

import pytest

from pytest_trtllm import LLMSpec
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.pool.resolver import for_oracle
from pytest_trtllm.runner.checkpoint.text import text_difference
from pytest_trtllm.runner.session import Session

from ..backends.test_text_comparison import copy_of, edit
from ..support import models

SIZES = {"num_hidden_layers": 1, "hidden_size": 8, "vocab_size": 8}
ENGINE = {"architecture": "LlamaForCausalLM", "dtype": "float16"}


@pytest.fixture
def resolved(tmp_path):
    """Takes each side's end ids in config.json and generation_config.json. None is no file."""
    session = Session(Settings(), io.StringIO())

    def resolve(*sides):
        for name, (config, extra) in zip(("model", "export"), sides, strict=True):
            folder = tmp_path / name
            folder.mkdir()
            (folder / "pytorch_model.bin").write_bytes(b"\x80\x02weights")
            stated = config if config is ENGINE else {**SIZES, "eos_token_id": config}
            (folder / "config.json").write_text(json.dumps(stated))
            if extra is not None:
                (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": extra}))
        spec = LLMSpec(str(tmp_path / "model"), checkpoint=str(folder), backend="transformers")
        deployment = session.resolver.deployment(spec)
        return deployment, session.checkpoints.differences(deployment)

    return resolve


@pytest.mark.parametrize(
    ("export", "ends", "line"),
    [
        ((1, 1), (1,), "generation_config.json: the end ids are [1] where the model has [1, 2]"),
        ((1, None), (1,), "the missing generation_config.json: the end ids are [1] where"),
        ((3, [1, 2]), (3, 1, 2), "config.json: the end ids are [1, 2, 3] where"),
        ((1, 2), (1, 2), "generation_config.json: the end ids are [2] where"),
        ((ENGINE, 2), (1, 2), "generation_config.json: the end ids are [2] where"),
    ],
)
def test_other_end_ids_are_named_and_reach_the_engine_alone(resolved, export, ends, line):
    deployment, [finding] = resolved((1, [1, 2]), export)
    assert finding.details[0].startswith(line)
    assert finding.summary.endswith(line.partition(":")[0])
    assert deployment.shape.end_ids == ends
    assert for_oracle(deployment).shape.end_ids == (1, 2)


@pytest.mark.parametrize("export", [([1], [2, 1]), ([1, 2], None), (None, [1, 2]), (ENGINE, None)])
def test_the_same_end_ids_spelled_otherwise(resolved, export):
    deployment, differences = resolved((1, [1, 2]), export)
    assert differences == []
    assert sorted(deployment.shape.end_ids) == [1, 2]


def test_every_suite_fails_and_nothing_is_stored(project, smollm):
    export = copy_of(smollm, project.folder / "export")
    (export / "model.safetensors").symlink_to(smollm / "model.safetensors")
    edit(export / "tokenizer_config.json", lambda file: file.update(chat_template="{{ messages }}"))
    row = {"model": str(smollm), "checkpoint": "./export", "suites": ["drift", "ragged", "sampler"]}
    project.write("accuracy.yaml", {"backend": "transformers", "models": [row]})
    config = "--trtllm-config=accuracy.yaml"
    outcome = project.run(config, "--trtllm-record", "--trtllm-accept", "--trtllm-accept-reason=ok")
    assert (outcome.code, outcome.statuses) == (1, ["regression"] * 3), outcome
    for result in outcome.results:
        assert result["gate"] == "checkpoint text"
        assert [finding["rule"] for finding in result["data"]["findings"]] == ["differs"]
        assert result["summary"].endswith("see tokenizer_config.json")
        assert "a chat with one question is rendered with" in result["details"][0]
    assert not list(project.folder.glob("references/**/*.json"))
    assert "see tokenizer_config.json" in project.command("bisect", config, "-k", "drift").text


@pytest.mark.parametrize("added", [None, "vocab.txt", "additional_chat_templates/tools.jinja"])
def test_tokenizers_are_run_unless_only_the_weights_differ(smollm, tmp_path, added):
    export = copy_of(smollm, tmp_path / "export")
    (export / "model.safetensors").write_text("other weights")
    if added:
        (export / added).parent.mkdir(exist_ok=True)
        (export / added).write_text("anything")
    worker = Mock(**{"call.return_value": []})
    deployment = replace(models.deployment(smollm), weights_dir=str(export))
    assert text_difference(lambda: worker, deployment) is None
    assert worker.call.called == bool(added)
