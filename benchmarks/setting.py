"""What the benchmarks on real engines share: the models, the flags and a session."""

import argparse
import sys
from contextlib import contextmanager
from pathlib import Path

from pytest_trtllm.core.precision import DTYPES
from pytest_trtllm.core.settings import Settings, default_cache
from pytest_trtllm.formats.config import ConfigRow
from pytest_trtllm.runner.cases import Planner
from pytest_trtllm.runner.session import Session
from pytest_trtllm.store.bundled import bundled
from tests.support.models import PYTHIA, REVISIONS, ROOT, SMOLLM

from .provenance import KEY, made_with

MODELS = {
    "pythia-14m": {"model": PYTHIA, "revision": REVISIONS[PYTHIA]},
    "SmolLM2-135M": {"model": SMOLLM, "revision": REVISIONS[SMOLLM]},
    "distilgpt2": {
        "model": "distilbert/distilgpt2",
        "revision": "2290a62682d06624634c1f46a6ad5be0f47f38aa",
    },
    "granite-moe": {
        "model": "ibm-granite/granite-3.1-1b-a400m-instruct",
        "revision": "0da7a48b0276d500ce5922fd2b33944091fc6c09",
    },
    "llama-1b-random": {"model": "./benchmarks/models/llama-1b", "no_weights": True},
    "llama-8b-random": {"model": "./benchmarks/models/llama-8b", "no_weights": True},
    "llama-70b-random": {"model": "./benchmarks/models/llama-70b", "no_weights": True},
    "gpt2": {
        "model": "openai-community/gpt2",
        "revision": "607a30d783dfa663caf39e06633721c8d4cfcd7e",
    },
    "mixtral-random": {"model": "./benchmarks/models/mixtral-small", "no_weights": True},
    "llama-random": {"model": "./suites/models/llama", "no_weights": True},
    "mistral-random": {"model": "./suites/models/tiny-mistral", "no_weights": True},
}


def arguments(description, model="pythia-14m"):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", choices=MODELS, default=model)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--datasets", type=Path, help="as --trtllm-datasets (default: the hub)")
    return parser


@contextmanager
def session_for(given, dtypes=DTYPES, *, uses_bundled=True):
    """Give a session that records the references that it lacks into the cache, once.

    Each commit has its own folder there, so that no row rests on an earlier oracle. Unless it
    `uses_bundled` references, it records those too.
    """
    commit = made_with()[KEY]["commit"]
    references = [default_cache() / "benchmarks" / "-".join(("references", commit, *dtypes))]
    if uses_bundled:
        references.append(bundled("references"))
    settings = Settings(references=references, datasets=given.datasets, record=True)
    session = Session(settings, sys.stderr)
    try:
        yield session
    finally:
        session.close()


def cases_of(session, given, suites, **fields):
    fields = {**MODELS[given.model], "device": given.device, **fields}
    row = ConfigRow("the benchmark", ROOT, fields, suites, backend="transformers")
    return Planner(session.models).suite_cases([row])
