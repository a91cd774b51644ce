"""The fit of a signature, on numbers."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_trtllm.core.probes import PROBES
from pytest_trtllm.tasks.drift.direction import Residuals, gaps, packed, unpacked

REQUESTS, STEPS, NOISE = 24, 36, 0.05


def arrays(seed, scale=1.0):
    """As gaps are made: from five values a step, less the first."""
    values = np.random.default_rng(seed).standard_t(4, (REQUESTS, STEPS, 5)) * scale
    values[..., 1:] -= values[..., :1]
    return values


EXPECTED, SIGNATURE = -np.abs(arrays(1, 2.0)), arrays(2, 0.02)


def residuals(values, level="top-k"):
    noise = np.full((REQUESTS, STEPS, 1), NOISE * math.sqrt(2))
    return Residuals(list(values), list(EXPECTED), list(noise), level)


@pytest.mark.parametrize("level", ["top-k", "chosen"])
@pytest.mark.parametrize("size", [-2.0, 1.0])
def test_a_signature_under_the_noise_is_found_at_its_size(level, size):
    found = residuals(arrays(3, NOISE) + size * SIGNATURE, level)
    fit = found.fit(list(SIGNATURE))
    assert abs(fit.size - size) < 3 * fit.error
    assert abs(fit.size) > fit.limit(0.1, 1e-5)
    assert found.explains(fit)


@pytest.mark.parametrize("carriers", [REQUESTS, 4])
def test_noise_keeps_to_its_false_alarms_even_where_few_requests_carry_the_fit(carriers):
    signature = list(SIGNATURE * np.where(np.arange(REQUESTS) < carriers, 1, 0.01)[:, None, None])
    fits = [residuals(arrays(seed, NOISE)).fit(signature) for seed in range(10, 410)]
    # Each side of a limit at 1% may be crossed by 4 of these.
    assert sum(abs(fit.size) > fit.limit(0, 0.01) - fit.negligible for fit in fits) <= 12


def test_a_plain_flattening_is_no_direction():
    flat = residuals(arrays(3, NOISE) - 0.05 * EXPECTED)
    fit = flat.fit(list(SIGNATURE + 0.01 * EXPECTED))
    assert abs(fit.size) < fit.limit(0, 0.001)


def test_one_request_alone_shows_no_direction():
    values = arrays(3, NOISE)
    values[0] += 50 * SIGNATURE[0]
    fit = residuals(values).fit(list(SIGNATURE))
    assert abs(fit.size) < fit.limit(0, 0.001)


def test_a_signature_that_leaves_most_of_the_excess_does_not_explain_it():
    found = residuals(arrays(3, 3 * NOISE) + 4 * SIGNATURE)
    fit = found.fit(list(SIGNATURE))
    assert abs(fit.size) > fit.limit(0.1, 1e-5)
    assert not found.explains(fit)


def test_too_few_requests_give_no_fit():
    values = arrays(3, NOISE)
    values[3:] = np.nan
    assert residuals(values).fit(list(SIGNATURE)) is None


def test_what_an_engine_does_not_tell_is_unknown():
    expected = {token: math.log(p) for token, p in enumerate((0.5, 0.2, 0.1, 0.05, 0.01))}
    found = gaps([expected] * 3, [{0: math.log(0.5), 2: math.log(0.25)}, {1: -1.0}])
    assert found[0, [0, 2]] == pytest.approx([0, math.log(0.5)])
    assert np.isnan(found).sum() == found.size - 2


@given(st.lists(st.floats(-1e4, 1e4) | st.just(math.nan), min_size=1, max_size=40))
def test_a_byte_holds_a_value_to_a_hundredth_of_the_largest(numbers):
    values = np.array(numbers)[:, None]
    most = np.nan_to_num(np.abs(values)).max()
    assert unpacked(packed(values), 1) == pytest.approx(
        values, abs=most / 100 + 1e-300, nan_ok=True
    )


@pytest.mark.parametrize(
    ("name", "own", "size", "sentence"),
    [
        ("rope-base", 1e5, 0.512, "the RoPE base acts like 105,000, not 100,000"),
        ("rope-factor", 32, 3, "the RoPE scaling factor acts like 8, not 32"),
        ("embedding-scale", 1, 0.25, "acts like 1.005, not 1"),
        ("norm-epsilon", 1e-6, 3, "the norm epsilon acts like 1e-05, not 1e-06"),
        ("logit-cap", 30, 1.4, "the logit soft-cap acts like inf, not 30"),
        ("position", 1, -0.9, "decode positions are off by -1"),
    ],
)
def test_a_size_is_told_in_the_faults_own_unit(name, own, size, sentence):
    assert sentence in PROBES[name].sentence(own, size, 0.1)


@pytest.mark.parametrize(
    ("name", "own", "size", "margin", "ending"),
    [
        ("rope-base", 1e5, 1, 0.5, "(95% interval 104,000 to 116,000)"),
        ("rope-factor", 32, 3, 1, "(95% interval 6.4 to 10.7)"),
        ("norm-epsilon", 1e-5, -0.3, 0.1, "(95% interval 0 to 4e-06)"),
        ("logit-cap", 30, 1.3, 0.3, "(95% interval 60 to inf)"),
        ("position", 1, 2.1, 0.8, "off by +2 (95% interval +1 to +3)"),
        ("position", 1, 2.1, 0.2, "off by +2"),
    ],
)
def test_a_size_has_an_interval_that_is_rounded_outwards(name, own, size, margin, ending):
    assert PROBES[name].sentence(own, size, margin).endswith(ending)


@pytest.mark.parametrize(("name", "size"), [("position", 0.4), ("activation", -1), ("fp8-kv", 5)])
def test_a_size_that_no_such_fault_has_is_not_named(name, size):
    assert PROBES[name].sentence(1, size, 0.1) is None
