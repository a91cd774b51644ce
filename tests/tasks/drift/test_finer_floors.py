"""An NVFP4 export on an engine that leaves activations in 16 bits, as Hopper does."""

from dataclasses import replace

import pytest
import torch

from pytest_trtllm import Drift
from pytest_trtllm.formats.prompts import read_prompts
from pytest_trtllm.tasks.drift import finer_floors
from pytest_trtllm.tasks.task import DATA
from tests.exports.conftest import exported, originals  # noqa: F401
from tests.support.bench import Bench
from tests.support.drifts import rules_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def nvfp4(originals, exported):  # noqa: F811
    task = Drift(read_prompts(DATA / "short.jsonl")[:6])
    export = str(exported["smollm", "llmcompressor-nvfp4"])
    return Bench(originals["smollm"], task, checkpoint=export, dtypes=["float16"], dtype="float16")


def weight_only(bench):
    """Return the export's engine, without its rounding of activations."""
    llm = bench.engine()
    for module in llm.engine.model.modules():
        module._forward_pre_hooks.clear()
    return llm


@pytest.fixture(scope="module")
def sound(nvfp4):
    return nvfp4.examine(weight_only(nvfp4))


def test_a_sound_export_passes_by_the_floor_that_fits_and_the_verdict_says_so(sound):
    verdict = sound.verdict()
    assert (verdict.status, verdict.data["omitted"]) == ("passed", ("activations",)), verdict
    assert verdict.data["floor"] < verdict.data["simulated_floor"] / 10
    assert 0.7 < verdict.measured < 1.1
    assert verdict.data["probes"]
    [notice] = verdict.data["notices"]
    assert "does not seem to quantise its activations" in notice


def test_a_scale_that_is_3_percent_off_fails_far_under_the_simulated_floor(nvfp4):
    llm = weight_only(nvfp4)
    with torch.no_grad():
        llm.engine.model.model.layers[1].self_attn.v_proj.weight *= 1.03
    verdict = nvfp4.judge(llm)
    assert (verdict.status, verdict.data["omitted"]) == ("regression", ("activations",)), verdict
    assert verdict.data["drift"] < verdict.data["simulated_floor"] / 2


def test_an_engine_that_rounds_as_declared_keeps_the_simulated_floor(nvfp4):
    verdict = nvfp4.verdict()
    assert "omitted" not in verdict.data
    assert set(rules_of(verdict)) <= {"high-floor"}


def test_an_earlier_reference_still_serves_and_says_what_recording_would_add(nvfp4, sound):
    signatures = {**nvfp4.reference.signatures}
    del signatures["finer floors"]
    earlier = replace(nvfp4.reference, signatures=signatures)
    assert earlier.checksum == nvfp4.reference.checksum
    assert finer_floors.are_missing(nvfp4.task, earlier)
    assert not finer_floors.are_missing(nvfp4.task, nvfp4.reference)
    verdict = replace(sound, inputs=replace(sound.inputs, reference=earlier)).verdict()
    assert verdict.status != "regression"
    assert "omitted" not in verdict.data
    assert "--trtllm-record" in verdict.data["notices"][0]
