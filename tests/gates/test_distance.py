import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_trtllm.core.precision import Precision
from pytest_trtllm.formats.quant_config import fewest_bits
from pytest_trtllm.gates import distance, floors
from pytest_trtllm.gates.baseline_rules import CandidateDrift


def logs(**chances):
    return {int(name[1:]): math.log(chance) for name, chance in chances.items()}


def top(weights):
    total = sum(weights)
    ranked = sorted(enumerate(weights), key=lambda pair: -pair[1])[: distance.TOP_K]
    return {token: math.log(weight / total) for token, weight in ranked}


ORACLE = logs(t0=0.5, t1=0.2, t2=0.1, t3=0.08, t4=0.02)
WEIGHTS = st.lists(st.floats(1e-3, 1), min_size=12, max_size=12)


def test_total_variation_counts_the_rest_as_one_token():
    engine = logs(t0=0.4, t1=0.2, t2=0.1, t3=0.08, t4=0.02)
    assert distance.drift(ORACLE, 0, engine, "top-k") == pytest.approx(0.1)


def test_a_missing_token_gets_the_kindest_value_that_it_could_have_had():
    engine = logs(t0=0.5, t1=0.2, t2=0.1, t7=0.04, t8=0.03)
    # Token 4 may have its 0.02, but token 3 at most the engine's smallest, 0.03.
    assert distance.drift(ORACLE, 0, engine, "top-k") == pytest.approx(0.05)


def test_a_wrong_token_with_its_right_logprob_shows_with_one_logprob():
    assert distance.drift(ORACLE, 1, logs(t1=0.2), "chosen") == pytest.approx(0.3)


@pytest.mark.parametrize(("token", "lost"), [(0, 0), (1, 0.3), (99, 0.48)])
def test_tokens_alone_measure_what_the_oracle_loses(token, lost):
    assert distance.drift(ORACLE, token, {}, "tokens") == pytest.approx(lost)


@given(WEIGHTS, WEIGHTS)
def test_no_level_overstates_the_true_distance(oracle, engine):
    gaps = (abs(p / sum(oracle) - q / sum(engine)) for p, q in zip(oracle, engine, strict=True))
    true = sum(gaps) / 2 + 1e-9
    token = next(iter(top(engine)))
    found = {
        level: distance.drift(top(oracle), token, top(engine), level) for level in distance.LEVELS
    }
    assert min(found.values()) >= 0
    assert max(found["top-k"], found["chosen"], found["tokens"] / 2) <= true


@given(WEIGHTS, st.sampled_from(distance.LEVELS))
def test_the_oracle_is_at_no_distance_from_itself(weights, level):
    step = top(weights)
    assert distance.drift(step, next(iter(step)), step, level) == pytest.approx(0, abs=1e-12)


def test_the_envelope_totals_the_worst_variant_and_not_the_worst_of_each_step():
    near, far = ({**ORACLE, 0: math.log(chance)} for chance in (0.49, 0.47))
    floor = floors.envelope([ORACLE] * 2, [[near, far], [far, far]], "top-k")
    assert floor == pytest.approx([0.024, 0.036])


def test_a_variant_with_nan_is_not_healthy():
    assert floors.is_healthy([[ORACLE]])
    assert not floors.is_healthy([[ORACLE, {0: math.nan}]])


@pytest.mark.parametrize(
    ("name", "explained"),
    [(None, 0.02), ("fp8", 0.08), ("w8a16", 0.08), ("q8_0", 0.08), ("fp8_e4m3", 0.08),
     ("nvfp4", 0.27), ("w4a16_awq", 0.27), ("q4_k_m", 0.27), ("awq", 0.27)],
)  # fmt: skip
def test_fewer_bits_explain_more_drift(name, explained):
    precision = Precision("float16", name)
    assert CandidateDrift(
        precision, fewest_bits(precision, None), 0.01, 0, {}
    ).explained == pytest.approx(explained, abs=1e-3)
