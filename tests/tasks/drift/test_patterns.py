"""The count of requests, and patterns, on numbers."""

import random
from dataclasses import replace

import pytest

from tests.support.drifts import comparison, judge, request


def shaped(ratio, count=24, **fields):
    """`ratio` takes a request's number and one of its steps."""
    requests = [request(1, name=f"request {n}", offset=8 + n) for n in range(count)]
    return [
        replace(
            one,
            steps=[replace(step, drift=step.floor * ratio(n, step)) for step in one.steps],
            **{name: value(n) for name, value in fields.items()},
        )
        for n, one in enumerate(requests)
    ]


def test_an_uneven_excess_that_hides_in_the_mean_is_counted():
    requests = shaped(lambda n, _: 1.7 if n % 3 else 0.7)
    assert [one["rule"] for one in judge(requests, envelope=True).data["findings"]] == ["many-over"]
    assert comparison(requests, envelope=True).ratios.requests_over_margin() == 16
    assert judge(requests).status == "passed"


def test_the_count_keeps_its_rate_when_a_fifth_of_healthy_requests_stray():
    draw = random.Random(0)

    def run():
        return [request(1.3 if draw.random() < 0.2 else 0.9, steps=4) for _ in range(24)]

    alarms = sum(judge(run(), envelope=True, alpha=0.06).status == "regression" for _ in range(600))
    assert 0 < alarms <= 0.02 * 600


def test_a_few_large_steps_in_every_request_are_not_counted():
    """As when an expert is chosen differently now and then."""
    requests = shaped(lambda n, step: 24 if n % 3 and step.position == 9 else 0.8)
    assert judge(requests, envelope=True).status == "passed"


@pytest.mark.parametrize(
    ("ratio", "pattern"),
    [
        (lambda n, step: 3, "everywhere"),
        (lambda n, step: 3 + step.position / 4, "everywhere"),
        (lambda n, step: 3 if step.position else 1, "decode only:"),
        (lambda n, step: 1 if step.position else 3, "prefill only:"),
        (lambda n, step: 9 if step.position + 8 + n >= 40 else 1, "from position 40 on"),
        (lambda n, step: 9 if step.position >= 20 else 1, "from output token 20 on"),
        (lambda n, step: 9 if n == 7 else 1, "one batch row only"),
    ],
)
def test_a_failure_names_its_pattern(ratio, pattern):
    verdict = judge(shaped(ratio))
    assert verdict.data["pattern"].startswith(pattern)
    assert verdict.details[0].startswith("likely cause: ")
    assert f"(it shows: {pattern.rstrip(':')}" in verdict.details[0]


def test_one_adapter_is_told_from_the_others():
    requests = shaped(lambda n, _: 9 if n % 3 == 1 else 1, group=lambda n: f"adapter {n % 3}")
    assert judge(requests).data["pattern"].startswith("adapter 1 only")


@pytest.mark.parametrize(
    ("ratio", "cause"), [(1, "the sampler, or a penalty"), (10, "the weights or a kernel")]
)
def test_a_token_that_is_not_greedy_is_put_down_to_the_sampler_only_without_drift(ratio, cause):
    requests = [request(ratio) for _ in range(24)]
    steps = [replace(requests[0].steps[0], token=2), *requests[0].steps[1:]]
    verdict = judge([replace(requests[0], steps=steps), *requests[1:]])
    assert verdict.status == "regression"
    assert f"likely cause: {cause}" in str(verdict)
