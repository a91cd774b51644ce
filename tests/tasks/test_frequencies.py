"""The goodness-of-fit test: its bounds, its false alarms and its power."""

import numpy as np
import pytest
from scipy import special

from pytest_trtllm.tasks.sampler.frequencies import CUTS, Distribution, Draw, describe_misfit

LISTED = 40
ZIPF = special.log_softmax(-1.1 * np.log(np.arange(1, 501)))
CUTS_TRIED = [{}, {"top_k": 3}, {"top_p": 0.4}, {"top_p": 0.95}]


def chances(logits, top_k=None, top_p=None):
    """What a right sampler draws from, by the oracle's rank, with the unlisted tokens as one."""
    found, order = special.softmax(logits), np.argsort(-logits)
    ahead = found[order].cumsum() - found[order]
    found[order[top_k:] if top_k else order[ahead >= (top_p or 2)]] = 0
    return np.append(found[:LISTED], found[LISTED:].sum()) / found.sum()


def alarm_rate(source, truth, alpha, runs, draws=64):
    random, kinds = np.random.default_rng(0), [Draw(source, r) for r in np.eye(LISTED + 1).tolist()]
    ranks = random.choice(LISTED + 1, (runs, draws), p=truth)
    return np.mean(
        [describe_misfit([kinds[rank] for rank in run], alpha) is not None for run in ranks]
    )


@pytest.mark.parametrize("cut", CUTS_TRIED, ids=str)
@pytest.mark.parametrize("slack", [0.01, 0.3, 2.0])
def test_any_rounding_within_the_slack_stays_within_the_bounds(cut, slack):
    source, random = Distribution(ZIPF[:LISTED], slack, **cut), np.random.default_rng(0)
    for _ in range(40):
        truth = chances(ZIPF + 0.999 * slack * random.integers(0, 2, len(ZIPF)), **cut)
        assert all(source.allows(rank) for rank in np.flatnonzero(truth))
        for size, (low, high) in zip(CUTS, source.bounds, strict=True):
            assert low - 1e-9 <= truth[:size].sum() <= high + 1e-9


def test_without_rounding_the_cuts_are_exact():
    for cut in CUTS_TRIED[1:3]:
        source, truth = Distribution(ZIPF[:LISTED], 0, **cut), chances(ZIPF, **cut)
        assert [source.allows(rank) for rank in range(LISTED + 1)] == list(truth > 0)
        assert source.bounds[0] == pytest.approx((truth[0], truth[0]))


@pytest.mark.parametrize(("slack", "raised"), [(0.0, 0), (0.5, 1), (0.5, 8)])
def test_false_alarms_stay_within_alpha_at_the_edge_of_the_slack(slack, raised):
    truth = chances(ZIPF + slack * (np.arange(len(ZIPF)) < raised))
    assert alarm_rate(Distribution(ZIPF[:LISTED], slack), truth, alpha=0.05, runs=300) <= 0.05


@pytest.mark.parametrize("temperature", [0.4, 2.0])
def test_an_ignored_temperature_is_nearly_always_seen(temperature):
    source = Distribution(special.log_softmax(ZIPF / temperature)[:LISTED], 0.1)
    assert alarm_rate(source, chances(ZIPF), alpha=1e-5, runs=50) >= 0.9


def test_no_draws_are_no_misfit():
    assert describe_misfit([], 0.5) is None
