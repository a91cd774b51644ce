"""The real models that the tests run, and engines on them inside the test's own process."""

import functools
import io
from dataclasses import replace
from pathlib import Path

from pytest_trtllm.backends.tokenizer import Tokenizer
from pytest_trtllm.core.deployment import Deployment
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.formats.checkpoints import with_checkpoint
from pytest_trtllm.formats.model_config import read_shape, read_weights
from pytest_trtllm.store.models import Models

ROOT = Path(__file__).parents[2]
PYTHIA = "EleutherAI/pythia-14m"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
REVISIONS = {
    PYTHIA: "cf967c0a9a04383db6f7b1108d86b2962634b4ac",
    SMOLLM: "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    T5: "df1b051c49625cf57a3d0d8d3863ed4d13564fe4",
}
_TOKENIZERS = {}


def located(model, revision, weights=True):
    """Return a model's folder, and download what it lacks, with or without the weights."""
    store = Models(Settings(models_root=None), io.StringIO())
    return store.locate(model, revision, weights=weights)


@functools.cache
def folder(model):
    return located(model, REVISIONS[model])


def load_tokenizer(tokenizer, path, *arguments, _load=Tokenizer.__init__, **keywords):
    """For `Tokenizer.__init__`. Only the pinned snapshots are kept, as no test changes those."""
    if path not in _TOKENIZERS:
        _load(tokenizer, path, *arguments, **keywords)
        if Path(path).name in REVISIONS.values():
            _TOKENIZERS[path] = dict(vars(tokenizer))
    vars(tokenizer).update(_TOKENIZERS.get(path, {}))


def deployment(path, **fields):
    spec = LLMSpec(str(path), **{"backend": "transformers", "device": "cpu", **fields})
    places = dict.fromkeys(("model_dir", "weights_dir", "tokenizer_dir"), str(path))
    return Deployment(spec=spec, shape=read_shape(Path(path)), **places)


def with_weights(deployment, folder):
    """As the resolver completes it."""
    spec, weights = with_checkpoint(deployment.spec, Path(folder)), read_weights(Path(folder))
    found = {"original": read_weights(Path(deployment.model_dir)), "weights": weights}
    return replace(deployment, spec=spec, weights_dir=str(folder), **found)


def engine(path, **fields):
    from pytest_trtllm.backends.transformers.backend import TransformersBackend

    return TransformersBackend(deployment(path, **fields))
