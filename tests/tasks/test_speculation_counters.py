"""The `speculation` suite on a vLLM that counts accepted drafts only in /metrics."""

import pytest

from pytest_trtllm.core.generation import Request
from pytest_trtllm.core.statistics.decoding import SpeculationStats
from pytest_trtllm.tasks.speculation.task import Speculation
from tests.support.bench import Bench
from tests.support.openai_fixtures import connect  # noqa: F401
from tests.support.openai_servers import VLLM

ACCEPTED = 4


class Counting(VLLM):
    """Each request adds to the counters, and from `disturbed_from` on another client's does too."""

    disturbed_from = None

    def __init__(self, model_dir):
        super().__init__(model_dir)
        self.cache_info = self.pages["/metrics"]
        self.publish()

    def publish(self):
        """Write the counters, of which a second, idle engine has its own."""
        requests = len(self.bodies)
        if self.disturbed_from is not None:
            requests += max(requests - self.disturbed_from, 0)
        self.pages["/metrics"] = self.cache_info + "".join(
            f'vllm:{name}_total{{engine="0",model_name="served"}} {requests * count:e}\n'
            f'vllm:{name}_total{{engine="1",model_name="served"}} 7.0\n'
            for name, count in (
                ("generation_tokens", len(self.script)),
                ("spec_decode_num_accepted_tokens", ACCEPTED),
            )
        )

    def handle(self, http):
        if http.path == "/metrics":
            self.publish()
        super().handle(http)


def test_only_a_request_that_is_alone_gets_its_steps(connect, smollm):  # noqa: F811
    llm = connect(app := Counting(smollm))
    assert [output.steps for output in llm.generate([Request("Hi")] * 2)] == [None, None]
    assert llm.generate([Request("Hi")])[0].steps == len(app.script) - ACCEPTED
    app.disturbed_from = len(app.bodies)
    assert llm.generate([Request("Hi")])[0].steps is None


@pytest.mark.parametrize("is_disturbed", [False, True])
def test_the_suite_has_the_rate_of_every_request_or_of_none(connect, smollm, is_disturbed):  # noqa: F811
    bench = Bench(smollm, Speculation(smollm), name="SmolLM2-135M-Instruct")
    llm = connect(app := Counting(smollm), dtype="bfloat16")
    before = len(app.bodies)
    verdict = bench.judge(llm)
    expected = len(app.script) / (len(app.script) - ACCEPTED)
    if is_disturbed:
        # The other client begins while the last prompts of a second check are sent alone.
        app.disturbed_from = 2 * len(app.bodies) - before - 3
        verdict, expected = bench.judge(llm), None
    assert SpeculationStats.from_data(verdict.data).tokens_per_step == [expected] * 16
