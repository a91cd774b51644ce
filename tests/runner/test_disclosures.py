"""A verdict names what a suite or the backend changed, and a failure names known issues."""

from pathlib import Path

import pytest

from pytest_trtllm.core.llm import EngineInfo
from pytest_trtllm.core.precision import Precision
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.core.verdict import PASSED, REGRESSION, Finding
from pytest_trtllm.gates.rules import decide
from pytest_trtllm.runner.disclosures import suite_changes, with_disclosures
from pytest_trtllm.tasks import suites


def verdict_of(kind, spec, changes=(), **info):
    engine = EngineInfo(
        backend="any", device="cpu", precision=Precision("float32"), features=(), **info
    )
    return decide("gate", with_disclosures([Finding("found", kind=kind), *changes], engine, spec))


def suite_verdict(suite, settings=(), **fields):
    written = LLMSpec("model", **fields)
    task = suites.tasks(suite, dict(settings), Path())[0]
    spec = task.spec_for(written)
    return verdict_of(PASSED, spec, suite_changes(written, spec))


@pytest.mark.parametrize(
    ("suite", "settings", "change"),
    [
        ("perplexity", {}, "kv_cache_config.enable_block_reuse false"),
        ("pressure", {}, "kv_cache_config.max_tokens 1024"),
        ("json_schema", {}, 'guided_decoding_backend "xgrammar"'),
        ("beams", {"widths": [2]}, "max_beam_width 2"),
        ("lora", {"variants": ["eviction"]}, "lora.gpu 2"),
    ],
)
def test_a_pass_names_the_settings_that_its_suite_added(suite, settings, change):
    verdict = suite_verdict(suite, settings)
    assert verdict.status == PASSED
    assert change in str(verdict)
    assert "notices" not in verdict.data


def test_replacing_a_value_that_the_user_wrote_is_a_notice():
    verdict = suite_verdict("pressure", options={"kv_cache_config": {"max_tokens": 10**6}})
    [notice] = verdict.data["notices"]
    assert "max_tokens 1024, in place of your 1000000" in notice


def test_a_suite_that_changes_nothing_adds_nothing():
    assert not suite_verdict("drift", tp=2, options={"enable_chunked_prefill": True}).details


def test_the_backends_changes_are_always_named_and_known_issues_only_on_a_failure():
    info = {"adjustments": ["set x"], "known_issues": ["bug y"]}
    assert verdict_of(PASSED, LLMSpec("model"), **info).details == ("set x",)
    failure = verdict_of(REGRESSION, LLMSpec("model"), **info)
    assert failure.details == ("likely cause: bug y", "set x")


def test_only_limits_that_the_user_left_out_are_called_sized():
    settings = {"max_batch_size": 64, "max_seq_len": 512}
    [line] = verdict_of(PASSED, LLMSpec("model", max_seq_len=512), settings=settings).details
    assert line.endswith(": max_batch_size 64")
