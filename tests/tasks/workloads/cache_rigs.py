"""What the tests of long, ragged, reuse and pressure share."""

import functools
import json
from dataclasses import replace

from pytest_trtllm.tasks.drift.prompts import Drift
from pytest_trtllm.tasks.task import Context
from tests.support import models
from tests.support.bench import Bench

SOURCE = models.ROOT / "suites" / "models" / "tiny-mistral"
WINDOW = json.loads((SOURCE / "config.json").read_text())["sliding_window"]
REUSING = {"kv_cache_config": {"enable_block_reuse": True}}


def tiny_mistral(tmp_path_factory):
    """Return the folder of a random-weight model with a sliding window, written once a session."""
    from pytest_trtllm.backends.transformers.synthetic import synthesize

    folder = tmp_path_factory.getbasetemp() / "windowed-mistral"
    if not folder.exists():
        folder.mkdir()
        synthesize(str(SOURCE), None, False, str(folder))
    return folder


def shipped(tmp_path_factory, task):
    """Return a bench of the task on the tiny model, with the reference that we ship."""
    return Bench(tiny_mistral(tmp_path_factory), task, name="tiny-mistral-random")


@functools.cache
def short():
    """Return a bench of the bundled short prompts on pythia-14m, with the shipped reference."""
    return Bench(models.folder(models.PYTHIA), Drift.short(), name="pythia-14m")


def bound(task, shape=(), **fields):
    """Return the task fitted to the tiny model's config, with these changes. Nothing is loaded."""
    deployment = models.deployment(SOURCE, **fields)
    deployment = replace(deployment, shape=replace(deployment.shape, **dict(shape)))
    return task.bind(Context(deployment, None, None, None, None))


def told(llm, without=(), **info):
    """Return the same engine without these features, and reporting other facts, as a server may."""
    features = [name for name in llm.info.features if name not in without]
    llm.info = replace(llm.info, features=features, **info)
    return llm


def batches_of(llm):
    """Return a list that gains the shape of the token ids at each of the model's passes."""
    shapes = []
    embeddings = llm.engine.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    return shapes
