"""A drift check of a running server needs neither torch nor transformers."""

import os

import pytest

from pytest_trtllm import Drift
from pytest_trtllm.core.errors import EngineError
from pytest_trtllm.runner.tokenization import tokenization_faults
from pytest_trtllm.store.bundled import bundled
from pytest_trtllm.store.references import References
from pytest_trtllm.tasks.task import JudgeInputs
from tests.support import models, vllm
from tests.support.bench import context_of, key_of
from tests.support.openai_fixtures import connect  # noqa: F401
from tests.support.openai_servers import VLLM, SGLang, Trtllm, serving

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("entry", ["pytest", "run"])
def test_no_process_imports_them(project, smollm, cold, entry):
    imported = project.folder / "imported"
    for library in ("torch", "transformers"):
        # The file shows an import even if its error is caught.
        trap = f"open({str(imported)!r}, 'w').close()\nraise ImportError('{library} was imported')"
        project.write(f"traps/{library}.py", trap)
    paths = os.pathsep.join(filter(None, (str(project.folder / "traps"), os.getenv("PYTHONPATH"))))
    row = {"model": models.SMOLLM, "revision": models.REVISIONS[models.SMOLLM], "dtype": "bfloat16"}
    with serving(vllm.Replay(vllm.HERE / "replies" / "plain.jsonl.gz")) as url:
        project.write("a.yaml", {"models": [row | {"url": url, "suites": ["drift"]}]})
        outcome = getattr(project, entry)("--trtllm-config=a.yaml", PYTHONPATH=paths)
    assert (outcome.code, outcome.statuses) == (0, ["passed"]), outcome
    assert not imported.exists()


def short_on(llm, smollm):
    task = Drift.short().bind(context_of(llm.deployment))
    key = key_of(smollm, "SmolLM2-135M-Instruct", task)
    return task, References([bundled("references")]).find(key)


@pytest.mark.parametrize("server", [Trtllm, SGLang])
def test_servers_that_give_no_prompt_ids_need_no_tokenizer_either(connect, smollm, server):  # noqa: F811
    llm = connect(server(smollm), dtype="bfloat16")
    task, reference = short_on(llm, smollm)
    run = task.measure(llm, JudgeInputs(reference, None, 0.01))
    assert tokenization_faults(llm, task, reference) == []
    assert "tokenizer" not in vars(llm)
    assert run.texts == {token: llm.decode([token], special=True) for token in run.texts} != {}


def test_a_server_that_tokenises_otherwise_is_still_caught(connect, smollm):  # noqa: F811
    def with_extra_bos(server):
        app = server(smollm)
        read = app.read
        app.read = lambda text: read([1, *read(text)[0]] if isinstance(text, str) else text)
        llm = connect(app, dtype="bfloat16")
        return tokenization_faults(llm, *short_on(llm, smollm))

    assert [fault.rule for fault in with_extra_bos(VLLM)] == ["tokenization"]
    with pytest.raises(EngineError, match="Check its tokenizer"):
        with_extra_bos(Trtllm)
