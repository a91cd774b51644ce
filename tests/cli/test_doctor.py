import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from pytest_trtllm.commands.feature_checks import FeatureChecks
from pytest_trtllm.core.sampling import SamplingConfig
from pytest_trtllm.report.redaction import redacted
from tests.support import encoders, gpus, models
from tests.support.project import Project


def test_the_machine_is_described_without_the_launchers_arguments(project, monkeypatch):
    gpus.install(monkeypatch, [{"name": "NVIDIA H200", "mib": 143360, "sm": 90}])
    project.write("pytest.ini", "[pytest]\ntrtllm_launcher = env PRIVATE=hunter22\n")
    outcome = project.command("doctor", CUDA_VISIBLE_DEVICES="0")
    assert outcome.code == 0, outcome
    assert "NVIDIA H200, 140.0 GiB, sm90, driver 580.1" in outcome.text
    assert re.search(rf"pytest +{pytest.__version__}\n", outcome.text)
    assert re.search("launcher +env;", outcome.text)
    assert "hunter22" not in outcome.text


def test_an_engine_that_cannot_load_fails(project):
    flags = ("--trtllm-model=./absent-hunter22", "--trtllm-backend=transformers")
    outcome = project.command("doctor", *flags, HF_TOKEN="hunter22")
    assert outcome.code == 1, outcome
    assert re.search("load +FAILED .*cannot find the model", outcome.text)
    assert "hunter22" not in outcome.text


def test_features_are_tried_through_a_worker(tmp_path, pythia):
    project = Project(tmp_path)
    flags = ("--trtllm-backend=transformers", "--trtllm-dtype=float32")
    outcome = project.command("doctor", f"--trtllm-model={pythia}", *flags)
    assert outcome.code == 0, outcome
    assert re.search("greedy +works\n +token_ids +works\n +logprobs +works", outcome.text)
    assert "DOUBTFUL" not in outcome.text


@pytest.mark.parametrize(
    "setting",
    ["top_k", "top_p", "seed", "stop_words", "min_length", "ignore_eos", "presence_penalty"],
)
def test_a_setting_that_is_claimed_but_dropped_is_noticed(pythia, setting):
    engine = models.engine(pythia, dtype="float32")
    assert FeatureChecks(engine).by_feature()[setting]()
    run, unset = engine.run, {setting: getattr(SamplingConfig(), setting)}
    engine.run = lambda sent: run([replace(r, sampling=replace(r.sampling, **unset)) for r in sent])
    assert not FeatureChecks(engine).by_feature()[setting]()


@pytest.mark.parametrize("kind", ["embedding", "rerank"])
def test_a_model_that_pools_is_sent_texts(tmp_path, kind):
    engine = encoders.engine(encoders.write_model(tmp_path, kind), dtype="float32")

    def outcomes(pool):
        llm = SimpleNamespace(info=engine.info, deployment=engine.deployment, pool=pool)
        return {name: works() for name, works in FeatureChecks(llm).by_feature().items()}

    assert outcomes(engine.vectors) == {kind: True, "truncation": True}
    assert not outcomes(lambda batch: [[1.0]] * len(batch.texts))[kind]
    engine.tokenizer.raw.truncation_side = "left"
    assert not outcomes(engine.vectors)["truncation"]


@pytest.mark.parametrize(
    "text",
    [
        "http://me:hunter2@localhost/v1",
        "http://localhost/v1?k=hunter2",
        "Authorization: Bearer hunter2",
        "env HF_TOKEN=hunter2 python",
        "['serve', '--api-key', 'hunter2']",
        '{"api_key": "hunter2"}',
        "hf_hunter2" + "a" * 27,
    ],
)
def test_secrets_are_redacted(text):
    assert "hunter2" not in redacted(text)


def test_only_secrets_are_redacted(monkeypatch):
    monkeypatch.setenv("MINE", "hunter2")
    text = "max_num_tokens=8192 at http://localhost:8000/v1 for org/model@main"
    assert redacted(f"{text} hunter2", ["MINE"]) == f"{text} ***"
