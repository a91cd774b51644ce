import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.precision import DTYPES
from pytest_trtllm.tasks.workloads.ragged import Ragged
from tests.support.bench import Bench
from tests.support.drifts import rules_of

from .cache_rigs import batches_of, bound, shipped, short, tiny_mistral

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return shipped(tmp_path_factory, Ragged(256))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Bench(tiny_mistral(tmp_path_factory), Ragged(64, 9))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_healthy_engine_passes(wide, dtype):
    verdict = wide.verdict(dtype=dtype)
    assert verdict.status == "passed", verdict


def test_leaking_padding_is_caught_here_and_not_by_short(wide):
    found = wide.verdict("padding-leak").data
    stages = found["stages"]
    assert found["pattern"].startswith("in a batch only")
    assert (stages["together"]["status"], stages["alone"]["status"]) == ("regression", "passed")
    assert short().verdict("padding-leak").status == "passed"


def test_the_batch_really_passes_through_the_sizes_that_are_named(tiny):
    llm = tiny.engine()
    shapes = batches_of(llm)
    text = str(tiny.judge(llm))
    assert {rows for rows, tokens in shapes if tokens == 1} == {9, 8, 7, 5, 4, 3, 2, 1}
    assert "batches of 9, 8, 7, 5, 4, 3, 2, 1;" in text
    assert "Not reached: batches of 15, 16, 17, which are above max_requests" in text


def test_sizes_above_the_engines_are_named(tiny):
    assert "Not reached: batches of 5, 7, 8, 9, 15" in str(tiny.verdict(max_batch_size=4))


def test_an_engine_without_batches_is_inconclusive(tiny):
    verdict = tiny.verdict(max_batch_size=1)
    assert (verdict.status, rules_of(verdict)) == ("inconclusive", ["obstacle"])


def test_each_stage_has_its_own_baseline(tiny):
    baseline, accepted = tiny.accept(tiny.engine("int8-weights"), "a reason")
    assert accepted.status == "regression"
    assert {row["stage"] for row in baseline.rows} == {"together", "alone"}
    for fault, status in (("int8-weights", "passed"), ("int4-weights", "regression")):
        assert tiny.judge(tiny.engine(fault), baseline).status == status


def test_graph_sizes_come_from_the_options():
    items = bound(Ragged(), options={"cuda_graph_config": {"batch_sizes": [24, 40]}}).items
    running = {sum(item.steps > step for item in items) for step in range(99)}
    assert {23, 24, 25, 39, 40, 41} <= running
    with pytest.raises(ConfigError, match=r"cuda_graph_config\.batch_sizes is 'all'"):
        bound(Ragged(), options={"cuda_graph_config": {"batch_sizes": "all"}})
