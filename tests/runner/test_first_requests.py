"""The recorder decodes a task's first requests ahead of time, which is wasted if they differ."""

import pytest

from pytest_trtllm.tasks import suites
from tests.support import models
from tests.support.bench import LocalOracle, context_of

pytestmark = pytest.mark.slow


class Asked(Exception):
    """Carries the requests of an oracle's first call."""


class AbortingOracle(LocalOracle):
    def generate(self, requests, dtype="float32"):
        raise Asked(*requests)


@pytest.mark.parametrize("suite", ["drift", "similarity", "ragged", "reuse", "text"])
def test_the_first_requests_are_those_that_recording_sends_first(suite, pythia, tmp_path):
    deployment = models.deployment(pythia)
    oracle = AbortingOracle(deployment)
    task = suites.tasks(suite, {}, tmp_path)[0].bind(context_of(deployment))
    with pytest.raises(Asked) as asked:
        task.record(oracle)
    assert list(task.first_requests(oracle)) == list(asked.value.args)
