"""Failed drift checks whose cause the oracle searches for."""

import re
import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from pytest_trtllm import Drift
from pytest_trtllm.backends.transformers.faults import plant
from pytest_trtllm.core.errors import ConfigError, EngineError
from pytest_trtllm.core.precision import Precision
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.gates.rules import decide
from pytest_trtllm.runner import fault_search
from pytest_trtllm.runner.check import Check
from pytest_trtllm.runner.session import Session
from pytest_trtllm.tasks.drift.search import Failure
from tests.support import models
from tests.support.bench import Bench, LocalOracle
from tests.tasks.workloads.cache_rigs import told

from .conftest import PROMPTS, TINY, edit_json, rules_of, run_drift, with_random_weights

pytestmark = pytest.mark.slow


def test_a_run_names_undeclared_fp8_weights(project, tiny):
    rows = {"tiny": {"options": {"fault": "fp8-weights"}}}
    result = run_drift(project, rows, "--trtllm-record", "--trtllm-search-timeout=3600")["tiny"]
    assert (result["status"], rules_of(result)[0]) == ("regression", "known-fault"), result
    assert result["data"]["fault"] == "fp8-weights"
    assert result["data"]["fault_size"]["share"] > 0.8
    assert result["measured"] > result["limit"]
    # This fault has no limit of its own, so the row is that of the test that failed.
    measured, limit = (re.search(r"\d[\d.]*", cell)[0] for cell in result["data"]["shown"])
    assert float(measured) > float(limit)
    assert "rounded to FP8" in (project.folder / "report/summary.md").read_text()
    assert "`quantization: fp8`" in str(result["details"])
    assert "pytest-trtllm locate" not in str(result["details"])


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    folder = with_random_weights(tmp_path_factory.mktemp("naming") / "tiny", TINY)
    return Bench(folder, Drift(PROMPTS), dtypes=("float16",))


def with_scale(llm, ratio):
    for layer in llm.engine.model.model.layers:
        layer.self_attn.scaling *= ratio
    return llm


def searched(bench, run):
    failure = Failure.to_search(bench.task, bench.reference, run.findings)
    oracle = LocalOracle(bench.deployment)
    return decide("drift", failure.searched(oracle, run.measured.info.precision, 3600))


def test_a_pass_and_a_small_named_fault_need_no_search(bench):
    for fault, named in ((None, None), ("attention-scale-1", "attention-scale")):
        run = bench.examine(bench.engine(fault, dtype="float16"))
        assert run.verdict().data.get("fault") == named
        assert Failure.to_search(bench.task, bench.reference, run.findings) is None


@pytest.mark.parametrize("info", [{}, {"without": ["forced"], "max_logprobs": 0}])
def test_the_search_corrects_a_size_that_is_too_large_for_its_signature(bench, info):
    run = bench.examine(told(with_scale(bench.engine(dtype="float16"), 0.75), **info))
    by_signature, verdict = run.verdict().data["fault_size"], searched(bench, run)
    truth = 0.75 * 32**-0.5
    assert by_signature["low"] < truth < by_signature["high"]
    assert verdict.data["fault_size"]["value"] == pytest.approx(truth, rel=0.005)
    assert [finding["rule"] for finding in verdict.data["findings"]].count("known-fault") == 1


def test_a_rope_base_that_no_signature_fits_is_named(bench, tmp_path):
    wrong = shutil.copytree(bench.folder, tmp_path / "wrong")
    rope = {"rope_type": "default", "rope_theta": 200}
    edit_json(wrong / "config.json", rope_theta=200, rope_parameters=rope)
    run = bench.examine(models.engine(wrong, dtype="float16"))
    verdict = searched(bench, run)
    assert (run.verdict().data.get("fault"), verdict.data["fault"]) == (None, "rope-base")
    size = verdict.data["fault_size"]
    assert 190 < size["low"] < size["value"] < size["high"] < 210
    assert "likely cause" not in str(verdict)
    # The row has the fault's own estimate, and the range in which it would have passed.
    low, high = size["allowed"]
    assert size["high"] < low < size["expected"] < high
    assert verdict.data["shown"][0] == f"RoPE base {size['value']:.0f}"


def test_against_a_baseline_only_what_has_changed_is_named(bench):
    def quantized():
        return told(
            bench.engine("int8-weights", dtype="float16"), precision=Precision("float16", "int8")
        )

    baseline, _ = bench.accept(quantized())
    llm = quantized()
    plant("fp8-kv-cache", llm.engine)
    verdict = searched(bench, bench.examine(llm, baseline))
    assert verdict.data["fault"] == "fp8-kv", verdict
    assert verdict.summary.endswith("if the baseline was right")


def test_an_unknown_fault_keeps_its_verdict(bench):
    run = bench.examine(bench.engine("lost-head", dtype="float16"))
    verdict = searched(bench, run)
    assert (verdict.summary, verdict.data) == (run.verdict().summary, run.verdict().data)
    assert "pytest-trtllm locate" in str(verdict)


@pytest.mark.parametrize(
    ("seconds", "launcher", "largest_gib", "reason"),
    [
        (60, [], 4, "out of memory"),
        (60, ["srun"], 4, "another host"),
        (60, [], 0, "CPUs would take too long"),
        (0, [], 4, None),
    ],
)
def test_where_the_oracle_cannot_run_the_regression_stands_and_says_why(
    bench, monkeypatch, seconds, launcher, largest_gib, reason
):
    def oracle(*_):
        raise EngineError("CUDA is out of memory\nwith a long log")

    monkeypatch.setattr("pytest_trtllm.runner.session.LARGEST_ON_CPU_GIB", largest_gib)
    pool = SimpleNamespace(oracle_launcher=launcher, gpus=[])
    session = SimpleNamespace(settings=Settings(search_timeout=seconds), pool=pool, oracle=oracle)
    session.oracle_obstacle = partial(Session.oracle_obstacle, session)
    llm = bench.engine("fp8-weights", dtype="float16")
    run, check = bench.examine(llm), Check(llm, bench.task, None, bench.reference)
    findings = fault_search.with_fault_searched(session, check, llm.info.precision, run.findings)
    verdict = decide("drift", findings)
    added = [line for line in verdict.details if line not in run.verdict().details]
    assert replace(verdict, details=()) == replace(run.verdict(), details=())
    assert [reason in line for line in added] == ([True] if reason else [])


@pytest.mark.parametrize("written", ["soon", "-1", "nan"])
def test_a_timeout_in_the_environment_that_is_no_duration_is_refused(monkeypatch, written):
    monkeypatch.setenv("TRTLLM_TEST_SEARCH_TIMEOUT", written)
    with pytest.raises(ConfigError, match=written):
        Settings()
