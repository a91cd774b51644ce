"""Suites that score prompts share the row's engine where a cache salt keeps them cold."""

from pathlib import Path

import pytest

from pytest_trtllm.core.spec import LLMSpec, section
from pytest_trtllm.tasks.benchmarks.perplexity import Perplexity
from pytest_trtllm.tasks.workloads.unbroken import UnbrokenDecode


@pytest.mark.parametrize("backend", ["tensorrt-llm", "auto"])
@pytest.mark.parametrize(
    ("version", "fields", "shares"),
    [
        ("1.2.0", {}, True),
        ("1.3.0", {"tp": 2}, True),
        ("1.0.0", {}, False),
        ("1.3.0rc9", {}, False),
        ("1.3.0", {"flow": "engine"}, False),
        ("1.3.0", {"options": {"num_postprocess_workers": 4}}, False),
    ],
)
def test_reuse_is_switched_off_only_without_a_salt(
    tmp_path, monkeypatch, backend, version, fields, shares
):
    (folder := tmp_path / f"tensorrt_llm-{version}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: tensorrt_llm\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    spec = LLMSpec("a/model", backend=backend, **fields)
    for task in (Perplexity(Path()), UnbrokenDecode(512, 1024)):
        fitted = task.spec_for(spec)
        reuse = section(fitted, "kv_cache_config").get("enable_block_reuse", True)
        assert (fitted == spec, reuse) == (shares, shares)
