"""A task for the sleeping backend, so that a job reaches a verdict and its duration is stored."""

from pytest_trtllm.core.verdict import PASSED, REGRESSION, Verdict
from pytest_trtllm.tasks.task import Judgement, Task


class Nap(Task):
    name = "nap"

    def __init__(self, script):
        self.script = str(script)

    def identity(self):
        return None

    def record(self, oracle):
        raise AssertionError("a nap needs no reference")

    def run_and_judge(self, llm, inputs):
        (output,) = llm.generate([self.script])
        return Judgement(Verdict(PASSED if output.text == "zzz" else REGRESSION, "nap", "slept"))
