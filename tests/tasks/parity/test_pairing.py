"""How `parity` finds and loads its two engines, and the examples of its page."""

import json
import re
import shlex
import shutil
import venv

import pytest

from benchmarks.parity.tables import tables
from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.tasks.parity.rules import RULES
from tests.runner.test_config import cases
from tests.support import gpus
from tests.support.models import ROOT
from tests.support.openai_servers import VLLM, Plain, serving

PAGE = (ROOT / "docs/parity.md").read_text(encoding="utf-8")
METHOD = (ROOT / "docs/parity-method.md").read_text(encoding="utf-8")
SERVERS, ROWS = (shlex.split(line) for line in re.findall("^pytest-trtllm (.*)", PAGE, re.M))
AGAINST_OLD = [{"parity": {"against": "old"}}]


def planned(project, *rows, **flags):
    path = project.write("a.yaml", {"models": [{"model": "org/m", "configs": list(rows)}]})
    return cases(path, **flags)


def test_a_row_that_is_only_compared_with_gets_no_default_suite(project):
    old, new = {"name": "old"}, {"name": "new", "tp": 2, "suites": AGAINST_OLD}
    [case] = planned(project, old, new)
    assert (case.name, [spec.tp for spec in case.specs]) == ("m-new-old", [2, 1])
    suites = [case.suite for case in planned(project, old | {"suites": ["drift"]}, new)]
    assert suites == ["drift", "parity"]


def test_the_other_row_keeps_its_own_backend(project):
    rows = {"name": "old", "backend": "transformers"}, {"suites": AGAINST_OLD}
    [case] = planned(project, *rows, url="http://localhost:1")
    backends = [(spec.backend, spec.url) for spec in case.specs]
    assert backends == [("openai", "http://localhost:1"), ("transformers", None)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ({"name": "old", "min_sm": 80}, {"suites": AGAINST_OLD}, "are the same engine"),
        ({"tp": 2}, {"name": "old", "suites": AGAINST_OLD}, "are the same engine"),
        (
            {"name": "old", "url": "http://LOCALHOST:1/v1/", "options": {"concurrency": 2}},
            {"url": "http://127.0.0.1:1", "suites": AGAINST_OLD},
            "are the same engine",
        ),
        ({"name": "olde"}, {"tp": 2, "suites": AGAINST_OLD}, "Did you mean 'olde'"),
        ({}, {"tp": 2, "suites": AGAINST_OLD}, "add `name: old`"),
        ({"name": "old"}, {"tp": 2, "suites": ["parity"]}, "parity needs another engine"),
    ],
)
def test_a_comparison_without_a_second_engine_is_refused(project, old, new, message):
    with pytest.raises(ConfigError, match=message):
        planned(project, old, new)


def test_auto_does_not_hide_that_two_rows_are_one_engine(inline):
    inline.model("m", "tide")
    rows = [{"name": "old", "dtype": "float32"}, {"suites": AGAINST_OLD}]
    inline.write("a.yaml", {"backend": "fake", "models": [{"model": "m", "configs": rows}]})
    outcome = inline.pytest("--trtllm-config=a.yaml")
    assert (outcome.code, outcome.statuses) == (1, ["config error"]), outcome
    assert "are the same engine" in outcome.text


def test_the_flag_is_refused_where_no_test_uses_it(inline):
    inline.model("m", "tide")
    inline.write("a.yaml", {"backend": "fake", "models": ["m"]})
    outcome = inline.pytest("--trtllm-config=a.yaml", "--trtllm-against=http://localhost:1")
    assert outcome.code == 4, outcome
    assert "no collected test uses --trtllm-against" in outcome.text


def test_the_pages_two_versions_take_turns_on_one_gpu(inline, monkeypatch):
    gpus.install(monkeypatch, [gpus.H100])
    inline.model("Qwen/Qwen3-8B", "tide")
    examples = re.findall("^```yaml\n(.*?)^```", PAGE, re.M | re.S)
    inline.write("accuracy.yaml", next(text for text in examples if "launcher" in text))
    for version in ("old", "new"):
        venv.create(inline.folder / version, symlinks=True)
    outcome = inline.pytest(*ROWS[1:], "--trtllm-backend=fake")
    assert (outcome.code, outcome.statuses) == (0, ["passed"]), outcome
    assert outcome.results[0]["summary"] == "new and old are identical on 1,792 tokens"
    assert len({load["spec"] for load in outcome.report["loads"]}) == 2
    assert len(outcome.report["loads"]) == 2


class LessSure(VLLM):
    def top(self, position, k):
        return {token: 1.2 * logprob for token, logprob in super().top(position, k).items()}


def test_the_pages_servers_are_compared_on_a_model_that_transformers_lacks(project, smollm):
    model = project.folder / "HuggingFaceTB/SmolLM2-135M-Instruct"
    shutil.copytree(smollm, model, ignore=shutil.ignore_patterns("*.safetensors"))
    (model / "model.safetensors").symlink_to(smollm / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    config |= {"model_type": "next_year", "architectures": ["NextYearForCausalLM"]}
    (model / "config.json").write_text(json.dumps(config))

    def compare(new):
        with serving(new(smollm)) as new_url, serving(VLLM(smollm)) as old_url:
            urls = {"http://new:8000": new_url, "http://old:8000": old_url}
            return project.run(*(urls.get(word, word) for word in SERVERS[1:]))

    same, different, textual = map(compare, (VLLM, LessSure, Plain))
    assert (same.code, same.results[0]["data"]["identical"]) == (0, True), same
    assert (different.code, different.statuses) == (1, ["regression"]), different
    assert "the oracle cannot say which is nearer" in different.text
    assert (textual.code, textual.statuses) == (1, ["inconclusive"]), textual


def test_the_pages_table_of_rules_is_that_of_the_code():
    assert "".join(f"| `{rule.name}` | {rule.kind} | {rule.when} |\n" for rule in RULES) in METHOD


def test_the_published_rates_are_those_of_the_stored_rows():
    by_fault, by_pair = tables()
    assert by_fault in METHOD
    assert by_pair in (ROOT / "benchmarks/README.md").read_text(encoding="utf-8")
