"""Engines with several planted faults, and the parts of a verdict."""

from pytest_trtllm.backends.transformers import faults
from pytest_trtllm.commands.faults import FAULTS
from pytest_trtllm.tasks.drift.prompts import Drift
from tests.support.bench import Bench


def damaged(bench, names, **fields):
    llm = bench.engine(**fields)
    for name in names:
        faults.plant(name, llm.engine)
    return llm


def parts(verdict, status):
    return {name for name, found in verdict.data["parts"].items() if found == status}


def short_verdict(pythia, *suites):
    """The `short` workload's, on an engine with all the faults of these suites."""
    names = [fault.name for fault in FAULTS if fault.suite in suites]
    assert names
    bench = Bench(pythia, Drift.short(), name="pythia-14m")
    return bench.judge(damaged(bench, names))
