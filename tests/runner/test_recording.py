"""What one run records, what a later one adds, and what an interrupted one leaves."""

import io
import json

import pytest

from pytest_trtllm.store import progress
from pytest_trtllm.worker.journal import Journal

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
    assert "no noise floor for float32 yet" in lacking.text
    both = user.run(*FLAGS, "--trtllm-dtype=float16,float32", "--trtllm-record")
    assert both.code == 0, both
    [half] = (result for result in both.results if result["configuration"] == "float16")
    assert "the accepted baseline" in str(half["details"])


INTERRUPTING = """
    import os
    from pytest_trtllm.tasks.benchmarks import perplexity, scored

    scored._CHUNK, score, seen = 4, perplexity.Perplexity.score, []

    def dying(*given):
        seen.append(given)
        if len(seen) == 9 and "KILL" in os.environ:
            os._exit(9)
        return score(*given)

    perplexity.Perplexity.score = dying
"""


def test_the_oracle_resumes_after_a_kill_and_an_engine_answers_everything_again(user, pythia):
    user.write("text.txt", "The ferry left at nine, and the harbour was quiet till noon. " * 60)
    suite = {"perplexity": {"file": "text.txt", "samples": 32, "max_prompt_tokens": 16}}
    row = {"model": str(pythia), "dtype": "float32", "suites": [suite]}
    user.write("a.yaml", {"backend": "transformers", "models": [row]})
    user.write("interrupting.py", INTERRUPTING)
    flags = ("--trtllm-config=a.yaml", "-p", "interrupting", "--trtllm-cache=cache")
    assert user.run(*flags, "--trtllm-record", KILL=1).code == 9
    assert len(list(user.folder.glob("cache/unfinished/*/*.piece"))) >= 3
    assert user.run(*flags, "--trtllm-record").code == 0
    whole = user.run(*flags)
    assert user.run(*flags, KILL=1).code == 9
    assert not list(user.folder.glob("cache/unfinished/*"))
    # The engine may have been rebuilt meanwhile, under the same version.
    after_the_kill = user.run(*flags)
    assert after_the_kill.code == 0, after_the_kill
    assert after_the_kill.results[0]["tokens"] == whole.results[0]["tokens"] > 0


@pytest.mark.parametrize("damage", ["a changed digit", "another piece's content"])
def test_a_damaged_piece_of_a_recording_is_computed_again(tmp_path, damage):
    journal = Journal(tmp_path)
    journal["first"], journal["second"] = [1234], [5678]
    first, second = tmp_path / "first.piece", tmp_path / "second.piece"
    if damage == "a changed digit":
        first.write_bytes(first.read_bytes().replace(b"[1234]", b"[1235]"))
    else:
        first.write_bytes(second.read_bytes())
    assert list(Journal(tmp_path)) == ["second"]


def test_a_log_gets_plain_lines(monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    with progress.progress_bar(log := io.StringIO(), "long", 4) as bar:
        bar.update(1)
    assert "\r" not in log.getvalue()
    assert log.getvalue().splitlines()[-1].startswith("long: 25% after 00:00, about ")


def test_each_pass_of_a_call_counts_from_its_own_start(monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", 1e-9)
    with progress.passes(log := io.StringIO(), "long") as show:
        for counts in ((0, 4), (3, 4), (0, 4), (1, 4), (2, 10), (5, 10)):
            show(*counts)
    lines = [line.partition(" after")[0] for line in log.getvalue().splitlines()]
    assert list(dict.fromkeys(lines)) == ["long: 75%", "long, pass 2: 25%", "long, pass 3: 50%"]
