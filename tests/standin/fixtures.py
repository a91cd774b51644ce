"""Fixtures for tests that load the tensorrt-llm backend on the stand-in."""

import json
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
import transformers

from pytest_trtllm.formats.llm_options import for_engine_flow
from tests.conformance import truth
from tests.support import models

from . import harness


def deployment(model, **fields):
    """Keywords are fields of the spec or of the deployment."""
    names = ("weights_dir", "convert_script", "gpus")
    places = {"convert_script": harness.CONVERT_SCRIPT}
    places |= {name: fields.pop(name) for name in names if name in fields}
    fields = {"backend": "tensorrt-llm", "device": "auto", "dtype": "float32", **fields}
    if fields.get("flow") == "engine":
        fields["options"] = for_engine_flow(fields.get("options", {}))  # as `build_spec` does
    found = replace(models.deployment(model, **fields), **places)
    return models.with_weights(found, found.weights_dir)


def native(llm):
    """The library's own LLM."""
    return llm._engine._llm


def variant(source, folder, **files):
    """Links to a model's files, with some keys added to the JSON files that are named."""
    folder.mkdir()
    for path in source.iterdir():
        if path.stem not in files:
            (folder / path.name).symlink_to(path.resolve())
    for name, keys in files.items():
        path = source / f"{name}.json"
        found = json.loads(path.read_text()) if path.is_file() else {}
        (folder / path.name).write_text(json.dumps(found | keys))
    return folder


@pytest.fixture(scope="session")
def phi(tmp_path_factory, pythia):
    """A tiny random Phi-3, whose gate and up projections are one module."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.Phi3Config(
        **sizes, num_hidden_layers=2, vocab_size=50304, initializer_range=0.3
    )
    return truth.write_model(tmp_path_factory.mktemp("phi"), config, pythia)


@pytest.fixture
def release():
    """Call it with the release to install until the test ends."""
    with ExitStack() as exits:
        yield lambda name: exits.enter_context(harness.installed(name))


@pytest.fixture
def load(release, pythia, tmp_path):
    def loaded(name, model=pythia, **fields):
        release(name)
        return exits.enter_context(closing(harness.load(deployment(model, **fields), tmp_path)))

    with ExitStack() as exits:
        yield loaded
