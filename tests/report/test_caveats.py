"""Weaker evidence and notices reach the reader of every report, whatever the outcome."""

from dataclasses import replace
from html import unescape
from xml.etree import ElementTree

import pytest

from pytest_trtllm.report import junit, terminal
from pytest_trtllm.report.page import page
from pytest_trtllm.report.summary import summary
from tests.support.openai_servers import VLLM, serving

from .samples import drifted, result_of, run_of


def reports(run):
    table = "\n".join(line for line, _ in terminal.lines(run))
    return table, summary(run), unescape(page(run))


def with_data(result, **data):
    return replace(result, data={**result.data, **data})


@pytest.mark.parametrize("status", ["passed", "recorded", "regression", "inconclusive", "waived"])
def test_each_notice_is_shown_once(status):
    a, b = (result_of(drifted(1), name, status=status) for name in "ab")
    a = with_data(a, notices=["The weights changed.", "It replaced a baseline."])
    b = with_data(b, notices=["The weights changed."])
    for text in reports(run_of(a, b, notes=[f"note {n}" * 50 for n in range(100)])):
        assert text.count("The weights changed.") == text.count("a float16 drift: It repl") == 1
    assert dict(junit.properties([a, b]))["trtllm2_notices"] == "The weights changed."


@pytest.mark.parametrize("times", [1, 3])
@pytest.mark.parametrize(("level", "label"), [("chosen", "one logprob"), ("tokens", "tokens only")])
def test_only_weaker_evidence_is_pointed_out(level, label, times):
    strong = result_of(drifted(times))
    assert not any("eaker evidence" in text or label in text for text in reports(run_of(strong)))
    for text in reports(run_of(strong, with_data(strong, evidence=level))):
        assert f"1 check had weaker evidence ({label}): " in text
        assert text.count(f"({label})") >= 2


class IgnoresLogprobs(VLLM):
    """It continues each prompt as the model does, and tells only the tokens."""

    def __init__(self, model_dir):
        from transformers import AutoModelForCausalLM

        super().__init__(model_dir)
        self.model = AutoModelForCausalLM.from_pretrained(model_dir).float()

    def events(self, body):
        import torch

        ids, _ = self.read(body["prompt"])
        whole = self.model.generate(torch.tensor([ids]), max_new_tokens=body["max_tokens"])
        new = whole[0, len(ids) :].tolist()
        reason = "length" if len(new) == body["max_tokens"] else "stop"
        choice = {"index": 0, "text": self.tokenizer.decode(new), "finish_reason": reason}
        choice |= {"token_ids": new, "prompt_token_ids": ids}
        return [{"choices": [choice], "usage": {"prompt_tokens": len(ids)}}]


def test_a_pass_of_a_server_that_ignores_logprobs_says_so(project, pythia):
    project.write("prompts.txt", "The ferry leaves at\nimport os\nIn the year\nShe said that\n")
    suite = {"drift": {"prompts": "prompts.txt", "max_new_tokens": 36}}
    with serving(IgnoresLogprobs(pythia)) as url:
        row = {"model": str(pythia), "dtype": "float32", "url": url, "suites": [suite]}
        project.write("c.yaml", {"backend": "openai", "models": [row]})
        outcome = project.run("--trtllm-config=c.yaml", "--trtllm-record", "--junitxml=junit.xml")
        assert outcome.code == 0, outcome
        outcome = project.run("--trtllm-config=c.yaml", "--junitxml=junit.xml")
    assert (outcome.code, outcome.statuses) == (0, ["passed"]), outcome
    files = [(project.folder / "report" / n).read_text() for n in ("summary.md", "report.html")]
    words = "no logprobs were compared, so a fault can pass unless it changes a token"
    assert all(words in text for text in (outcome.text, *files))
    assert all("passed (tokens only)" in text for text in (outcome.text, files[0]))
    found = ElementTree.parse(project.folder / "junit.xml").iter("property")
    properties = {one.get("name"): one.get("value") for one in found}
    assert (properties["trtllm_evidence"], properties["trtllm_weaker_evidence"]) == (
        "tokens",
        words,
    )
