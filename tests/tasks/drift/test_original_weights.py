"""An engine that runs the original model does not sign off a quantised export of it."""

from dataclasses import replace

import pytest

from pytest_trtllm import Drift
from pytest_trtllm.formats.prompts import read_prompts
from pytest_trtllm.tasks.drift import original_weights
from pytest_trtllm.tasks.task import DATA
from tests.exports.conftest import exported, originals  # noqa: F401
from tests.support import models
from tests.support.bench import Bench
from tests.support.drifts import rules_of

from ..workloads.cache_rigs import told

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def fp8(pythia, exported):  # noqa: F811
    task = Drift(read_prompts(DATA / "short.jsonl")[:12])
    export = str(exported["pythia", "llmcompressor-fp8"])
    return Bench(pythia, task, checkpoint=export, dtypes=["float16"], dtype="float16")


@pytest.mark.parametrize("info", [{}, {"max_logprobs": 0}], ids=["top-k", "one logprob"])
def test_the_original_fails_and_cannot_be_accepted(fp8, pythia, info):
    engine = told(models.engine(pythia, dtype="float16"), **info)
    baseline, verdict = fp8.accept(engine, "a reason")
    assert (baseline, verdict.status, rules_of(verdict)[0]) == (None, "regression", "runs-original")


def test_the_export_passes_with_and_without_rounded_activations(fp8):
    assert fp8.verdict().status == "passed"
    weight_only = fp8.engine()
    for module in weight_only.engine.model.modules():
        module._forward_pre_hooks.clear()
    verdict = fp8.judge(weight_only)
    assert (verdict.status, verdict.data["omitted"]) == ("passed", ("activations",)), verdict


def test_an_earlier_reference_is_inconclusive_until_the_original_is_recorded(fp8, pythia):
    run = fp8.examine(models.engine(pythia, dtype="float16"))
    signatures = {key: rows for key, rows in fp8.reference.signatures.items() if key != "original"}
    earlier = replace(fp8.reference, signatures=signatures)
    assert earlier.checksum == fp8.reference.checksum
    verdict = replace(run, inputs=replace(run.inputs, reference=earlier)).verdict()
    assert (verdict.status, rules_of(verdict)) == ("inconclusive", ["no-original"])
    assert "--trtllm-record" in verdict.summary


def test_the_originals_logprobs_are_stored_without_token_ids(fp8):
    """Ids could spell out a logged prompt, so each number must be a logprob of the row's token."""
    stored = fp8.reference.signatures["original"][0]
    assert [len(step) for step in stored] == [len(ids) for ids in fp8.reference.rows[0]["ids"]]
    exported_best = [step[0] for step in fp8.reference.rows[0]["logprobs"]]
    assert [step[0] for step in stored] == pytest.approx(exported_best, abs=1e5)


def test_a_bad_row_does_not_hide_under_the_simulated_floor(fp8):
    assert fp8.verdict("bad-row").status != "passed"


def test_a_quantised_cache_alone_has_no_original_to_tell_apart(pythia):
    assert not original_weights.is_quantised_export(models.deployment(pythia, kv_cache_dtype="fp8"))
