"""Made-up measurements for testing the drift rules without a model."""

import math
import random

from pytest_trtllm.core.precision import Precision
from pytest_trtllm.gates.rules import decide
from pytest_trtllm.tasks.drift import judging
from pytest_trtllm.tasks.drift.comparison import StageComparison
from pytest_trtllm.tasks.drift.plan import Coverage
from pytest_trtllm.tasks.drift.steps import ComparedRequest, Step

LOGPROBS = {1: math.log(0.6), 2: math.log(0.3)}
USUAL = {"precision": Precision("float16"), "evidence_level": "top-k", "alpha": 0.001}


def request(ratio, steps=36, floor=0.01, name="request", **fields):
    """Return a request whose every step drifts `ratio` times its noise floor."""

    def step(at):
        phase = "decode" if at else "prefill"
        return Step(at, phase, 1, 1, LOGPROBS, LOGPROBS, ratio * floor, floor, floor)

    return ComparedRequest(
        [step(at) for at in range(steps)], name=name, **{"crossings": 1} | fields
    )


def noisy(ratio, seed=0, count=24, spread=0.2):
    """Return requests whose ratios to the noise floor are log-normal around `ratio`."""
    draw = random.Random(seed)
    return [request(ratio * draw.lognormvariate(0, spread)) for _ in range(count)]


def comparison(requests, **fields):
    """Return a float16 top-k comparison of the requests, with these fields changed."""
    crossings = min(3, max(1, len(requests) // 4))
    return StageComparison(requests, **USUAL | {"crossings_needed": crossings} | fields)


def findings(requests, again=None, missed=None, **fields):
    """Return the drift rules' findings on the requests, as for a task with a single stage.

    `again` is what a retry would measure, and `missed` a task's own unmet condition.
    """
    retry = None if again is None else comparison(again, **fields)
    outcome = judging.judge_stage(comparison(requests, **fields), retry)
    combined = judging.combine_stages({"": outcome}, {"": ""})
    return judging.with_coverage(combined, Coverage(missed=missed))


def judge(*arguments, **fields):
    """Return the drift verdict on some requests, with the arguments that `findings` takes."""
    return decide("drift", findings(*arguments, **fields))


def rules_of(verdict):
    """Return the names of the rules that kept a verdict from passing, in order."""
    return [finding["rule"] for finding in verdict.data["findings"]]
