"""What one run records, what a later one adds, and what an interrupted one leaves."""

import io
import json

import pytest

from pytest_trtllm.store import progress

FLAGS = ("--trtllm-backend=transformers", "--trtllm-model=model", "--trtllm-prompts=prompts.txt")


@pytest.fixture
def user(project, pythia):
    (project.folder / "model").symlink_to(pythia)
    project.write("prompts.txt", "My order has not\nTo reset a password,\nimport os\nThe sea was\n")
    return project


def test_a_floor_is_added_when_it_is_asked_for_and_baselines_hold(user):
    assert (
        user.run(*FLAGS, "--trtllm-dtype=float16", "--trtllm-record", "--trtllm-accept").code == 0
    )
    [path] = (p for p in user.folder.glob("references/*/*.json") if "baseline" not in p.name)
    assert list(json.loads(path.read_text())["rows"][0]["floors"]) == ["float16"]
    lacking = user.run(*FLAGS, "--trtllm-dtype=float32")
    assert lacking.statuses == ["missing reference"], lacking
    assert "no floor for float32 yet" in lacking.text
    both = user.run(*FLAGS, "--trtllm-dtype=float16,float32", "--trtllm-record")
    assert both.code == 0, both
    [half] = (result for result in both.results if result["configuration"] == "float16")
    assert "held against the accepted baseline" in str(half["details"])


INTERRUPTING = """
    import os
    from pytest_trtllm.tasks import scored

    scored._CHUNK, row, seen = 4, scored.row, []

    def dying(*given):
        seen.append(given)
        if len(seen) == 9 and "KILL" in os.environ:
            os._exit(9)
        return row(*given)

    scored.row = dying
"""


def test_a_killed_scored_task_goes_on_and_says_so(user, pythia):
    user.write("text.txt", "The ferry left at nine, and the harbour was quiet till noon. " * 60)
    suite = {"perplexity": {"file": "text.txt", "samples": 32, "max_prompt_tokens": 16}}
    row = {"model": str(pythia), "dtype": "float32", "suites": [suite]}
    user.write("a.yaml", {"backend": "transformers", "models": [row]})
    user.write("interrupting.py", INTERRUPTING)
    flags = ("--trtllm-config=a.yaml", "-p", "interrupting", "--trtllm-cache=cache")
    assert user.run(*flags, "--trtllm-record", KILL=1).code == 9
    assert len(list(user.folder.glob("cache/unfinished/*/*.piece"))) >= 3
    assert user.run(*flags, "--trtllm-record").code == 0
    assert user.run(*flags, KILL=1).code == 9
    resumed = user.run(*flags)
    assert (resumed.code, "12 outputs are those of an interrupted" in resumed.text) == (0, True)
    assert not list(user.folder.glob("cache/unfinished/*"))


def test_a_log_gets_plain_lines(monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    with progress.progress_bar(log := io.StringIO(), "long", 4) as bar:
        bar.update(1)
    assert "\r" not in log.getvalue()
    assert log.getvalue().splitlines()[-1].startswith("long: 25% after 00:00, about ")
