"""What runs only on the real CUDA build: exports, adapters, scored tasks and a mixture."""

import json
from itertools import product
from statistics import fmean

import pytest

from tests.support import exports, models

from ..runs import assert_adapters_are_judged, assert_passed, named_adapters
from . import stored_checkpoints
from .servers import GRAPHS, command, running
from .stored_checkpoints import GRANITE

# Without this folder, the datasets come from the hub.
_DATA = models.ROOT.parent / "shared" / "data"
DATASETS = [f"--trtllm-datasets={_DATA}"] if _DATA.is_dir() else []
GRANITE_MEMORY = "--trtllm-oracle-memory=9"
DENSE_GRANITE = {
    "model": "ibm-granite/granite-4.0-350m",
    "revision": "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2",
}
ARTICLES = 64


@pytest.mark.parametrize("recipe", stored_checkpoints.RECIPES)
def test_an_export_passes_its_default_suites_with_no_baseline(run, smollm, recipe):
    [export] = exports.made({"smollm": (smollm, [recipe])}).values()
    with running(command(export, *GRAPHS)) as [url]:
        stored_checkpoints.record(recipe, run, url, checkpoint=str(export))
        results = run(url, None, checkpoint=str(export))
    assert_passed(results, "export", "export-cost", "short", "audit")


def test_adapters_pass_and_other_weights_under_a_name_fail(run, smollm, project):
    flags = "--enable-lora", "--max-loras", 3, "--lora-modules", *named_adapters(project.folder)
    with running(command(smollm, *GRAPHS, *flags)) as [url]:
        assert_adapters_are_judged(run, url)


def write_harness_tasks(project):
    """Write two tasks of lm-evaluation-harness on counting, and return the suite's settings."""
    rows = []
    for start in range(1, 97):
        prompt = "".join(f" {number}," for number in range(start, start + 5))
        choices = [str(start + 5 + step) for step in range(3)]
        rows.append({"prompt": f"Count:{prompt}", "choices": choices, "answer": choices[0]})
    table = project.write("tasks/counting.jsonl", "\n".join(map(json.dumps, rows)))
    files = {"test": str(table)}
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(project.folder / "datasets")},
        "test_split": "test",
        "doc_to_text": "prompt",
    }
    number = [{"function": "regex", "regex_pattern": r"(\d+)"}, {"function": "take_first"}]
    tasks = {
        "next_choice": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
            "metric_list": [{"metric": "acc"}],
        },
        "next_text": {
            "doc_to_target": "{{answer}}",
            "generation_kwargs": {"until": [","], "do_sample": False, "max_gen_toks": 6},
            "filter_list": [{"name": "number", "filter": number}],
            "metric_list": [{"metric": "exact_match"}],
        },
    }
    for name, task in tasks.items():
        project.write(f"tasks/{name}.yaml", {"task": name, **common, **task})
    return {"tasks": list(tasks), "include_path": "tasks"}


def test_the_scored_tasks_pass(run, smollm, project):
    suites = [
        "summarization",
        {"cnn_dailymail": {"samples": ARTICLES}},
        {"mmlu": {"samples": 384}},
        {"passkey": {"lines": 8, "max_new_tokens": 8}},
        "perplexity",
        {"custom": {"file": "./counting.jsonl", "scorer": "starts_with", "max_new_tokens": 3}},
        {"lm_eval": write_harness_tasks(project)},
    ]
    with running(command(smollm, cache_mib=512)) as [url]:
        results = run(url, suites, *DATASETS)
        # TensorRT-LLM's files have no entry for this model, so the oracle's score makes one.
        score = fmean(results["cnn_dailymail"]["data"]["before"])
        entry = {"dtype": "bfloat16", "accuracy": score, "num_samples": ARTICLES, "sigma": 6}
        project.write("cnn_dailymail.yaml", {models.SMOLLM: [entry]})
        aggregate = {"aggregate": {"file": "cnn_dailymail.yaml", "own_data": True}}
        results |= run(url, [aggregate], *DATASETS)
    # The model scores no better than chance on MMLU, so that check must not claim a pass.
    mmlu = results.pop("mmlu")
    assert [finding["rule"] for finding in mmlu["data"]["findings"]] == ["unfailable"]
    tasks = ["summarization", "cnn_dailymail", "passkey", "perplexity", "custom-counting"]
    tasks += ["lm_eval-next_choice", "lm_eval-next_text", "aggregate-cnn_dailymail"]
    assert_passed(results, *tasks)


def test_an_fp8_kv_cache_passes_under_pressure(run, smollm):
    with running(command(smollm, *GRAPHS, "--kv-cache-dtype", "fp8")) as [url]:
        results = run(url, ["pressure"], kv_cache_dtype="fp8")
    assert_passed(results, "pressure")


def test_fp8_with_a_scale_for_each_channel_passes_at_load(run, smollm):
    with running(command(smollm, *GRAPHS, "--quantization", "fp8_per_channel")) as [url]:
        results = run(url, ["drift", "audit"], quantization="fp8_per_channel")
    assert_passed(results, "short", "audit")


@pytest.fixture(scope="module")
def granite():
    """The URL of a server of the mixture of experts."""
    folder = models.located(**GRANITE)
    with running(command(folder, *GRAPHS, cache_mib=1024)) as [url]:
        yield url


def test_a_mixture_of_experts_passes(run, granite):
    stored_checkpoints.record(stored_checkpoints.MIXTURE, run, granite, GRANITE_MEMORY, **GRANITE)
    results = run(granite, ["drift", "audit"], GRANITE_MEMORY, **GRANITE)
    assert_passed(results, "short", "audit")


def test_the_mixture_passes_gsm8k(run, granite):
    """SmolLM2 gets too few of these samples right to show a drop."""
    suites = [{"gsm8k": {"samples": 256, "shots": 1, "max_new_tokens": 160}}]
    assert_passed(run(granite, suites, *DATASETS, GRANITE_MEMORY, **GRANITE), "gsm8k")


def test_a_model_that_beats_chance_passes_mmlu(run):
    """On most subjects this model too is near chance, so that no drop could be shown."""
    suites = [{"mmlu": {"shots": 1, "subjects": ["marketing", "world_religions"]}}]
    with running(command(models.located(**DENSE_GRANITE), *GRAPHS, cache_mib=1024)) as [url]:
        results = run(url, suites, *DATASETS, GRANITE_MEMORY, **DENSE_GRANITE)
    assert_passed(results, "mmlu")


def write_schemas(project):
    """Write 64 small schemas with their answers, and return the flag that names their folder."""
    types = {"port": "string", "berth": "integer", "cargo": "string", "is_late": "boolean"}
    properties = {name: {"type": kind} for name, kind in types.items()}
    schema = {"type": "object", "properties": properties, "required": list(types)}
    ports = "Oslo", "Lima", "Perth", "Dakar", "Kobe", "Genoa", "Cork", "Mumbai"
    cargoes = "tea", "salt", "timber", "rice", "steel", "wool", "fruit", "sand"
    rows = []
    for berth, (port, cargo) in enumerate(product(ports, cargoes), 1):
        answer = dict(zip(types, (port, berth, cargo, berth % 3 == 0), strict=True))
        rows.append({"schema": schema, "tests": [{"valid": True, "data": answer}]})
    project.write("datasets/json_mode/schemas.jsonl", "\n".join(map(json.dumps, rows)))
    return "--trtllm-datasets=datasets"


def test_the_mixture_passes_json_schema_against_its_baseline(run, granite, project):
    """The oracle has no guided decoding, so its score may be too low to judge by."""
    suites = [{"json_schema": {"max_new_tokens": 96}}]
    flags = write_schemas(project), GRANITE_MEMORY
    accepted = run(granite, suites, *flags, "--trtllm-accept", **GRANITE)
    again = run(granite, suites, *flags, **GRANITE)
    assert_passed(accepted, "json_schema")
    assert_passed(again, "json_schema")
    assert "decoding was guided" in again["json_schema"]["summary"]


def test_the_mixture_passes_with_fp8_at_load(run):
    folder = models.located(**GRANITE)
    with running(command(folder, *GRAPHS, "--quantization", "fp8", cache_mib=1024)) as [url]:
        results = run(url, ["drift", "audit"], GRANITE_MEMORY, quantization="fp8", **GRANITE)
    assert_passed(results, "short", "audit")
