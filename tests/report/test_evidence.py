"""A verdict's data comes from a user's file, so it may contain anything."""

from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_trtllm.commands import rejudging
from pytest_trtllm.commands.compare.command import compare
from pytest_trtllm.core.frozen import plain
from pytest_trtllm.core.statistics.drift import DriftStats
from pytest_trtllm.core.statistics.record import DamagedStatistics
from pytest_trtllm.core.statistics.scores import PairedStats
from pytest_trtllm.core.statistics.similarity import SimilarityStats
from pytest_trtllm.report import evidence
from pytest_trtllm.report.page import page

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


def test_an_audit_has_a_map_by_layer():
    figures = {"level": "top-k", "requests": 24, "tokens": 96, "drift": 0.01, "floor": 0.01}
    figures |= {"suspects": [], "layers": [0.001, 0.29, -0.01], "visible": {}}
    result = replace(intact(DriftStats), data={"audit": figures})
    assert evidence.layer_shares(result.data) == pytest.approx([0.1, 29, 0])
    assert ">29.0%<" in page(run_of(result))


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
