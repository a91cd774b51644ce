"""An engine that rounds far less than its dtype's floor is held to its own noise.

It is declared as bfloat16, and computes in float16. Where it is broken, some path loses the three
bits between them, which the floor alone would excuse.
"""

from dataclasses import replace

import pytest

from pytest_trtllm.core.precision import Precision
from pytest_trtllm.core.statistics.drift import DriftStages
from pytest_trtllm.store.references import Reference
from pytest_trtllm.tasks.task import JudgeInputs
from pytest_trtllm.tasks.workloads.pressure import Pressure
from pytest_trtllm.tasks.workloads.ragged import Ragged
from pytest_trtllm.tasks.workloads.reuse import Reuse
from tests.support.bench import ALPHA
from tests.support.drifts import rules_of

from .cache_rigs import shipped, told

pytestmark = pytest.mark.slow


def quiet_engine(bench):
    return told(bench.engine(dtype="float16"), precision=Precision("bfloat16"))


def with_stages(run, stages):
    """Return the run with these stages' measurements in place of its own."""
    output = replace(run.measured.output, stages={**run.measured.output.stages, **stages})
    return replace(run, measured=replace(run.measured, output=output))


@pytest.mark.parametrize(
    ("task", "stage"), [(Ragged(256), "together"), (Reuse(), "warm"), (Pressure(), "crowded")]
)
def test_a_path_that_loses_three_bits_fails(tmp_path_factory, task, stage):
    bench = shipped(tmp_path_factory, task)
    quiet = bench.examine(quiet_engine(bench))
    verdict = quiet.verdict()
    assert (verdict.status, verdict.limit < 0.6) == ("passed", True), verdict

    coarse = bench.examine(bench.engine(dtype="bfloat16"))
    broken = with_stages(quiet, {stage: coarse.measured.output.stages[stage]}).verdict()
    assert (broken.status, broken.summary.partition(":")[0]) == ("regression", stage), broken
    assert "many-over" in rules_of(broken)

    control = "alone" if stage == "together" else "cold"
    healthy = coarse.verdict()
    assert healthy.status == "passed", healthy
    assert DriftStages.find(healthy.data).stages[control].margin == 1.25


@pytest.mark.parametrize(
    "accepted", [["crowded", "after eviction"], ["cold", "crowded", "after eviction"]], ids=len
)
def test_pressure_runs_the_stages_that_its_baseline_has(tmp_path_factory, accepted):
    bench = shipped(tmp_path_factory, Pressure())
    rows = [{"stage": name, "drift": {}} for name in accepted]
    inputs = JudgeInputs(bench.reference, Reference(rows, {"evidence": "top-k"}, {}), ALPHA)
    assert [stage.name for stage in bench.task.stages(bench.engine().info, inputs)] == accepted
