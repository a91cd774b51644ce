"""What may become a baseline, on numbers. tests/plugin/test_accepting.py has whole runs."""

import pytest

from pytest_trtllm.core.precision import Precision
from pytest_trtllm.formats.quant_config import fewest_bits
from pytest_trtllm.gates import accepting
from pytest_trtllm.gates.rules import apply
from pytest_trtllm.tasks.drift import judging
from pytest_trtllm.tasks.similarity import rules as similarity
from tests.support.drifts import comparison, findings, noisy, request


def refusal(requests, quantization="int8", reason=None, **fields):
    precision = Precision("float16", quantization)
    fields |= {"precision": precision}
    objections = judging.objections(comparison(requests, **fields), fewest_bits(precision, None))
    found = accepting.refusals([*findings(requests, **fields), *objections], reason)
    return found[0].summary if found else None


def test_a_sound_quantised_run_needs_no_reason():
    assert refusal(noisy(3)) is None


@pytest.mark.parametrize(
    ("requests", "fields", "words"),
    [
        (noisy(12), {}, "far more than float16-int8 explains"),
        (noisy(12), {"quantization": "w8a16_gptq"}, "far more than float16-w8a16_gptq explains"),
        ([*noisy(3), request(70, name="request 24")], {}, "request 24 has a drift of 0.7"),
        (noisy(3), {"quantization": "int8_or_so"}, "bit width of float16-int8_or_so is unknown"),
        (
            noisy(3),
            {"quantization": None, "has_floor": False},
            "no healthy float16 run is recorded",
        ),
        (noisy(1.8), {"quantization": None}, "as far as rounding explains"),
    ],
)
def test_what_the_precision_does_not_explain_takes_a_reason(requests, fields, words):
    assert words in refusal(requests, **fields)
    assert refusal(requests, reason="it is intended", **fields) is None


def test_four_bits_explain_more_than_eight():
    assert refusal(noisy(12), "w4a16_awq") is None


@pytest.mark.parametrize(
    "requests",
    [[request(1, steps=4)] * 4, [request(1, crossings=0)] * 24, [request(1, broken="ends")] * 24],
)
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_no_reason_cures_too_little_evidence_or_a_hard_failure(requests, quantization):
    assert "would not cure" in refusal(requests, quantization, "it is intended")


def test_a_high_floor_is_cured_by_a_baseline_but_a_blind_one_is_not():
    assert refusal([request(1, floor=0.17)] * 24, None) is None
    assert "would not cure" in refusal([request(1, floor=0.6)] * 24, None, "it is intended")


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("!!!!", "degenerate"),
        ("", "degenerate"),
        (" the the the the the", "degenerate"),
        ("的的的的的的", "degenerate"),
        ("Zwölf Boxkämpfer jagen Viktor", "far-text"),
        (" Paris, which lies on a river", None),
    ],
)
def test_texts_that_cannot_be_a_baseline(text, rule):
    samples = [similarity.Sample("", " Paris, which lies on the Seine", text)] * 3
    assert [found.rule for found in apply(similarity.OBJECTIONS, samples)] == [rule] * bool(rule)
