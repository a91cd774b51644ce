import os
from pathlib import Path

import pytest

from pytest_trtllm.core.errors import EngineError
from pytest_trtllm.store.engines import MANIFEST, EngineCache
from tests.support import models

from .node import until

ENGINE_DIR = {"fixtures": "llm_engine_dir", "body": "print('engine:', llm_engine_dir)"}


def folders(run):
    lines = run.text.splitlines()
    return [Path(line.split(" ", 1)[1]) for line in lines if line.startswith("engine: ")]


def test_an_engine_is_built_once_for_each_content_of_the_weights(make_node):
    node = make_node()
    node.job("engine", options={"build": 2}, **ENGINE_DIR)
    runs = [node.start(name=f"run{number}") for number in range(8)]
    (folder,) = {folders(run.finish())[0] for run in runs}
    assert len(node.diary("build")) == 1
    assert (folder / "second.engine").read_text() == "second"

    assert folders(node.pytest()) == [folder]
    assert len(node.diary("build")) == 1

    weights = node.model / "model.safetensors"
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-1] + b"\n")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert folders(node.pytest()) != [folder]
    assert len(node.diary("build")) == 2


def test_the_key_has_the_build_options_and_the_models_config(make_node):
    node = make_node()
    for name, seconds in (("one", 0), ("other", 0.01)):
        node.job(name, engine="same", options={"build": seconds}, **ENGINE_DIR)
    first = folders(node.pytest())
    config = node.model / "config.json"
    config.write_text(config.read_text().replace("{", '{"rope_theta": 5, '))
    assert len({*first, *folders(node.pytest())}) == 4


def test_a_killed_build_leaves_nothing(make_node):
    node = make_node(gpus=1)
    node.job("engine", options={"build": "hang"}, **ENGINE_DIR)
    run = node.start()
    assert until(lambda: node.diary("build")), run
    assert list(node.cache.glob("engines/.drafts/*/first.engine"))
    run.process.kill()
    run.finish()
    assert node.settle() == []
    assert not list(node.cache.rglob("*.engine"))


def hold(cache, name):
    return cache.hold(name, {"name": name}, lambda folder: (folder / "e").write_bytes(bytes(100)))


def names(cache):
    return [entry.recipe["name"] for entry in cache.entries()]


def test_the_cap_evicts_the_least_recently_used_entry_that_is_not_in_use(tmp_path):
    cache = EngineCache(tmp_path, 350 / 2**30)
    held = {name: hold(cache, name) for name in ("busy", "reused", "idle")}
    for age, entry in enumerate(held.values()):
        os.utime(entry.folder / MANIFEST, (age, age))
    held["reused"].lock.release()
    held["idle"].lock.release()
    hold(cache, "reused").lock.release()
    hold(cache, "new").lock.release()
    assert sorted(names(cache)) == ["busy", "new", "reused"]
    cache.prune(0)
    assert names(cache) == ["busy"]
    held["busy"].lock.release()


@pytest.mark.parametrize("damaged", ["e", MANIFEST])
def test_a_damaged_entry_is_built_again_or_pruned(tmp_path, damaged):
    cache = EngineCache(tmp_path, 1)
    for _ in range(2):
        held = hold(cache, "engine")
        held.lock.release()
        assert held.built
        (held.folder / damaged).write_text("[]")
    (cache.folder / "notes").mkdir()
    cache.prune(cache.cap)
    assert [path.name for path in cache.folder.glob("[!.]*")] == ["notes"]


def test_a_build_that_writes_nothing_is_not_an_engine(tmp_path):
    cache = EngineCache(tmp_path, 1)
    with pytest.raises(EngineError, match="wrote no file"):
        cache.hold("empty", {}, lambda folder: None)
    assert cache.entries() == []


def test_llm_engine_dir_is_a_really_cast_or_rounded_checkpoint(make_node, pythia):
    import torch
    from transformers import AutoModelForCausalLM

    def matrix(folder):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
        return model.gpt_neox.layers[0].mlp.dense_h_to_4h.weight.detach()

    node = make_node()
    (node.folder / "test_it.py").write_text(
        "import pytest\n"
        f"pytestmark = pytest.mark.llm({str(pythia)!r}, backend='transformers')\n"
        "@pytest.mark.llm(dtype='bfloat16')\n"
        "def test_cast(llm_engine_dir): print('engine:', llm_engine_dir)\n"
        "@pytest.mark.llm(dtype='float32', quantization='int4')\n"
        "def test_rounded(llm_engine_dir): print('engine:', llm_engine_dir)\n"
    )
    run = node.pytest()
    assert run.code == 0, run
    original, (cast, int4) = matrix(pythia), map(matrix, folders(run))
    assert cast.dtype == torch.bfloat16
    assert torch.equal(cast, original.to(torch.bfloat16))
    assert max(len(group.unique()) for group in int4.view(-1, 32)) <= 15
    assert 0 < (int4 - original).norm() / original.float().norm() < 0.15


@pytest.mark.parametrize(("scheme", "levels", "error"), [("int8", 255, 0.02), ("fp8", 253, 0.04)])
def test_eight_bit_checkpoints_are_rounded(tmp_path, pythia, scheme, levels, error):
    from transformers import AutoModelForCausalLM

    from pytest_trtllm.backends.transformers.backend import TransformersBackend

    deployment = models.deployment(pythia, dtype="float32", quantization=scheme)
    TransformersBackend.build(deployment, str(tmp_path))
    original, rounded = (
        AutoModelForCausalLM.from_pretrained(folder).gpt_neox.layers[0].mlp.dense_4h_to_h.weight
        for folder in (pythia, tmp_path)
    )
    assert max(len(row.unique()) for row in rounded) <= levels < len(original[0].unique())
    assert 0 < (rounded - original).norm() / original.float().norm() < error


def test_every_option_of_a_prepared_checkpoint_changes_its_recipe(pythia):
    from pytest_trtllm.backends.transformers.backend import TransformersBackend

    recipes = {
        repr(
            TransformersBackend.recipe(
                models.deployment(pythia, flow="engine", dtype=dtype, quantization=scheme)
            )
        )
        for dtype in ("float32", "float16", "bfloat16")
        for scheme in (None, "int8", "int4", "fp8")
    }
    assert len(recipes) == 12
