"""Puts a release of the stand-in in place, and loads a backend as a worker would."""

import functools
import os
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_trtllm.backends.tokenizer import Tokenizer
from pytest_trtllm.core.capabilities import backend_class
from pytest_trtllm.formats.engine_config import read_engine_config
from pytest_trtllm.formats.model_config import read_weights
from tests.support import gpus

FOLDER = Path(__file__).parent
CONVERT_SCRIPT = str(FOLDER / "examples" / "convert_checkpoint.py")
# For the runtime to lease. The stand-in computes on the CPU all the same.
GPU = {"name": "Stand-in", "mib": 81920, "sm": 90}
# Loading one takes longer than most of these tests do.
_tokenizer = functools.cache(Tokenizer)


def environment(release):
    def first(name, folder):
        return os.pathsep.join(filter(None, (str(folder), os.environ.get(name))))

    return {
        "TRTLLM_STANDIN_RELEASE": release,
        **gpus.environment([GPU], first("PYTHONPATH", FOLDER)),
        "PATH": first("PATH", FOLDER / "bin"),
    }


def _forget():
    for name in [name for name in sys.modules if name.partition(".")[0] == "tensorrt_llm"]:
        del sys.modules[name]


@contextmanager
def installed(release):
    with pytest.MonkeyPatch.context() as patch:
        gpus.install(patch, [GPU])
        patch.syspath_prepend(FOLDER)
        patch.setattr("pytest_trtllm.backends.base.Tokenizer", _tokenizer)
        for name, value in environment(release).items():
            patch.setenv(name, value)
        _forget()
        try:
            yield
        finally:
            _forget()


def load(deployment, scratch):
    kind = backend_class(deployment.spec.backend)
    weights = read_weights(Path(deployment.weights_dir))
    deployment = replace(deployment, weights=weights, scratch_dir=str(scratch))
    if kind.recipe(deployment) is not None:
        folder = tempfile.mkdtemp(prefix="engine-", dir=scratch)
        kind.build(deployment, folder)
        deployment = replace(deployment, engine_dir=folder, built=read_engine_config(Path(folder)))
    return kind(deployment)
