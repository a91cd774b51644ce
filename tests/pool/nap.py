"""A task for the sleeping backend, so that a job reaches a verdict and its duration is stored."""

from pytest_trtllm.core.verdict import PASSED, REGRESSION, Finding
from pytest_trtllm.tasks.task import Task


class Nap(Task):
    name = gate = "nap"

    def __init__(self, script):
        self.script = str(script)

    def measure(self, llm, inputs):
        return llm.generate([self.script])[0].text

    def judge(self, measured, inputs):
        return [Finding("slept", kind=PASSED if measured.output == "zzz" else REGRESSION)]
