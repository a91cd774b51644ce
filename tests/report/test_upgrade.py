"""Results of earlier releases are converted where they are read."""

import json

import pytest

from pytest_trtllm.commands import rejudging
from pytest_trtllm.core.statistics.drift import DriftStats
from pytest_trtllm.core.statistics.findings import StoredFinding, VerdictFindings
from pytest_trtllm.report import junit, run_status
from pytest_trtllm.report.files import read_run
from pytest_trtllm.report.upgrade import FORMAT, upgrade
from tests.support.models import ROOT

from .samples import drifted, result_of, run_of

STORED = sorted((ROOT / "tests/stored").glob("*/results.json"))


def upgraded_data(data, decided_by):
    result = {"gate": "drift", "data": data, "provenance": {"decided_by": decided_by}}
    [result] = upgrade({"format": 1, "results": [result]})["results"]
    assert result["provenance"] == {}
    return result["data"]


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.parent.name)
def test_every_stored_result_is_judged_again_as_it_was(path):
    once = upgrade(json.loads(path.read_text(encoding="utf-8")))
    assert (once["format"], upgrade(once)) == (FORMAT, once)
    run = read_run(path)
    drift = next(result for result in run.results if result.gate == "drift")
    assert DriftStats.from_data(drift.data).ratios.outlier == 4
    assert run_status.measured_and_limit(drift)[1].endswith("x")
    again = rejudging.judge_again(run, {"margin": 2.0, "threshold": 0.8, "budget": 1.0})
    assert [result.status for result in again.results] == ["passed"] * 3


def test_a_current_run_is_left_as_it_is():
    stored = json.loads(run_of(result_of(drifted(3))).to_json())
    assert upgrade(stored) == stored


def test_the_fixed_finding_of_each_stage_is_kept():
    stages = {"a": {"fixed": None}, "b": {"fixed": ["inconclusive", "only 9 steps"]}}
    record = VerdictFindings.from_data(upgraded_data({"stages": stages}, "gate"))
    finding = StoredFinding(rule="", kind="inconclusive", part="", summary="only 9 steps")
    assert record == VerdictFindings(findings=[finding])


def test_what_decided_a_verdict_becomes_part_of_its_data():
    assert VerdictFindings.from_data(upgraded_data({}, "accept")).accepting
    assert VerdictFindings.from_data(upgraded_data({}, "task")).findings_incomplete


def test_the_stored_name_short_is_printed_as_its_suite():
    result = result_of(drifted(1), task="short")
    assert run_status.row_names(result)[2] == "drift"
    assert dict(junit.properties([result]))["trtllm_task"] == "short"
