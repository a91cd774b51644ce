"""Two other measures of the same tokens, which also need no stored reference."""

import math
from statistics import fmean

from pytest_trtllm.gates.distance import likeliest_token

_LEAST_MASS = 1e-6


def mean_kl(requests):
    """Return the mean KL divergence of the engine from the oracle, which llama.cpp reports.

    An engine gives only its top logprobs, so all tokens that either side leaves out count as one.
    """
    divergences = []
    for request in requests:
        for expected, actual in zip(request.expected, request.actual, strict=True):
            pairs = [(math.exp(expected[t]), math.exp(actual[t])) for t in expected if t in actual]
            rest = [max(1 - sum(side), _LEAST_MASS) for side in zip(*pairs, strict=True)]
            divergences.append(sum(p * math.log(p / q) for p, q in (*pairs, rest) if p and q))
    return fmean(divergences)


def token_difr(requests):
    """Return Token-DiFR's score at temperature 0 (arXiv 2511.20621).

    That is the oracle's mean gap between the logprobs of its best token and of the engine's.
    """
    return fmean(
        max(expected.values()) - expected.get(likeliest_token(actual), min(expected.values()))
        for request in requests
        for expected, actual in zip(request.expected, request.actual, strict=True)
    )
