"""What a failure says has changed since its reference or baseline."""

import shutil

from pytest_trtllm.runner.provenance import describe_changes
from tests.support.project import Project
from tests.test_stored import STORED

THEN = {
    "date": "2026-01-02",
    "backend": "tensorrt-llm",
    "device": "NVIDIA H100",
    "driver": "550.54",
    "versions": {"tensorrt_llm": "1.0.0", "torch": "2.7"},
    "options": {"tp": 2, "kv_cache_config": {"enable_block_reuse": False}},
}


def test_the_references_own_precision_is_no_change():
    then = {"oracle": "transformers", "precision": "float32"}
    now = {"precision": "bfloat16", "driver": None, "options": {"tp": 2}}
    assert describe_changes("reference", then, now) == ["the engine ran with these options: tp=2"]


def test_a_server_is_not_listed_as_a_change_from_the_oracle():
    oracle = {"oracle": "transformers", "backend": "transformers", "device": "cpu"}
    oracle["versions"] = {"torch": "2.7", "transformers": "5.5.4", "pytest-trtllm": "0.1.0"}
    server = {"backend": "openai", "device": "vllm", "versions": {"vllm": "0.26.0"}, "options": {}}
    assert describe_changes("reference", oracle, server) == []
    embedded = server | {"versions": {"transformers": "5.6.0", "pytest-trtllm": "0.2.0"}}
    assert describe_changes("reference", oracle, embedded)[1:] == ["  transformers: 5.5.4 -> 5.6.0"]


def test_versions_driver_gpu_and_options_are_listed():
    now = THEN | {
        "device": "NVIDIA H200",
        "driver": "570.86",
        "versions": {"tensorrt_llm": "1.2.0", "torch": "2.7"},
        "options": {"kv_cache_config": {"enable_block_reuse": True}},
    }
    assert describe_changes("baseline", THEN, now) == [
        "changed since the baseline of 2026-01-02:",
        "  device: NVIDIA H100 -> NVIDIA H200",
        "  driver: 550.54 -> 570.86",
        "  tensorrt_llm: 1.0.0 -> 1.2.0",
        "  tp: 2 -> unset",
        "  kv_cache_config.enable_block_reuse: false -> true",
    ]


def test_no_change_is_said_too():
    [line] = describe_changes("baseline", THEN, THEN | {"date": "2026-03-04"})
    assert line == "nothing recorded has changed since the baseline of 2026-01-02"


def test_a_failure_ends_with_its_pattern_and_the_changes(tmp_path, pythia):
    project = Project(shutil.copytree(STORED / "format-1", tmp_path / "project"))
    config = (project.folder / "accuracy.yaml").read_text()
    project.write("accuracy.yaml", config + "    options: {fault: lost-head}\n")
    outcome = project.run("--trtllm-config=accuracy.yaml", "-m", "drift")
    assert outcome.statuses == ["regression"]
    for words in ("(it shows: everywhere)", "changed since the baseline of", "unset -> lost-head"):
        assert words in outcome.text
