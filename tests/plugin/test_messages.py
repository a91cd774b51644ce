"""What a run calls a check, and what it says when a user has changed or left out something."""

import re
from html import unescape

ROW = {"model": "m", "oracle": "engine", "suites": ["similarity"], "prompts": "prompts.txt"}
FLAGS = ("--trtllm-config=c.yaml", "--trtllm-backend=fake")


def recorded(inline):
    inline.model("m", "good")
    inline.write("prompts.txt", "first\nsecond\n")
    inline.write("c.yaml", {"models": [ROW]})
    inline.run(*FLAGS, "--trtllm-record")


def test_a_failure_has_one_name_everywhere_and_its_row_names_the_rule(inline):
    recorded(inline)
    inline.write("broken.yaml", {"word": "wrong"})
    inline.write("c.yaml", {"models": [ROW | {"options": "broken.yaml"}]})
    outcome = inline.run(*FLAGS)
    summary, page = (
        unescape((inline.folder / "report" / name).read_text(encoding="utf-8"))
        for name in ("summary.md", "report.html")
    )
    assert "_ m auto-broken.yaml similarity-prompts _" in outcome.text, outcome
    assert re.search(r"^FAILED \S+ - auto-broken\.yaml$", outcome.text, re.M), outcome
    assert "in `m auto-broken.yaml similarity-prompts`" in summary
    [row] = (line.split() for line in outcome.text.splitlines() if line.startswith("REGRESSION  "))
    assert row[1:6] == ["m", "auto-broken.yaml", "similarity-prompts", "dissimilar", "similarity"]
    assert float(row[6]) < float(row[7])
    assert "| `auto-broken.yaml` | `similarity-prompts` | `dissimilar` |" in summary
    assert "rule dissimilar" in page


def test_an_added_prompt_is_said_to_be_the_change_and_recording_cures_it(inline):
    recorded(inline)
    inline.write("prompts.txt", "first\nsecond\nthird\n")
    [result] = inline.run(*FLAGS).results
    assert result["status"] == "stale reference"
    assert "recorded for 2 prompts, and the check now has 3. The model has not" in result["summary"]
    inline.run(*FLAGS, "--trtllm-record")
    assert inline.run(*FLAGS).statuses == ["passed"]
    inline.write("prompts.txt", "first\nsecond\n3rd\n")
    assert "the prompts changed since" in inline.run(*FLAGS).results[0]["summary"]
