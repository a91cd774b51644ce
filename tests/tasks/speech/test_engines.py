"""Whisper on the embedded engine and on the stand-in for TensorRT-LLM."""

from contextlib import closing

import pytest

from pytest_trtllm import Audit, Request
from pytest_trtllm.backends.transformers.faults.audio import FAULTS
from pytest_trtllm.core.errors import ConfigError, Unsupported
from pytest_trtllm.tasks.task import DATA
from tests.standin import fixtures, harness
from tests.support import models
from tests.support.bench import Bench

pytestmark = pytest.mark.slow
CLIP = DATA / "clips" / "ferry.flac"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_healthy_engine_passes(bench, dtype):
    verdict = bench.verdict(dtype=dtype)
    assert verdict.status == "passed", verdict


def test_an_engine_with_another_good_resampler_passes(bench):
    llm = bench.engine()
    with llm.engine.tokenizer.speech.other_rounding():
        verdict = bench.judge(llm)
    assert verdict.status == "passed", verdict


@pytest.mark.parametrize("fault", FAULTS)
def test_each_planted_fault_fails(bench, fault):
    verdict = bench.verdict(fault)
    assert verdict.status == "regression", verdict


def test_the_oracle_hears_what_transformers_own_pipeline_does(whisper):
    import soundfile
    import torch
    import transformers

    samples, rate = soundfile.read(CLIP)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(whisper)
    features = extractor(samples, sampling_rate=rate, return_tensors="pt").input_features
    llm = models.engine(whisper, dtype="float32")
    [output] = llm.generate([Request(audio=CLIP)])
    ids = torch.tensor([[*output.prompt_token_ids, *output.token_ids[:-1]]])
    model = transformers.WhisperForConditionalGeneration.from_pretrained(whisper)
    logits = model(features, decoder_input_ids=ids).logits[0, len(output.prompt_token_ids) - 1 :]
    assert len(output.prompt_token_ids) == 4
    assert logits.argmax(-1).tolist() == list(output.token_ids)


def test_the_audit_names_a_matrix_of_the_encoder(whisper):
    audit = Bench(whisper, Audit.bundled(requests=16, max_new_tokens=32).on_clips())
    verdict = audit.verdict("scaled-encoder-matrix")
    assert verdict.status == "regression"
    assert "encoder layer 1" in verdict.summary
    assert "fc2" in verdict.summary


@pytest.mark.parametrize(
    "request_",
    [
        Request("text"),
        Request(audio=[CLIP] * 2),
        Request([{"role": "user", "content": "a"}], audio=CLIP),
    ],
)
def test_a_speech_model_needs_one_clip(bench, request_):
    with pytest.raises(ConfigError, match="needs one clip"):
        bench.engine().generate([request_])


def test_a_language_model_refuses_audio(pythia):
    with pytest.raises(Unsupported, match="cannot honour audio"):
        models.engine(pythia).generate([Request("text", audio=CLIP)])


def test_tensorrt_llm_passes_unless_it_drops_a_channel(bench, tmp_path, monkeypatch):
    import soundfile

    deployment = fixtures.deployment(bench.folder)
    with harness.installed("1.3"), closing(harness.load(deployment, tmp_path)) as llm:
        verdict = bench.judge(llm)
        assert verdict.status == "passed", verdict
        monkeypatch.setattr(
            "tensorrt_llm.inputs.utils.load_audio",
            lambda path: (soundfile.read(path, always_2d=True)[0][:, 0], 16_000),
        )
        assert bench.judge(llm).status == "regression"


def test_an_older_tensorrt_llm_is_refused(whisper, tmp_path):
    with harness.installed("1.2"), pytest.raises(Unsupported, match="cannot run Whisper"):
        harness.load(fixtures.deployment(whisper), tmp_path)
