"""The manual's ported tests pass on the embedded engine, and fail where it has a fault."""

import re
import shlex
import shutil

import pytest

from tests.support.models import ROOT

EMBEDDED = "--trtllm-backend=transformers"
PAGE = (ROOT / "docs/porting.md").read_text(encoding="utf-8")
PLANTING = """
    import pytest

    FAULTS = {"fused": "dropped-all-reduce", "slots": "stale-adapter", "mixed": "swapped-adapters"}

    @pytest.fixture
    def llm_class(llm_class, request):
        [fault] = [fault for word, fault in FAULTS.items() if word in request.node.name]

        def with_fault(model, **keywords):
            is_spared = keywords.get("tensor_parallel_size") == 1
            return llm_class(model, **keywords, fault=None if is_spared else fault)

        return with_fault
"""


@pytest.fixture
def reader(project, smollm):
    shutil.copytree(ROOT / "examples/llm-api", project.folder / "examples")
    (project.folder / "models").mkdir()
    (project.folder / "models/SmolLM2-135M-Instruct").symlink_to(smollm)
    return project


def run(reader, *arguments):
    return reader.pytest(*arguments, LLM_MODELS_ROOT="models")


def test_the_pages_example_passes_with_one_load(reader):
    reader.write(*re.search(r'^```python title="(.+?)"\n(.*?)^```', PAGE, re.M | re.S).groups())
    outcome = run(reader, *shlex.split(re.search("^pytest (.*)", PAGE, re.M)[1]))
    assert (outcome.code, len(outcome.report["loads"])) == (0, 1), outcome
    shown = re.search(r"^```text\n(.*?)^```", PAGE, re.M | re.S)[1]
    assert " ".join(shown.split()) in " ".join(outcome.text.split()), outcome


def test_the_lora_examples_pass(reader):
    outcome = run(reader, "examples", EMBEDDED)
    summaries = [result["summary"] for result in outcome.results]
    assert (outcome.code, summaries) == (0, ["own assertions only"] * 3), outcome


def test_each_fails_its_last_assertion_with_a_planted_fault(reader):
    reader.write("examples/conftest.py", PLANTING)
    outcome = run(reader, "examples", EMBEDDED)
    assert (outcome.code, outcome.statuses) == (1, ["failed"] * 3), outcome
    assert "FAILED: 3 tests failed with own assertions only." in outcome.text
    failed_lines = sorted(re.findall(r"^> +assert (\w+)", outcome.text, re.M))
    assert failed_lines == ["adapted", "calls", "similar"]
