"""The drift and similarity gates on real models, against the references that we ship."""

import math
import re
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_trtllm import Drift, Similarity
from pytest_trtllm.core.precision import Precision
from pytest_trtllm.tasks.similarity import task as similarity
from tests.backends.transformers.test_random_weights import NARROW, synthesized
from tests.support.bench import Bench
from tests.support.drifts import rules_of

PLACE = re.compile(r"request (\d+) \(.*\), position (\d+), (prefill|decode)")


@pytest.fixture(scope="module")
def short(pythia):
    return Bench(pythia, Drift.short(), name="pythia-14m")


def weakened(llm, level):
    """Return the same engine, reporting only this level of evidence."""
    features = [name for name in llm.info.features if level != "tokens" or name != "logprobs"]
    llm.info = replace(llm.info, features=features, max_logprobs=0)
    return llm


@pytest.mark.parametrize(
    ("fault", "expected", "pattern"),
    [
        ("int8-weights", {}, "everywhere"),
        ("fp8-weights", {}, "everywhere"),
        ("lost-head", {}, "everywhere"),
        ("decode-position", {"phase": "decode"}, "decode only"),
        ("position-limit", {}, "from position"),
        ("bad-row", {"request": "5", "phase": "decode"}, "one batch row"),
        ("wrong-token", {"position": "9", "phase": "decode"}, "the tokens alone"),
        ("nan", {"request": "0", "position": "0", "phase": "prefill"}, ""),
    ],
)
def test_a_fault_is_a_regression_that_says_where(short, fault, expected, pattern):
    verdict = short.verdict(fault, dtype="float16")
    assert verdict.status == "regression"
    if fault in ("bad-row", "wrong-token", "decode-position"):
        # Half rounding moves the steps at which these stand out.
        verdict = short.verdict(fault)
    assert verdict.data.get("pattern", "").startswith(pattern)
    # The row shows the rule that fired, and never a measurement that is within its limit.
    if fault in ("bad-row", "lost-head"):
        measured, limit = (re.search(r"\d[\d.e-]*", cell)[0] for cell in verdict.data["shown"])
        assert float(measured) > float(limit), verdict.data["shown"]
    place = dict(
        zip(("request", "position", "phase"), PLACE.search(str(verdict)).groups(), strict=True)
    )
    assert place | expected == place
    assert "should be 0." in str(verdict) or "should be 1." in str(verdict)


@pytest.mark.parametrize(
    ("dtype", "change"),
    [
        ("float16", {"max_batch_size": 7}),
        ("float32", {"options": {"attention": "eager"}}),
    ],
)
def test_a_harmless_change_passes(short, dtype, change):
    llm, spent = short.engine(dtype=dtype, **change), []
    run = llm.run
    llm.run = lambda batch: spent.extend(r.sampling.max_new_tokens for r in batch) or run(batch)
    assert short.judge(llm).status == "passed"
    assert sum(spent) <= 1000


def test_a_harmless_change_in_bfloat16_is_within_the_limit(short):
    verdict = short.verdict(dtype="bfloat16", options={"attention": "eager"})
    assert [found["rule"] for found in verdict.data["findings"]] == ["high-floor"]


def test_another_thread_count_passes(short):
    import torch

    before = torch.get_num_threads()
    try:
        verdict = short.verdict(options={"threads": 1 if before > 1 else 2})
        assert torch.get_num_threads() != before
    finally:
        torch.set_num_threads(before)
    assert verdict.status == "passed"


@pytest.mark.parametrize("level", ["chosen", "tokens"])
@pytest.mark.parametrize(
    ("fault", "status"),
    [(None, "passed"), ("lost-head", "regression"), ("wrong-token", "regression")],
)
def test_weaker_evidence_still_separates_healthy_from_broken(short, level, fault, status):
    verdict = short.judge(weakened(short.engine(fault, dtype="float16"), level))
    assert (verdict.status, verdict.data["evidence"]) == (status, level)


@pytest.mark.parametrize("kept", [0, 5])
def test_an_output_that_ends_early_is_a_regression(short, kept):
    llm = short.engine()
    run = llm.run

    def cut(requests):
        first, *rest = run(requests)
        beam = first.beams[0]
        beam = replace(beam, token_ids=beam.token_ids[:kept], logprobs=beam.logprobs[:kept])
        return [replace(first, beams=[beam]), *rest]

    llm.run = cut
    verdict = short.judge(llm)
    assert verdict.status == "regression"
    assert rules_of(verdict) == ["cut-short"]
    assert f"ends at position {kept}" in verdict.summary


def test_an_engine_with_nan_in_one_step_is_given_no_drift_that_looks_healthy(short):
    baseline, _ = short.accept(short.engine())
    llm = short.engine()
    generate = llm.generate

    def with_nan(requests):
        outputs = generate(requests)
        beam = outputs[0].beams[0]
        last_step = dict.fromkeys(beam.logprobs[-1], math.nan)
        beams = [replace(beam, logprobs=[*beam.logprobs[:-1], last_step])]
        return [replace(outputs[0], beams=beams), *outputs[1:]]

    assert "the engine drifts" in str(short.judge(llm, baseline))
    llm.generate = with_nan
    verdict = short.judge(llm, baseline)
    assert rules_of(verdict) == ["not-finite"]
    assert "the engine drifts" not in str(verdict)


@pytest.mark.parametrize(("dtype", "is_noticed"), [("float32", True), ("bfloat16", False)])
def test_an_engine_that_is_finer_than_it_declares_gets_a_notice(tmp_path, dtype, is_noticed):
    folder = synthesized(tmp_path, {"model_type": "llama", "num_hidden_layers": 2, **NARROW})
    bench = Bench(folder, Drift.short(), dtypes=("bfloat16",))
    llm = bench.engine(dtype=dtype)
    llm.info = replace(llm.info, precision=Precision("bfloat16"))
    verdict = bench.judge(llm)
    assert verdict.status == "passed", verdict
    assert ("far more exact" in str(verdict.data.get("notices"))) == is_noticed, verdict


def test_a_baseline_is_the_floor_and_the_total_stays_visible(short):
    def quantized(fault):
        llm = short.engine(fault)
        llm.info = replace(llm.info, precision=Precision("float32", "int8"))
        return llm

    baseline, first = short.accept(quantized("int8-weights"))
    assert (first.status, bool(baseline)) == ("inconclusive", True)
    assert rules_of(first) == ["no-floor"]
    assert "--trtllm-accept" in first.summary

    same = short.judge(quantized("int8-weights"), baseline)
    assert (same.status, same.measured) == ("passed", pytest.approx(1, abs=0.01))
    assert float(re.search(r"engine drifts ([\d.]+)x as far as float32", str(same))[1]) > 50

    assert short.judge(quantized("int4-weights"), baseline).status == "regression"
    refused, worse = short.accept(quantized("int4-weights"))
    assert refused is None
    assert {"far", "no-reason"} <= set(rules_of(worse))

    refused, one_row = short.accept(quantized("bad-row"))
    assert refused is None
    assert {"far-request", "no-reason"} <= set(rules_of(one_row))
    assert "request 5" in one_row.summary

    weaker = short.judge(weakened(quantized("int8-weights"), "chosen"), baseline)
    assert (weaker.status, rules_of(weaker)) == ("inconclusive", ["obstacle"])
    assert "(top-k)" in weaker.summary


def test_nan_can_never_become_a_baseline(short):
    assert short.accept(short.engine("nan"), "a reason")[0] is None


def test_a_floor_that_hides_int4_weights_is_inconclusive_and_grosser_faults_still_fail(short):
    for fault in (None, "int4-weights"):
        verdict = short.verdict(fault, dtype="bfloat16")
        assert verdict.status != "passed"
        assert fault or [finding["rule"] for finding in verdict.data["findings"]] == ["high-floor"]
    assert short.verdict("nan", dtype="bfloat16").status == "regression"


def test_an_encoder_decoder_model_is_re_anchored_in_its_decoder(t5):
    prompts = [
        f"translate English to German: {n} ships left the harbour." for n in (2, 15, 90, 400)
    ]
    bench = Bench(t5, Drift(prompts))
    assert bench.verdict().status == "passed"
    broken = bench.verdict("int4-weights")
    assert broken.status == "regression"
    assert "prefill" in broken.data["phases"]


class TestSimilarity:
    @pytest.fixture(scope="class")
    @classmethod
    def bench(cls, pythia):
        return Bench(pythia, similarity.from_config(Path()), name="pythia-14m")

    def test_a_healthy_half_run_passes(self, bench):
        assert bench.verdict(dtype="float16").status == "passed"

    @pytest.mark.parametrize("fault", ["int4-weights", "nan"])
    def test_a_broken_model_fails(self, bench, fault):
        assert bench.verdict(fault).status == "regression"

    def test_a_near_tie_does_not_excuse_a_broken_detokenizer(self, bench):
        llm = bench.engine(dtype="float16")
        run = llm.run
        llm.run = lambda requests: [
            replace(out, beams=[replace(out.beams[0], text=out.text.swapcase())])
            for out in run(requests)
        ]
        assert bench.judge(llm).status == "regression"

    def test_degenerate_text_is_never_a_quantised_baseline(self, bench):
        llm = bench.engine()
        llm.info, run = replace(llm.info, precision=Precision("float32", "int8")), llm.run
        assert bench.accept(llm)[0]
        llm.run = lambda requests: [
            replace(out, beams=[replace(out.beams[0], text="!!!!")]) for out in run(requests)
        ]
        refused, verdict = bench.accept(llm, "a reason")
        assert (refused, verdict.status, "'!!!!'" in verdict.summary) == (None, "regression", True)

    def test_given_texts_need_no_reference(self, pythia):
        def status(expected):
            task = Similarity(["1 2 3 4 5 6 7 8"], expected=[expected], max_new_tokens=3)
            return Bench(pythia, task).verdict().status

        assert (status(" 7 8 7"), status(" a b c")) == ("passed", "regression")
