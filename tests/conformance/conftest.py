"""One contract, held against every backend.

With TRTLLM_CONFORMANCE=wheel, the installed TensorRT-LLM takes the place of them all. Its engine
flow then needs TRTLLM_CONVERT_SCRIPT for the encoder-decoder tests.
"""

import os
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib import metadata

import pytest

from tests.support import models
from tests.support.llama_cpp import llama_deployment  # noqa: F401 - a fixture

from ..standin import harness
from . import features

WHEEL = os.environ.get("TRTLLM_CONFORMANCE") == "wheel"


def _targets():
    releases = ["1.0", "1.2", "1.3", "1.4"]
    if WHEEL:
        releases = [".".join(metadata.version("tensorrt_llm").split(".")[:2])]
    flows = [
        f"{r}-{f}" for r in releases for f in ("pytorch", "engine") if f != "engine" or r < "1.3"
    ]
    return flows if WHEEL else ["transformers", "openai", *flows]


class Target:
    """Loads one backend in a few variants, each at most once. `expected` has their features."""

    def __init__(self, expected, deployments, scratch, exits):
        self.expected, self._deployments = expected, deployments
        self._scratch, self._exits, self._loaded = scratch, exits, {}

    def __getitem__(self, variant):
        """The plain engine serves for a variant that this backend has no need or means of."""
        variant = variant if variant in self._deployments else "plain"
        if variant not in self._loaded:
            llm = harness.load(self._deployments[variant](), self._scratch)
            self._loaded[variant] = self._exits.enter_context(closing(llm))
        return self._loaded[variant]


def _transformers(llama):
    def on(model, **fields):
        return lambda: models.deployment(_folder(model), dtype="float32", **fields)

    return {
        "plain": on(models.PYTHIA, max_beam_width=3),
        "chat": on(llama, lora={"max_rank": 8}),
        "t5": on(models.T5),
    }


def _folder(model):
    return models.folder(model) if isinstance(model, str) else model


def _tensorrt_llm(llama, release, flow):
    # The real PyTorch flow has no GPT-NeoX, and its attention kernels no float32.
    model, chat = (models.SMOLLM, models.SMOLLM) if WHEEL else (models.PYTHIA, llama)
    dtype = "float16" if WHEEL else "float32"
    script = os.environ.get("TRTLLM_CONVERT_SCRIPT") if WHEEL else harness.CONVERT_SCRIPT

    def on(model, cache=(), options=(), **fields):
        # A small cache, as the variants share a GPU.
        options = {"kv_cache_config": {"max_tokens": 8192, **dict(cache)}, **dict(options)}
        fields = {"dtype": dtype, "max_seq_len": 256, "max_batch_size": 8, **fields}
        fields |= {"backend": "tensorrt-llm", "device": "auto", "flow": flow, "options": options}
        return lambda: replace(models.deployment(_folder(model), **fields), convert_script=script)

    # Before 1.3, the PyTorch flow's CUDA graphs leave adapters out.
    for_lora = {"cuda_graph_config": None} if flow == "pytorch" and release < "1.3" else {}
    return {
        "plain": on(model),
        "scoring": on(
            model, {"enable_block_reuse": False}, {"guided_decoding_backend": "xgrammar"}
        ),
        "beams": on(model, max_beam_width=3),
        "chat": on(chat, options=for_lora, lora={"max_rank": 8}),
        "t5": on(models.T5, max_beam_width=3 if flow == "engine" else 1),
    }


@pytest.fixture(scope="session")
def llama(tmp_path_factory, smollm):
    """A tiny random Llama, with a tokenizer that has a chat template."""
    from .truth import write_llama

    return write_llama(tmp_path_factory.mktemp("llama"), smollm)


@pytest.fixture(scope="package", params=_targets())
def target(request, tmp_path_factory, llama):
    with ExitStack() as exits:
        if request.param == "transformers":
            expected, deployments = features.transformers(), _transformers(llama)
        elif request.param == "openai":
            served = request.getfixturevalue("llama_deployment")
            expected, deployments = features.llama_cpp(), {"plain": lambda: served}
        else:
            release, flow = request.param.split("-")
            if not WHEEL:
                exits.enter_context(harness.installed(release))
            expected = features.tensorrt_llm(release, flow)
            deployments = _tensorrt_llm(llama, release, flow)
        yield Target(expected, deployments, tmp_path_factory.mktemp("scratch"), exits)


@pytest.fixture
def engine(target):
    return target["plain"]
