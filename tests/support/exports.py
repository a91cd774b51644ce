"""Real exports, which their makers' tools write in an environment of their own."""

import hashlib
import io
import os
import subprocess
import sys

from pytest_trtllm.core.llm import EngineInfo
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.runner.flow import examine
from pytest_trtllm.store.files import lock
from pytest_trtllm.store.references import Reference
from pytest_trtllm.tasks.task import Context, JudgeInputs
from pytest_trtllm.worker.server import Service

from . import models

TOOLS = models.ROOT / ".tox" / "exporters"
PACKAGES = ("torch==2.13.0", "nvidia-modelopt==0.49.*", "llmcompressor==0.15.*")
_SCRIPT = models.ROOT / "scripts" / "make_exports.py"


def _run(*command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, env=environment, cwd=TOOLS.parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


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
            python = TOOLS / "bin" / "python"
            if not python.exists():
                _run(sys.executable, "-m", "venv", TOOLS)
            _run(python, models.ROOT / "scripts" / "install.py", *PACKAGES)
            _run(python, _SCRIPT, *jobs, *flags)
    return found


def theirs(export):
    return export.with_name(f"{export.name}.theirs.safetensors")


def deployment(model, export, **fields):
    return models.with_weights(models.deployment(model, checkpoint=str(export), **fields), export)


class LocalExport:
    """What the export suite is given in place of an engine, without its workers."""

    def __init__(self, model, export):
        self.deployment = found = deployment(model, export)
        precision = found.declared_precision
        self.info = EngineInfo(backend="transformers", device="", precision=precision, features=())

    def tensors(self):
        found = self.deployment
        folders = found.model_dir, found.original.stored, found.weights_dir, found.weights.stored
        return Service().compare_tensors(*folders, found.shape)

    def on_text(self, passages, tokens):
        from pytest_trtllm.backends.transformers.oracle import OracleBackend

        return OracleBackend(self.deployment).cost(passages, tokens)

    def verdict(self, task):
        bound = task.bind(Context(self.deployment, None, None, Settings().cache, io.StringIO()))
        return examine(self, bound, JudgeInputs(Reference((), {}, {}), None, 0.01)).verdict()
