"""Choosing, by the size of a run's drift, which of its declared roundings an engine leaves out."""

import random

import pytest

from pytest_trtllm.core.quantization import ACTIVATIONS, KV_CACHE
from pytest_trtllm.gates.floors import fitting_floor, omissions

BOTH = (ACTIVATIONS, KV_CACHE)
ALPHA = 1e-4


def fitting(drift, floors, count=24, spread=0.27, seed=0):
    """Return the choice for requests whose drifts are log-normal around `drift`."""
    draw = random.Random(seed)
    drifts = [drift * draw.lognormvariate(0, spread) for _ in range(count)]
    return fitting_floor(drifts, {key: [floor] * count for key, floor in floors.items()}, ALPHA)


@pytest.mark.parametrize(
    ("drift", "omitted"),
    [(0.4, ()), (0.13, ()), (0.035, (ACTIVATIONS,)), (0.011, BOTH), (0.001, BOTH)],
)
def test_the_floor_that_fits_is_the_highest_that_the_drift_is_not_far_under(drift, omitted):
    floors = {(): 0.16, (KV_CACHE,): 0.155, (ACTIVATIONS,): 0.04, BOTH: 0.013}
    assert set(floors) == {(), *omissions(BOTH)}
    assert fitting(drift, floors) == omitted


def test_a_rounding_that_hardly_adds_to_the_floor_is_not_said_to_be_left_out():
    assert fitting(0.05, {(): 0.2, (KV_CACHE,): 0.19}) == ()


@pytest.mark.parametrize("count", [1, 2, 4, 24])
def test_an_engine_that_rounds_as_declared_keeps_its_floor_however_few_the_requests(count):
    floors = {(): 0.05, (ACTIVATIONS,): 0.013}
    choices = {fitting(0.75 * 0.05, floors, count, 0.4, seed) for seed in range(300)}
    assert choices == {()}
