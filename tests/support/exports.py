"""Real exports, which their makers' tools write in an environment of their own."""

import hashlib
import io
import runpy
import shutil

import pytest

from pytest_trtllm.core.llm import EngineInfo
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.runner.flow import examine
from pytest_trtllm.store.files import lock
from pytest_trtllm.store.references import Reference
from pytest_trtllm.tasks.task import Context, JudgeInputs
from pytest_trtllm.worker.server import Service

from . import environments, models

TOOLS = models.ROOT / ".tox" / "exporters"
PACKAGES = ("torch==2.13.0", "nvidia-modelopt==0.49.*", "llmcompressor==0.15.*")
_SCRIPT = models.ROOT / "scripts" / "make_exports.py"


def made(wanted, *flags):
    """By model and recipe, each export. `wanted` has each model's folder and recipes, by name."""
    stamp = hashlib.sha256(repr((PACKAGES, flags, _SCRIPT.read_text())).encode()).hexdigest()[:8]
    found = {(m, r): TOOLS / stamp / m / r for m, (_, recipes) in wanted.items() for r in recipes}
    with lock(TOOLS.with_suffix(".lock")):
        jobs = [
            word
            for (model, recipe), folder in found.items()
            if not theirs(folder).exists()
            for word in ("--make", recipe, wanted[model][0], folder)
        ]
        if jobs:
            python = environments.python_with(TOOLS / stamp / "environment", *PACKAGES)
            environments.run(python, _SCRIPT, *jobs, *flags, cwd=TOOLS.parent)
    return found


def theirs(export):
    return export.with_name(f"{export.name}.theirs.safetensors")


def deployment(model, export, **fields):
    return models.with_weights(models.deployment(model, checkpoint=str(export), **fields), export)


class LocalExport:
    """What the export suite is given in place of an engine, without its workers."""

    def __init__(self, model, export, **fields):
        self.deployment = found = deployment(model, export, **fields)
        self._on_text = {}
        precision = found.declared_precision
        self.info = EngineInfo(backend="transformers", device="", precision=precision, features=())

    def tensors(self, scope="values"):
        found = self.deployment
        folders = found.model_dir, found.original.stored, found.weights_dir, found.weights.stored
        return Service().compare_tensors(*folders, found.shape, scope)

    def on_text(self, passages, tokens):
        from pytest_trtllm.backends.oracle.backend import OracleBackend

        key = tuple(passages), tokens
        if key not in self._on_text:
            self._on_text[key] = OracleBackend(self.deployment).cost(passages, tokens)
        return self._on_text[key]

    def bound(self, task):
        return task.bind(Context(self.deployment, None, None, Settings().cache, io.StringIO()))

    def verdict(self, task):
        inputs = JudgeInputs(Reference((), {}, {}), None, 0.01)
        return examine(self, self.bound(task), inputs).verdict()


def made_case(case, folder):
    """Copy a case into the folder, and run its make.py there."""
    for path in case.rglob("*"):
        if path.is_file():
            target = folder / path.relative_to(case)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        runpy.run_path("make.py")
    return folder
