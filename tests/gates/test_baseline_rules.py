"""What may become a baseline, on numbers. tests/plugin/test_accepting.py has whole runs."""

import pytest

from pytest_trtllm.core.precision import Precision
from pytest_trtllm.formats.quant_config import fewest_bits
from pytest_trtllm.gates import baseline_rules
from pytest_trtllm.gates.rules import apply
from pytest_trtllm.tasks.drift import judging
from pytest_trtllm.tasks.similarity import rules as similarity
from tests.support.drifts import comparison, findings, noisy, request


def judged(requests, quantization="int8", **fields):
    """Return a run's findings, with the objections to it as a baseline."""
    precision = Precision("float16", quantization)
    fields |= {"precision": precision}
    objections = judging.objections(comparison(requests, **fields), fewest_bits(precision, None))
    return [*findings(requests, **fields), *objections]


def refusal(requests, quantization="int8", reason=None, **fields):
    """Return the rule that refuses the run as a baseline, or None."""
    refusals = baseline_rules.refusals(judged(requests, quantization, **fields), reason)
    return refusals[0].rule if refusals else None


def test_a_sound_quantised_run_needs_no_reason():
    assert refusal(noisy(3)) is None


@pytest.mark.parametrize(
    ("requests", "fields", "rule", "named"),
    [
        (noisy(12), {}, "far", "float16-int8"),
        (noisy(12), {"quantization": "w8a16_gptq"}, "far", "float16-w8a16_gptq"),
        (
            [*noisy(3), request(70, name="request 24")],
            {},
            "far-request",
            "request 24 has a drift of 0.7",
        ),
        (noisy(3), {"quantization": "int8_or_so"}, "unknown-bits", "float16-int8_or_so"),
        (noisy(3), {"quantization": None, "has_floor": False}, "unknown-floor", "float16"),
        (noisy(1.8), {"quantization": None}, "over-margin", "floor"),
    ],
)
def test_what_the_precision_does_not_explain_takes_a_reason(requests, fields, rule, named):
    run = judged(requests, **fields)
    [refused] = baseline_rules.refusals(run, None)
    objection = next(finding for finding in run if finding.rule == rule)
    assert refused.rule == "no-reason"
    assert objection.summary in refused.summary
    assert named in objection.summary
    assert refusal(requests, reason="it is intended", **fields) is None


def test_four_bits_explain_more_than_eight():
    assert refusal(noisy(12), "w4a16_awq") is None


@pytest.mark.parametrize(
    "requests",
    [[request(1, steps=4)] * 4, [request(1, crossings=0)] * 24, [request(1, broken="ends")] * 24],
)
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_no_reason_cures_too_little_evidence_or_a_hard_failure(requests, quantization):
    assert refusal(requests, quantization, "it is intended") == "incurable"


def test_a_high_floor_is_cured_by_a_baseline_but_a_blind_one_is_not():
    assert refusal([request(1, floor=0.17)] * 24, None) is None
    assert refusal([request(1, floor=0.6)] * 24, None, "it is intended") == "incurable"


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
    samples = [similarity.SimilaritySample("", " Paris, which lies on the Seine", text)] * 3
    assert [found.rule for found in apply(similarity.OBJECTIONS, samples)] == [rule] * bool(rule)
