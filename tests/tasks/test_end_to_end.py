"""The benchmark suites as a user runs them: from a config, through pytest and real workers."""

import shutil

import pytest

from . import pupil as lessons

pytestmark = pytest.mark.slow


def test_each_suite_gives_its_own_verdict(project, pupil, easy):
    data = shutil.copytree(easy, project.folder / "data")
    lessons.write_news(data)
    lessons.write_lines(project.folder / "pears.jsonl", lessons.SUMS)
    project.write("marks.py", lessons.SCORER)
    project.write("solved.txt", "".join(f"{r['prompt']} #### {r['answer']} " for r in lessons.SUMS))
    entry = {"dtype": "float32", "accuracy": 30, "num_samples": lessons.ITEMS}
    project.write("cnn_dailymail.yaml", {"school/pupil": [entry]})
    suites = {
        **lessons.SETTINGS,
        "custom": {"file": "pears.jsonl", "scorer": "marks:doubled", "max_new_tokens": 4},
        "perplexity": {"file": "solved.txt", "samples": 24, "max_prompt_tokens": 8},
        "passkey": {"samples": 2, "lines": 1, "max_new_tokens": 2},
        "aggregate": {"file": "cnn_dailymail.yaml", "own_data": True},
    }
    row = {"model": str(pupil), "dtype": "float32", "suites": [{n: suites[n]} for n in suites]}
    project.write("accuracy.yaml", {"backend": "transformers", "models": [row]})

    outcome = project.run(
        "--trtllm-config=accuracy.yaml", "--trtllm-datasets=data", "--trtllm-record"
    )

    assert {result["task"]: result["status"] for result in outcome.results} == {
        "mmlu": "recorded",
        "gsm8k": "recorded",
        "json_schema": "recorded",
        "custom-pears": "recorded",
        # It never learned these three.
        "perplexity-solved": "inconclusive",
        "passkey": "inconclusive",
        "aggregate-cnn_dailymail": "regression",
    }, outcome
    stored = "".join(path.read_text() for path in project.folder.glob("references/pupil/*.json"))
    assert "counting/31" in stored
    assert [word for word in ("fours", "Double", "box") if word in stored] == []
