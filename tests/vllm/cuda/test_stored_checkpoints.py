"""`drift` on the recorded replies of real quantised and expert kernels, without the weights."""

import shutil
from contextlib import closing

import pytest

from pytest_trtllm.backends.openai.backend import OpenAIBackend
from pytest_trtllm.runner.flow import examine
from pytest_trtllm.store import references
from pytest_trtllm.tasks import suites
from pytest_trtllm.tasks.task import JudgeInputs
from tests.support import models, vllm
from tests.support.bench import ALPHA, context_of

from .stored_checkpoints import FOLDER, GRANITE, MIXTURE, RECIPES


def verdict_on(name, tmp_path):
    files = shutil.copytree(FOLDER / name, tmp_path / name)
    # A config's quantisation counts only beside weights in this format, which nothing here reads.
    (files / "model.safetensors").touch()
    reference = references.read(files / "reference.json").reference
    with vllm.recorded(files / "replies.jsonl.gz", None) as url:
        fields = {"backend": "openai", "dtype": "bfloat16", "url": url}
        if name == MIXTURE:
            deployment = models.deployment(models.located(**GRANITE, weights=False), **fields)
        else:
            plain = models.deployment(models.folder(models.SMOLLM), checkpoint=str(files), **fields)
            deployment = models.with_weights(plain, files)
        with closing(OpenAIBackend(deployment)) as llm:
            [task] = suites.tasks("drift", {}, FOLDER)
            task = task.bind(context_of(deployment))
            return examine(llm, task, JudgeInputs(reference, None, ALPHA)).verdict()


@pytest.mark.parametrize("name", [*RECIPES, MIXTURE])
def test_it_passes_under_the_floor_that_fits_its_kernels(name, tmp_path):
    """Hopper has no FP4 products, so there the NVFP4 export keeps its activations in 16 bits."""
    verdict = verdict_on(name, tmp_path)
    assert verdict.status == "passed", verdict
    assert bool(verdict.data.get("omitted")) == name.endswith("nvfp4")
    assert verdict.limit <= 2 * verdict.measured
