"""The default run notices an engine that tokenises a prompt differently from the reference."""

import json

import pytest

from pytest_trtllm.backends.tokenizer import Tokenizer
from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.verdict import HARD_FAILURE
from pytest_trtllm.formats.prompts import read_prompts
from pytest_trtllm.runner.tokenization import tokenization_faults
from pytest_trtllm.store.references import Reference
from pytest_trtllm.tasks.drift.prompts import Drift
from tests.support import models, openai_servers
from tests.support.openai_fixtures import connect  # noqa: F401

PROMPTS = ["The ferry leaves at seven", [5, 6, 7], "Water boils at"]


@pytest.fixture
def faults(smollm, connect):  # noqa: F811
    """`faults(server, prompts)` gives the findings against the ids of SmolLM2's own tokenizer."""
    tokenizer = Tokenizer(str(smollm))

    def check(server, prompts=PROMPTS):
        task = Drift(prompts)
        rows = [{"prompt": tokenizer.prompt_ids(request)} for request in task.requests]
        return tokenization_faults(connect(server), task, Reference(rows, {}, {}))

    return check


class Lowercasing(openai_servers.VLLM):
    """Gives as many tokens as the model's tokenizer, and other ones."""

    def read(self, prompt):
        return super().read(prompt.lower() if isinstance(prompt, str) else prompt)


def test_a_server_with_the_models_tokenizer_has_no_fault(faults, smollm):
    assert faults(openai_servers.VLLM(smollm)) == []


def test_a_server_that_reads_other_tokens_fails_hard(faults, smollm):
    [finding] = faults(Lowercasing(smollm))
    assert (finding.kind, finding.rule) == (HARD_FAILURE, "tokenization")
    assert "2 of 2 prompts" in finding.summary
    assert "'the ferry leaves' in place of" in finding.details[0]


def test_a_refusal_is_a_fault_only_if_the_tokenizer_caused_it(tiny, monkeypatch):
    engine, task = models.engine(tiny), Drift(PROMPTS)
    reference = Reference([{"prompt": engine.prompt_ids(r)} for r in task.requests], {}, {})

    def refuse(requests):
        raise ConfigError("the API key is wrong")

    monkeypatch.setattr(engine, "run", refuse)
    with pytest.raises(ConfigError, match="API key"):
        tokenization_faults(engine, task, reference)
    monkeypatch.setattr(engine, "prompt_ids", lambda request: ())
    assert [fault.rule for fault in tokenization_faults(engine, task, reference)] == [
        "tokenization"
    ]


def test_a_logged_prompt_is_not_quoted(faults, smollm, tmp_path):
    log = tmp_path / "log.jsonl"
    log.write_text(json.dumps({"url": "/v1/completions", "body": {"prompt": "My secret"}}))
    [finding] = faults(Lowercasing(smollm), read_prompts(log))
    assert "log.jsonl, line 1" in finding.details[0]
    assert "secret" not in str(finding)
