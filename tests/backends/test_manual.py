"""What the manual says of backends and workers is so."""

import re

import pytest

from pytest_trtllm.backends.openai import client
from pytest_trtllm.backends.openai.options import ServerOptions
from pytest_trtllm.backends.tensorrt_llm import llm_api
from pytest_trtllm.core import input_limits
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.pool import process, sizing
from tests.support import examples, models


def test_the_example_backend_passes_and_a_fault_in_it_does_not(project, pythia):
    [command], environment = examples.install(project, "A new backend")
    outcome = project.command(*command, "--trtllm-report=report", **environment)
    assert (outcome.code, outcome.statuses) == (0, ["passed"]), outcome
    assert outcome.results[0]["backend"] == "greedy"
    source = (project.folder / "greedy.py").read_text()
    project.write("greedy.py", source.replace(".log_softmax(", ".mul(1.1).log_softmax("))
    outcome = project.command(*command, "--trtllm-report=report", **environment)
    assert (outcome.code, outcome.statuses) == (1, ["regression"]), outcome


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("server-support", f"over {input_limits.REPLY_BYTES >> 20} MiB of unfinished replies"),
        ("server-support", f"is tried {len(client.RETRY_PAUSES) + 1} times"),
        ("server-support", f"`timeout` | {ServerOptions.timeout} |"),
        ("server-support", f"`startup_timeout` | {ServerOptions.startup_timeout} |"),
        ("clusters", f"load-timeout` ({Settings.load_timeout:g} s)"),
        ("clusters", f"generate-timeout` ({Settings.generate_timeout:g} s)"),
        ("clusters", f"the last {process._LOG_LINES} lines"),
        ("tensorrt-llm", f"at most {llm_api._LOGITS_BYTES >> 30} GiB"),
        ("tensorrt-llm", f"`max_batch_size` is {sizing._LEAST_BATCH}."),
        ("tensorrt-llm", f"`max_seq_len` is {sizing._LEAST_WINDOW:,}"),
    ],
)
def test_a_stated_limit_is_the_constant(page, words):
    text = (models.ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    assert words in re.sub(r"\s+", " ", text)
