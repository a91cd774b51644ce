"""`pytest-trtllm selfcheck`, and the catalogue that it shares with the detection benchmark."""

import re

import pytest

from pytest_trtllm import LLMSpec
from pytest_trtllm.backends.transformers import faults
from pytest_trtllm.backends.transformers.faults import audio, images, pooling
from pytest_trtllm.commands.fault_injection import has_feature
from pytest_trtllm.commands.faults import FAULTS, FAULTS_BY_KIND, IMAGE_FAULTS
from pytest_trtllm.tasks.suites import SUITES
from tests.support import encoders
from tests.support.models import PYTHIA, REVISIONS

pytestmark = pytest.mark.slow

MODEL = f"--trtllm-model={PYTHIA}@{REVISIONS[PYTHIA]}"


def findings(outcome):
    found = re.findall(r"^  (caught|MISSED|n/a) +(\S+) +(.*)$", outcome.text, re.M)
    return {name: (word, reason) for word, name, reason in found}


def test_the_catalogue_is_every_fault_that_can_be_planted():
    assert sorted(fault.name for fault in FAULTS) == sorted(faults.FAULTS)
    assert {fault.suite for fault in FAULTS} <= set(SUITES)
    assert {fault.name for fault in IMAGE_FAULTS} == set(images.FAULTS)
    for kind, plantable in {"speech": audio.FAULTS, **pooling.FAULTS}.items():
        assert {fault.name for fault in FAULTS_BY_KIND[kind]} == set(plantable)


def test_a_reranker_gets_the_faults_of_its_kind(project):
    encoders.write_model(project.folder / "m", "rerank")
    flags = "--trtllm-model=m", "--trtllm-dtype=fp32", "--trtllm-record"
    outcome = project.command("selfcheck", *flags)
    assert (outcome.code, "6 of 6 faults caught" in outcome.text) == (0, True), outcome


@pytest.mark.parametrize(
    ("backend", "cache", "reuse"),
    [
        ("tensorrt-llm", None, True),
        ("tensorrt-llm", {"enable_block_reuse": False}, False),
        ("transformers", None, False),
        ("transformers", {"max_tokens": 512}, True),
    ],
)
def test_prefix_reuse_is_assumed_where_it_is_the_default(backend, cache, reuse):
    spec = LLMSpec("m", backend=backend, options={"kv_cache_config": cache} if cache else {})
    assert has_feature(spec, "reuse") is reuse


def test_it_tells_caught_from_missed_and_needs_no_tensorrt_llm(project):
    named = "lost-head,window-off-by-one,ignored-eos,ignored-alpha,decode-position"
    outcome = project.command("selfcheck", MODEL, "--trtllm-dtype=fp32", f"--faults={named}")
    found = findings(outcome)
    assert outcome.code == 1, outcome
    assert {name: word for name, (word, _) in found.items()} == {
        "lost-head": "caught",
        "window-off-by-one": "n/a",
        # In the same worker as the faults before it, so none of them has stayed.
        "ignored-eos": "MISSED",
        "ignored-alpha": "n/a",
        "decode-position": "caught",
    }
    assert found["ignored-eos"][1] == "add the suite text"
    assert "2 of 3 faults caught; 2 do not apply" in outcome.text


def test_the_advised_suite_catches_it(project):
    flags = ("--trtllm-dtype=fp32", "--trtllm-suites=text", "--faults=ignored-eos")
    outcome = project.command("selfcheck", MODEL, *flags)
    assert (outcome.code, findings(outcome)["ignored-eos"][0]) == (0, "caught"), outcome


def test_a_quantised_model_is_not_credited_with_the_float_floor(project):
    row = {"model": PYTHIA, "revision": REVISIONS[PYTHIA], "quantization": "fp8"}
    project.write("accuracy.yaml", {"models": [row]})
    outcome = project.command("selfcheck", "--trtllm-config=accuracy.yaml")
    assert (outcome.code, findings(outcome)) == (1, {}), outcome
    assert "until you accept a baseline" in outcome.text


def test_an_unknown_fault_gets_the_nearest_name(project):
    outcome = project.command("selfcheck", MODEL, "--faults=lost-heads")
    assert (outcome.code, "'lost-head'" in outcome.text) == (4, True), outcome
    assert "Traceback" not in outcome.text
