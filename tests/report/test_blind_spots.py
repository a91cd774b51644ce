"""A pass says what it could not have seen, and which suite would."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from pytest_trtllm import Audit, Drift
from pytest_trtllm.core.precision import Precision
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.gates.rules import decide, note
from pytest_trtllm.report import blind_spots
from pytest_trtllm.runner.blind_spots import blind_spots_note
from pytest_trtllm.tasks.text.task import Text
from pytest_trtllm.tasks.workloads.long import Long
from tests.support import drifts

from .samples import result_of, run_of
from .test_caveats import reports

DRIFT, AUDIT = Drift(["a"]), Audit(["a"])
FINER = "unless the engine runs in float32"


def checked(task, model="m", ratio=1, dtype="float16", encoder_decoder=False, notes=()):
    shape = SimpleNamespace(encoder_decoder=encoder_decoder, takes_images=False)
    deployment = SimpleNamespace(spec=LLMSpec(model), shape=shape)
    info = SimpleNamespace(precision=Precision(dtype), features=["logprobs"])
    findings = [*drifts.findings(drifts.noisy(ratio)), *notes]
    findings.append(blind_spots_note(task, deployment, info, findings))
    return result_of(decide(task.gate, findings), model)


def remedies(*results):
    [line] = blind_spots.lines(run_of(*results))
    return [*re.findall(r"\(suite (\w+)\)", line), *re.findall(FINER, line)]


def test_every_report_has_the_line():
    run = run_of(checked(DRIFT))
    [line] = blind_spots.lines(run)
    assert line.startswith("Not tested on m: small errors in one head or matrix (suite audit), ")
    assert [text.count(line) for text in reports(run)] == [1, 1, 1]


def test_only_suites_that_did_not_run_on_the_model_are_named():
    rest = ["ragged", "reuse", "sampler"]
    assert remedies(checked(DRIFT)) == ["audit", "long", *rest, "text", FINER]
    assert remedies(checked(Text())) == ["drift", "audit", "long", *rest]
    assert remedies(*map(checked, (AUDIT, Long(), Text()))) == [*rest, FINER]
    assert remedies(checked(AUDIT), checked(Long(), dtype="float32")) == [*rest, "text"]
    assert remedies(checked(DRIFT, encoder_decoder=True)) == ["audit", FINER]


def test_a_suite_that_reached_no_verdict_covers_nothing():
    waived = replace(checked(AUDIT), status="waived")
    assert remedies(checked(DRIFT), waived)[0] == "audit"


@pytest.mark.parametrize(("limit", "is_listed"), [(0.5, False), (500.0, True)])
def test_a_known_fault_that_is_too_faint_is_listed(limit, is_listed):
    residuals = {"values": [], "dtype": "float16", "runs": 1}
    probes = note(probes={"norm-epsilon": (0.0, 0.1, limit)}, residuals=residuals)
    [line] = blind_spots.lines(run_of(checked(DRIFT, notes=[probes]), checked(Text())))
    assert ("a wrong norm epsilon or very small errors" in line) == is_listed


def test_models_share_a_line_and_one_that_failed_has_none():
    results = checked(DRIFT, "a"), checked(DRIFT, "b"), checked(DRIFT, "c", 3), checked(Text(), "c")
    [line] = blind_spots.lines(run_of(*results))
    assert line.startswith("Not tested on a, b: ")


def test_a_shard_does_not_speak_for_the_whole_run():
    shard = run_of(checked(DRIFT))
    shard.planned = [shard.results[0].case, "test_long[m]"]
    assert not blind_spots.lines(shard)


def test_a_run_of_every_suite_still_names_what_rounding_hides():
    results = [checked(task, encoder_decoder=True) for task in (DRIFT, AUDIT)]
    [line] = blind_spots.lines(run_of(*results))
    assert line == f"On m, rounding could hide very small errors, {FINER}."
