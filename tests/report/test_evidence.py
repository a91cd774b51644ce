"""A verdict's data comes from a user's file, so it may contain anything."""

from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_trtllm.commands import rejudging
from pytest_trtllm.commands.compare.command import compare
from pytest_trtllm.core.fault_fit import FaultFit
from pytest_trtllm.core.frozen import plain
from pytest_trtllm.core.statistics.drift import DriftStats
from pytest_trtllm.core.statistics.record import DamagedStatistics
from pytest_trtllm.core.statistics.scores import PairedStats
from pytest_trtllm.core.statistics.similarity import SimilarityStats
from pytest_trtllm.report import estimates, evidence
from pytest_trtllm.report.page import page
from pytest_trtllm.tasks.drift.steps import ComparedRequest, Step
from tests.support.drifts import judge, noisy, request

from .samples import drifted, result_of, run_of, scores, texts

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
ANYTHING = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=4), max_leaves=8)
VERDICTS = {
    DriftStats: lambda: drifted(1),
    PairedStats: lambda: scores([50.0, 60.0] * 15, [50.0, 60.0] * 15),
    SimilarityStats: lambda: texts("the ferry leaves", "the ferry leaves!"),
}


@cache
def intact(record):
    return result_of(VERDICTS[record]())


def damaged(draw, value):
    """A copy in which one value, at any depth, is removed or replaced."""
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 7)) == 7:
        return draw(ANYTHING)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy = value.copy()
    if draw(st.integers(0, 3)) == 3:
        del copy[key]
    else:
        copy[key] = damaged(draw, value[key])
    return copy


@pytest.mark.parametrize("record", VERDICTS)
@given(choices=st.data(), other=ANYTHING)
def test_damaged_data_crashes_no_reader(record, choices, other):
    result = intact(record)
    data = damaged(choices.draw, plain(result.data))
    provenance = dict.fromkeys(("versions", "options", "settings", "precision"), other)
    data = data if isinstance(data, dict) else {}
    run = run_of(replace(result, summary="the verdict", data=data, provenance=provenance))
    assert "the verdict" in page(run)
    compare([run_of(result), run])
    rejudging.judge_again(run, {"margin": 2.0, "threshold": 0.5, "budget": 1.0})


def test_a_bias_is_drawn_against_its_limit_only_if_one_exceeds_it():
    def result(rope_size):
        probes = {"attention-scale": (0.1, 0.05, 0.4), "rope-base": (rope_size, 0.1, 0.5)}
        residuals = {"values": [], "dtype": "float16", "runs": 1}
        return replace(intact(DriftStats), data={"probes": probes, "residuals": residuals})

    rope, scale = evidence.bias_bars(result(-1.5).data)
    assert rope[1:] == pytest.approx((-3, -3.4, -2.6))
    assert scale[1:] == pytest.approx((0.25, 0, 0.5))
    assert ">-3.00x<" in page(run_of(result(-1.5)))
    assert '<table class="biases"' not in page(run_of(result(0.4)))


def test_one_bad_request_is_drawn_over_its_limit():
    verdict = judge([*noisy(1), request(9)])
    bars = estimates.request_ratios(verdict.data)
    assert (bars.culprits, bars.limit) == ([len(bars.values) - 1], 4.0)
    assert f"worst request {max(bars.values):.2f}x floor" == verdict.data["shown"][0]
    assert "Drift by request" in page(run_of(result_of(verdict)))
    assert "Drift by request" not in page(run_of(intact(DriftStats)))


def test_outputs_that_loop_are_shown_only_if_no_other_can_be():
    def shown(*periods):
        def step(at, period):
            token, logprobs = at % period, {at % period: -0.1}
            return Step(at, "decode", token, token, logprobs, logprobs, 0.03, 0.01, 0.01)

        requests = [
            ComparedRequest([step(at, period) for at in range(36)], 1, name=f"period {period}")
            for period in periods
        ]
        return [text["name"] for text in judge(requests).data["texts"]]

    assert shown(*[2] * 10, 36, 36) == ["period 36"] * 2
    assert shown(*[2] * 12) == ["period 2"]


def test_an_audit_has_a_map_by_layer():
    figures = {"level": "top-k", "requests": 24, "tokens": 96, "drift": 0.01, "floor": 0.01}
    head = {"kind": "head", "place": "layer 1", "names": ["head 2"], "size": -0.5, "margin": 0.1}
    head |= {"share": 0.29, "t": 11.0, "significant": True}
    figures |= {"suspects": [head], "layers": [0.001, 0.29, -0.01], "visible": {}}
    data = {"audit": figures, "rule": "wrong-part"}
    result = replace(intact(DriftStats), status="regression", limit=0.015, data=data)
    layers, plot = estimates.layer_shares(result), estimates.estimate_plot(data)
    assert layers.values == pytest.approx([0.1, 29, 0])
    assert (layers.limit, layers.culprits) == (1.5, [1])
    assert (plot.estimate.text, plot.interval.text) == ("0.5", "0.4 to 0.6")
    assert ">29.0%<" in page(run_of(result))
    # That rule's limit is in noise floors.
    by_size = replace(result, limit=0.9, data=data | {"rule": "over-margin"})
    assert estimates.layer_shares(by_size).limit is None
    assert estimates.estimate_plot(by_size.data) is None


@pytest.mark.parametrize(
    ("fit", "cells"),
    [
        (FaultFit("rope-base", 1e4, -1.0, 0.2, limit=0.5), ("RoPE base 9,090", "9,530 to 10,500")),
        (
            FaultFit("position", 0.0, -1.0, 0.1, limit=0.3),
            ("fit to a shift of the decode positions -1.00", "-0.30 to 0.30"),
        ),
        (FaultFit("logit-cap", 30.0, 2.0, 0.1, limit=0.5), ("logit soft-cap inf", "25.6 to 37.9")),
    ],
)
def test_a_named_fault_is_drawn_outside_its_allowed_range(fit, cells):
    assert fit.table_cells() == cells
    data = fit.diagnosis().to_data()
    plot = estimates.estimate_plot(data)
    assert 0 < plot.allowed.start < plot.expected.start < plot.allowed.end < 1
    assert plot.interval.start <= plot.estimate.start <= plot.interval.end <= 1
    assert not plot.allowed.start <= plot.estimate.start <= plot.allowed.end
    assert f"engine {plot.estimate.text}<" in page(run_of(replace(intact(DriftStats), data=data)))


@given(choices=st.data())
def test_a_damaged_fault_or_blind_spot_crashes_no_report(choices):
    data = FaultFit("rope-base", 1e4, -1.0, 0.2, limit=0.5).diagnosis().to_data()
    data = damaged(choices.draw, data | {"unseen": {"suites": [["a", "b"]]}, "rule": "x"})
    result = replace(intact(DriftStats), data=data if isinstance(data, dict) else {})
    assert result.summary in page(run_of(result))


@pytest.mark.parametrize("record", VERDICTS)
def test_a_record_is_stored_as_it_was_parsed(record):
    data = plain(intact(record).data)
    assert data | record.from_data(data).to_data() == data


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data["ratios"].pop("strays"), "ratios.strays is missing"),
        (lambda data: data.update(floor=float("nan")), "floor is nan, and should be a finite"),
        (lambda data: data["requests"][3].pop(), r"requests\[3\] is .*should list 2 values"),
        (lambda data: data["ratios"]["whole"].pop(), "whole has 11, stepwise has 12"),
    ],
)
def test_the_damaged_value_is_named(change, message):
    data = plain(intact(DriftStats).data)
    change(data)
    with pytest.raises(DamagedStatistics, match=message):
        DriftStats.from_data(data)
