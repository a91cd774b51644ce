"""One server is one configuration, however its tests are written."""

import pytest

from tests.plugin.test_honoured import FAKE, checking, write
from tests.support.planning import verdicts

URL = "http://127.0.0.1:1"


@pytest.fixture
def project(inline):
    inline.write("pytest.ini", "[pytest]\n")
    for name in ("m", "other"):
        inline.model(name, "good")
    return inline


def collect(project, rows, *flags):
    project.write("accuracy.yaml", {"models": [{"model": "m", **row} for row in rows]})
    return project.run("--trtllm-config=accuracy.yaml", "--co", *flags)


def test_a_grid_of_dtypes_and_sizes_at_one_url_is_refused(project):
    grid = ["--trtllm-dtype=float16,bfloat16", "--trtllm-tp=1,2", f"--trtllm-url={URL}"]
    outcome = project.run("--trtllm-model=m", *grid, "--co")
    assert (outcome.code, "one configuration" in outcome.text) == (4, True), outcome


@pytest.mark.parametrize("server", [{"url": URL}, {"server": ["serve", "--port={port}"]}])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"dtype": "float16"}, {"dtype": "bfloat16"}),
        ({}, {"pp": 2}),
        ({}, {"quantization": "fp8"}),
        ({}, {"kv_cache_dtype": "fp8"}),
        ({}, {"checkpoint": "other"}),
        ({}, {"model": "other"}),
        ({"max_num_tokens": 512}, {"max_num_tokens": 1024}),
    ],
)
def test_rows_that_one_server_cannot_both_be_are_refused(project, server, first, second):
    outcome = collect(project, [server | first, server | second])
    assert (outcome.code, f"{next(iter(second))}=" in outcome.text) == (4, True), outcome


def test_another_spelling_of_the_url_or_a_shard_does_not_hide_the_conflict(project):
    rows = [{"url": "http://localhost:1/v1/", "tp": 2}, {"url": URL}]
    assert collect(project, rows).code == 4
    assert collect(project, rows, "--trtllm-shard=1/2").code == 4


def test_a_suite_cannot_claim_more_ranks_than_its_server_has(project):
    suites = ["drift", {"lora": {"variants": ["fused"]}}]
    assert collect(project, [{"url": URL, "suites": suites}]).code == 4


@pytest.mark.parametrize(
    "rows",
    [
        [{"url": URL}, {"url": URL, "max_seq_len": 256, "options": {"concurrency": 1}}],
        [{"url": URL}, {"url": URL, "kv_cache_dtype": "auto", "max_num_tokens": 512}],
        [{"url": URL, "tp": n, "options": {"served_model": f"tp{n}"}} for n in (1, 2)],
        [{"server": ["serve", "{port}", "--tp={tp}"], "tp": n} for n in (1, 2)],
        [{"server": ["serve", "{port}", "{model}"], "model": name} for name in ("m", "other")],
    ],
    ids=["client", "unstated", "gateway", "placeholder", "models"],
)
def test_rows_that_do_not_contradict_each_other_are_collected(project, rows):
    outcome = collect(project, rows)
    assert outcome.code == 0, outcome


def test_the_row_that_fits_the_server_can_be_selected(project):
    rows = [{"dtype": "float16"}, {"dtype": "bfloat16"}]
    assert collect(project, rows, f"--trtllm-url={URL}", "-m", "float16").code == 0


def test_markers_are_held_to_one_configuration(project):
    write(project, checking("llm('m')"), checking("llm('m', tp=2)", name="test_wide"))
    outcome = project.pytest(FAKE, "--trtllm-url=server/good")
    assert (outcome.code, "tp=2" in outcome.text) == (4, True), outcome


def test_the_factory_cannot_declare_another_configuration_of_the_server(project):
    other = checking("llm('m')", name="test_other", llm="llm_factory(dtype='float16')")
    write(project, checking("llm('m')"), other)
    outcome = project.pytest(FAKE, "--trtllm-url=server/good")
    assert verdicts(outcome) == {"test_it": "passed", "test_other": "config error"}
